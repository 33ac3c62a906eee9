"""Shares out one resource: floors, then needs by priority, then the rest by weight, then what is left over."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum


class Tier(IntEnum):
    """The order in which workloads get what is left once floors and needs are served."""

    ORDINARY = 0
    BEST_EFFORT = 1
    TARGET = 2


@dataclass(frozen=True, slots=True)
class Claim:
    limit: float  # the most that it can use and may use; a floor or need above this is lent to others
    floor: float = 0.0
    need: float = 0.0
    margin: float = 0.0  # beyond its need; served only once every need is
    priority: int = 0
    weight: float = 1.0
    tier: Tier = Tier.ORDINARY
    tenant: str = ""


@dataclass(frozen=True, slots=True)
class Amount:
    guaranteed: float  # for its floor, its need and its margin
    total: float


@dataclass(frozen=True, slots=True)
class Pool:
    """Some claims that can together have at most `capacity`, such as those pinned to the same core."""

    capacity: float
    members: Collection[str]


def fill(supply: float, rooms: Mapping[str, float], weights: Mapping[str, float]) -> dict[str, float]:
    """Divides `supply` by weight. What does not fit in one's room goes to the others."""
    given = {}
    order = sorted(rooms, key=lambda name: rooms[name] / weights[name])
    weight_left = math.fsum(weights[name] for name in order)
    for name in order:
        given[name] = max(0.0, min(rooms[name], supply * weights[name] / max(weight_left, weights[name])))
        supply -= given[name]
        weight_left -= weights[name]
    return given


def _fill_by_tenant(
    supply: float, rooms: Mapping[str, float], claims: Mapping[str, Claim], tenants: Mapping[str, float]
) -> dict[str, float]:
    groups: dict[str, dict[str, float]] = defaultdict(dict)
    for name, room in rooms.items():
        groups[claims[name].tenant][name] = room
    supplies = fill(supply, {t: sum(g.values()) for t, g in groups.items()}, {t: tenants.get(t, 1.0) for t in groups})
    given: dict[str, float] = {}
    for tenant, group in groups.items():
        given |= fill(supplies[tenant], group, {name: claims[name].weight for name in group})
    return given


def share(capacity: float, claims: Mapping[str, Claim], tenants: Mapping[str, float] = {}) -> dict[str, Amount]:
    amounts = dict.fromkeys(claims, 0.0)

    def hand_out(given: Mapping[str, float]) -> None:
        nonlocal capacity
        for name, amount in given.items():
            amounts[name] += amount
            capacity -= amount

    def in_proportion(wants: Mapping[str, float]) -> None:
        wanted = sum(wants.values())
        part = min(1.0, max(capacity, 0.0) / wanted) if wanted else 0.0
        hand_out({name: want * part for name, want in wants.items()})

    in_proportion({name: min(claim.floor, claim.limit) for name, claim in claims.items()})

    needs: dict[int, dict[str, float]] = defaultdict(dict)
    for name, claim in claims.items():
        needs[claim.priority][name] = max(0.0, min(claim.need, claim.limit) - amounts[name])
    for priority in sorted(needs, reverse=True):
        in_proportion(needs[priority])
    in_proportion({name: min(claim.margin, max(0.0, claim.limit - amounts[name])) for name, claim in claims.items()})
    guaranteed = dict(amounts)

    for tier in Tier:
        rooms = {name: claim.limit - amounts[name] for name, claim in claims.items() if claim.tier == tier}
        hand_out(_fill_by_tenant(capacity, rooms, claims, tenants))
    return {name: Amount(guaranteed[name], amounts[name]) for name in claims}


def share_pools(
    pools: Sequence[Pool], claims: Mapping[str, Claim], tenants: Mapping[str, float] = {}
) -> dict[str, Amount]:
    """Shares within every pool at once; each claim must be in one at least.

    What a claim gets in a small pool is its limit in the larger ones. That wastes nothing when pools nest,
    and never overfills one when they only overlap.
    """
    limited = dict(claims)
    amounts: dict[str, Amount] = {}
    for pool in sorted(pools, key=lambda pool: (len(pool.members), pool.capacity)):
        shared = share(pool.capacity, {name: limited[name] for name in pool.members}, tenants)
        amounts |= shared
        for name, amount in shared.items():
            limited[name] = replace(limited[name], limit=amount.total)
    return amounts
