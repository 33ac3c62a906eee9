"""What placement is asked, and what it answers. Cores and cards are counted in whole thousandths."""

import math
from dataclasses import dataclass
from typing import NamedTuple

RESOURCES = CPU, MEMORY, DISK, NET, SLOTS, GPU = range(6)
WHOLE = 1000
AGING_S = 60.0  # of waiting in a queue is worth one point of priority


class Amounts(NamedTuple):
    cpu: int = 0
    memory: int = 0
    disk: int = 0
    net: int = 0
    cards: int = 0
    share: int = 0  # of each card
    card_memory: int = 0  # on each card

    @property
    def vector(self) -> tuple[int, ...]:
        """By RESOURCES."""
        return self.cpu, self.memory, self.disk, self.net, 1, self.cards * self.share

    def beyond(self, other: "Amounts") -> "Amounts":
        return Amounts(*(max(own - theirs, 0) for own, theirs in zip(self, other, strict=True)))


CARDS, SHARE_EACH, MEMORY_EACH = map(Amounts._fields.index, ("cards", "share", "card_memory"))


class Demand(NamedTuple):
    amounts: Amounts
    models: tuple[str, ...] = ()
    selector: tuple[tuple[str, str], ...] = ()
    launches: bool = False
    attaches: bool = False
    best_effort: bool = False
    evictable: bool = False
    priority: int = 100
    rank: float = math.inf  # its place in the queue; room that is held for a lower rank is not its to take
    avoid: tuple[int, ...] = ()  # nodes
    borrows: bool = False


class Booking(NamedTuple):
    reserved: Amounts  # what it was promised
    counted: Amounts  # the same, or its measured need if that is more
    cards: tuple[int, ...] = ()
    evictable_at: int | None = None  # its priority, if a higher one may preempt it


class Spot(NamedTuple):
    node: int
    cards: tuple[int, ...] = ()


class Card(NamedTuple):
    model: str
    memory: float = math.inf
    healthy: bool = True


@dataclass(frozen=True, slots=True)
class Shape:
    """What a node has when it is empty."""

    cpu: int
    memory: int
    disk: int = 0
    net: int = 0
    slots: float = math.inf
    cards: tuple[Card, ...] = ()
    labels: tuple[tuple[str, str], ...] = ()
    launches: bool = True
    serve: str | None = None  # where it lends its cards


class Load(NamedTuple):
    """Measured use."""

    vector: tuple[float, ...] = (0, 0, 0, 0, 0, 0)
    cards: tuple[tuple[float, float], ...] = ()  # share and memory


@dataclass(frozen=True, slots=True)
class Reason:
    cause: str
    nodes: int  # how many were ruled out by this, and by nothing before it
    message: str
