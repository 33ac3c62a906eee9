"""Wakes the requests that wait for a node's assignments to change."""

import asyncio
import contextlib
import re
from dataclasses import dataclass, field

from starlette.types import Scope

MAX_WAIT_S = 30
_POLL = re.compile(rb"/v1/nodes/([\w.-]+)/assignments\?known=(\w+)&wait=([0-9]{1,2}(?:\.[0-9]+)?)")


@dataclass(slots=True)
class Watch:
    """Lasts until the node's assignments may have changed."""

    rung: asyncio.Event = field(default_factory=asyncio.Event)
    revision: str | None = None  # once it has been read

    async def wait(self, deadline: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self.rung.wait()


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

    async def hold_back(self, scope: Scope, own_node: str | None) -> None:
        """Lets an agent's usual request wait before it enters FastAPI, where waiting takes thrice the memory."""
        scope["qos.arrived_at"] = now = asyncio.get_running_loop().time()
        if poll := _POLL.fullmatch(scope["raw_path"] + b"?" + scope["query_string"]):
            node, known, wait_s = poll[1].decode(), poll[2].decode(), float(poll[3])
            watch = self._watches.get(node)
            if watch and watch.revision == known and own_node in (None, node) and wait_s <= MAX_WAIT_S:
                await watch.wait(now + wait_s)
