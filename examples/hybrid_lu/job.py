"""A rank's life. Importing this starts MPI."""

import math
import os
import sys
import traceback
from argparse import Namespace

import pyopencl as cl
from mpi4py import MPI

from . import choice
from .device import Program
from .layout import Grid
from .options import Options, Refused
from .output import Output
from .run import solve

FAILED_CHECK, REFUSED, BROKE = 1, 2, 3  # exit codes


def _grid(world: MPI.Intracomm, shape: tuple[int, int] | None) -> Grid:
    if shape and math.prod(shape) != world.size:
        raise Refused(f"--grid: {shape[0]}x{shape[1]} needs {math.prod(shape)} ranks, and there are {world.size}.")
    p = shape[0] if shape else max(p for p in range(1, math.isqrt(world.size) + 1) if world.size % p == 0)
    if p > 1 and MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise Refused(f"this MPI lacks MPI_THREAD_MULTIPLE, which a grid of {p} rows needs. Use --grid 1x{world.size}.")
    return Grid(world, p)


def _solve_all(world: MPI.Intracomm, given: Namespace, solves: list[Options]) -> int:
    grid = _grid(world, given.grid)
    device = choice.choose(choice.installed(), given.device, world.Split_type(MPI.COMM_TYPE_SHARED).rank)
    program = Program(device, choice.tile_for(device))
    output = Output(given.json, world.rank == 0, (grid.p, grid.q), device.name, choice.is_cpu(device))
    code = 0
    for options in solves:
        _, result = solve(grid, program, options, output.step if given.trace else lambda _: None)
        passed = result.residual < given.threshold
        output.result(options, result, passed)
        code = code if passed else FAILED_CHECK
    world.Barrier()  # mpirun ends all ranks once one has failed, and rank 0 may still be printing
    return code


def run(given: Namespace, solves: list[Options]) -> int:
    world, code = MPI.COMM_WORLD, BROKE
    who = f"rank {world.rank}: " if world.size > 1 else ""
    try:
        return _solve_all(world, given, solves)
    except Refused as refusal:
        text, code = f"error: {who}{refusal}\n", REFUSED
    except cl.Error as error:
        text = f"error: {who}the device failed: {error}\n"
    except (BrokenPipeError, KeyboardInterrupt):
        text = ""
    except Exception:
        text = who + traceback.format_exc()
    sys.stderr.write(text)
    sys.stderr.flush()
    if world.size > 1:
        world.Abort(code)  # or the others would wait for this one for ever
    os._exit(code)  # a tidy exit would wait for copies that may never end
