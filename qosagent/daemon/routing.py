"""Connects each workload's signal to its meter."""

from collections.abc import Mapping

import psutil

from controllers.cpu.values import lineage
from qosagent.cgroups.layout import Hierarchy
from qosagent.daemon.managed import Managed
from qosagent.model.signal import Statsd
from qosagent.signals.pollers import Pollers
from qosagent.signals.statsd import Listener, Route

_DEFAULT_NAMES = Statsd()


class Routing:
    def __init__(self, statsd_path: str, main: Hierarchy | None) -> None:
        self.statsd = Listener(statsd_path, self.owner_of)
        self.pollers = Pollers()
        self._main = main
        self._by_path: Mapping[str, str] = {}
        self._by_pid: Mapping[int, str] = {}

    def update(self, workloads: Mapping[str, Managed]) -> None:
        by_path, by_pid, routes, sources = {}, {}, {}, {}
        for name, managed in workloads.items():
            if managed.sensor is None or self._main is None:
                continue
            binding, record = managed.sensor.binding, managed.posting.record
            by_path[binding.path] = name
            if binding.loose_pid:
                by_pid[binding.loose_pid] = name
            if source := managed.source(self._main):
                key = f"{managed.source_key} {binding.path} {record.workdir} {source.get('confined')}"
                sources[key] = source, managed.meter.inbox
            elif record.workload.signal.frames is None:
                names = record.workload.signal.statsd or _DEFAULT_NAMES
                tenant = (record.workload.tenant or "") if record.confined else None
                routes[name] = Route(names.latency.encode(), names.work.encode(), managed.meter.inbox, tenant)
        self._by_path, self._by_pid, self.statsd.routes = by_path, by_pid, routes
        self.pollers.follow(sources)

    def _holder_of(self, pid: int) -> str | None:
        path, by_path = self._main and self._main.path_of(pid), self._by_path
        return next((by_path[outer] for outer in reversed(lineage(path or "/")) if outer in by_path), None)

    def owner_of(self, pid: int) -> str | None:
        """The innermost workload that holds the process. A loose ancestor does not keep what has gone to another."""
        holder, by_pid = self._holder_of(pid), self._by_pid
        try:
            for member in (pid, *(parent.pid for parent in psutil.Process(pid).parents())) if by_pid and pid else ():
                if member in by_pid and holder in (None, self._holder_of(member)):
                    return by_pid[member]
        except psutil.Error:
            return None
        return holder
