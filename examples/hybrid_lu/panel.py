"""Factors a block of columns on the CPU, sends it along the grid's rows, and applies its pivots to other columns."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import lapack

from . import blas
from .layout import Floats
from .matrix import Matrix

if TYPE_CHECKING:
    from mpi4py import MPI


class Panel:
    """The one whose diagonal block starts at row and column `start`. Every rank makes it, then calls `wait`."""

    def __init__(self, matrix: Matrix, start: int) -> None:
        self.matrix, self.start = matrix, start
        self.end = min(start + matrix.rows.block, matrix.rows.length)
        self.width = self.end - start
        self.top, self.below = matrix.rows.before(start), matrix.rows.before(self.end)  # local rows
        self.left, self.right = matrix.columns.before(start), matrix.columns.before(self.end)  # local columns
        # One message: a row of pivots, the diagonal block, and this row of the grid's part of L.
        self._message = np.empty((1 + self.width + len(matrix.data) - self.below, self.width))
        self.diagonal, self.lower = self._message[1 : 1 + self.width], self._message[1 + self.width :]

    def send(self) -> None:
        """Its columns must be up to date, and in the host's memory."""
        if self.right > self.left:
            self._factor()
        self._request = self.matrix.grid.row.Ibcast(self._message, self.matrix.columns.owner(self.start))

    def progress(self) -> None:
        """MPI may move a long message only while it is being called."""
        self._request.Test()

    def wait(self) -> None:
        self._request.Wait()
        self._plan_swaps()

    def _factor(self) -> None:
        """On the rank with the diagonal block, so that the search for pivots costs no messages."""
        rows, column = self.matrix.rows, self.matrix.grid.column
        mine, root = self.matrix.data[self.top :, self.left : self.right], rows.owner(self.start)
        parts = column.gather(mine, root) if column.size > 1 else [mine]
        messages = None
        if parts:
            owners = rows.owners(np.arange(self.start, rows.length))
            whole = np.empty((len(owners), self.width), order="F")
            for owner, part in enumerate(parts):
                whole[owners == owner] = part
            whole, pivots, _ = lapack.dgetrf(whole, overwrite_a=True)  # a zero pivot shows in the residual
            diagonal, lower, owners = whole[: self.width], whole[self.width :], owners[self.width :]
            mine[: self.width] = diagonal
            messages = [np.vstack((pivots, diagonal, lower[owners == owner])) for owner in range(column.size)]
        self._message[:] = messages[0] if messages and column.size == 1 else column.scatter(messages, root)

    def _plan_swaps(self) -> None:
        """Turns LAPACK's series of swaps into one move for each row that it touches."""
        rows = self.matrix.rows
        origin = {row: row for row in range(self.start, self.end)}
        for row, pivot in enumerate((self._message[0].astype(int) + self.start).tolist(), self.start):
            origin[row], origin[pivot] = origin.get(pivot, pivot), origin[row]
        touched = np.array(sorted(origin, key=rows.owner))  # in the order that the ranks' rows are joined in
        owners, places = rows.owners(touched), {row: place for place, row in enumerate(touched.tolist())}
        displaced = touched[(owners == rows.place) & (touched >= self.end)]
        self.touched, self.displaced = rows.local(touched[owners == rows.place]), rows.local(displaced)
        self._counts = np.bincount(owners, minlength=rows.ranks)
        self._sources = [places[origin[row]] for row in (*range(self.start, self.end), *displaced.tolist())]

    def exchange(self, touched: Floats, columns: slice, peers: MPI.Comm) -> Floats:
        """From the `touched` rows of some columns, gives their block of U, and under it the new `displaced` rows."""
        if peers.size > 1:
            mine, touched = np.ascontiguousarray(touched), np.empty((self._counts.sum(), touched.shape[1]))
            peers.Allgatherv(mine, (touched, self._counts * touched.shape[1]))
        swapped = touched.take(self._sources, axis=0)
        blas.solve_unit_lower(self.diagonal, swapped[: self.width])
        self.matrix.data[self.top : self.below, columns] = swapped[: self.below - self.top]
        return swapped

    def swap_on_host(self, columns: slice, peers: MPI.Comm) -> Floats:
        """Gives the columns' block of U."""
        swapped = self.exchange(self.matrix.data[self.touched, columns], columns, peers)
        self.matrix.data[self.displaced, columns] = swapped[self.width :]
        return swapped[: self.width]
