"""Workloads, nodes and tenants, as the API gives them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import orjson
import sqlalchemy as sa

from master.admission import meeting
from master.admission.ledger import Ledger, Tenant, rows_with
from master.admission.tenancy import DEFAULT_MAX_PRIORITY
from master.placement.values import WHOLE
from master.store import schema
from master.store.rows import Row, State
from qosagent.model.wire import Json

_OF_A_RANK = ("name", "state", "node", "gpus", "message", "exit_code", "reserved", "need", "sla")
_WORST_FIRST = ("violated", "unenforced", "at-risk", "no-signal", "paused", "waiting")


def workload(row: Row, members: Sequence[Row] = (), details: Mapping[str, Any] | None = None) -> Json:
    """A gang has the place of its rank 0, and the SLA state of the rank that does worst."""
    if not row.ranks:
        return _one(row, details and details.get(row.name))
    item: Json = _one(row, None) | {"ranks": []}
    for member in members if row.state != State.QUEUED else ():
        own = _one(member, details and details.get(member.name))
        item["ranks"].append({"rank": member.position} | {key: own[key] for key in _OF_A_RANK})
    if item["ranks"]:
        slas = [rank["sla"] for rank in item["ranks"] if rank["sla"]]
        worst = min(slas, key=lambda sla: (*_WORST_FIRST, sla["state"]).index(sla["state"]), default=None)
        item |= {"node": item["ranks"][0]["node"], "gpus": item["ranks"][0]["gpus"], "sla": worst}
    return item


def _one(row: Row, detail: Any) -> Json:
    _, reason, observed, need, *_ = detail if detail and detail[0] == row.generation else (0, "", {}, None)
    return {
        "name": row.name,
        "state": row.state,
        "node": row.node,
        "gpus": list(map(int, row.cards.split(","))) if row.cards else [],
        "tenant": row.tenant,
        "priority": row.priority,
        "message": row.message,
        "reasons": orjson.loads(row.reasons) if row.reasons else [],
        "generation": row.generation,
        "exit_code": row.exit_code,
        "restarts": row.restarts,
        "reserved": {
            "cpu": row.cpu / WHOLE,
            "memory": row.memory,
            "disk": row.disk,
            "net": row.net,
            "gpu": row.share / WHOLE,
            "gpu_memory": row.card_memory,
        },
        "need": need,
        "sla": {"state": row.sla, "reason": reason, "observed": observed} if row.sla else None,
        "submitted_at": row.submitted_at,
        "finished_at": row.finished_at,
        "spec": orjson.Fragment(row.spec),
    }


def _stored_members(connection: sa.Connection, rows: Sequence[Row]) -> Callable[[Row], list[Row]]:
    columns, found = schema.workloads.c, defaultdict(list)
    query = sa.select(schema.workloads).order_by(columns.gang, columns.position)
    for stored in rows_with(connection, query, columns.gang, [row.name for row in rows if row.ranks]):
        found[stored.gang].append(Row.read(stored))
    return lambda row: found.get(row.name, [])


def workloads(
    connection: sa.Connection, rows: Sequence[Row], members: Callable[[Row], list[Row]] | None = None
) -> list[Json]:
    """With the figures that their nodes last reported. A transaction gives `members`, as it may have changed them."""
    reports, members = schema.reports.c, members or _stored_members(connection, rows)
    booked = [part for row in rows for part in members(row) or [row]]
    nodes = {row.node for row in booked if row.node and (row.sla or row.need_cpu is not None)}
    found = rows_with(connection, sa.select(reports.node, reports.workloads), reports.node, nodes)
    wanted = {(row.node, row.name) for row in booked}
    details = {n: d for node, text in found for n, d in orjson.loads(text).items() if (node, n) in wanted}
    return [workload(row, members(row), details) for row in rows]


def assignments(connection: sa.Connection, rows: Sequence[Row]) -> list[Json]:
    names, table = {row.gang for row in rows if row.gang}, schema.workloads
    gangs = {gang.name: Row.read(gang) for gang in rows_with(connection, sa.select(table), table.c.name, names)}
    return [_assignment(row, gangs.get(row.gang)) for row in rows]


def _assignment(row: Row, gang: Row | None) -> Json:
    return {
        "name": row.name,
        "generation": row.generation,
        "spec": meeting.document_of(row, gang) if gang else orjson.Fragment(row.spec),
        "gpus": row.booking.cards,
        "floors": {"cpu": row.cpu / WHOLE, "net": row.net, "gpu": row.share / WHOLE},
        "confined": row.confined,
    } | ({"loan": row.credentials} if row.is_loan else {})


def _whole(amount: float) -> int | None:
    return None if amount == math.inf else int(amount) if amount > 0 else 0


def amounts(vector: list[float], cards: list[list[float]]) -> Json:
    cpu, memory, disk, net, count, _ = map(_whole, vector)
    gpus = [{"share": max(share, 0) / WHOLE, "memory": _whole(size)} for share, size in cards]
    return {"cpu": (cpu or 0) / WHOLE, "memory": memory, "disk": disk, "net": net, "workloads": count, "gpus": gpus}


def node(ledger: Ledger, name: str, now: float) -> Json:
    known, cluster = ledger.nodes[name], ledger.cluster
    column = cluster.index[name]
    cards = len(cluster.shapes[column].cards)
    item: Json = orjson.loads(known.offer) | {
        "name": name,
        "address": known.address,
        "state": known.state(now, ledger.ready_s),
        "cordoned": bool(cluster.cordoned[column]),
        "draining": known.draining,
        "at_risk": known.at_risk,
        "heard_at": known.heard_at,
        "heartbeat_seconds": ledger.ready_s / 3,
    }
    for kind in ("capacity", "reserved", "free", "used", "unmanaged"):
        on_cards = getattr(cluster, f"card_{kind}")[:, :cards, column].T.tolist() if cards else []
        item["total" if kind == "capacity" else kind] = amounts(getattr(cluster, kind)[:, column].tolist(), on_cards)
    return item


def tenant(ledger: Ledger, name: str) -> Json:
    known = ledger.tenants.get(name) or Tenant()
    reserved: Json = {
        resource: known.tally[resource] for resource in ("memory", "disk", "net", "gpu_memory", "workloads")
    }
    return {
        "name": name,
        "quota": known.limits.get("quota", {}),
        "max_priority": known.limits.get("max_priority", DEFAULT_MAX_PRIORITY),
        "reserved": {"cpu": known.tally["cpu"] / WHOLE, "gpu": known.tally["gpu"] / WHOLE}
        | {resource: amount if amount < 1 << 63 else float(amount) for resource, amount in reserved.items()},
    }
