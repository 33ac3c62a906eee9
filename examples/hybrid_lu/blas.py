"""Two routines of scipy's BLAS, called in place on views of row-major arrays.

scipy's Python wrappers would copy such views, and would hold the interpreter's lock against the device's thread.
"""

import ctypes
import functools
from collections.abc import Callable

from scipy.linalg import cython_blas

from .layout import Floats


@functools.cache
def _routine(name: str) -> Callable[..., None]:
    capsule = cython_blas.__pyx_capi__[name]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    opener = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return ctypes.CFUNCTYPE(None)(opener(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule)))


def _call(name: str, *arguments: bytes | int | float | Floats) -> None:
    """Fortran takes everything by reference, and a matrix with its leading dimension. It sees each one transposed."""
    references: list[object] = []
    for argument in arguments:
        if isinstance(argument, bytes):
            references.append(argument)
        elif isinstance(argument, int):
            references.append(ctypes.byref(ctypes.c_int(argument)))
        elif isinstance(argument, float):
            references.append(ctypes.byref(ctypes.c_double(argument)))
        else:
            references += [ctypes.c_void_p(argument.ctypes.data), ctypes.byref(ctypes.c_int(pitch(argument)))]
    _routine(name)(*references)


def pitch(view: Floats) -> int:
    """Entries from the start of one row to the start of the next."""
    assert view.shape[1] == 1 or view.strides[1] == view.itemsize, "its rows must be contiguous"
    return int(max(view.strides[0] // view.itemsize, view.shape[1]))


def subtract_product(c: Floats, left: Floats, right: Floats) -> None:
    """c -= left @ right"""
    if c.size:
        _call("dgemm", b"N", b"N", c.shape[1], c.shape[0], len(right), -1.0, right, left, 1.0, c)


def solve_unit_lower(lower: Floats, rows: Floats) -> None:
    """rows = inverse(lower) @ rows, with ones taken for the diagonal"""
    if rows.size:
        _call("dtrsm", b"R", b"U", b"N", b"U", rows.shape[1], rows.shape[0], 1.0, lower, rows)
