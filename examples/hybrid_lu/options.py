"""What one solve is asked to do."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

THRESHOLD = 16.0  # HPL passes a scaled residual below this
MODES = ("cpu", "device")
OPTIMISATIONS = {
    "look-ahead": "factor and send the next panel during this step's update",
    "double-buffering": "fill one of the device's buffers while it works on the other",
    "queues": "give uploads, kernels and downloads a queue each",
    "tiling": "multiply by tiles, in local memory and registers",
    "adaptive": "move the split so that the CPU and the device end each step together",
}


class Refused(Exception):
    """What was asked cannot be done here. The message says what to change."""


@dataclass(frozen=True)
class Options:
    size: int = 2000
    block: int = 128
    seed: int = 0
    mode: str = "device"
    off: tuple[str, ...] = ()  # of OPTIMISATIONS
    share: float = 0.5  # the device's part of the columns at the first step
    strip: int = 256  # columns to a kernel

    def uses(self, optimisation: str) -> bool:
        assert optimisation in OPTIMISATIONS, optimisation
        return optimisation not in self.off

    def sweep(self, most_off: int, modes: tuple[str, ...] = MODES) -> list[Options]:
        """In each mode, with up to `most_off` further optimisations off."""
        left = [name for name in OPTIMISATIONS if self.uses(name)]
        choices = [off for count in range(most_off + 1) for off in itertools.combinations(left, count)]
        return [replace(self, mode=mode, off=self.off + off) for mode in modes for off in choices]
