"""What a node says of one assignment: how far it is, what it wrote, and what it needs."""

import base64
import math
import re

import orjson

from master.admission import gang_life, placing, profiles, sizing, tenancy
from master.admission.books import Books
from master.placement.cluster import SHARE
from master.placement.values import CPU, NET, WHOLE
from master.store import schema
from master.store.rows import Row, State, dump
from qosagent.model.cluster import LogChunk, Need, Phase, ProfileSample, Progress

LOG_KEPT_BYTES = 1 << 20
LOG_KEPT_CHUNKS = 2000
MATERIAL = 0.03  # a need that moves by less is not stored again
MAX_REFUSALS = 10
_WORTH_AN_EVENT = ("violated", "unenforced")
# Where a node's words name other workloads. They are mended here, so that it holds for older agents too.
_NEIGHBOURS = (
    ("; the largest are ", re.compile(r"; the largest are .*"), "."),
    (" belongs to ", re.compile(r"(already|matches) belongs to [\w.-]*\w(, [\w.-]*\w)*"), r"\1 belongs to other work"),
    (": gpu: ", re.compile(r"^[\w.-]+: gpu: "), "gpu: "),
)


def discreet(row: Row, text: str) -> str:
    """All that is said of a tenant's workload is shown to that tenant. The node's own log has the names."""
    for sign, pattern, replacement in _NEIGHBOURS if row.tenant and text else ():
        if sign in text:
            text = pattern.sub(replacement, text)
    return text


def apply(books: Books, row: Row, progress: Progress) -> None:
    message = discreet(row, progress.message).replace("\0", "")  # which PostgreSQL cannot store
    outcome = {"exit_code": progress.exit_code, "restarts": progress.restarts}
    if progress.phase is Phase.REFUSED:
        refuse(books, books.gang_of(row) if row.gang else row, row.node or "", message)
    elif row.gang and progress.restarts:
        gang_life.start_over(books, books.gang_of(row), "queued", f"{row.node} has rebooted under rank {row.position}")
    elif row.gang and progress.phase in (Phase.SUCCEEDED, Phase.FAILED):
        gang_life.end_rank(books, row, State(progress.phase), message or f"it has {progress.phase}", progress.exit_code)
    elif row.is_loan and progress.phase is Phase.SUCCEEDED:
        placing.forget(books, row, "its borrower has gone")
    elif progress.phase in (Phase.SUCCEEDED, Phase.FAILED):
        placing.finish(books, row, State(progress.phase), message or f"it has {progress.phase}", **outcome)
    else:
        state = State.RUNNING if progress.phase is Phase.RUNNING else State.PLACED
        if state != row.state and not progress.restarts:
            books.event(state, message or f"{state} on {row.node}", row)
        if progress.restarts > row.restarts:
            books.event("restarted", message or f"restart {progress.restarts}", row)
        if progress.sla != row.sla and (progress.sla in _WORTH_AN_EVENT or row.sla in _WORTH_AN_EVENT):
            books.event("sla", f"{progress.sla}: {discreet(row, progress.reason)}".replace("\0", ""), row)
        books.change(row, state=state, sla=progress.sla, message=message, **outcome)
        if progress.need:
            _follow(books, row, progress.need)


def refuse(books: Books, row: Row, node: str, message: str) -> None:
    refusals = orjson.loads(row.refused_by or "{}") | {node: message}
    if len(refusals) < MAX_REFUSALS:
        requeue = gang_life.start_over if row.ranks else placing.requeue
        requeue(books, row, "refused", f"refused by {node}: {message}", refused_by=dump(refusals))
    else:
        placing.finish(books, row, State.FAILED, f"{len(refusals)} nodes have refused it. {node}: {message}")


def append(books: Books, row: Row, chunk: LogChunk) -> None:
    """A chunk may overlap what is here, if a reply was lost, or leave a gap, if the node had to drop output."""
    data = base64.b64decode(chunk.data.rstrip("=") + "==") if len(chunk.data.rstrip("=")) % 4 != 1 else b""
    end = chunk.offset + len(data)
    if not data or end <= row.log_offset:
        return
    data, size, logs = data[max(row.log_offset - chunk.offset, 0) :], row.log_size + end - row.log_offset, schema.logs
    books.execute(logs.insert(), {"workload": row.name, "position": size - len(data), "data": data})
    own = logs.c.workload == row.name
    newest = logs.select().with_only_columns(logs.c.position).where(own).order_by(logs.c.position.desc())
    oldest = books.connection.scalar(newest.offset(LOG_KEPT_CHUNKS - 1).limit(1)) or 0
    books.execute(logs.delete().where(own, logs.c.position < max(oldest, size - LOG_KEPT_BYTES)))
    books.change(row, log_size=size, log_offset=end)


def _follow(books: Books, row: Row, need: Need) -> None:
    """The reservation follows the need, but grows only into room that is promised to nobody."""
    ledger, cluster, workload = books.ledger, books.ledger.cluster, sizing.parsed(row.spec)
    if not workload.sla.has_target:
        return
    wanted, left = sizing.needed(workload, need), tenancy.allowance(ledger, row.tenant)
    floors, node = sizing.floors(workload), cluster.index[row.node or ""]
    unpromised = cluster.capacity[:, node] - cluster.reserved[:, node] - cluster.unmanaged[:, node]
    on_cards = WHOLE - cluster.card_reserved[SHARE, :, node] - cluster.card_unmanaged[SHARE, :, node]
    rooms = {
        "cpu": (unpromised[CPU], left.get("cpu", math.inf)),
        "net": (unpromised[NET], left.get("net", math.inf)),
        "share": (
            min(on_cards[cluster.existing(node, row.booking.cards)], default=0),
            left.get("gpu", math.inf) / max(row.card_count, 1),
        ),
    }
    fields: dict[str, int] = {}
    for name, (room, allowed) in rooms.items():
        reserved, known = getattr(row, name), getattr(row, f"need_{name}")
        needed = int(min(getattr(wanted, name), reserved + max(allowed, 0)))
        if known is not None and math.isclose(needed, known, rel_tol=MATERIAL):
            needed = int(min(known, reserved + max(allowed, 0)))
        promised = max(int(min(needed, reserved + max(room, 0))), getattr(floors, name))
        fields |= {f"need_{name}": needed, name: promised}
    is_news = any(getattr(row, name) != value for name, value in fields.items() if name.startswith("need"))
    books.change(row, **fields)
    if is_news:
        ledger.stirred = True
        if workload.profile:
            profiles.learn(
                books, ProfileSample(profile=workload.profile, tenant=row.tenant, rate=workload.sla.rate, need=need)
            )
