"""Admitting, changing and releasing a workload."""

from dataclasses import asdict, replace
from typing import Any

from master.admission import placing, profiles, queue, sizing, tenancy, views
from master.admission.books import Books, charges
from master.admission.ledger import Identity
from master.placement.reasons import growth_reasons
from master.placement.values import WHOLE, Reason
from master.problem import Problem
from master.store.rows import Row, State, columns, dump
from qosagent.model.cluster import MAX_BODY_BYTES, Need
from qosagent.model.errors import BadInput
from qosagent.model.validation import validate
from qosagent.model.wire import Json
from qosagent.model.workload import Workload

MAX_QUEUED = 10_000  # for each tenant
_FIXED = ("name", "tenant", "attach", "run", "node_selector", "ranks")


def _no_capacity(row: Row, found: list[Reason], note: str) -> Problem:
    detail = f"{row.name} does not fit: {placing.sentence(found)}.{f' Note: {note}.' if note else ''}"
    return Problem("no-capacity", detail, reasons=[asdict(reason) for reason in found])


def _from_document(workload: Workload) -> dict[str, Any]:
    return {"priority": workload.priority, "evictable": workload.best_effort or workload.preemptible}


def _valid(document: Any) -> Workload:
    try:
        return validate(Workload, document)
    except BadInput as error:
        raise Problem("invalid", str(error)) from None


def visible(row: Row | None, name: str, who: Identity) -> Row:
    if row is None or (who.tenant and row.tenant != who.tenant):
        raise Problem("not-found", f"there is no workload {name[:80]}. See qosctl workloads for the names.")
    return row


def prepare(document: Any, who: Identity) -> tuple[Workload, str]:
    """All that needs no lock. Gives the workload and its canonical text."""
    workload = _valid(document)
    if workload.ranks > 1:
        raise Problem("invalid", "ranks: this master does not place gangs. Submit each rank as a workload.")
    if who.tenant:
        if workload.tenant not in (None, who.tenant):
            raise Problem("forbidden", f"tenant: this token is {who.tenant}'s. Write that, or leave it out.")
        tenancy.check_document(workload)
        workload = workload.model_copy(update={"tenant": who.tenant})
    return workload, dump(workload.canonical())


def submit(books: Books, workload: Workload, spec: str, who: Identity, may_queue: bool, dry: bool) -> tuple[int, Json]:
    ledger = books.ledger
    if old := books.get(workload.name):
        if old.spec != spec:
            raise Problem(
                "name-taken", f"another document is called {old.name}. Change that one, or choose another name."
            )
        return 200, views.workloads(books.connection, [old])[0]
    if who.tenant:
        tenancy.check_priority(ledger, who.tenant, workload.priority)
    queue.advance(books)
    amounts, note = sizing.size(books, workload)
    row = Row(
        name=workload.name,
        tenant=workload.tenant,
        spec=spec,
        state=State.QUEUED,
        message=note,
        confined=who.tenant is not None,
        submitted_at=books.now,
        **_from_document(workload),
        **columns(amounts),
    )
    demand = ledger.demand(row, placing.rank_of(row))
    found = placing.find(books, row, demand)
    if isinstance(found, placing.Plan):
        vars(row).update(placing.placed(books, row, found.spot))
        if not dry:
            placing.preempt(books, row, found)
            books.add(row)
            books.event("placed", f"placed on {row.node}", row)
        return 201, views.workload(row)
    if not may_queue:
        raise _no_capacity(row, found, note)
    if (tenant := ledger.tenants.get(row.tenant or "")) and tenant.tally[State.QUEUED] >= MAX_QUEUED:
        raise Problem("queue-full", f"a tenant may have {MAX_QUEUED} workloads in the queue. Wait, or delete some.")
    row.rank, row.reasons = demand.rank, placing.stored_reasons(found)
    if not dry:
        books.add(row)
        books.event("queued", placing.sentence(found), row)
        queue.wait(books, row, demand, found)
    return 202, views.workload(row)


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


def patch(books: Books, name: str, changes: Json, who: Identity, dry: bool) -> Json:
    """It stays where it is, and only what grows needs room."""
    ledger, row = books.ledger, visible(books.get(name), name, who)
    if row.finished_at is not None:
        raise Problem("finished", f"{name} has {row.state}. Delete it, and submit it again.")
    old, new = _valid(row.document), _valid(_merged(row.document, changes))
    _check_change(books, row, old, new, who)
    fields: dict[str, Any] = _from_document(new) | {"spec": dump(new.canonical())}
    if len(fields["spec"]) > 2 * MAX_BODY_BYTES:
        raise Problem("too-large", "the document would grow too large. Shorten it.")
    if fields["spec"] == row.spec:
        return views.workloads(books.connection, [row])[0]
    if row.need_cpu is not None and new.sla.has_target:
        measured = Need(cpu=row.need_cpu / WHOLE, net=row.need_net or 0, gpu=(row.need_share or 0) / WHOLE)
        amounts = sizing.within(new, profiles.scaled(measured, old.sla.rate, new.sla.rate))
        fields |= {"need_cpu": amounts.cpu, "need_net": amounts.net, "need_share": amounts.share}
        if (new.sla, new.cpu, new.net, new.gpu) == (old.sla, old.cpu, old.net, old.gpu):
            amounts = amounts._replace(cpu=row.cpu, net=row.net, share=row.share)
    else:
        amounts = sizing.size(books, new)[0]
        fields |= dict.fromkeys(("need_cpu", "need_net", "need_share"))
    changed = replace(row, **fields, **columns(amounts))
    if changed.rank is not None:
        changed.rank, changed.reasons = placing.rank_of(changed), None
    if row.node and row.is_booked:
        before, node = charges(row), ledger.cluster.index[row.node]
        found = tenancy.over_quota(
            ledger, row.tenant, {r: amount - before[r] for r, amount in charges(changed).items()}
        )
        demand = ledger.demand(changed, books.now - placing.AGING_S * changed.priority)
        if found := found or growth_reasons(ledger.cluster, demand, node, row.booking, changed.booking):
            raise _no_capacity(row, found, "it keeps the SLA that it had")
    if dry:
        return views.workload(changed)
    books.change(row, **vars(changed))
    books.event("changed", f"changed by {who.name}", row)
    ledger.stirred = True
    queue.advance(books)
    return views.workloads(books.connection, [row])[0]


def delete(books: Books, name: str, who: Identity) -> None:
    row = visible(books.get(name), name, who)
    books.event("deleted", f"deleted by {who.name}", row)
    books.delete(row)
    books.ledger.stirred = True
