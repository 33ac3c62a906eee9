"""Run by test_hybrid_lu.py, alone or under mpirun, so that MPI never starts in pytest's process.

inside_lu.py solve CASES.json    prints a line for each case, with its x
inside_lu.py FAULT FLAGS...      is the solver's own command, with a fault on the last rank
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
from mpi4py import MPI

from examples.hybrid_lu import choice, cli
from examples.hybrid_lu.check import scaled_residual
from examples.hybrid_lu.device import Device, Program
from examples.hybrid_lu.layout import Grid
from examples.hybrid_lu.matrix import Matrix
from examples.hybrid_lu.options import Options
from examples.hybrid_lu.run import solve

WORLD = MPI.COMM_WORLD


def solve_cases(cases):
    device, programs, grids = choice.choose(choice.installed(), "", 0), {}, {}
    for case in cases:
        p, tile = case.pop("p", 1), getattr(choice, case.pop("tile", "CPU_TILE"))
        grids[p] = grids.get(p) or Grid(WORLD, p)
        programs[tile] = programs.get(tile) or Program(device, tile)
        options = Options(**case)
        x, result = solve(grids[p], programs[tile], options, lambda _: None)
        original = Matrix.empty(grids[p], options)
        original.fill(options.seed)
        wrong = {"residual_if_off": x + 1e-6, "residual_if_nan": np.append(x[1:], np.nan)}
        residuals = {name: scaled_residual(original, value) for name, value in wrong.items()}
        if WORLD.rank == 0:
            print(json.dumps(case | asdict(result) | residuals | {"x": x.tolist()}), flush=True)


def spoil(fault):
    """At the fifth kernel, which the device's thread launches in mid-solve."""
    real, calls = Device.subtract_product, []

    def spoilt(self, *arguments):
        calls.append(None)
        if len(calls) == 5 and fault == "crash":
            raise OSError("a planted fault")
        return [] if len(calls) == 5 else real(self, *arguments)

    Device.subtract_product = spoilt


if (what := sys.argv.pop(1)) == "solve":
    solve_cases(json.loads(Path(sys.argv[1]).read_text()))
else:
    if WORLD.rank == WORLD.size - 1:
        spoil(what)
    sys.exit(cli.main())
