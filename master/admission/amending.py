"""Changing a workload. It stays where it is, and only what grows needs room."""

from collections import Counter
from dataclasses import replace
from typing import Any

from master.admission import gang_placing, placing, profiles, queue, sizing, tenancy, views
from master.admission.books import Books, charges
from master.admission.ledger import Identity
from master.admission.workloads import from_document, no_capacity, valid, visible
from master.placement import filters, reasons
from master.placement.values import AGING_S, WHOLE, Amounts, Reason
from master.problem import Problem
from master.store.rows import Row, columns, dump
from qosagent.model.cluster import MAX_BODY_BYTES, Need
from qosagent.model.wire import Json
from qosagent.model.workload import Workload

_FIXED = ("name", "tenant", "attach", "run", "node_selector", "ranks")


def _merged(document: Any, patch: Any) -> Any:
    """RFC 7396."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(document) if isinstance(document, dict) else {}
    for key, value in patch.items():
        merged[key] = _merged(merged.get(key), value)
    return {key: value for key, value in merged.items() if value is not None}


def _check_change(books: Books, row: Row, old: Workload, new: Workload, who: Identity) -> None:
    fixed = [name for name in _FIXED if getattr(old, name) != getattr(new, name)]
    if row.is_booked:
        fixed += [f"gpu.{n}" for n in ("count", "models") if getattr(old.gpu, n, None) != getattr(new.gpu, n, None)]
    if fixed:
        raise Problem("invalid", f"{fixed[0]}: this cannot be changed. Delete the workload, and submit it again.")
    if row.confined:
        tenancy.check_document(new)
    elif who.tenant and (new.signal, new.net.device, new.net.address) != (old.signal, old.net.device, old.net.address):
        raise Problem("forbidden", "an administrator submitted it, and only one can change what it reads or shapes.")
    if who.tenant and new.priority > old.priority:
        tenancy.check_priority(books.ledger, who.tenant, new.priority)


def _resized(books: Books, row: Row, old: Workload, new: Workload) -> dict[str, Any]:
    """A need that its node had no room for is not asked for again, unless the rate rises."""
    if row.need_cpu is None or not new.sla.has_target:
        return columns(sizing.size(books, new)[0]) | dict.fromkeys(("need_cpu", "need_net", "need_share"))
    measured = Need(cpu=row.need_cpu / WHOLE, net=row.need_net or 0, gpu=(row.need_share or 0) / WHOLE)
    granted = need = sizing.needed(new, profiles.scaled(measured, old.sla.rate, new.sla.rate))
    if (new.sla.rate or 0) <= (old.sla.rate or 0):
        granted = Amounts(*map(min, need, row.booking.reserved))
    amounts = Amounts(*map(max, sizing.floors(new), granted))
    return columns(amounts) | {"need_cpu": need.cpu, "need_net": need.net, "need_share": need.share}


def _objections(books: Books, row: Row, changed: Row, name: str, own: set[str]) -> list[Reason]:
    """`own` is its name, or those of all the ranks of its gang: being at risk is no reason to deny them more."""
    ledger, cluster, before = books.ledger, books.ledger.cluster, charges(row)
    node, more = cluster.index[name], changed.booking.reserved.beyond(row.booking.reserved)
    charged = {resource: amount - before[resource] for resource, amount in charges(changed).items()}
    found = tenancy.over_quota(ledger, row.tenant, charged) or reasons.growth_reasons(cluster, node, row.booking, more)
    if found:
        return found
    demand = ledger.demand(replace(changed, rank=placing.rank_of(changed, books.now)))
    is_newly_guaranteed = "best_effort" in row.document and not demand.best_effort
    if (is_newly_guaranteed or any(more)) and not demand.best_effort and set(ledger.nodes[name].at_risk) - own:
        return reasons.closed("at-risk", name)
    if row.evictable and (
        not changed.evictable or changed.priority > row.priority
    ):  # it may only have borrowed its room
        more = Amounts(*(max(extra, bool(amount)) for extra, amount in zip(more, demand.amounts, strict=True)))
    growth = demand._replace(amounts=more._replace(cards=int(bool(more.share or more.card_memory))))
    turn = filters.is_its_turn(cluster, growth, slice(node, node + 1))
    return reasons.closed("held", name) if any(more) and not all(passes[0] for _, passes in turn) else []


def _gang_objections(books: Books, members: list[Row], changed: list[Row]) -> list[Reason]:
    """Each rank grows into what those before it have left."""
    cluster, own, charged = books.ledger.cluster, {row.name for row in members}, Counter[str]()
    pairs = [(row, new, row.node) for row, new in zip(members, changed, strict=True) if row.node and row.is_booked]
    for row, new, _ in pairs:
        charged.update(charges(new))
        charged.subtract(charges(row))
    if pairs and (found := tenancy.over_quota(books.ledger, members[0].tenant, charged)):
        return found
    with gang_placing.Trial(cluster) as trial:
        for row, new, name in pairs:
            if found := _objections(books, row, new, name, own):
                return [replace(reason, message=f"rank {row.position}: {reason.message}") for reason in found]
            trial.book(cluster.index[name], row.booking, -1)
            trial.book(cluster.index[name], new.booking)
    return []


def patch(books: Books, name: str, changes: Json, who: Identity, dry: bool) -> Json:
    row = visible(books.get(name), name, who)
    if row.finished_at is not None:
        raise Problem("finished", f"{name} has {row.state}. Start it again first, or delete it and submit another.")
    old, new = valid(row.document, row.is_loan), valid(_merged(row.document, changes), row.is_loan)
    _check_change(books, row, old, new, who)
    if len(spec := dump(new.canonical())) > 2 * MAX_BODY_BYTES:
        raise Problem("too-large", "the document would grow too large. Shorten it.")
    if spec != row.spec:
        fields: dict[str, Any] = {"spec": spec} | from_document(new) | _resized(books, row, old, new)
        if row.rank is not None:
            fields |= {"rank": row.rank + AGING_S * (old.priority - new.priority), "reasons": None}
        changed, members, found = replace(row, **fields), [], []
        if row.ranks:
            common: dict[str, Any] = {"spec": gang_placing.rank_spec(changed)} | from_document(new)
            members = [replace(member, **common, **_resized(books, member, old, new)) for member in books.members(row)]
            found = _gang_objections(books, books.members(row), members)
        elif row.node and row.is_booked:
            found = _objections(books, row, changed, row.node, {name})
        if found:
            raise no_capacity(row, found, "it keeps the SLA that it had")
        if dry:
            return views.workload(changed, members)
        books.change(row, **fields)
        if members:
            books.set_members(row, members)
        books.event("changed", f"changed by {who.name}", row)
        books.ledger.stirred = True
        queue.advance(books)
    return views.workloads(books.connection, [row], books.members)[0]
