"""Admitting and releasing a workload."""

from dataclasses import asdict
from typing import Any

from master.admission import gang_placing, placing, queue, rehearsal, sizing, tenancy, views
from master.admission.books import Books, charges
from master.admission.ledger import Identity
from master.placement.gangs import MAX_RANKS
from master.placement.values import Reason
from master.problem import Problem
from master.store.rows import Row, State, columns, dump
from qosagent.model import loan
from qosagent.model.errors import BadInput
from qosagent.model.validation import validate
from qosagent.model.wire import Json
from qosagent.model.workload import Workload

MAX_QUEUED = 10_000  # for each tenant
MAX_CHOICES = 32
MAX_GANG_BYTES = 4 << 20  # its document times its ranks, which may all be sent to one node


def no_capacity(row: Row, found: list[Reason], note: str, **extra: Any) -> Problem:
    detail = f"{row.name} does not fit: {placing.sentence(found)}.{f' Note: {note}.' if note else ''}"
    return Problem("no-capacity", detail, reasons=[asdict(reason) for reason in found], **extra)


def check_queue(books: Books, row: Row) -> None:
    if (tenant := books.ledger.tenants.get(row.tenant or "")) and tenant.tally[State.QUEUED] >= MAX_QUEUED:
        raise Problem("queue-full", f"a tenant may have {MAX_QUEUED} workloads in the queue. Wait, or delete some.")


def from_document(workload: Workload) -> dict[str, Any]:
    return {"priority": workload.priority, "evictable": workload.best_effort or workload.preemptible}


def _check_gang(workload: Workload) -> None:
    if workload.ranks > MAX_RANKS:
        raise Problem("invalid", f"ranks: a gang has {MAX_RANKS} at most. Use fewer, each with several processes.")
    if workload.attach:
        raise Problem("invalid", "ranks: what is attached to is on one node. Use run, or leave out ranks.")
    if workload.run and workload.run.restart == "always":
        raise Problem("invalid", "run.restart: a gang ends when all its ranks have succeeded. Write on-failure.")
    if len(dump(workload.canonical())) > (most := MAX_GANG_BYTES // workload.ranks):
        raise Problem("invalid", f"ranks: with so many, the document may take {most >> 10} KiB. Shorten it.")


def valid(document: Any, is_loan: bool = False) -> Workload:
    try:
        workload = validate(Workload, document)
        if is_loan:
            loan.check(workload)
    except BadInput as error:
        raise Problem("invalid", str(error)) from None
    if workload.ranks > 1:
        _check_gang(workload)
    if workload.gpu and workload.gpu.remote and not is_loan:
        raise Problem("invalid", "gpu.remote: only a running program borrows a device. Use qosctl run --gpu-remote.")
    if max(len(workload.node_selector), len(workload.gpu.models) if workload.gpu else 0) > MAX_CHOICES:
        raise Problem("invalid", f"node_selector and gpu.models take {MAX_CHOICES} entries each. Remove some.")
    return workload


def visible(row: Row | None, name: str, who: Identity) -> Row:
    if row is None or row.gang or (who.tenant and row.tenant != who.tenant):
        raise Problem("not-found", f"there is no workload {name[:80]}. See qosctl workloads for the names.")
    return row


def prepare(document: Any, who: Identity, is_loan: bool = False) -> tuple[Workload, str]:
    """All that needs no lock. Gives the workload and its canonical text."""
    workload = valid(document, is_loan)
    if who.tenant:
        if workload.tenant not in (None, who.tenant):
            raise Problem("forbidden", f"tenant: this token is {who.tenant}'s. Write that, or leave it out.")
        tenancy.check_document(workload)
        workload = workload.model_copy(update={"tenant": who.tenant})
    return workload, dump(workload.canonical())


def _rehearse(books: Books, row: Row, plan: placing.Plan) -> Json:
    members: list[Row] = []
    if row.ranks:
        row, members = gang_placing.placed(books, row, plan)
    else:
        vars(row).update(placing.placed(books, row, plan.spot))
    if count := len(plan.preempted):
        row.message = f"it would preempt {count} workload{'s' * (count > 1)}"
    return views.workload(row, members)


def _admit(books: Books, row: Row, plan: placing.Plan) -> Json:
    if row.ranks:
        books.add(row)
        gang_placing.book(books, row, plan)
        return views.workload(row, books.members(row))
    vars(row).update(placing.placed(books, row, plan.spot))
    placing.preempt(books, row, plan)
    books.add(row)
    books.event("placed", f"placed on {row.node}", row)
    return views.workload(row)


def submit(books: Books, workload: Workload, spec: str, who: Identity, may_queue: bool, dry: bool) -> tuple[int, Json]:
    ledger = books.ledger
    if old := books.get(workload.name):
        if old.gang:
            raise Problem("name-taken", f"a rank of a gang is called {old.name}. Choose another name.")
        if old.spec != spec:
            raise Problem(
                "name-taken", f"another document is called {old.name}. Change that one, or choose another name."
            )
        return 200, views.workloads(books.connection, [old], books.members)[0]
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
        ranks=workload.ranks if workload.ranks > 1 else None,
        **from_document(workload),
        **columns(amounts),
    )
    row.rank = placing.rank_of(row, books.now)
    demand = ledger.demand(row)
    placer = ledger.placer.stand_in(ledger.cluster) if dry else ledger.placer
    if not tenancy.over_quota(ledger, row.tenant, charges(row)):  # what is past a quota is not demand
        placer.policy.learn(ledger.cluster, demand)
    found = (gang_placing if row.ranks else placing).find(books, row, demand, placer)
    # Nodes, and the work of others on them, are not a tenant's to see.
    shown = {"placement": rehearsal.placement(books, placer, demand, found)} if dry and not who.tenant else {}
    if isinstance(found, placing.Plan):
        return 201, _rehearse(books, row, found) | shown if dry else _admit(books, row, found)
    if not may_queue:
        raise no_capacity(row, found, note, **shown)
    check_queue(books, row)
    row.reasons = placing.stored_reasons(found)
    if not dry:
        books.add(row)
        books.event("queued", placing.sentence(found), row)
        queue.wait(books, row, demand, found)
    return 202, views.workload(row) | shown


def delete(books: Books, name: str, who: Identity) -> None:
    placing.forget(books, visible(books.get(name), name, who), f"deleted by {who.name}")
