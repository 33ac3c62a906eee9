"""Solves a seeded system Ax = b on the CPU and an OpenCL device, alone or under mpirun, and checks it as HPL does."""

import argparse
import random
import re
import sys
from collections.abc import Callable

from .options import MODES, OPTIMISATIONS, THRESHOLD, Options

MOST = 2**31 - 2  # the BLAS counts in 32 bits
SWEEPS = {"modes": 0, "each": 1, "all": len(OPTIMISATIONS)}  # how many optimisations are off at most


def _within(kind: type[float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most}")
        return kind(text)

    return number


def _shape(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([1-9]\d*)[x×]([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f'"{text}" is not rows and columns of ranks, such as 2x4')
    return int(found[1]), int(found[2])


def _parser() -> argparse.ArgumentParser:
    parser, usual, count = argparse.ArgumentParser("hybrid_lu", description=__doc__), Options(), _within(int, 1, MOST)
    add = parser.add_argument
    add("--size", type=count, default=usual.size, metavar="N", help="equations (%(default)s)")
    add("--block", type=count, default=usual.block, metavar="NB", help="columns in a panel (%(default)s)")
    add("--seed", type=_within(int, 0, 2**64 - 1), default=usual.seed, help="of the matrix (%(default)s)")
    add("--grid", type=_shape, metavar="PxQ", help="rows and columns of ranks (the squarest, with P at most Q)")
    add("--device", default="", metavar="TEXT", help="part of its name (a GPU, if there is one)")
    add("--mode", choices=MODES, help=f"where the device's columns live ({usual.mode})")
    add("--share", type=_within(float, 0, 1), default=usual.share, help="the device's, at first (%(default)s)")
    add("--strip", type=count, default=usual.strip, metavar="COLUMNS", help="to a kernel (%(default)s)")
    for name, effect in OPTIMISATIONS.items():
        add(f"--no-{name}", dest="off", action="append_const", const=name, default=[], help=f"do not {effect}")
    add("--sweep", choices=SWEEPS, help="solve in both modes; also with each optimisation off; or in all combinations")
    add("--shuffle", action="store_true", help="order a sweep by the seed, since early solves can be slower")
    add("--threshold", type=_within(float, 0, MOST), default=THRESHOLD, help="for the scaled residual (%(default)s)")
    add("--trace", action="store_true", help="print rank 0's split at each step")
    add("--json", action="store_true", help="print one JSON object to a line")
    return parser


def main() -> int:
    given = _parser().parse_args()
    off = tuple(name for name in OPTIMISATIONS if name in given.off)
    options = Options(given.size, given.block, given.seed, given.mode or Options.mode, off, given.share, given.strip)
    solves = options.sweep(SWEEPS[given.sweep], (given.mode,) if given.mode else MODES) if given.sweep else [options]
    if given.shuffle:
        random.Random(given.seed).shuffle(solves)
    try:
        from . import job
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second where there is no MPI
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        print(f"error: {reason}. Install Open MPI, and pip install numpy scipy pyopencl mpi4py.", file=sys.stderr)
        return 2
    return job.run(given, solves)
