"""Stopping a workload without forgetting it, starting it again, and restarting it where it is."""

from dataclasses import replace
from typing import Any

from master.admission import gang_life, gang_placing, placing, queue, tenancy, views
from master.admission.books import Books
from master.admission.ledger import Identity
from master.admission.workloads import check_queue, no_capacity, visible
from master.placement.values import Spot
from master.problem import Problem
from master.store.rows import UNQUEUED, Row, State
from qosagent.model.wire import Json

MAX_STOPPED = 10_000  # for each tenant: they are kept for ever, and count against no quota


def _shown(books: Books, row: Row) -> Json:
    return views.workloads(books.connection, [row], books.members)[0]


def _to_run(books: Books, name: str, who: Identity) -> Row:
    row = visible(books.get(name), name, who)
    if row.is_loan:
        raise Problem("wrong-state", f"{name} is a loan, which ends with its program. Run that again.")
    if who.tenant and not row.confined:
        raise Problem("forbidden", f"an administrator submitted {name}, so it may run as any user. Ask one to do this.")
    return row


def stop(books: Books, name: str, who: Identity) -> Json:
    row = visible(books.get(name), name, who)
    if row.finished_at is not None:
        raise Problem("wrong-state", f"{name} has {row.state}, so there is nothing to stop.")
    if row.state != State.STOPPED:
        if books.ledger.tenants[row.tenant or ""].tally[State.STOPPED] >= MAX_STOPPED:
            raise Problem("in-use", f"a tenant may have {MAX_STOPPED} stopped workloads. Delete some.")
        books.event("stopped", message := f"stopped by {who.name}", row)
        for part in (*books.members(row), row):
            books.change(part, state=State.STOPPED, sla=None, message=message, **UNQUEUED)
        books.ledger.stirred = True
        queue.advance(books)
    return _shown(books, row)


def start(books: Books, name: str, who: Identity, may_queue: bool) -> Json:
    """It is admitted like a new one, with the size that it last had. One that has not ended is left as it is."""
    row = _to_run(books, name, who)
    if not row.has_ended:
        return _shown(books, row)
    if who.tenant:
        tenancy.check_priority(books.ledger, who.tenant, row.priority)
    queue.advance(books)
    fresh: dict[str, Any] = dict.fromkeys(("finished_at", "exit_code", "refused_by", "cards"))
    fresh |= {"restarts": 0, "rank": placing.rank_of(row, books.now), "node": row.node if row.is_attached else None}
    waiting = replace(row, state=State.QUEUED, **fresh)
    demand = books.ledger.demand(waiting)
    found = (gang_placing if row.ranks else placing).find(books, waiting, demand)
    if not isinstance(found, placing.Plan):
        if not may_queue:
            raise no_capacity(row, found, "")
        check_queue(books, row)
    placing.requeue(books, row, "started", f"started by {who.name}", **fresh)
    if isinstance(found, placing.Plan):
        queue.place(books, row, found)
    else:
        queue.wait(books, row, demand, found)
    return _shown(books, row)


def restart(books: Books, name: str, who: Identity) -> Json:
    """It keeps its reservation throughout. The node ends the old generation before it starts the new one."""
    row, message = _to_run(books, name, who), f"restarted by {who.name}"
    if "run" not in row.document:
        raise Problem("wrong-state", f"{name} has no run section, so the cluster did not start it, and cannot again.")
    if row.state not in (State.PLACED, State.RUNNING):
        remedy = "Start it instead." if row.has_ended else "It starts by itself once it has a node."
        raise Problem("wrong-state", f"{name} is not running: its state is {row.state}. {remedy}")
    if row.ranks and gang_placing.homeless(books, row):  # a rank has ended, or must move
        gang_life.start_over(books, row, "restarted", message, restarts=0)
        queue.advance(books)
        return _shown(books, row)
    books.event("restarted", message, row)
    books.change(row, restarts=0)
    first = books.members(row)[0] if row.ranks else row
    spot = Spot(books.ledger.cluster.index[first.node or ""], first.booking.cards)
    if row.ranks:
        gang_placing.book(books, row, placing.Plan(spot))
    else:
        waits = {field: getattr(row, field) for field in UNQUEUED}  # for a move off a node that drains
        books.change(row, message=message, **placing.placed(books, row, spot) | waits)
    return _shown(books, row)
