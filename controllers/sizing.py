"""What a workload needs for its target, from what it has been measured to use. Admission books this.

Control asks what is needed in this tick. This asks what should be kept for it, so it rises fast and falls slowly.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from controllers.numbers import clamp, smooth

MARGIN = 1.06  # a little over what the adaptive policy aims at in steady running
SPAN_S, SPANS = 0.75, 4  # use is summed in spans that end at a report, and judged over the last few
KNOWN_AFTER_S = 2.0
START_UP_S = 1.0  # is left out where no report says that the work has begun
SILENCE_S, SILENCE_GAPS = 1.0, 4  # after so long without a report, and so many of its usual gaps, it begins again
FADE_BOUNDS_S = (2.0, 300.0)  # a need fades over the time that it has been known, so a costly warm-up is soon gone
MOST_HEAD_ROOM, PROBED_HEAD_ROOM, STALL_HEAD_ROOM, NET_HEAD_ROOM = 3.0, 1.0, 1.0, 0.4  # times its use, for queueing
_CPU, _NET = 0, 1  # in Amounts
IDLE_BELOW = 0.25  # of its need: the less it uses, the slower the need fades


class Amounts(NamedTuple):
    cpu: float = 0.0  # cores
    net: float = 0.0  # bits a second
    gpu: float = 0.0  # of each of its cards


@dataclass(frozen=True, slots=True)
class Target:
    rate: float = 0.0  # units of work a second
    urgency: float = 0.0  # see `urgency`
    stall: bool = False
    is_probed: bool = False  # so only the probe's own requests are counted, and each seems to cost much


class Span(NamedTuple):
    """The amounts are multiplied by seconds."""

    seconds: float = 0.0
    work: float = 0.0
    cpu: float = 0.0
    net: float = 0.0
    gpu: float = 0.0


class Sizing(NamedTuple):
    need: Amounts | None = None
    spans: tuple[Span, ...] = ()
    reported: Span = Span()  # from the end of the last span to the last report
    pending: Span = Span()  # since then
    gap_s: float | None = None  # between the last two reports; None until the work has begun
    known_s: float = 0.0

    def restarted(self) -> "Sizing":
        """For a new run of the same program, whose start-up is to be left out too."""
        return Sizing(self.need, self.spans, known_s=self.known_s)


def urgency(fraction: float, latency_s: float) -> float:
    """How fast the chance of a wait must fall with its length, for that fraction of requests to be so quick."""
    return -math.log(1 - fraction) / latency_s


def _sum(*spans: Span) -> Span:
    return Span(*map(sum, zip(*spans, strict=True)))


def _measured(target: Target, span: Span) -> Amounts:
    """Those with a latency target go first, so they queue only behind each other.

    By Kingman's bound, their use U is safe while U × (1 + cost × urgency × (1 + v) ÷ 2) is within the whole, where v is
    the squared variation of the cost, taken as 1. That is linear in U, so their needs can be added up.
    """
    needs = []
    for resource, spent in enumerate(span[2:]):
        used, cost = spent / span.seconds, spent / span.work if span.work else 0.0
        head_room = min(cost * target.urgency, PROBED_HEAD_ROOM if target.is_probed else MOST_HEAD_ROOM)
        if resource == _NET:  # whose cost is in bits, and whose speed is not known here
            head_room = NET_HEAD_ROOM
        elif resource == _CPU and target.stall:
            head_room = max(head_room, STALL_HEAD_ROOM)
        waits = target.urgency or target.stall
        needs.append(MARGIN * max(cost * target.rate, used * (1 + head_room) if waits else 0.0))
    return Amounts(*needs)


def _held(need: float, measured: float, seconds: float, horizon_s: float) -> float:
    if measured >= need:
        return measured
    return smooth(need, measured, seconds * min(1.0, measured / need / IDLE_BELOW) ** 2, horizon_s)


def step(state: Sizing, target: Target, seconds: float, work: float, used: Amounts) -> Sizing:
    """Takes in the last `seconds`. The cost of a unit is the same whether it runs flat out or is starved."""
    need, spans, reported, pending, gap_s, known_s = state
    pending = _sum(pending, Span(seconds, work, used.cpu * seconds, used.net * seconds, used.gpu * seconds))
    is_signalled = bool(target.rate or target.urgency)
    if not (work if is_signalled else gap_s is not None or pending.seconds >= START_UP_S):
        return Sizing(need, spans, reported, pending, gap_s, known_s)

    # Requests come at random, and the time between them is part of the load. Work at a rate stops only to start anew.
    patience_s = max(SILENCE_S, SILENCE_GAPS * max(gap_s or 0.0, 1 / target.rate)) if target.rate else math.inf
    if gap_s is None or pending.seconds > patience_s:
        return Sizing(need, spans, gap_s=0.0 if gap_s is None else min(pending.seconds, patience_s), known_s=known_s)
    reported, gap_s = _sum(reported, pending), pending.seconds
    if reported.seconds < SPAN_S:
        return Sizing(need, spans, reported, Span(), gap_s, known_s)

    spans = (*spans[1 - SPANS :], reported)
    recent = _sum(*spans)
    if recent.seconds >= KNOWN_AFTER_S:
        measured, lasted_s = _measured(target, recent), min(reported.seconds, SPANS * SPAN_S)
        horizon_s, known_s = clamp(known_s, *FADE_BOUNDS_S), known_s + lasted_s
        need = Amounts(*(_held(*pair, lasted_s, horizon_s) for pair in zip(need or measured, measured, strict=True)))
    return Sizing(need, spans, gap_s=gap_s, known_s=known_s)
