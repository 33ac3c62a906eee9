"""Finds a workload a place, by preemption if it must, and books it."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from master.admission import tenancy
from master.admission.books import Books, charges
from master.placement import victims
from master.placement.cluster import Cluster
from master.placement.placer import Placer
from master.placement.reasons import reasons
from master.placement.values import AGING_S, Demand, Reason, Spot
from master.store import schema
from master.store.rows import BOOKED, UNQUEUED, Row, State, dump

SEARCHED_TOGETHER, SEARCHED_AT_MOST = 25, 200  # nodes, for victims
_NEW_RUN = UNQUEUED | dict.fromkeys(("sla", "exit_code"))


class Plan(NamedTuple):
    spot: Spot
    victims: tuple[Row, ...] = ()  # a rank among them stands for its whole gang
    spots: tuple[Spot, ...] = ()  # of a gang: one for each rank that needs a place

    @property
    def preempted(self) -> list[str]:
        return list(dict.fromkeys(victim.gang or victim.name for victim in self.victims))


def rank_of(row: Row, since: float) -> float:
    """The lowest goes first. It never changes with time, yet whatever waits comes to outrank all that is new."""
    return since - AGING_S * row.priority


def find(books: Books, row: Row, demand: Demand, stand_in: Placer | None = None) -> Plan | list[Reason]:
    """Books nothing. A dry run gives a stand-in for the ledger's placer."""
    ledger, placer = books.ledger, stand_in or books.ledger.placer
    if not row.is_booked and (over := tenancy.over_quota(ledger, row.tenant, charges(row))):
        return over
    if spot := placer.place(ledger.cluster, demand, books.now):
        return Plan(spot)
    return _by_preemption(books, row, demand, placer) or reasons(ledger.cluster, demand, books.now)


def candidates(books: Books, row: Row, nodes: Sequence[int]) -> Iterator[tuple[int, list[Row]]]:
    """What it may preempt on each node, the first to go first. They are read as they are needed."""
    cluster, columns = books.ledger.cluster, schema.workloads.c
    for start in range(0, len(nodes), SEARCHED_TOGETHER):
        names = [cluster.names[node] for node in nodes[start : start + SEARCHED_TOGETHER]]
        on_node = defaultdict(list)
        found = books.on(names, columns.evictable, columns.priority < row.priority, columns.state.in_(BOOKED))
        for other in sorted(found, key=lambda other: (other.priority, -other.generation, other.name)):
            on_node[other.node].append(other)
        yield from ((cluster.index[name], on_node[name]) for name in names)


def _toll(chosen: Iterable[Row]) -> int:
    """How many workloads and ranks would be stopped."""
    return sum({row.gang or row.name: row.document["ranks"] if row.gang else 1 for row in chosen}.values())


def fewest(cluster: Cluster, demand: Demand, node: int, others: Sequence[Row], most: int) -> list[Row]:
    """The victims on one node, or none if it takes more than `most`. A gang goes whole, which may spare others."""

    def among(rows: Sequence[Row]) -> list[Row]:
        positions = victims.fewest(cluster, demand, node, [row.booking for row in rows], most) if rows else None
        return [rows[position] for position in positions or ()]

    chosen = among(others)
    if not (hit := {row.gang for row in chosen if row.gang}):
        return chosen
    ranks = [row for row in others if row.gang in hit]
    for row in ranks:
        cluster.book(node, row.booking, -1)
    chosen = ranks + among([row for row in chosen if not row.gang])
    for row in ranks:
        cluster.book(node, row.booking)
    return min(among([row for row in others if not row.gang]) or chosen, chosen, key=_toll)


def _by_preemption(books: Books, row: Row, demand: Demand, placer: Placer) -> Plan | None:
    cluster = books.ledger.cluster
    nodes = victims.promising(cluster, demand, books.now)[:SEARCHED_AT_MOST]
    best: tuple[tuple[int, int], int, list[Row]] | None = None
    for searched, (node, others) in enumerate(candidates(books, row, nodes), 1):
        if chosen := fewest(cluster, demand, node, others, best[0][0] if best else len(others)):
            cost = _toll(chosen), max(other.priority for other in chosen)
            if best is None or cost < best[0]:
                best = cost, node, chosen
        if best and best[0][0] == 1 and not searched % SEARCHED_TOGETHER:
            break
    if best is None:
        return None
    _, node, gone = best
    for other in gone:  # only to choose among the cards that they would leave
        cluster.book(node, other.booking, -1)
    spot = placer.on(cluster, demand, node)
    for other in gone:
        cluster.book(node, other.booking)
    return Plan(spot, tuple(gone))


def placed(books: Books, row: Row, spot: Spot) -> dict[str, Any]:
    """Its fields once it is there."""
    return {
        "state": State.PLACED,
        "node": books.ledger.cluster.names[spot.node],
        "cards": ",".join(map(str, spot.cards)) or None,
        "generation": max(row.generation + 1, int(books.now * 1e6)),  # new even after a restore from a backup
        "log_offset": 0,
    } | _NEW_RUN


def preempt(books: Books, row: Row, plan: Plan) -> None:
    for victim in plan.victims:
        by = row.name if row.tenant == victim.tenant else "another tenant's workload"
        if victim.is_booked:  # or it has gone with another rank of its gang
            message = f"preempted on {victim.node} by {by}, of priority {row.priority}"
            requeue(books, books.gang_of(victim) if victim.gang else victim, "preempted", message)


def requeue(books: Books, row: Row, kind: str, message: str, **fields: Any) -> None:
    """Frees its reservation. It keeps its node if it is attached."""
    if row.is_loan and kind != "refused":
        finish(books, row, State.FAILED, message)
        return
    books.event(kind, message, row)
    freed = {"state": State.QUEUED, "node": row.node if row.is_attached else None, "cards": None, "sla": None}
    for member in books.members(row):
        books.change(member, **freed)
    books.change(row, message=message, **freed | {"rank": rank_of(row, books.now)} | fields)
    books.ledger.stirred = True


def finish(books: Books, row: Row, state: State, message: str, **fields: Any) -> None:
    books.event(state, message, row)
    for member in books.members(row):
        if member.state not in (State.SUCCEEDED, State.FAILED):
            books.change(member, state=State.FAILED, sla=None, message="it was stopped with its gang")
    books.change(row, state=state, finished_at=books.now, message=message, sla=None, **UNQUEUED, **fields)
    books.ledger.stirred = True


def forget(books: Books, row: Row, message: str) -> None:
    books.event("deleted", message, row)
    books.delete(row)
    books.ledger.stirred = True


def move_off(books: Books, row: Row) -> None:
    """It keeps its reservation until it has another. What was attached to, or is lent, cannot be moved."""
    if not (row.is_attached or row.is_loan):
        books.change(row, rank=rank_of(row, row.submitted_at))
        books.ledger.stirred = True


def hold(books: Books, row: Row, counts: dict[str, int], **fields: Any) -> None:
    """Keeps room for it on those nodes, in place of what was kept for it, or for another there."""
    holders = {books.ledger.nodes[name].holder for name in counts} - {row.name}
    for other in filter(None, map(books.get, filter(None, holders))):
        let_go(books, other, counts)
    books.change(row, held=min(counts, default=None), holds=dump(counts) if row.ranks and counts else None, **fields)


def let_go(books: Books, row: Row, nodes: Container[str], **fields: Any) -> None:
    hold(books, row, {name: count for name, count in row.holding.items() if name not in nodes}, **fields)


def stored_reasons(found: list[Reason]) -> str:
    return dump([asdict(reason) for reason in found])


def sentence(found: list[Reason]) -> str:
    return "; ".join(f"{r.message} ({r.nodes} node{'s' * (r.nodes > 1)})" if r.nodes else r.message for r in found)
