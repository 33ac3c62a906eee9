"""Where the threads that read signals leave reports for the tick."""

import threading

from qosagent.signals.samples import Report


class Inbox:
    """Reports are merged as they arrive, so a flood costs the tick no more than a trickle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._report: Report | None = None

    def put(self, report: Report) -> None:
        with self._lock:
            if self._report is None:
                self._report = report
            else:
                self._report.absorb(report)

    @property
    def is_empty(self) -> bool:
        return self._report is None

    def take(self) -> Report | None:
        with self._lock:
            report, self._report = self._report, None
        return report
