"""How much to reserve for a workload: its floors, or what its target is known to need if that is more."""

import math
from functools import lru_cache

import orjson

from master.admission import profiles
from master.admission.books import Books
from master.placement.values import WHOLE, Amounts
from qosagent.model.cluster import MAX_AMOUNT, Need
from qosagent.model.workload import Workload

TRIAL_CORES = 0.5  # for a target that nothing is known about, until its node has measured it


@lru_cache(maxsize=256)
def parsed(spec: str) -> Workload:
    """Without its signal, which does not bear on its size, and whose pattern can be slow to check."""
    return Workload.model_validate(orjson.loads(spec) | {"signal": None})


def _thousandths(amount: float | None) -> int:
    return math.ceil(round((amount or 0) * WHOLE, 6))


def needed(workload: Workload, need: Need) -> Amounts:
    """No more than the document's maximums."""
    cpu, net = min(need.cpu, workload.cpu.max or math.inf), min(need.net, workload.net.max or MAX_AMOUNT)
    share = min(need.gpu, workload.gpu.max or 1.0) if workload.gpu else 0.0
    return Amounts(_thousandths(cpu), net=net, share=_thousandths(share))


def floors(workload: Workload) -> Amounts:
    gpu = workload.gpu
    on_cards = (gpu.count, _thousandths(gpu.min), gpu.memory or 0) if gpu else ()
    return Amounts(
        _thousandths(workload.cpu.min), workload.memory or 0, workload.disk or 0, workload.net.min or 0, *on_cards
    )


def within(workload: Workload, need: Need) -> Amounts:
    return Amounts(*map(max, floors(workload), needed(workload, need)))


def size(books: Books, workload: Workload) -> tuple[Amounts, str]:
    """For one that has not been measured yet, with a note if that is not simply its floors."""
    if workload.sla.has_target:
        if workload.profile and (need := profiles.estimate(books, workload)):
            return within(workload, need), f"it is sized from the profile {workload.profile}"
        if (workload.run or workload.attach) and not workload.cpu.min:
            note = "it counts as a guess until it has been measured; cpu.min or a known profile would size it"
            return within(workload, Need(cpu=TRIAL_CORES)), note
    return floors(workload), ""
