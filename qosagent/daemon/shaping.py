"""The shaper's thread, which the tick wakes. Netlink and nft can block, so shaping is not part of the tick."""

import logging
import operator
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from qosagent.cgroups.binding import Binding
from qosagent.cgroups.layout import Layout
from qosagent.daemon.managed import Managed, Posting
from qosagent.model.config import InterfaceConfig
from qosagent.model.ruled import standing_of
from qosagent.model.wire import State
from qosagent.model.workload import Workload
from qosagent.net import nft
from qosagent.net.kernel import Kernel
from qosagent.net.members import Applicant
from qosagent.net.shaper import UNSHAPED, Shaper, Traffic
from qosagent.state.store import DECLARED

_TERMS = operator.attrgetter("net", "sla", "tenant", "priority", "best_effort")

log = logging.getLogger(__name__)


class _Case(NamedTuple):
    posting: Posting
    ruled: Workload
    applicant: Applicant | None


def _differ(one: Workload, other: Workload) -> bool:
    return standing_of(one) != standing_of(other) or _TERMS(one) != _TERMS(other)


def _applicant(posting: Posting, workload: Workload) -> Applicant | None:
    """One that is waiting keeps its class, so that a restart of a unit rebuilds nothing."""
    place = posting.place
    if workload.mode == "observe":
        return None
    if isinstance(place, Binding):
        return Applicant(workload, place)
    if posting.record.origin in DECLARED:  # it reserves nothing until it has a cgroup
        return None
    is_due = place.state is State.WAITING or (place.state is State.UNENFORCED and workload.net.names_a_guest)
    return Applicant(workload, None) if is_due else None


def _wording(traffic: Traffic) -> object:
    return traffic.why, traffic.problem, traffic.missing, traffic.note


class Shaping:
    def __init__(self, kernel: Kernel, layout: Layout) -> None:
        self.lock = threading.Lock()  # held for a round, and by whoever else uses `kernel` or `shaper`
        self.kernel = kernel
        self.shaper = Shaper(kernel, layout)
        self.interfaces: Mapping[str, InterfaceConfig] = {}
        self.tenants: Mapping[str, float] = {}
        self.done_tick = -1  # the tick that asked for the last finished round
        self.news: set[str] = set()  # workloads whose status should not wait for its turn
        self.errors = 0
        self.is_lively = False  # whether it wants a round with every tick
        self._asked: tuple[int, Mapping[str, Managed], list[tuple[str, Posting, Workload]]] = -1, {}, []
        self._woken = threading.Event()
        self._workloads: Mapping[str, Managed] = {}
        self._cases: dict[str, _Case] = {}
        self._applicants: dict[str, Applicant] = {}

    @property
    def is_needed(self) -> bool:
        return bool(self.interfaces or self.shaper.interfaces or self.kernel.made)

    def wake(self, tick: int, workloads: Mapping[str, Managed]) -> None:
        """The documents are taken here, since within a tick a new one is not yet ruled."""
        self._asked = tick, workloads, [(name, one.posting, one.ruled) for name, one in workloads.items()]
        self._woken.set()

    def survey_again(self, name: str) -> None:
        """From any thread: it has been handed a socket, which its cgroup will not match."""
        if self.interfaces:
            self.shaper.to_survey.add(name)
            self.is_lively = True

    def restore_all(self) -> list[str]:
        """For good: the lock is kept, so that nothing is made again."""
        self.lock.acquire(timeout=nft.TIMEOUT_S + 2)
        return self.kernel.restore_all()

    def serve(self) -> None:
        while self._woken.wait():
            self._woken.clear()
            tick, workloads, documents = self._asked
            with self.lock:
                try:
                    self._round(workloads, documents)
                    self.is_lively = self.shaper.is_lively
                except Exception:  # the CPU and the disk are still looked after
                    self.errors += 1
                    if self.errors.bit_count() == 1:
                        log.exception("a round of shaping was skipped")
            self.done_tick = tick

    def _signal(self, name: str) -> tuple[float, float | None]:
        managed = self._workloads.get(name)
        return (managed.work_done, managed.meter.latency_strain) if managed else (0.0, None)

    def _follow(self, documents: list[tuple[str, Posting, Workload]]) -> bool:
        """Returns whether any applicant is new. A ration of the CPU changes a document often, and nothing here."""
        cases, is_changed = {}, False
        for name, posting, ruled in documents:
            case = self._cases.get(name)
            if case is None or case.posting is not posting or (case.ruled is not ruled and _differ(case.ruled, ruled)):
                case, is_changed = _Case(posting, ruled, _applicant(posting, ruled)), True
            cases[name] = case
        self._cases = cases
        return is_changed

    def _round(self, workloads: Mapping[str, Managed], documents: list[tuple[str, Posting, Workload]]) -> None:
        interfaces = self.interfaces
        reports: dict[str, Traffic] = {}
        is_new = workloads is not self._workloads or not interfaces or not self.shaper.interfaces
        if self._follow(documents if interfaces else []) or is_new:
            self._applicants = {name: case.applicant for name, case in self._cases.items() if case.applicant}
            self._workloads = workloads
            reports = dict.fromkeys(workloads, Traffic() if interfaces else UNSHAPED)
        reports |= self.shaper.round(self._applicants, interfaces, self.tenants, self._signal, time.monotonic())
        for name, traffic in reports.items():
            managed = workloads[name]
            before, managed.traffic = managed.traffic, traffic
            if before is not traffic and _wording(before) != _wording(traffic):
                self.news.add(name)
