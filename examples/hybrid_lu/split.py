"""How many of the columns that are left the device gets, so that it and the CPU end a step together."""

from collections.abc import Sequence

MEMORY = 0.6  # the weight that the past keeps at each step
LEAST_COLUMNS = 16  # for each side, or nothing would show that it has become faster
SLACK = 0.1  # of the smaller side's columns. The boundary stays within this, since moving it may cost a copy.


class Rate:
    """Entries updated in a second of the wall clock, so a wait for a turn, a copy or a CPU lowers it."""

    def __init__(self) -> None:
        self._entries = self._seconds = 0.0

    def record(self, entries: int, seconds: float) -> None:
        if entries:
            self._entries, self._seconds = MEMORY * self._entries + entries, MEMORY * self._seconds + seconds

    @property
    def per_s(self) -> float:
        """0 until it is known."""
        return self._entries / self._seconds if self._seconds else 0.0


def balanced_share(rates: Sequence[tuple[float, float]], otherwise: float) -> float:
    """From the CPU's and the device's rate on each rank of a column of the grid, where the slowest sets the pace."""
    host, device = (min(filter(None, side), default=0.0) for side in zip(*rates, strict=True))
    return device / (host + device) if host and device else otherwise


def adapted_columns(share: float, columns: int, for_host: int, held: int) -> int:
    """The device's part of `columns`. The first `for_host` cannot be the device's, and it has `held` at present."""
    most = max(columns - max(for_host, LEAST_COLUMNS), 0)
    wanted = min(max(round(share * columns), LEAST_COLUMNS), most)
    return held if held <= most and abs(wanted - held) <= SLACK * min(wanted, columns - wanted) else wanted
