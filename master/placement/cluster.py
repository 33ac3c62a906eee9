"""Every node's capacity and bookings, as arrays with a column for each node."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from controllers.gpu.cards import is_model
from master.placement.values import RESOURCES, WHOLE, Booking, Demand, Load, Shape

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
SHARE, CARD_MEMORY = 0, 1  # the first index of the arrays for cards
_KEPT_MASKS = 128


class Cluster:
    capacity: Floats  # by resource and node
    free: Floats  # capacity, less what is counted for bookings, less `unmanaged`
    reserved: Floats
    evictable: Floats
    unmanaged: Floats
    used: Floats
    held: Floats  # for a workload in the queue
    per_unit: Floats  # 1 / capacity
    card_capacity: Floats  # by SHARE or CARD_MEMORY, card and node
    card_free: Floats
    card_reserved: Floats
    card_unmanaged: Floats
    card_used: Floats
    ready_until: Floats  # by node
    held_rank: Floats
    held_priority: Floats
    lowest_evictable: Floats  # a priority; it may be too low, but never too high
    card_kind: NDArray[np.int64]  # by card and node: 0, or its number in `_kinds`
    edited: NDArray[np.int64]  # by node: the value of `edits` when its shape or its room last changed
    held_evictable: Mask
    present: Mask
    cordoned: Mask
    at_risk: Mask
    launches: Mask
    lends: Mask

    def __init__(self) -> None:
        self.names: list[str] = []  # a node that was removed keeps its column
        self.index: dict[str, int] = {}
        self.shapes: list[Shape] = []
        self.holds: set[int] = set()
        self.edits = 0
        self.largest = [1.0] * len(RESOURCES)
        self._kinds: dict[str, int] = {}  # the models of healthy cards
        self._with_label: dict[tuple[str, str], set[int]] = defaultdict(set)
        self._masks: dict[object, Mask] = {}
        self._resize(16, 0)

    def _resize(self, nodes: int, cards: int) -> None:
        by_resource, by_card = (len(RESOURCES), nodes), (2, cards, nodes)
        layout: list[tuple[str, tuple[int, ...], Any]] = [
            ("capacity free reserved evictable unmanaged used held per_unit", by_resource, 0.0),
            ("card_capacity card_free card_reserved card_unmanaged card_used", by_card, 0.0),
            ("ready_until held_priority", (nodes,), 0.0),
            ("held_rank lowest_evictable", (nodes,), math.inf),
            ("held_evictable present cordoned at_risk launches lends", (nodes,), False),
            ("card_kind", (cards, nodes), 0),
            ("edited", (nodes,), 0),
        ]
        for names, shape, blank in layout:
            for name in names.split():
                array = np.full(shape, blank)
                if (old := getattr(self, name, None)) is not None:
                    array[tuple(map(slice, old.shape))] = old
                setattr(self, name, array)

    def put(self, name: str, shape: Shape, cordoned: bool = False) -> int:
        """Adds the node, or empties it of its bookings, hold and load. Gives its column."""
        node = self.index.setdefault(name, len(self.names))
        _, cards, nodes = self.card_free.shape
        if node == nodes or len(shape.cards) > cards:
            self._resize(nodes + nodes // 4 * (node == nodes), max(cards, len(shape.cards)))
        if is_new := node == len(self.names):
            self.names.append(name)
            self.shapes.append(shape)
        if is_new or shape != self.shapes[node]:
            self._describe(node, shape)
        vector = shape.cpu, shape.memory, shape.disk, shape.net, shape.slots, WHOLE * len(shape.cards)
        self.capacity[:, node] = self.free[:, node] = vector
        self.per_unit[:, node] = [1 / max(amount, 1) for amount in vector]
        self.largest = list(map(max, self.largest, vector))
        for array in (self.reserved, self.evictable, self.unmanaged, self.used):
            array[:, node] = 0
        for array in (self.card_capacity, self.card_reserved, self.card_unmanaged, self.card_used):
            array[..., node] = 0
        for position, card in enumerate(shape.cards):
            self.card_capacity[:, position, node] = WHOLE, card.memory
        self.card_free[..., node] = self.card_capacity[..., node]
        self.present[node], self.launches[node], self.lowest_evictable[node] = True, shape.launches, math.inf
        self.cordoned[node], self.lends[node] = cordoned, shape.serve is not None
        self.hold(node, None)
        self.edited[node] = self.edits = self.edits + 1
        return node

    def _describe(self, node: int, shape: Shape) -> None:
        for label in self.shapes[node].labels:
            self._with_label[label].discard(node)
            if not self._with_label[label]:
                del self._with_label[label]
        for label in shape.labels:
            self._with_label[label].add(node)
        self.card_kind[:, node] = 0
        for position, card in enumerate(shape.cards):
            self.card_kind[position, node] = card.healthy and self._kinds.setdefault(card.model, len(self._kinds) + 1)
        self.shapes[node] = shape
        self._masks.clear()

    def remove(self, node: int) -> None:
        self.put(self.names[node], Shape(0, 0))
        self.present[node], self.ready_until[node] = False, 0

    def book(self, node: int, booking: Booking, sign: int = 1) -> None:
        """A `sign` of -1 takes it back."""
        reserved, counted = booking.reserved, booking.counted
        vector = np.multiply(counted.vector, float(sign))
        self.free[:, node] -= vector
        self.edited[node] = self.edits = self.edits + 1
        self.reserved[:, node] += vector if reserved is counted else np.multiply(reserved.vector, float(sign))
        if booking.evictable_at is not None:
            self.evictable[:, node] += vector
            self.lowest_evictable[node] = min(self.lowest_evictable[node], booking.evictable_at)
        for card in self.existing(node, booking.cards):
            self.card_free[:, card, node] -= sign * counted.share, sign * counted.card_memory
            self.card_reserved[:, card, node] += sign * reserved.share, sign * reserved.card_memory

    def existing(self, node: int, cards: tuple[int, ...]) -> list[int]:
        """A node may have lost a card that is booked."""
        return [card for card in cards if card < len(self.shapes[node].cards)]

    def room(self, demand: Demand) -> tuple[Floats, Floats]:
        """What is free for it, on nodes and on cards. The unmanaged use may be that of what it attaches to."""
        if demand.attaches:
            return self.free + self.unmanaged, self.card_free + self.card_unmanaged
        return self.free, self.card_free

    def measure(self, node: int, used: Load, unmanaged: Load) -> None:
        self.edited[node] = self.edits = self.edits + 1
        self.used[:, node] = used.vector
        self.free[:, node] += self.unmanaged[:, node] - unmanaged.vector
        self.unmanaged[:, node] = unmanaged.vector
        if cards := len(self.shapes[node].cards):
            self.card_free[..., node] += self.card_unmanaged[..., node]
            for array, load in ((self.card_used, used), (self.card_unmanaged, unmanaged)):
                array[:, :cards, node].T[:] = (load.cards + ((0, 0),) * cards)[:cards]
            self.card_free[..., node] -= self.card_unmanaged[..., node]

    def hold(self, node: int, demand: Demand | None) -> None:
        if demand is None:
            self.holds.discard(node)
            self.held_rank[node] = math.inf
            return
        self.holds.add(node)
        self.held_rank[node], self.held_priority[node] = demand.rank, demand.priority
        self.held_evictable[node] = demand.evictable
        self.held[:, node] = *demand.amounts.vector[:-1], WHOLE * demand.amounts.cards  # it may need any of the cards

    def labelled(self, selector: tuple[tuple[str, str], ...]) -> Mask:
        """Every node also has the label `node`, with its name."""
        if (key := ("labels", selector)) not in self._masks:
            named = (
                {self.index[value]} if value in self.index else set() for label, value in selector if label == "node"
            )
            having = (self._with_label.get(pair, set()) for pair in selector if pair[0] != "node")
            mask = np.zeros_like(self.present)
            mask[list(set.intersection(*named, *having))] = True
            self._keep(key, mask)
        return self._masks[key]

    def suited(self, models: tuple[str, ...]) -> Mask:
        """By card and node: those that are healthy, and of any of the models."""
        if (key := ("models", models)) not in self._masks:
            wanted = [not models or any(is_model(model, kind) for model in models) for kind in self._kinds]
            self._keep(key, np.array([False, *wanted])[self.card_kind])
        return self._masks[key]

    def _keep(self, key: object, mask: Mask) -> None:
        if len(self._masks) >= _KEPT_MASKS:
            del self._masks[next(iter(self._masks))]
        self._masks[key] = mask
