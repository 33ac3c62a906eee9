"""One round of shaping: which interfaces can be shaped, the rules, the classes, and what to tell each workload."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from controllers.net.values import RESERVABLE, UNMANAGED, Terms, Why
from controllers.share import Pool
from qosagent.cgroups.layout import Layout
from qosagent.model.config import InterfaceConfig
from qosagent.model.errors import Refused
from qosagent.model.quantities import show_bits_per_s
from qosagent.model.ruled import standing_of
from qosagent.model.wire import Json
from qosagent.net import htb, links, nft, rules
from qosagent.net.ingress import Ingress
from qosagent.net.kernel import QDISC, TABLE, Kernel, Made
from qosagent.net.links import Link
from qosagent.net.members import Applicant, Members
from qosagent.net.port import Port, Signal
from qosagent.net.tables import Tables
from qosagent.net.veths import Guest

RETRY_S = 5.0

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Traffic:
    """What is known of one workload. Amounts are in bits a second, over all shaped interfaces."""

    used: float = 0.0
    queued: float = 0.0  # the share of the time with packets waiting
    granted: float | None = None
    why: Why | None = None
    problem: str | None = None  # why it is not shaped as asked
    missing: str | None = None  # that its device is not there
    note: str | None = None


UNSHAPED = Traffic(problem="no interface is shaped; name one under net.interfaces in the agent's configuration")


def _pools(applicants: Mapping[str, Applicant]) -> list[Pool]:
    members = defaultdict(list)
    for name, applicant in applicants.items():
        for cap in standing_of(applicant.workload).caps:
            members[cap].append(name)
    return [Pool(cap.net, names) for cap, names in members.items() if cap.net]


class Shaper:
    def __init__(self, kernel: Kernel, layout: Layout) -> None:
        self.guests: tuple[Guest, ...] = ()  # replaced whole, by another thread
        self._wired: tuple[Guest, ...] = ()
        self.interfaces: list[Json] = []  # replaced whole, so that other threads can read it
        self._kernel = kernel
        self._members = Members(layout)
        self.to_survey = self._members.to_survey
        self._tables = Tables(kernel)
        self._watcher: links.Watcher | None = None
        self._links: Mapping[str, Link] = {}
        self._config: Mapping[str, InterfaceConfig] = {}
        self._tenants: Mapping[str, float] = {}
        self._ports: dict[str, Port] = {}
        self._unusable: dict[str, str] = {}  # by interface, until the interfaces or the configuration change
        self._failed: dict[str, tuple[str, float]] = {}  # by interface, with when to try again
        self._problems: dict[str, str] = {}
        self._shaped: list[Link] = []
        self._matches: list[rules.Match] = []
        self._wished: dict[str, rules.Table] = {}
        self._ingress = Ingress(kernel, self._tables)
        self._has_nft = False
        self._reported: set[str] = set()

    @property
    def is_lively(self) -> bool:
        return any(port.is_lively for name, port in self._ports.items() if name not in self._problems)

    def round(
        self,
        applicants: Mapping[str, Applicant],
        config: Mapping[str, InterfaceConfig],
        tenants: Mapping[str, float],
        signal: Signal,
        now: float,
    ) -> dict[str, Traffic]:
        """Returns the traffic of those for which it may have changed."""
        self._watcher = self._watcher or links.Watcher()
        found = self._watcher.links()
        guests = self.guests
        changed = self._members.update(applicants, now) or guests != self._wired
        if changed := changed or found is not self._links or config is not self._config or tenants is not self._tenants:
            self._links, self._config, self._tenants = found, config, tenants
            self._wired = guests
            self._members.wire(guests, found, config, now)
            self._survey(_pools(applicants))
        problems, note = dict(self._unusable), self._ingress.note
        self._has_nft = self._has_nft or nft.is_installed()
        if not self._has_nft:
            problems = dict.fromkeys(config, nft.MISSING) | problems
        ports = self._read(problems, now)
        ports = ports if applicants else {}  # it is still worth knowing whether they could be shaped
        shaped = [port.tree.link for port in ports.values()]
        if changed or shaped != self._shaped:
            self._spell(shaped)
        keep = self._act(ports, problems, signal, now) if self._kernel.may_write else self._rehearse(ports, changed)
        self._tables.forget_all_but({name for kind, name in keep if kind == TABLE})
        self._kernel.release(keep)
        if problems != self._problems:
            changed = True
            for problem in set(problems.values()) - set(self._problems.values()):
                log.warning("%s. CPU and disk control carry on.", problem)
            self._problems = problems
        return self._report(
            {n: p for n, p in ports.items() if n not in problems}, changed or note != self._ingress.note
        )

    def _survey(self, pools: list[Pool]) -> None:
        ports, self._unusable, self._failed = {}, {}, {}
        goals, minors = self._members.goals(), self._members.minors()
        for name, config in self._config.items():
            try:
                terms = Terms(links.capacity_bits_per_s(name, config, self._links), goals, self._tenants, pools)
            except Refused as error:
                self._unusable[name] = str(error)
                continue
            port, link = self._ports.get(name), self._links[name]
            if (
                port is None
                or (port.tree.link.index, port.tree.link.mtu) != (link.index, link.mtu)
                or not self._members.by_name
            ):
                port = Port(htb.Tree(self._kernel, link))
            port.agree(terms, config.policy, minors)
            ports[name] = port
        self._ports = ports

    def _read(self, problems: dict[str, str], now: float) -> dict[str, Port]:
        """The ports that are free to be shaped."""
        for name, port in self._ports.items():
            try:
                if name in self._failed and now < self._failed[name][1]:
                    raise Refused(self._failed[name][0])
                port.tree.read()
            except Refused as error:
                problems[name] = str(error)
        return {name: port for name, port in self._ports.items() if name not in problems}

    def _spell(self, shaped: list[Link]) -> None:
        self._shaped, self._matches = shaped, [member.match(self._links) for member in self._members.by_name.values()]
        self._wished = {}
        self._ingress.wish(self._matches, shaped)
        if shaped:
            self._wished["inet"] = rules.inet(self._matches, shaped, self._links)
            if table := rules.bridge(self._matches, shaped, self._links):
                self._wished["bridge"] = table

    def _rehearse(self, ports: Mapping[str, Port], changed: bool) -> set[Made]:
        for name in ports if changed else ():
            log.info("would shape %s, with a class for each of: %s", name, ", ".join(self._members.by_name))
        return set()

    def _act(self, ports: Mapping[str, Port], problems: dict[str, str], signal: Signal, now: float) -> set[Made]:
        """Returns what is to stay in the kernel. Classes without their rules would only slow the host."""
        if failure := self._tables.hold(self._wished, now):
            problems |= dict.fromkeys(ports, failure)
            return set()
        keep = {(TABLE, family) for family in self._wished}
        for name, port in ports.items():
            try:
                port.step(signal, now)
            except (OSError, Refused) as error:
                problems[name] = f"{name} cannot be shaped: {getattr(error, 'strerror', error)}; see qosctl doctor"
                if not port.tree.has_changed():  # or it was a race with someone else, and the next round mends it
                    self._failed[name] = problems[name], now + RETRY_S
                    continue
                del problems[name]
            keep.add((QDISC, str(port.tree.link.index)))
        return keep | self._ingress.hold(self._links, now)

    def _problem_of(self, name: str) -> str | None:
        member = self._members.by_name[name]
        problems = [*self._problems.values(), *member.problems, member.device_problem(self._config)]
        for interface, port in self._ports.items() if member.goal.floor else ():
            assert port.terms
            if (asked := port.terms.asked) > (room := RESERVABLE * port.terms.capacity):
                problems.append(
                    f"the floors (net.min) add up to {show_bits_per_s(asked)}, and {interface} has room for "
                    f"{show_bits_per_s(room)}, so each is cut in proportion; lower some"
                )
        return "; ".join(dict.fromkeys(filter(None, problems))) or None

    def _traffic(self, name: str, ports: Mapping[str, Port]) -> Traffic:
        net = self._members.by_name[name].net
        note = self._ingress.note if net.ingress_max else None
        missing = f"its device {net.device} does not exist" if net.device and net.device not in self._links else None
        lanes = [(port.lanes[name], port.senders.get(name)) for port in ports.values() if name in port.lanes]
        if not lanes:
            return Traffic(problem=self._problem_of(name), missing=missing)
        memories = [sender.memory for _, sender in lanes if sender]
        lane = max(lanes, key=lambda pair: pair[1].memory.used if pair[1] else 0.0)[0]  # on its busiest interface
        used, queued = sum(m.used for m in memories), max((m.queued for m in memories), default=0.0)
        return Traffic(
            round(used), round(queued, 3), round(lane.granted), lane.why, self._problem_of(name), missing, note
        )

    def _report(self, ports: Mapping[str, Port], everyone: bool) -> dict[str, Traffic]:
        sending = {name for port in ports.values() for name in port.senders} - {UNMANAGED}
        names, self._reported = self._members.by_name.keys() if everyone else sending | self._reported, sending
        self.interfaces = [self._describe(name, ports.get(name)) for name in self._config]
        return {name: self._traffic(name, ports) for name in names}

    def _describe(self, name: str, port: Port | None) -> Json:
        used = {sender: round(about.memory.used) for sender, about in port.senders.items()} if port else {}
        terms = self._ports[name].terms if name in self._ports else None
        return {
            "name": name,
            "policy": self._config[name].policy,
            "capacity_bits_per_second": terms and terms.capacity,
            "shaped": bool(port and port.lanes),
            "problem": self._problems.get(name),
            "bits_per_second": sum(used.values()),
            "unmanaged_bits_per_second": used.get(UNMANAGED, 0),
        }

    @property
    def ports(self) -> Mapping[str, Port]:
        return self._ports

    def classes(self) -> list[tuple[str, str, int, htb.Shape, str]]:
        """The interface, the workload, the minor number, the shape and the reason of each that the agent has set."""
        names, ifb = {minor: name for name, minor in self._members.minors().items()}, self._ingress.tree
        trees = [(port.tree, port.lanes) for port in self._ports.values()] + ([(ifb, {})] if ifb else [])
        return [
            (tree.link.name, name, minor, wish.shape, lanes[name].why if name in lanes else "has a net.ingress_max")
            for tree, lanes in trees
            if (QDISC, str(tree.link.index)) in self._kernel.made
            for minor, wish in sorted(tree.written.items())
            if (name := names.get(minor)) is not None
        ]
