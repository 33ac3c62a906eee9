"""Makes and ends the link to the master as the configuration changes. Without a master, none of it is imported."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING

from qosagent.attach.resolver import Resolver
from qosagent.daemon.tick import Tick
from qosagent.model.config import Config
from qosagent.model.wire import Json
from qosagent.uplink.crew import Crew

if TYPE_CHECKING:
    from qosagent.pool.door import Door

log = logging.getLogger(__name__)


class Joining:
    def __init__(self, config: Callable[[], Config], tick: Tick, resolver: Resolver, crew: Crew, facts: Json) -> None:
        self._config, self._tick, self._resolver, self._crew, self._facts = config, tick, resolver, crew, facts
        self._joined: object = None
        self._close: Callable[[], None] | None = None
        self._close_shells: Callable[[], None] | None = None
        self._door: Door | None = None

    def follow(self) -> None:
        """Call it after each change of the configuration."""
        config = self._config()
        self._follow_master(config)
        self._follow_pool(config.gpu.serve)
        if not (self._close and config.master and config.master.allow_shell):
            self._end_shells()
        elif not self._close_shells:
            from qosagent.uplink.shells import Shells

            self._close_shells = Shells(config, self._crew, self._cgroups_of, self._facts).start().close

    def _follow_pool(self, address: str | None) -> None:
        if self._door and not (self._close and self._door.address == address):
            self._door.close()
            self._door = None
        if address and self._close and not self._door:
            from qosagent.pool import door

            self._door = door.Door(address, self._crew.loan, self._tick.shaping.survey_again).start()
        idle = {
            "address": None,
            "problem": "no master is joined, so nothing is lent. Set master.url, or drop gpu.serve.",
        }
        self._facts["pool"] = self._door.facts if self._door else address and idle

    def _cgroups_of(self, name: str) -> list[str]:
        workload, main = self._tick.workloads.get(name), self._resolver.layout.main
        return [main.folder(path) for path in workload.paths] if workload and main else []

    def _end_shells(self) -> None:
        if self._close_shells:
            self._close_shells()
        self._close_shells = None

    def _follow_master(self, config: Config) -> None:
        master = config.master
        wanted = master and (config.node, master.url, master.token_file, master.ca_file)
        if wanted == self._joined:
            return
        self.leave()
        self._joined = wanted
        if master is None:
            return
        if self._facts["dry_run"]:
            log.info("would join the master at %s", master.url)
            return
        from qosagent.uplink.link import Link
        from qosagent.uplink.node import Node

        tick, resolver = self._tick, self._resolver
        node = Node(
            self._config,
            lambda: resolver.cpus,
            lambda: tick.workloads,
            lambda: tick.shaping.shaper.interfaces,
            lambda: tick.slicing.devices,
            resolver.layout.main,
            lambda: [asdict(stray) for stray in tick.slicing.strays],
            lambda: (self._facts.get("pool") or {}).get("address"),
        )
        self._close = Link(config.node, master, node, self._crew, self._facts).start().close

    def leave(self) -> None:
        """What the master has assigned stays, as when it is down."""
        self._end_shells()
        if self._close:
            self._close()
        self._close = self._joined = self._facts["master"] = None
