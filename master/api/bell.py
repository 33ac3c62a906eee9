"""Wakes the requests that wait for a node's assignments to change."""

import asyncio
from dataclasses import dataclass, field


@dataclass(slots=True)
class Watch:
    """Lasts until the node's assignments may have changed."""

    rung: asyncio.Event = field(default_factory=asyncio.Event)
    revision: str | None = None  # once it has been read


class Bell:
    def __init__(self) -> None:
        self.is_closed = False
        self._watches: dict[str, Watch] = {}

    def watch(self, node: str) -> Watch:
        return self._watches.get(node) or self._watches.setdefault(node, Watch())

    def ring(self, nodes: set[str]) -> None:
        for node in nodes & self._watches.keys():
            self._watches.pop(node).rung.set()

    def close(self) -> None:
        self.is_closed = True
        self.ring(set(self._watches))
