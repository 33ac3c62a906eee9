"""Every node's capacity and bookings, as arrays with a column for each node."""

import math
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
    present: Mask
    cordoned: Mask
    at_risk: Mask
    launches: Mask

    def __init__(self) -> None:
        self.names: list[str] = []  # a node that was removed keeps its column
        self.index: dict[str, int] = {}
        self.shapes: list[Shape] = []
        self.holds: set[int] = set()
        self.largest = [1.0] * len(RESOURCES)
        self._masks: dict[object, Mask] = {}
        self._resize(16, 0)

    def _resize(self, nodes: int, cards: int) -> None:
        by_resource, by_card = (len(RESOURCES), nodes), (2, cards, nodes)
        layout: list[tuple[str, tuple[int, ...], Any]] = [
            ("capacity free reserved evictable unmanaged used held per_unit", by_resource, 0.0),
            ("card_capacity card_free card_reserved card_unmanaged card_used", by_card, 0.0),
            ("ready_until held_priority", (nodes,), 0.0),
            ("held_rank lowest_evictable", (nodes,), math.inf),
            ("present cordoned at_risk launches", (nodes,), False),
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
        if node == len(self.names):
            self.names.append(name)
            self.shapes.append(shape)
            self._masks.clear()
        elif shape != self.shapes[node]:
            self.shapes[node] = shape
            self._masks.clear()
        _, cards, nodes = self.card_free.shape
        if node == nodes or len(shape.cards) > cards:
            self._resize(nodes + nodes // 4 * (node == nodes), max(cards, len(shape.cards)))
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
        self.cordoned[node] = cordoned
        self.hold(node, None)
        return node

    def remove(self, node: int) -> None:
        self.put(self.names[node], Shape(0, 0))
        self.present[node], self.ready_until[node] = False, 0

    def book(self, node: int, booking: Booking, sign: int = 1) -> None:
        """A `sign` of -1 takes it back."""
        reserved, counted = booking.reserved, booking.counted
        vector = np.multiply(counted.vector, float(sign))
        self.free[:, node] -= vector
        self.reserved[:, node] += vector if reserved is counted else np.multiply(reserved.vector, float(sign))
        if booking.evictable_at is not None:
            self.evictable[:, node] += vector
            self.lowest_evictable[node] = min(self.lowest_evictable[node], booking.evictable_at)
        for card in booking.cards:
            if card < len(self.shapes[node].cards):  # or the node has lost it
                self.card_free[:, card, node] -= sign * counted.share, sign * counted.card_memory
                self.card_reserved[:, card, node] += sign * reserved.share, sign * reserved.card_memory

    def measure(self, node: int, used: Load, unmanaged: Load) -> None:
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
        self.held[:, node] = *demand.amounts.vector[:-1], demand.amounts.cards

    def labelled(self, selector: tuple[tuple[str, str], ...]) -> Mask:
        """Every node also has the label `node`, with its name."""
        if (key := ("labels", selector)) not in self._masks:
            pinned = {value for label, value in selector if label == "node"}
            wanted = {pair for pair in selector if pair[0] != "node"}
            mask = np.zeros_like(self.present)
            for node in [self.index[name] for name in pinned & self.index.keys()] if pinned else self.index.values():
                mask[node] = wanted.issubset(self.shapes[node].labels)
            self._keep(key, mask)
        return self._masks[key]

    def suited(self, models: tuple[str, ...]) -> Mask:
        """By card and node: those that are healthy, and of any of the models."""
        if (key := ("models", models)) not in self._masks:
            kinds: dict[Any, list[int]] = {}
            for node, shape in enumerate(self.shapes):
                kinds.setdefault(shape.cards, []).append(node)
            mask = np.zeros(self.card_free.shape[1:], bool)
            for cards, nodes in kinds.items():
                for position, card in enumerate(cards):
                    mask[position, nodes] = card.healthy and (
                        not models or any(is_model(m, card.model) for m in models)
                    )
            self._keep(key, mask)
        return self._masks[key]

    def _keep(self, key: object, mask: Mask) -> None:
        if len(self._masks) >= _KEPT_MASKS:
            del self._masks[next(iter(self._masks))]
        self._masks[key] = mask
