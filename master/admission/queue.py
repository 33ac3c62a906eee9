"""The workloads that wait for a node, or for another one.

One that does not fit holds the node that is closest to having room, against all that come after it. So what is freed
there adds up, and a large request cannot starve behind small ones.
"""

import orjson
import sqlalchemy as sa

from master.admission import placing, sizing
from master.admission.books import Books
from master.placement import filters
from master.placement.placer import nearest
from master.placement.values import Demand, Reason
from master.store import schema
from master.store.rows import Row, State, columns

PAGE = 50
PAGES_AT_ONCE = 4  # so that a long queue does not keep requests waiting

Cursor = tuple[float, str]
_ORDER = schema.workloads.c.rank, schema.workloads.c.name


def advance(books: Books) -> None:
    """If room may have been freed, offers it to the front of the queue."""
    ledger = books.ledger
    for _ in range(PAGES_AT_ONCE):
        if not ledger.stirred:
            return
        ledger.stirred = False
        visit(books, None, thorough=False)


def visit(books: Books, after: Cursor | None, thorough: bool) -> Cursor | None:
    """Tries a page of the queue, and gives where the next one starts. `thorough` also renews holds and reasons."""
    if not books.ledger.total("waiting"):
        return None
    later = [sa.tuple_(*_ORDER) > sa.tuple_(*map(sa.literal, after))] if after else []
    rows = books.select(_ORDER[0].is_not(None), *later, order=_ORDER, limit=PAGE)
    cursor = (rows[-1].rank or 0.0, rows[-1].name) if len(rows) == PAGE else None
    blocked: dict[object, list[Reason]] = {}
    for row in rows:
        if row.state == State.LOST and books.now < books.ledger.moves_paused_until:
            continue
        if row.state == State.QUEUED and row.need_cpu is None and '"profile"' in row.spec:
            books.change(row, **columns(sizing.size(books, sizing.parsed(row.spec))[0]))
        demand = books.ledger.demand(row)
        alike = demand._replace(rank=0.0), row.tenant, row.is_booked
        found = (not row.held and blocked.get(alike)) or placing.find(books, row, demand)
        if isinstance(found, placing.Plan):
            _place(books, row, found)
            books.ledger.stirred |= cursor is not None and after is None
        elif row.refused_by and not row.is_booked and not filters.could_ever_hold(books.ledger.cluster, demand).any():
            refusals = "; ".join(f"{node}: {why}" for node, why in list(orjson.loads(row.refused_by).items())[-3:])
            placing.finish(books, row, State.FAILED, f"every node that suits it has refused it. {refusals}")
        else:
            blocked[alike] = found
            if thorough or not row.reasons:
                wait(books, row, demand, found)
    return cursor


def _place(books: Books, row: Row, plan: placing.Plan) -> None:
    fields = placing.placed(books, row, plan.spot)
    message = f"moved from {row.node} to {fields['node']}" if row.is_booked else f"placed on {fields['node']}"
    books.ledger.stirred |= bool(row.is_booked or row.held)
    placing.preempt(books, row, plan)
    books.change(row, message=message, **fields)
    books.event("placed", message, row)


def wait(books: Books, row: Row, demand: Demand, found: list[Reason]) -> None:
    ledger, cluster = books.ledger, books.ledger.cluster
    own = cluster.index[row.held] if row.held else None
    node = None if found[0].cause == "quota" else nearest(cluster, demand, books.now, own)
    held = None if node is None else cluster.names[node]
    if held and (holder := ledger.nodes[held].holder) not in (None, row.name) and (other := books.get(holder or "")):
        books.change(other, held=None)
    books.change(row, held=held, reasons=placing.stored_reasons(found))
