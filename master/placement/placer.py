"""Filter, then score."""

from copy import deepcopy

import numpy as np

from master.placement import filters
from master.placement.cluster import Cluster, Floats
from master.placement.lending import Lending
from master.placement.policy import Policy
from master.placement.values import GPU, Demand, Spot

LAST_RESORT = 100.0  # more than any shortfall
SCORED_TOGETHER = 6000  # nodes; a larger cluster is searched a block at a time, in turn, until one has room


class Placer:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._turn = 0

    def _policy_for(self, demand: Demand) -> Policy:
        return Lending() if demand.borrows else self.policy

    def place(self, cluster: Cluster, demand: Demand, now: float) -> Spot | None:
        count = len(cluster.names)
        blocks = -(-count // SCORED_TOGETHER)
        for _ in range(blocks):
            self._turn = block = (self._turn + 1) % blocks
            nodes = slice(count * block // blocks, count * (block + 1) // blocks)
            fits = filters.passing(filters.every(cluster, demand, nodes, now))
            if fits.any():
                scores = self._policy_for(demand).scores(cluster, demand, nodes, fits)
                if not fits[best := scores.argmax()]:
                    best = np.where(fits, scores, -np.inf).argmax()
                return self.on(cluster, demand, nodes.start + int(best))
        return None

    def searched_last(self, cluster: Cluster) -> slice:
        """The block in which `place` has just found room."""
        count = len(cluster.names)
        blocks = -(-count // SCORED_TOGETHER)
        return slice(count * self._turn // blocks, count * (self._turn + 1) // blocks)

    def stand_in(self, cluster: Cluster) -> "Placer":
        """For a dry run: a copy that learns and chooses as this one would, and leaves it as it is."""
        shared = (
            cluster,
            *vars(cluster).values(),
            *cluster._masks.values(),
        )  # a policy's cache may know them by identity
        return deepcopy(self, {id(part): part for part in shared})

    def on(self, cluster: Cluster, demand: Demand, node: int) -> Spot:
        """On a node that has room."""
        if not demand.amounts.cards:
            return Spot(node)
        usable = filters.usable_cards(cluster, demand, node, cluster.room(demand)[1])
        scores = np.where(usable, self._policy_for(demand).card_scores(cluster, demand, node), -np.inf)
        return Spot(node, tuple(sorted(np.argsort(-scores, kind="stable")[: demand.amounts.cards].tolist())))


def shortfall(cluster: Cluster, demand: Demand, nodes: slice, room: Floats, card_room: Floats) -> Floats:
    """How far each node is from having room: the parts of each amount that it lacks, added up."""
    lacking = np.zeros(nodes.stop - nodes.start)
    for resource, amount in enumerate(demand.amounts.vector):
        if amount:
            lacking += np.maximum(1 - room[resource, nodes] / float(amount), 0)
    if demand.amounts.vector[GPU] or demand.amounts.card_memory:
        usable = filters.usable_cards(cluster, demand, nodes, card_room).sum(0)
        lacking += np.maximum(1 - usable / demand.amounts.cards, 0)
    return lacking


def nearest(cluster: Cluster, demand: Demand, now: float, own: int | None) -> int | None:
    """The node to wait for: of those that no earlier request waits for, the closest to having room."""
    nodes, (room, card_room) = slice(0, len(cluster.names)), cluster.room(demand)
    when_empty = cluster.capacity, cluster.card_capacity
    if not demand.attaches:
        when_empty = cluster.capacity - cluster.unmanaged, cluster.card_capacity - cluster.card_unmanaged
    possible = filters.passing(
        filters.suits(cluster, demand, nodes),
        filters.is_open(cluster, nodes, now),
        filters.has_room(cluster, demand, nodes, *when_empty),
    )
    rank = cluster.held_rank[nodes]
    unclaimed = ~filters.is_claimed(cluster, demand, nodes) & (
        rank != demand.rank
    )  # equals take nothing from each other
    room = room + cluster.evictable * (cluster.lowest_evictable < demand.priority)
    lacking = shortfall(cluster, demand, nodes, room, card_room) + LAST_RESORT * cluster.at_risk[nodes]
    if own is not None:
        unclaimed[own] = True
        lacking[own] -= 1e-9
    possible &= unclaimed
    return int(np.where(possible, lacking, np.inf).argmin()) if possible.any() else None
