"""Why a request fits nowhere: a count of nodes for each cause, and the nearest miss."""

from collections.abc import Callable, Iterator

import numpy as np

from master.placement import filters
from master.placement.cluster import CARD_MEMORY, SHARE, Cluster, Mask
from master.placement.values import CPU, SLOTS, WHOLE, Amounts, Booking, Demand, Reason
from qosagent.model.quantities import in_binary_units, show_bits_per_s


def _cores(thousandths: float) -> str:
    return f"{thousandths / WHOLE:g} core{'' if thousandths == WHOLE else 's'}"


def _size(size: float) -> str:
    count, unit = in_binary_units(size)
    return f"{count:.4g}{unit or ' bytes'}"  # finer than in a table, since a near miss must not read as enough


SHOW: dict[str, Callable[[float], str]] = {
    "cpu": _cores,
    "memory": _size,
    "disk": _size,
    "gpu_memory": _size,
    "net": show_bits_per_s,
    "workloads": lambda count: f"{count:g} workload{'' if count == 1 else 's'}",
    "gpu": lambda thousandths: f"{thousandths / WHOLE:g} card{'' if thousandths == WHOLE else 's'}",
}
_OF = {"memory": " of memory", "disk": " of disk", "net": " of bandwidth"}
_STATES = {
    "launch": "launches are not allowed on {}; set master.allow_launch in a node's agent.yaml",
    "pool": "no device is lent by {}; set gpu.serve in a node's agent.yaml, and see qosctl doctor there",
    "refused": "it was refused by {}",
    "silent": "nothing was heard lately from {}",
    "cordoned": "no work is placed on {}, which an administrator has cordoned",
    "at-risk": "SLAs are already at risk on {}",
    "held": "the room on {} is held for a workload that is earlier in the queue",
    "workloads": "no more workloads are allowed on {}",
}


def _shortage(cluster: Cluster, demand: Demand, cause: str, out: Mask) -> str:
    resource, show = filters.CAUSES.index(cause), SHOW[cause]
    free = cluster.room(demand)[0][resource, : len(out)]
    node = int(np.where(out, free, -np.inf).argmax())
    most, needs = max(free[node], 0), f"needs {show(demand.amounts.vector[resource])}{_OF.get(cause, '')}"
    if not cluster.capacity[resource, : len(out)][out].any():
        return f"{needs}; no such capacity is offered by {_some(cluster, out)}"
    message = (
        f"{needs}; most free is {f'{most / WHOLE:g}' if resource == CPU else show(most)}, on {cluster.names[node]}"
    )
    if (unmanaged := cluster.unmanaged[resource, node]) and not demand.attaches:
        message += f", where other work takes {show(unmanaged)}"
    return message


def _cards(cluster: Cluster, demand: Demand, out: Mask) -> str:
    amounts, nodes, card_room = demand.amounts, slice(0, len(out)), cluster.room(demand)[1]
    each = [f"{amounts.share / 10:g}%"] * bool(amounts.share) + [_size(amounts.card_memory)] * bool(amounts.card_memory)
    needs = f"needs {' and '.join(each)} of " if each else "needs "
    needs += "a card" if amounts.cards == 1 else f"{'each of ' * bool(each)}{amounts.cards} cards"
    needs += f" of model {' or '.join(demand.models)}" if demand.models else ""
    suited = cluster.suited(demand.models)[:, nodes] & out
    if not suited.any():
        return f"{needs}; there is no such healthy card on {_some(cluster, out)}"
    usable = (filters.usable_cards(cluster, demand, nodes, card_room) & out).sum(0)
    if usable.any():
        return f"{needs}; the most cards with that free is {usable.max()}, on {cluster.names[usable.argmax()]}"
    free = np.maximum(card_room[..., nodes], 0)
    fractions = [free[kind] / amount for kind, amount in enumerate((amounts.share, amounts.card_memory)) if amount]
    card, node = divmod(int(np.where(suited, np.min(fractions, 0), -1).argmax()), len(out))
    memory = free[CARD_MEMORY, card, node]
    most = f"{free[SHARE, card, node] / 10:g}%" + (f" and {_size(memory)}" if np.isfinite(memory) else "")
    return f"{needs}; most free is {most}, on card {card} of {cluster.names[node]}"


def _some(cluster: Cluster, out: Mask) -> str:
    others = int(out.sum()) - 1
    return cluster.names[out.argmax()] + (f" and {others} more" if others else "")


def _message(cluster: Cluster, demand: Demand, cause: str, out: Mask) -> str:
    if cause == "selector":
        labels = ", ".join(f"{label}={value}" for label, value in demand.selector)
        return f"needs the labels {labels}, which are not on {_some(cluster, out)}"
    if cause in _STATES:
        return _STATES[cause].format(_some(cluster, out))
    return _cards(cluster, demand, out) if cause == "gpu" else _shortage(cluster, demand, cause, out)


def ruled_out(cluster: Cluster, demand: Demand, now: float, left: Mask) -> Iterator[tuple[str, Mask, str]]:
    """Each cause, the nodes among `left` that it is the first to rule out, and a message about those."""
    for cause, passes in filters.every(cluster, demand, slice(0, len(left)), now):
        if (out := left & ~passes).any():
            yield cause, out, _message(cluster, demand, cause, out)
            left = left & passes


def reasons(cluster: Cluster, demand: Demand, now: float) -> list[Reason]:
    left = cluster.present[: len(cluster.names)]
    if not left.any():
        return [Reason("no-nodes", 0, "no node has joined; give an agent this master's address and a token")]
    found = [Reason(cause, int(out.sum()), message) for cause, out, message in ruled_out(cluster, demand, now, left)]
    if any(r.cause in (*filters.CAUSES, "gpu") for r in found) and not filters.could_ever_hold(cluster, demand).any():
        found.append(Reason("too-large", 0, "it is larger than any node that suits it, even an empty one"))
    return found


def growth_reasons(cluster: Cluster, node: int, old: Booking, more: Amounts) -> list[Reason]:
    """Why a booking cannot have `more` where it is, if it cannot. What it is already counted for is its own."""
    name, own, found = cluster.names[node], old.counted.beyond(old.reserved), []
    for resource, cause in enumerate(filters.CAUSES[:SLOTS]):
        if more.vector[resource] > (free := max(cluster.free[resource, node] + own.vector[resource], 0)):
            needs = f"needs {SHOW[cause](more.vector[resource])}{_OF.get(cause, '')} more"
            found.append(Reason(cause, 1, f"{needs}; {SHOW[cause](free)} is free on {name}"))
    for card in cluster.existing(node, old.cards):
        share, memory = np.maximum(cluster.card_free[:, card, node] + (own.share, 0), 0).tolist()
        where = f"is free on card {card} of {name}"
        if more.share > share:
            found.append(Reason("gpu", 1, f"needs {more.share / 10:g}% more; {share / 10:g}% {where}"))
        if more.card_memory > memory:
            found.append(Reason("gpu", 1, f"needs {_size(more.card_memory)} more; {_size(memory)} {where}"))
    return found


def closed(cause: str, name: str) -> list[Reason]:
    return [Reason(cause, 1, _STATES[cause].format(name))]
