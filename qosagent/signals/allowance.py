"""A bound on the CPU time that something may take."""

import time


class Allowance:
    """So many cores in the long run, and `burst_s` more at any one time."""

    def __init__(self, cores: float, burst_s: float) -> None:
        self._cores, self._burst_s = cores, burst_s
        self._repaid_at = 0.0

    def spend(self, cpu_s: float) -> None:
        self._repaid_at = max(self._repaid_at, time.monotonic()) + cpu_s / self._cores

    def wait_s(self) -> float:
        """Until it is no longer overdrawn."""
        return max(0.0, self._repaid_at - self._burst_s / self._cores - time.monotonic())
