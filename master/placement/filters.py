"""What rules a node out. Each filter gives its cause, and a mask of the nodes that pass."""

from collections.abc import Iterator
from functools import reduce
from itertools import chain

import numpy as np

from master.placement.cluster import CARD_MEMORY, SHARE, Cluster, Floats, Mask
from master.placement.values import GPU, Demand

CAUSES = ("cpu", "memory", "disk", "net", "workloads")  # by resource
Filters = Iterator[tuple[str, Mask]]


def suits(cluster: Cluster, demand: Demand, nodes: slice) -> Filters:
    """What waiting does not change."""
    if demand.selector:
        yield "selector", cluster.labelled(demand.selector)[nodes]
    if demand.launches:
        yield "launch", cluster.launches[nodes]
    if demand.borrows:
        yield "pool", cluster.lends[nodes]
    if demand.avoid:
        yield "refused", ~np.isin(np.arange(nodes.start, nodes.stop), demand.avoid)


def is_open(cluster: Cluster, nodes: slice, now: float) -> Filters:
    yield "silent", cluster.ready_until[nodes] > now
    yield "cordoned", ~cluster.cordoned[nodes]


def is_safe(cluster: Cluster, demand: Demand, nodes: slice) -> Filters:
    if not demand.best_effort:
        yield "at-risk", ~cluster.at_risk[nodes]


def usable_cards(cluster: Cluster, demand: Demand, nodes: slice | int, card_room: Floats) -> Mask:
    usable = cluster.suited(demand.models)[:, nodes]
    if demand.amounts.share:
        usable = usable & (card_room[SHARE, :, nodes] >= demand.amounts.share)
    if demand.amounts.card_memory:
        usable = usable & (card_room[CARD_MEMORY, :, nodes] >= demand.amounts.card_memory)
    return usable


def has_room(cluster: Cluster, demand: Demand, nodes: slice, room: Floats, card_room: Floats) -> Filters:
    """A node that is short of something still takes work that asks for none of it."""
    if cards := demand.amounts.cards:
        usable = usable_cards(cluster, demand, nodes, card_room)
        yield "gpu", np.logical_or.reduce(usable) if cards == 1 else usable.sum(0, np.int16) >= cards
    for resource, amount in enumerate(demand.amounts.vector[:GPU]):
        if amount:
            yield CAUSES[resource], room[resource, nodes] >= float(amount)


def is_claimed(cluster: Cluster, demand: Demand, nodes: slice) -> Mask:
    """Held by one that goes before it. Whoever could preempt the other goes first, and otherwise the earlier one."""
    rank, priority = cluster.held_rank[nodes], cluster.held_priority[nodes]
    claimed = (rank < demand.rank) & ~(cluster.held_evictable[nodes] & (priority < demand.priority))
    return claimed | (np.isfinite(rank) & (priority > demand.priority)) if demand.evictable else claimed


def is_its_turn(cluster: Cluster, demand: Demand, nodes: slice) -> Filters:
    """It may not take what an earlier request waits for, unless that one could preempt it."""
    if not cluster.holds:
        return
    earlier = is_claimed(cluster, demand, nodes)
    if demand.evictable:
        earlier &= cluster.held_priority[nodes] <= demand.priority
    held, free = cluster.held[:, nodes], cluster.room(demand)[0][:, nodes]
    clash = (held[GPU] > 0) & bool(demand.amounts.cards)
    for resource, amount in enumerate(demand.amounts.vector[:GPU]):
        if amount:
            clash |= (held[resource] > 0) & (free[resource] - held[resource] < float(amount))
    yield "held", ~(earlier & clash)


def every(cluster: Cluster, demand: Demand, nodes: slice, now: float) -> Filters:
    return chain(
        suits(cluster, demand, nodes),
        is_open(cluster, nodes, now),
        has_room(cluster, demand, nodes, *cluster.room(demand)),
        is_safe(cluster, demand, nodes),
        is_its_turn(cluster, demand, nodes),
    )


def passing(*filters: Filters) -> Mask:
    return reduce(np.logical_and, (mask for _, mask in chain(*filters)))


def could_ever_hold(cluster: Cluster, demand: Demand) -> Mask:
    """If it were empty, and heard from."""
    nodes = slice(0, len(cluster.names))
    room = has_room(cluster, demand, nodes, cluster.capacity, cluster.card_capacity)
    return cluster.present[nodes] & passing(suits(cluster, demand, nodes), room)
