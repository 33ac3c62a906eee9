"""Decides whether a change to the node's workloads may be made, and what to warn of once it is."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from controllers.net.values import RESERVABLE
from qosagent.attach import accounts, containers, process
from qosagent.attach.resolver import Resolver
from qosagent.cgroups.binding import Absence, Binding
from qosagent.daemon.managed import Posting
from qosagent.model.config import InterfaceConfig, TenantConfig
from qosagent.model.errors import BadInput, Refused
from qosagent.model.quantities import format_bits_per_s, format_cpu_list
from qosagent.model.validation import MAX_WORKLOADS
from qosagent.model.wire import State
from qosagent.model.workload import Workload
from qosagent.net import links
from qosagent.state.store import DECLARED, FILE, MASTER, QOSCTL, SELECTOR, USER, Record, Stored


def check_origin(record: Record, origin: str, place: str = "") -> None:
    name = record.workload.name
    if record.origin == origin:
        return
    if record.origin == SELECTOR and origin != MASTER:
        raise Refused(
            f"{name} is a match of the selector {record.place}. Change or remove that one, "
            "or attach a workload of another name to this match, which then wins."
        )
    if record.origin in DECLARED and origin != USER:
        raise Refused(
            f"{name} is defined in {record.place}. Change it there, "
            f"or attach a workload of another name to that {record.workload.attach and record.workload.attach.kind}, "
            "which then wins."
        )
    if origin == MASTER:
        raise Refused(f"name: this node has a workload {name} of its own. Choose another name, or remove that one.")
    if record.origin == MASTER:
        where = f"{place}: name: " if place else ""
        raise Refused(f"{where}{name} is defined by the master. Use qosctl update, or run qosctl delete {name}.")
    if USER in (origin, record.origin):
        raise Refused(f"{name} is someone else's workload. Choose another name.")
    if record.origin == FILE:
        raise Refused(f"{name} is defined in {record.place}. Change it there, and reload the agent (SIGHUP).")
    raise Refused(f"{place}: name: {name} is defined by {record.origin}. Rename it, or run qosctl remove {name} first.")


def _record_for(workload: Workload, origin: str, place: str, old: Record | None) -> Record:
    """The record to store; what belongs to the running thing, not to the document, carries over."""
    if old is None:
        old = Record(workload, origin)
    pid = workload.attach and workload.attach.pid
    same = old.workload.attach == workload.attach
    pinned = old.process if same and old.process else process.identity(pid) if pid else None
    if pid and pinned is None:
        if origin != FILE:
            raise Refused(f"there is no process {pid}. Check the pid.")
        pinned = "ended"
    new = replace(old, workload=workload, place=place, process=pinned, launched=old.launched if same else None)
    return old if new == old else new


def _cgroup_of(workload: Workload, resolver: Resolver) -> str | None:
    attach = workload.attach
    if attach is None or not attach.is_direct:
        return None
    if attach.is_contained:
        found = list(containers.named(attach, resolver.inventory.everything))
        return found[0].cgroup if len(found) == 1 else None
    if attach.unit == "-.slice":
        return "/"
    if attach.unit and resolver.systemd:
        try:
            return resolver.systemd.cgroup_of(attach.unit) or None
        except Refused:
            return None  # it shows in the workload's state
    return resolver.layout.relative(attach.cgroup) if attach.cgroup else None


def _check_targets(
    changed: Sequence[Record], records: Mapping[str, Record], roster: Mapping[str, Posting], resolver: Resolver
) -> None:
    """Refuses what must never be throttled, and two workloads on the same thing."""
    names = {record.workload.name for record in changed}
    taken: dict[object, str] = {}
    for name in records.keys() - names:
        if (attach := records[name].workload.attach) and attach.is_selector:
            continue  # it gives way
        taken[str(records[name].workload.attach)] = name
        if name in roster and isinstance(place := roster[name].place, Binding):
            taken[place.path] = name
    for record in changed:
        workload = record.workload
        where = f"{record.place}: attach" if record.place else workload.name
        if workload.attach and workload.attach.is_selector and workload.attach.each and workload.net.names_a_guest:
            raise Refused(f"{where}: its matches cannot all have one net.device or net.address. Remove that, or each.")
        if workload.attach and workload.attach.label is not None and not all(workload.attach.labels or [""]):
            raise BadInput(f"{where}: a label has no key. Write KEY=VALUE, or KEY for any value.")
        if workload.attach is None or not workload.attach.is_direct:
            continue
        path, pid = _cgroup_of(workload, resolver), workload.attach.pid
        alive = pid and process.identity(pid) == record.process
        refusal = resolver.guard.cgroup(path) if path else resolver.guard.process(pid) if pid and alive else None
        if refusal:
            raise Refused(f"{where}: {refusal}.")
        for key in filter(None, (str(workload.attach), path)):
            if (other := taken.setdefault(key, workload.name)) != workload.name:
                raise Refused(f"{where}: {workload.attach} already belongs to {other}. Change or remove that one.")


def _check_capacity(records: Mapping[str, Record], cpus: frozenset[int]) -> None:
    if sum(record.origin != USER for record in records.values()) > MAX_WORKLOADS:
        raise Refused(f"a node takes at most {MAX_WORKLOADS} workloads. Remove some.")
    floors = {name: round(floor * 1000) for name, r in records.items() if (floor := r.workload.cpu.min)}
    if (total := sum(floors.values())) > 1000 * len(cpus):
        largest = ", ".join(f"{name} {floors[name] / 1000:g}" for name in sorted(floors, key=lambda n: -floors[n])[:5])
        raise Refused(
            f"the floors (cpu.min) would add up to {total / 1000:g} cores, and this node shares out {len(cpus)} "
            f"(CPUs {format_cpu_list(cpus)}). Lower some; the largest are {largest}."
        )


def _check_links(
    records: Mapping[str, Record], before: Mapping[str, Record], interfaces: Mapping[str, InterfaceConfig]
) -> None:
    """Refuses only what a change adds, so that a link that has shrunk does not block every other change."""
    floors = {name: floor for name, record in records.items() if (floor := record.workload.net.min)}
    total = sum(floors.values())
    for name, interface in interfaces.items() if total > sum(r.workload.net.min or 0 for r in before.values()) else ():
        capacity = interface.capacity or links.speed_bits_per_s(name)
        if capacity and total > RESERVABLE * capacity:
            largest = ", ".join(
                f"{n} {format_bits_per_s(floors[n])}" for n in sorted(floors, key=lambda n: -floors[n])[:5]
            )
            raise Refused(
                f"the floors (net.min) would add up to {format_bits_per_s(total)}, and {name} has room for "
                f"{format_bits_per_s(round(RESERVABLE * capacity))} of its {format_bits_per_s(capacity)}. "
                f"Lower some; the largest are {largest}."
            )
    owners: dict[str, str] = {}
    for name, record in sorted(records.items(), key=lambda item: item[1] is not before.get(item[0])):
        for guest in filter(None, (record.workload.net.device, record.workload.net.address)):
            if (other := owners.setdefault(guest, name)) != name and interfaces and record is not before.get(name):
                raise Refused(
                    f"{record.place or name}: net: {guest} already belongs to {other}. Change or remove that one."
                )


def _rehomed(records: Mapping[str, Record], tenants: Mapping[str, TenantConfig]) -> dict[str, Record]:
    """Users' jobs follow their accounts to another tenant, or their owners would have the shares of two."""
    uids = {name: r.account[0] for name, r in records.items() if r.origin == USER and r.account and not r.imposed}
    homes = {uid: accounts.tenant_of(uid, tenants) for uid in set(uids.values())}
    return {
        name: replace(records[name], workload=records[name].workload.model_copy(update={"tenant": homes[uid]}))
        for name, uid in uids.items()
        if records[name].workload.tenant != homes[uid]
    }


def admit(
    documents: Sequence[tuple[Workload, str]],
    origin: str,
    stored: Stored,
    roster: Mapping[str, Posting],
    resolver: Resolver,
    interfaces: Mapping[str, InterfaceConfig],
) -> Stored:
    """What is to be stored with these documents in it. Those from files replace all that came from files."""
    if origin != USER:  # a user's workload gives up its name and its process
        wanted = {key for workload, _ in documents for key in (workload.name, str(workload.attach))}
        kept = {
            name: record
            for name, record in stored.records.items()
            if record.origin != USER or wanted.isdisjoint((name, str(record.workload.attach)))
        }
        if origin == FILE:  # they are read together with the configuration
            kept |= _rehomed(kept, resolver.tenants)
        stored = replace(stored, records=kept)
    changed = []
    for workload, place in documents:
        old = stored.records.get(workload.name)
        if old:
            check_origin(old, origin, place)
        elif origin in (QOSCTL, USER) and (match := roster.get(workload.name)):  # it gives up its name to the others
            check_origin(match.record, origin)
        changed.append(_record_for(workload, origin, place, old))
    records = {name: record for name, record in stored.records.items() if not record.origin == origin == FILE}
    records |= {record.workload.name: record for record in changed}
    _check_capacity(records, resolver.cpus)
    _check_links(records, stored.records, interfaces)
    _check_targets(changed, records, roster, resolver)
    return replace(stored, records=records)


def warnings(names: Sequence[str], roster: Mapping[str, Posting], limits: Mapping[str, float]) -> list[str]:
    """What would make an SLA useless, though it is valid."""
    yielding = [
        (name, part.cpus)
        for name, p in roster.items()
        if isinstance(p.place, Binding) and p.record.workload.mode == "enforce"
        for part in p.place.parts
    ]
    awaited = any(  # a selector whose matches are still to come
        isinstance(p.place, Absence) and p.place.state is State.WAITING and p.record.workload.mode == "enforce"
        for p in roster.values()
        if (attach := p.record.workload.attach) and attach.is_selector
    )
    found = []
    for name in filter(roster.__contains__, names):
        workload, place = roster[name].record.workload, roster[name].place
        if workload.signal.probe and workload.signal.probe.url.lower().startswith("tcp"):
            found.append(f"{name}: a TCP probe times the kernel's handshake, not the service. Prefer HTTP or Redis.")
        if isinstance(place, Absence) or not (workload.sla.has_target or workload.cpu.min):
            continue
        if not any(part.threads for part in place.parts):
            found.append(f"{name}: {place.path} holds no processes, so this protects nothing yet.")
        if limits.get(place.path, float("inf")) < (workload.cpu.min or 0):
            found.append(f"{name}: its own quota of {limits[place.path]:g} cores stays a ceiling, below its cpu.min.")
        own = frozenset[int]().union(*(part.cpus for part in place.parts))
        if workload.mode == "enforce" and not awaited and not any(n != name and cpus & own for n, cpus in yielding):
            found.append(
                f"{name}: no managed neighbour on its CPUs can yield to it. "
                "Mark one, as in: qosctl set-sla batch --unit batch.service --best-effort; "
                "or all the rest: qosctl set-sla rest --cgroup '*' --best-effort"
            )
    return found
