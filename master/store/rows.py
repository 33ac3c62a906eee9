"""A row of the table `workloads`."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

import orjson

from master.placement.values import Amounts, Booking
from master.store import schema
from qosagent.model.wire import Json


class State(StrEnum):
    QUEUED = "queued"
    PLACED = "placed"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    LOST = "lost"
    STOPPED = "stopped"


BOOKED = ("placed", "running", "lost")  # the states that hold a reservation
UNQUEUED: dict[str, Any] = dict.fromkeys(("rank", "held", "holds", "reasons"))  # the fields of one that waits no more
_COLUMNS = [str(column.name) for column in schema.workloads.c]


def dump(value: Any) -> str:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()


@dataclass(kw_only=True)
class Row:
    name: str
    tenant: str | None
    node: str | None = None
    held: str | None = None  # the node whose room is kept for it while it waits
    spec: str  # the canonical document
    state: str
    message: str = ""
    cards: str | None = None  # such as 0,3
    sla: str | None = None
    reasons: str | None = None
    refused_by: str | None = None  # node to reason
    confined: bool  # a tenant wrote the document
    evictable: bool
    priority: int
    generation: int = 0
    restarts: int = 0
    log_size: int = 0  # of all its generations
    log_offset: int = 0  # of this one
    cpu: int
    memory: int
    disk: int
    net: int
    card_count: int
    share: int
    card_memory: int
    need_cpu: int | None = None
    need_net: int | None = None
    need_share: int | None = None
    exit_code: int | None = None
    submitted_at: float
    rank: float | None = None  # its place in the queue, while it waits for a node or for another one
    finished_at: float | None = None
    gang: str | None = None  # of a rank: the gang that it is part of
    position: int | None = None  # and which of its ranks it is
    ranks: int | None = None  # of a gang. Its own row has no node, and its amounts are those of one rank.
    holds: str | None = None  # of a gang: node to the number of ranks that room is kept for; `held` is one of them
    meeting: str | None = None  # of a gang: its ranks' addresses, port and secret. Of a loan: its credentials.

    @classmethod
    def read(cls, stored: Iterable[Any]) -> Self:
        """From all of the table's columns. Passing them by keyword takes several times as long."""
        row = object.__new__(cls)
        row.__dict__ = dict(zip(_COLUMNS, stored, strict=True))
        return row

    @property
    def holding(self) -> dict[str, int]:
        return orjson.loads(self.holds) if self.holds else {self.held: 1} if self.held else {}

    @property
    def document(self) -> Json:
        document: Json = orjson.loads(self.spec)
        return document

    @property
    def is_attached(self) -> bool:
        """If so it never changes nodes: the same pid or unit is something else on another."""
        return "attach" in self.document

    @property
    def is_loan(self) -> bool:
        """If so it never runs again, or elsewhere: its program's buffers would not be there."""
        return self.meeting is not None and not self.ranks

    @property
    def credentials(self) -> Json:
        credentials: Json = orjson.loads(self.meeting or "{}")
        return credentials

    @property
    def is_booked(self) -> bool:
        return self.state in BOOKED

    @property
    def has_ended(self) -> bool:
        return self.finished_at is not None or self.state == State.STOPPED

    @property
    def booking(self) -> Booking:
        return booking_of(self)


def booking_of(row: Any) -> Booking:
    """Of a Row, or of just those columns."""
    counted = reserved = Amounts(row.cpu, row.memory, row.disk, row.net, row.card_count, row.share, row.card_memory)
    if row.need_cpu is not None:
        counted = reserved._replace(
            cpu=max(row.cpu, row.need_cpu), net=max(row.net, row.need_net), share=max(row.share, row.need_share)
        )
    cards = tuple(map(int, row.cards.split(","))) if row.cards else ()
    return Booking(reserved, counted, cards, row.priority if row.evictable else None)


def columns(amounts: Amounts) -> dict[str, Any]:
    return dict(zip(("cpu", "memory", "disk", "net", "card_count", "share", "card_memory"), amounts, strict=True))
