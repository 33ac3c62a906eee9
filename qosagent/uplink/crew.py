"""Turns the master's assignments into enforced, running workloads.

The daemon makes its one Crew with `qosagent.daemon.registry.make_crew(registry, tick, config_getter, facts)`.
"""

import threading

from qosagent.model.cluster import Progress
from qosagent.model.wire import Json


class Crew:
    """`serve` is its thread. The other methods may be called from any thread, and never wait for it."""

    def __init__(self) -> None:
        self.news = threading.Event()  # a phase has changed, or there is new output; the reader clears it
        self._stopped = threading.Event()

    def serve(self) -> None:
        """Runs with or without a master, since launched work must still be restarted."""
        self._stopped.wait()

    def assign(self, items: list[Json]) -> None:
        """The complete list, as the master sent it. An item that does not validate is refused on its own."""

    def progress(self) -> list[Progress]:
        """Each assignment's phase, with its next chunk of output."""
        return []

    def delivered(self, sent: list[Progress]) -> None:
        """The master has stored these."""

    def stop(self) -> None:
        """Launched work keeps running."""
        self._stopped.set()
