"""The workloads that are shaped, and how each one's packets are known."""

import ipaddress
import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from controllers.net.values import UNMANAGED, Goal
from qosagent.cgroups import fs
from qosagent.cgroups.binding import Binding
from qosagent.cgroups.layout import Hierarchy, Layout
from qosagent.model.workload import Net, Workload
from qosagent.net import htb, sockets, veths
from qosagent.net.links import Link
from qosagent.net.rules import Cgroup, Match

NAMESPACE_EVERY_S = 10.0
MOST_LOOKED_AT = 50  # of a workload's cgroups, for other namespaces
PARTS_EVERY_S, S_PER_PART = 1.0, 0.005  # between two changes of a workload's parts, each of which reloads the rules
ELSEWHERE = "it has processes in another network namespace; name its veth with --net-device, or give --net-address"


@dataclass(frozen=True, slots=True)
class Applicant:
    workload: Workload
    binding: Binding | None  # None while there is nothing to attach to


class Member:
    def __init__(self, minor: int) -> None:
        self.minor = minor
        self.applicant: Applicant | None = None
        self.net = Net()
        self.goal = Goal()
        self.cgroups: tuple[Cgroup, ...] = ()
        self.strays: tuple[sockets.Stray, ...] = ()
        self.problem: str | None = None
        self.wiring = veths.Wiring()
        self.look_at = math.inf  # when its namespace is next due for a look
        self._surveyed: dict[str, tuple[object, Cgroup]] = {}  # by folder
        self._strays: dict[Cgroup, tuple[sockets.Stray, ...]] = {}
        self._applied_at = -math.inf

    def may_wait(self, applicant: Applicant, now: float) -> bool:
        """Whether only some of its parts have come or gone, and soon after the last time."""
        old, new = self.applicant, applicant.binding
        if not (old and old.binding and new and old.binding.others and new.others):
            return False
        wait_s = max(PARTS_EVERY_S, S_PER_PART * len(new.others))
        return now - self._applied_at < wait_s and (old.workload is applicant.workload)

    def apply(
        self,
        applicant: Applicant,
        unified: Hierarchy | None,
        census: sockets.Census,
        now: float,
        is_afresh: bool = False,
    ) -> None:
        self.applicant, workload, binding = applicant, applicant.workload, applicant.binding
        self.net, net, sla = workload.net, workload.net, workload.sla
        self.goal = Goal(
            delay=bool(sla.latencies),
            rate=sla.rate or 0.0,
            floor=net.min or 0.0,
            cap=net.max or math.inf,
            weight=net.weight or 1.0,
            priority=workload.priority,
            tenant=workload.tenant or "",
            best_effort=workload.best_effort,
        )
        self.problem, self.look_at, self._applied_at = None, math.inf, now
        known, self._surveyed = {} if is_afresh else self._surveyed, {}
        for part in binding.parts if binding else ():
            if part.unified and unified and (inode := fs.inode(part.unified)):
                surveyed, entry = (inode, workload, bool(part.threads)), known.get(part.unified)
                if entry is None or entry[0] != surveyed:
                    path = unified.root.rstrip("/") + part.unified.removeprefix(unified.mount)
                    entry = surveyed, Cgroup(part.unified, path.count("/"), inode)
                    self._strays[entry[1]] = census.strays(part.unified)
                self._surveyed[part.unified] = entry
            elif not (part.loose_pid or net.names_a_guest or (part.unified and binding and binding.others)):
                where = f"make {unified.folder(part.path)} and put its processes there" if unified else "mount cgroup2"
                self.problem = f"packets are matched by cgroup v2, where it has no cgroup of its own; {where}"
        self.cgroups = tuple(cgroup for _, cgroup in self._surveyed.values())
        self._strays = {cgroup: strays for cgroup in self.cgroups if (strays := self._strays.get(cgroup))}
        every = (stray for strays in self._strays.values() for stray in strays if stray.is_open())
        self.strays = tuple(itertools.islice(every, sockets.MOST_STRAYS))
        matters = sla.needs_signal or workload.best_effort or net.canonical()
        if self.cgroups and matters and not (net.names_a_guest or self.problem):
            self.look(now)

    def look(self, now: float) -> None:
        known, some = self.wiring.namespaces, self.cgroups[:MOST_LOOKED_AT]
        is_elsewhere = any(sockets.is_in_another_namespace(cgroup.folder, known) for cgroup in some)
        self.problem = ELSEWHERE if is_elsewhere else None
        self.look_at = now + (1.0 if self.problem else NAMESPACE_EVERY_S)

    def match(self, links: Mapping[str, Link]) -> Match:
        net = self.net
        address = ipaddress.ip_address(net.address.partition("%")[0]) if net.address else None
        devices = *filter(None, [links.get(net.device or "")]), *self.wiring.devices
        return Match(self.minor, self.cgroups, self.strays, devices, address, net.ingress_max)

    @property
    def problems(self) -> tuple[str | None, ...]:
        """One whose packets all come through veths needs no cgroup v2."""
        is_moot = self.wiring.devices and not self.cgroups
        return None if is_moot else self.problem, None if self.net.names_a_guest else self.wiring.problem

    def device_problem(self, shaped: Collection[str]) -> str | None:
        if self.net.device in shaped:
            return (
                f"{self.net.device} is its own device, and is in net.interfaces; name the host's uplink there instead"
            )
        return None


class Members:
    def __init__(self, layout: Layout) -> None:
        self.by_name: dict[str, Member] = {}
        self.to_survey: set[str] = set()  # other threads add those whose sockets are to be listed again
        self._unified, self._main = layout.unified, layout.main
        self._applicants: Mapping[str, Applicant] = {}
        self._with_strays: list[Member] = []
        self._is_behind = False
        self._look_at = math.inf

    def update(self, applicants: Mapping[str, Applicant], now: float) -> bool:
        """Returns whether anything may have changed."""
        changed = (applicants is not self._applicants or self._is_behind) and self._admit(applicants, now)
        census = sockets.Census()
        while self.to_survey:
            if (member := self.by_name.get(self.to_survey.pop())) and member.applicant:
                member.apply(member.applicant, self._unified, census, now, is_afresh=True)
                changed = True
        for member in self._with_strays:
            strays = tuple(stray for stray in member.strays if stray.is_open())
            changed |= strays != member.strays
            member.strays = strays
        if now >= self._look_at:
            for member in self.by_name.values():
                if now >= member.look_at - 0.5:
                    problem = member.problem
                    member.look(now)
                    changed |= problem != member.problem
        if changed or now >= self._look_at:
            self._with_strays = [member for member in self.by_name.values() if member.strays]
            self._look_at = min((member.look_at for member in self.by_name.values()), default=math.inf)
        return changed

    def _admit(self, applicants: Mapping[str, Applicant], now: float) -> bool:
        changed, self._is_behind = applicants.keys() != self.by_name.keys(), False
        taken = {member.minor for member in self.by_name.values()}  # so that none inherits a class's queue
        free, census = (n for n in itertools.count(htb.FIRST_CLASS) if n not in taken), sockets.Census()
        self.by_name = {name: self.by_name.get(name) or Member(next(free)) for name in applicants}
        for name, member in self.by_name.items():
            if member.applicant is applicants[name]:
                continue
            if member.may_wait(applicants[name], now):
                self._is_behind = True
            else:
                member.apply(applicants[name], self._unified, census, now)
                changed = True
        self._applicants = applicants
        return changed

    def wire(
        self, guests: Collection[veths.Guest], links: Mapping[str, Link], shaped: Collection[str], now: float
    ) -> None:
        members, found = self.by_name, {}
        if guests and self._main:
            owners = {
                part.path: veths.Holder(not (attach and attach.is_contained and attach.is_direct), name)
                for name, member in members.items()
                if member.applicant and member.applicant.binding
                for attach in [member.applicant.workload.attach]
                for part in member.applicant.binding.parts
            }
            named = {member.net.device: name for name, member in members.items() if member.net.device}
            found = veths.wire(guests, owners, self._main, links.values(), named, shaped)
        for name, member in members.items():
            before, member.wiring = member.wiring, found.get(name) or veths.Wiring()
            if member.wiring != before and member.look_at < math.inf:
                member.look(now)
                self._look_at = min(self._look_at, member.look_at)

    def goals(self) -> dict[str, Goal]:
        return {name: member.goal for name, member in self.by_name.items()} | {UNMANAGED: Goal()}

    def minors(self) -> dict[str, int]:
        return {name: member.minor for name, member in self.by_name.items()} | {UNMANAGED: htb.DEFAULT_CLASS}
