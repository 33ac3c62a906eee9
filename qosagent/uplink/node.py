"""What the link may read of the running agent. All of it is published by other threads, so nothing here waits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from qosagent.cgroups.layout import Hierarchy
from qosagent.model.config import Config
from qosagent.model.wire import Json
from qosagent.state.store import Record


class Watched(Protocol):
    status: Json  # empty until its first review

    @property
    def record(self) -> Record: ...

    def cpu_seconds(self, now: float) -> float: ...


@dataclass(frozen=True, slots=True)
class Node:
    config: Callable[[], Config]
    cpus: Callable[[], frozenset[int]]
    workloads: Callable[[], Mapping[str, Watched]]
    interfaces: Callable[[], list[Json]]
    devices: Callable[[], list[Json]]
    main: Hierarchy | None
    gpu_strays: Callable[[], list[Json]]
    serve: Callable[[], str | None] = lambda: None  # where it listens for borrowers
