"""HPL's count of operations, and its test of a solution."""

import numpy as np

from .layout import Floats
from .matrix import Matrix

EPSILON = 2.0**-53  # HPL's is the unit roundoff, which is half of numpy's eps


def flops(size: int) -> float:
    return 2 / 3 * size**3 + 3 / 2 * size**2


def scaled_residual(original: Matrix, x: Floats) -> float:
    """||Ax - b|| / (eps (||A|| ||x|| + ||b||) N), in the infinity norm. Every rank calls it, and gets the same."""
    size, columns, grid = len(x), original.columns.mine(), original.grid
    in_a, factors = original.columns.before(size), np.append(x, -1.0)[columns]
    sums = np.zeros((3, len(original.data)))
    sums[0] = original.data @ factors
    sums[1] = [np.abs(row[:in_a]).sum() for row in original.data]
    sums[2] = original.data[:, in_a:].sum(axis=1)
    largest = np.abs(grid.row.allreduce(sums)).max(axis=1, initial=0.0)
    residual, norm_a, norm_b = np.max(grid.column.allgather(largest), axis=0)  # MPI's own maximum may drop a NaN
    return float(residual / (EPSILON * (norm_a * np.abs(x).max() + norm_b) * size))
