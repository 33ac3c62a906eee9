"""The fewest workloads to preempt, so that a request fits."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, combinations, islice

import numpy as np

from master.placement import filters
from master.placement.cluster import Cluster
from master.placement.placer import shortfall
from master.placement.values import GPU, Booking, Demand

TRIES = 1000  # the problem is NP-hard, so after this many sets of one size a greedy choice stands


def promising(cluster: Cluster, demand: Demand, now: float) -> list[int]:
    """The nodes where preemption might make room, the closest to having it first."""
    nodes = slice(0, len(cluster.names))
    possible = cluster.lowest_evictable[nodes] < demand.priority
    if not possible.any():
        return []
    room, card_room = cluster.room(demand)
    possible &= ~filters.is_claimed(cluster, demand, nodes) & filters.passing(
        filters.suits(cluster, demand, nodes),
        filters.is_open(cluster, nodes, now),
        filters.is_safe(cluster, demand, nodes),
        filters.has_room(cluster, demand, nodes, room + cluster.evictable, cluster.card_capacity),
    )
    found = np.flatnonzero(possible)
    lacking = shortfall(cluster, demand, nodes, room, card_room)
    return [int(node) for node in found[np.argsort(lacking[found], kind="stable")]]


class _Gap:
    """What one node lacks."""

    def __init__(self, cluster: Cluster, demand: Demand, node: int) -> None:
        self._wanted = amounts = demand.amounts
        room, card_room = cluster.room(demand)
        pairs = enumerate(zip(amounts.vector[:GPU], room[:, node].tolist(), strict=False))
        self.lacking = {resource: amount - free for resource, (amount, free) in pairs if amount and amount > free}
        suited = np.flatnonzero(cluster.suited(demand.models)[:, node]).tolist() if amounts.cards else []
        self._cards = {card: card_room[:, card, node].tolist() for card in suited}

    def left(self, gone: Sequence[Booking]) -> float:
        """Zero once there is room."""
        left = sum(max(1 - sum(b.counted.vector[r] for b in gone) / gap, 0) for r, gap in self.lacking.items())
        gaps = []
        for card, (share, memory) in self._cards.items():
            share += sum(b.counted.share for b in gone if card in b.cards)
            memory += sum(b.counted.card_memory for b in gone if card in b.cards)
            pairs = ((share, self._wanted.share), (memory, self._wanted.card_memory))
            gaps.append(sum(max(1 - free / amount, 0) for free, amount in pairs if amount))
        return float(left + sum(sorted(gaps)[: self._wanted.cards]) + max(self._wanted.cards - len(gaps), 0))

    def at_least(self, bookings: Sequence[Booking]) -> int:
        sums = {r: accumulate(sorted((b.counted.vector[r] for b in bookings), reverse=True)) for r in self.lacking}
        return 1 + max((sum(total < gap for total in sums[r]) for r, gap in self.lacking.items()), default=0)


def fewest(cluster: Cluster, demand: Demand, node: int, bookings: Sequence[Booking], most: int) -> list[int] | None:
    """Positions in `bookings`, the last of them as early as it can be. None if it takes more than `most`."""
    gap = _Gap(cluster, demand, node)

    def left(positions: Sequence[int]) -> float:
        return gap.left([bookings[position] for position in positions])

    if gap.left(bookings) or (least := gap.at_least(bookings)) > most:
        return None
    greedy: list[int] = []
    for position in sorted(range(len(bookings)), key=lambda position: left([position])):
        greedy.append(position)
        if not left(greedy):
            break
    for position in greedy[::-1]:
        if not left(rest := [other for other in greedy if other != position]):
            greedy = rest
    for size in range(least, min(len(greedy), most, least + 3) + 1):
        seen: Counter[object] = Counter()
        distinct = []  # a set of this size has no use for more than that many alike
        for position, booking in enumerate(bookings):
            seen[booking.counted, booking.cards] += 1
            if seen[booking.counted, booking.cards] <= size:
                distinct.append(position)
        sets = ((*rest, last) for end, last in enumerate(distinct) for rest in combinations(distinct[:end], size - 1))
        for positions in islice(sets, TRIES):
            if not left(positions):
                return list(positions)
    return greedy if len(greedy) <= most else None
