"""Which rank holds which part of the matrix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from mpi4py import MPI

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Axis:
    """Rows or columns, dealt out in blocks to `ranks` ranks in turn. This rank is number `place` of those."""

    length: int
    block: int
    ranks: int
    place: int

    def owner(self, index: int) -> int:
        return index // self.block % self.ranks

    def owners(self, indices: Indices) -> Indices:
        return indices // self.block % self.ranks

    def before(self, index: int) -> int:
        """How many of this rank's lie before an index. For one of its own, that is the local index."""
        rounds, rest = divmod(index, self.block * self.ranks)
        return rounds * self.block + min(max(rest - self.place * self.block, 0), self.block)

    def local(self, indices: Indices) -> Indices:
        """Of indices that are this rank's."""
        return indices // (self.block * self.ranks) * self.block + indices % self.block

    def mine(self) -> Indices:
        return np.flatnonzero(self.owners(np.arange(self.length)) == self.place)


class Grid:
    """P rows of Q ranks each."""

    def __init__(self, world: MPI.Intracomm, p: int) -> None:
        self.world, self.p, self.q = world, p, world.size // p
        row, column = divmod(world.rank, self.q)
        self.row, self.column = world.Split(row, column), world.Split(column, row)
        self.device_column = self.column.Dup()  # two threads may not share a communicator's collectives

    def axes(self, size: int, block: int) -> tuple[Axis, Axis]:
        """Of [A b]. As its last column, b goes through the elimination with A, so L need not be kept."""
        return Axis(size, block, self.p, self.column.rank), Axis(size + 1, block, self.q, self.row.rank)


def padded(columns: int) -> int:
    """A row length of an odd number of cache lines. With a power of two, a column would fall in one cache set."""
    return (-(-columns // 8) | 1) * 8
