"""The seeded system [A b]. An entry depends on its place alone, so any layout holds the same matrix."""

from dataclasses import dataclass

import numpy as np

from .layout import Axis, Floats, Grid, Indices, padded
from .options import Options

CHUNK_ENTRIES = 1 << 15  # made at a time, to stay in the cache


def entries(seed: int, rows: Indices, columns: Indices) -> Floats:
    """Uniform from -0.5 to 0.5, like HPL's. Each is SplitMix64's output at a count made of its row and column."""
    state = (rows.astype(np.uint64)[:, None] << np.uint64(32)) + columns.astype(np.uint64) + np.uint64(1)
    state *= np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    fractions: Floats = (state >> np.uint64(11)) * 2.0**-53
    return fractions - 0.5


@dataclass(frozen=True)
class Matrix:
    """One rank's blocks, packed together row by row."""

    grid: Grid
    rows: Axis
    columns: Axis
    data: Floats

    @classmethod
    def empty(cls, grid: Grid, options: Options) -> "Matrix":
        rows, columns = grid.axes(options.size, options.block)
        height, width = rows.before(rows.length), columns.before(columns.length)
        return cls(grid, rows, columns, np.empty((height, padded(width)))[:, :width])

    def fill(self, seed: int) -> None:
        rows, columns = self.rows.mine(), self.columns.mine()
        height = CHUNK_ENTRIES // (len(columns) + 1) + 1
        for top in range(0, len(rows), height):
            self.data[top : top + height] = entries(seed, rows[top : top + height], columns)
