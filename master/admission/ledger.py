"""What a master keeps in memory: nodes, tenants and tokens, but no workloads.

It is a copy. Each transaction first reads again whatever another master has changed, or a failed one left in doubt.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from json import loads
from typing import Any, NamedTuple

import sqlalchemy as sa

from master.admission.offers import read_offer
from master.admission.turns import Turns
from master.history.recorder import Recorder
from master.placement.cluster import Cluster
from master.placement.placer import Placer
from master.placement.values import Demand, Load
from master.store import schema
from master.store.rows import BOOKED, Row, booking_of
from qosagent.model.wire import Json

READY_S = 30.0
RECALLED = 2000  # of the newest workloads, which the policy learns from when a master starts
_HEAD = sa.select(schema.head).with_for_update()
_HOLDING_GANGS = sa.select(schema.workloads).where(schema.workloads.c.holds.is_not(None))


class Identity(NamedTuple):
    name: str
    role: str
    tenant: str | None = None
    node: str | None = None


@dataclass(slots=True)
class Node:
    offer: str
    draining: bool = False
    lost: bool = False
    address: str | None = None  # at which the ranks of a gang reach it
    heard_at: float = 0.0
    at_risk: tuple[str, ...] = ()
    instance: str | None = None  # of the agent that speaks for it
    holder: str | None = None  # the workload that its room is held for

    def state(self, now: float, ready_s: float) -> str:
        return "lost" if self.lost else "ready" if now - self.heard_at < ready_s else "silent"


@dataclass(slots=True)
class Tenant:
    limits: Json = field(default_factory=dict)
    tally: Counter[str] = field(default_factory=Counter)


@dataclass
class Touched:
    nodes: set[str] = field(default_factory=set)  # their bookings, hold or state
    reports: set[str] = field(default_factory=set)
    tenants: set[str] = field(default_factory=set)
    tokens: set[str] = field(default_factory=set)

    def add(self, parts: dict[str, Iterable[str]]) -> None:
        for kind, names in parts.items():
            getattr(self, kind).update(names)


def rows_with(connection: sa.Connection, query: sa.Select[Any], key: Any, names: Iterable[str] | None) -> Iterator[Any]:
    """Those whose `key` is one of the names, or all for None."""
    if names is None:
        yield from connection.execute(query.execution_options(yield_per=1000))
        return
    listed = list(names)
    for start in range(0, len(listed), 500):
        yield from connection.execute(query.where(key.in_(listed[start : start + 500])))


class Ledger:
    def __init__(self, placer: Placer, lost_after_s: float) -> None:
        self.placer = placer
        self.lost_after_s = lost_after_s
        self.ready_s = min(READY_S, lost_after_s * 2 / 3)
        self.cluster = Cluster()
        self.nodes: dict[str, Node] = {}
        self.tenants: dict[str, Tenant] = {}  # workloads without a tenant count under ""
        self.tokens: dict[str, Identity] = {}  # by digest
        self.version, self.stamp, self.last_event = -1, 0, 0
        self.cluster_id = ""
        self.in_doubt = Touched()
        self.unsaved_reports: dict[str, Json] = {}
        self.history = Recorder()
        self.stirred = True  # something in the queue may fit now
        self.moves_paused_until = 0.0
        self.turns = Turns(placer.policy, self.cluster, self._tally) if placer.policy.orders_queue else None
        self._has_recalled = False

    def lock(self, connection: sa.Connection) -> set[str]:
        """Takes the lock and catches up. Gives the nodes whose assignments may have changed meanwhile."""
        _, self.cluster_id, version, stamp, self.last_event = connection.execute(_HEAD).one()
        touched: Touched | None = self.in_doubt
        if (version, stamp) != (self.version, self.stamp):
            touched = self._missed(connection)
        if touched and not any(vars(touched).values()):
            self.version, self.stamp = version, stamp
            return set()
        changed = touched.nodes if touched else set(self.nodes)
        self.load_nodes(connection, touched.nodes if touched else None)
        if touched:
            self._load_reports(connection, touched.reports - touched.nodes)
        self._load_tenants(connection, touched.tenants if touched else None)
        self._load_tokens(connection, touched.tokens if touched else None)
        if not self._has_recalled:
            self._has_recalled = True  # a later reload must not teach it the same again
            self._recall(connection)
        self.version, self.stamp, self.in_doubt = version, stamp, Touched()
        self.stirred |= bool(changed) or not touched
        return changed if touched else changed | self.nodes.keys()

    def _recall(self, connection: sa.Connection) -> None:
        """No index has this order, so only names are sorted in the one pass over the table."""
        workloads = schema.workloads.c
        order = workloads.submitted_at, workloads.name
        newest = sa.select(workloads.name).where(workloads.gang.is_(None))
        newest = newest.order_by(*map(sa.desc, order)).limit(RECALLED)
        query = sa.select(schema.workloads).where(workloads.name.in_(newest)).order_by(*order)
        for stored in connection.execute(query.execution_options(yield_per=100)):
            row = Row.read(stored)
            row.node = row.refused_by = None  # as it arrived
            self.placer.policy.learn(self.cluster, self.demand(row))

    def _missed(self, connection: sa.Connection) -> Touched | None:
        """None if the log does not lead on from what is in memory, as at the start or after a restore."""
        changes = schema.changes.c
        if connection.scalar(sa.select(changes.stamp).where(changes.version == self.version)) != self.stamp:
            self.version = -1
            return None
        for text in connection.scalars(sa.select(changes.touched).where(changes.version > self.version)):
            self.in_doubt.add(loads(text))
        return self.in_doubt

    def load_nodes(self, connection: sa.Connection, names: set[str] | None) -> None:
        cluster, nodes, workloads = self.cluster, schema.nodes, schema.workloads.c
        gone = set(self.nodes if names is None else names)
        for name, text, cordoned, *rest in rows_with(connection, sa.select(nodes), nodes.c.name, names):
            offer, shape = read_offer(text)
            cluster.put(name, shape, cordoned)
            self.nodes[name] = Node(offer, *rest)
            gone.discard(name)
        for name in gone & self.nodes.keys():
            cluster.remove(cluster.index[name])
            del self.nodes[name]
        self._load_reports(connection, names)
        amounts = "cpu memory disk net card_count share card_memory need_cpu need_net need_share"
        booked = sa.select(*(workloads[name] for name in f"node cards priority evictable {amounts}".split()))
        booked = booked.where(workloads.state.in_(BOOKED), workloads.node.is_not(None))
        for row in rows_with(connection, booked, workloads.node, names):
            cluster.book(cluster.index[row.node], booking_of(row))
        holding = sa.select(schema.workloads).where(workloads.held.is_not(None), workloads.holds.is_(None))
        for row in rows_with(connection, holding, workloads.held, names):
            self.hold(Row.read(row))
        for row in connection.execute(_HOLDING_GANGS) if names != set() else ():
            self.hold(Row.read(row), only=names)

    def _load_reports(self, connection: sa.Connection, names: set[str] | None) -> None:
        reports = schema.reports.c
        query = sa.select(reports.node, reports.heard_at, reports.load)
        stored = (tuple(row) for row in rows_with(connection, query, reports.node, names))
        unsaved = filter(None, map(self.unsaved_reports.get, self.nodes if names is None else names))
        for name, heard_at, text in (*stored, *((r["node"], r["heard_at"], r["load"]) for r in unsaved)):
            if name in self.nodes and heard_at >= self.nodes[name].heard_at:
                *loads_, at_risk, self.nodes[name].instance = loads(text)
                used, unmanaged = (Load(tuple(vector), tuple(cards)) for vector, cards in loads_)
                self.hear(name, heard_at, used, unmanaged, tuple(at_risk))

    def _load_tenants(self, connection: sa.Connection, names: set[str] | None) -> None:
        found = rows_with(connection, sa.select(schema.tenants), schema.tenants.c.name, names)
        stored = {name: Tenant(loads(limits), Counter(loads(tally))) for name, limits, tally in found}
        self.tenants = {n: t for n, t in self.tenants.items() if names is not None and n not in names} | stored
        if self.turns:
            self.turns.lines = {n: line for n, line in self.turns.lines.items() if names is not None and n not in names}

    def _load_tokens(self, connection: sa.Connection, names: set[str] | None) -> None:
        if names != set():
            found = rows_with(connection, sa.select(schema.tokens), schema.tokens.c.name, names)
            stored = {row.digest: Identity(row.name, row.role, row.tenant, row.node) for row in found}
            self.tokens = {d: t for d, t in self.tokens.items() if names is not None and t.name not in names} | stored

    def hear(self, name: str, heard_at: float, used: Load, unmanaged: Load, at_risk: tuple[str, ...]) -> None:
        node, column = self.nodes[name], self.cluster.index[name]
        node.heard_at, node.at_risk = heard_at, at_risk
        self.cluster.ready_until[column], self.cluster.at_risk[column] = heard_at + self.ready_s, bool(at_risk)
        self.cluster.measure(column, used, unmanaged)

    def hold(self, row: Row, sign: int = 1, only: set[str] | None = None) -> None:
        """A `sign` of -1 lets go."""
        cluster, demand = self.cluster, self._demand(row) if sign > 0 else None
        counts = {cluster.index[name]: count for name, count in row.holding.items() if only is None or name in only}
        for node, count in counts.items():
            self.nodes[cluster.names[node]].holder = row.name if demand else None
            cluster.hold(node, demand)
            if demand and count > 1:
                cluster.held[:, node] *= count
        if self.turns:
            self.turns.hold(counts, row if demand else None)

    def demand(self, row: Row) -> Demand:
        """Under a policy that orders the queue, its rank is good only until the next booking or hold."""
        demand = self._demand(row)
        return demand._replace(rank=self.turns.rank(row)) if self.turns else demand

    def _demand(self, row: Row) -> Demand:
        document, index = row.document, self.cluster.index
        pinned = {"node": row.node} if row.node and "attach" in document else {}
        return Demand(
            row.booking.reserved,
            tuple(document["gpu"].get("models", ())) if row.card_count else (),
            tuple((document.get("node_selector", {}) | pinned).items()),
            "run" in document,
            "attach" in document,
            "best_effort" in document,
            row.evictable,
            row.priority,
            math.inf if row.rank is None else row.rank,
            tuple(index[name] for name in loads(row.refused_by) if name in index) if row.refused_by else (),
            bool(row.card_count) and "remote" in document["gpu"],
        )

    def _tally(self, tenant: str) -> Counter[str]:
        return self.tenants[tenant].tally if tenant in self.tenants else Counter()

    def total(self, key: str) -> int:
        return sum(tenant.tally[key] for tenant in list(self.tenants.values()))
