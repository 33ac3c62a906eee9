"""One timed and checked solve."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from .check import flops, scaled_residual
from .device import Device, Program
from .layout import Floats, Grid
from .matrix import Matrix
from .offload import OFFLOADS
from .options import Options, Refused
from .solver import Elimination, Step, substitute_back


@dataclass(frozen=True)
class Result:
    seconds: float
    gflops: float
    residual: float
    bytes_to_device: int  # by all ranks
    bytes_from_device: int
    device_share: float  # of the updates' operations, roughly


def solve(grid: Grid, program: Program, options: Options, on_step: Callable[[Step], None]) -> tuple[Floats, Result]:
    """Like HPL, it times the elimination and the back substitution, from a matrix in the host's memory."""
    options = replace(options, block=min(options.block, options.size))
    try:
        matrix = Matrix.empty(grid, options)
    except (MemoryError, ValueError):
        need = f"{8 * options.size**2 / grid.world.size / 2**30:,.0f} GiB"
        raise Refused(f"--size: each rank needs {need} of the host's memory, which it cannot have.") from None
    device = Device(program, options)
    offload = OFFLOADS[options.mode](device, matrix, options)
    offload.warm_up()
    device.bytes_up = 0
    matrix.fill(options.seed)
    steps: list[Step] = []

    def record(step: Step) -> None:
        steps.append(step)
        on_step(step)

    grid.world.Barrier()
    started = time.perf_counter()
    Elimination(matrix, offload, options).run(record)
    x = substitute_back(matrix)
    seconds = max(grid.world.allgather(time.perf_counter() - started))

    matrix.fill(options.seed)
    heights = [max(options.size - (step.step + 1) * options.block, 0) for step in steps]
    on_device = sum(height * step.device_columns for height, step in zip(heights, steps, strict=True))
    in_all = sum(height * step.columns for height, step in zip(heights, steps, strict=True))
    up, down, on_device, in_all = map(grid.world.allreduce, (device.bytes_up, device.bytes_down, on_device, in_all))
    gflops = flops(options.size) / seconds / 1e9
    return x, Result(seconds, gflops, scaled_residual(matrix, x), up, down, on_device / max(in_all, 1))
