"""The lines that rank 0 prints: for people, or one JSON object to a line."""

import json
import math
from dataclasses import asdict

from .options import Options
from .run import Result
from .solver import Step


class Output:
    def __init__(self, as_json: bool, is_shown: bool, grid: tuple[int, int], device: str, is_cpu: bool) -> None:
        self._as_json, self._is_shown = as_json, is_shown
        self._setting = {"grid": grid, "device": device, "is_cpu_device": is_cpu}
        if not as_json:
            self._print(f"{grid[0]} × {grid[1]} ranks, on {device}{', a CPU device' if is_cpu else ''}")

    def step(self, step: Step) -> None:
        self._print(
            json.dumps(asdict(step))
            if self._as_json
            else f"  step {step.step}: the device has {step.device_columns} of {step.columns} columns, "
            f"and takes {1000 * step.device_s:.1f} ms; the CPU takes {1000 * step.host_s:.1f} ms"
        )

    def result(self, options: Options, result: Result, passed: bool) -> None:
        if self._as_json:
            residual = result.residual if math.isfinite(result.residual) else None
            fields = asdict(options) | self._setting | asdict(result) | {"residual": residual, "passed": passed}
            self._print(json.dumps(fields))
            return
        moved = (result.bytes_to_device + result.bytes_from_device) / 1e6
        self._print(
            f"N {options.size}, {options.mode}-centric{''.join(f', no {name}' for name in options.off)}: "
            f"{result.gflops:.2f} Gflop/s, {result.device_share:.0%} on the device, {moved:.1f} MB moved, "
            f"residual {result.residual:.2g} {'PASSED' if passed else 'FAILED'}"
        )

    def _print(self, line: str) -> None:
        if self._is_shown:
            print(line, flush=True)
