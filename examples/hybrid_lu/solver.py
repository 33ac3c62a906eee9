"""Right-looking LU with partial pivoting, then back substitution."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from . import blas
from .layout import Floats
from .matrix import Matrix
from .offload import Offload
from .options import Options
from .panel import Panel
from .split import Rate, adapted_columns, balanced_share

HOST_STRIP = 512  # columns that the CPU updates between two calls to MPI


@dataclass(frozen=True)
class Step:
    step: int
    columns: int  # of this rank, right of the panel
    device_columns: int
    host_s: float
    device_s: float


class Elimination:
    """This thread does the CPU's columns and the panels. Another feeds the device, and does its waiting."""

    def __init__(self, matrix: Matrix, offload: Offload, options: Options) -> None:
        self._matrix, self._offload, self._options = matrix, offload, options
        self._host_rate, self._device_rate = Rate(), Rate()

    def run(self, on_step: Callable[[Step], None]) -> None:
        """Leaves U, and b as the elimination has changed it, in the host's memory."""
        feeder = ThreadPoolExecutor(1)  # not waited for after a failure, since it may be waiting for another rank
        panel = Panel(self._matrix, 0)
        panel.send()
        while panel.end < self._options.size:
            following = Panel(self._matrix, panel.end)
            on_step(self._step(panel, following, feeder))
            panel = following
        on_step(self._step(panel, None, feeder))
        feeder.shutdown()

    def _step(self, panel: Panel, following: Panel | None, feeder: ThreadPoolExecutor) -> Step:
        panel.wait()
        offload, ahead = self._offload, following if self._options.uses("look-ahead") else None
        columns = offload.width - panel.right
        given = self._device_columns(columns, following.right - panel.right if following else 0)
        offload.take_from(offload.width - given, panel.top)
        started = time.perf_counter()

        def on_device() -> float:
            if given:
                offload.update(panel)
            return time.perf_counter() - started

        fed = feeder.submit(on_device)
        if ahead:
            self._on_host(panel, panel.right, ahead.right)
            ahead.send()
        for left in range(ahead.right if ahead else panel.right, offload.first, HOST_STRIP):
            self._on_host(panel, left, min(left + HOST_STRIP, offload.first))
            if ahead:
                ahead.progress()
        host_s, device_s = time.perf_counter() - started, fed.result()
        if following and not ahead:
            following.send()
        self._host_rate.record(len(panel.lower) * (columns - given), host_s)
        self._device_rate.record(len(panel.lower) * given, device_s)
        return Step(panel.start // self._options.block, columns, given, host_s, device_s)

    def _device_columns(self, columns: int, for_host: int) -> int:
        """The same on all ranks of a column of the grid, since they swap rows with each other."""
        if not self._options.uses("adaptive"):
            return min(round(self._options.share * columns), columns - for_host)
        rates = self._matrix.grid.column.allgather((self._host_rate.per_s, self._device_rate.per_s))
        share, held = balanced_share(rates, self._options.share), self._offload.width - self._offload.first
        return adapted_columns(share, columns, for_host, held)

    def _on_host(self, panel: Panel, left: int, right: int) -> None:
        if right > left:
            upper = panel.swap_on_host(slice(left, right), self._matrix.grid.column)
            blas.subtract_product(self._matrix.data[panel.below :, left:right], panel.lower, upper)


def substitute_back(matrix: Matrix) -> Floats:
    """Gives the whole of x to every rank."""
    rows, columns, grid, mine = matrix.rows, matrix.columns, matrix.grid, matrix.columns.mine()
    x = np.append(np.zeros(rows.length), -1.0)  # so that a row of [U b] times this is 0
    for start in reversed(range(0, rows.length, rows.block)):
        end = min(start + rows.block, rows.length)
        if rows.owner(start) == rows.place:
            block_row, right = matrix.data[rows.before(start) : rows.before(end)], columns.before(end)
            known = grid.row.reduce(block_row[:, right:] @ x[mine[right:]], root=columns.owner(start))
            if known is not None:
                x[start:end] = solve_triangular(block_row[:, columns.before(start) : right], -known, check_finite=False)
        grid.world.Bcast(x[start:end], rows.owner(start) * grid.q + columns.owner(start))
    return x[:-1]
