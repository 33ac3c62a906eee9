"""A node's report, in placement's terms."""

import math
from functools import lru_cache

import orjson

from master.placement.values import WHOLE, Card, Load, Shape
from master.store.rows import dump
from qosagent.model.cluster import Report, Use


def shape_of(report: Report) -> Shape:
    capacity = report.capacity
    return Shape(
        round(capacity.cpu * WHOLE),
        capacity.memory,
        capacity.disk or 0,
        capacity.net or 0,
        math.inf if capacity.workloads is None else capacity.workloads,
        tuple(Card(card.model, card.memory or math.inf, card.healthy) for card in capacity.gpus),
        tuple(sorted(report.labels.items())),
        report.allow_launch,
        report.serve,
    )


def offer_of(report: Report) -> str:
    """The part that seldom changes, as it is stored."""
    offer = {"capacity": report.capacity.canonical(), "labels": report.labels, "allow_launch": report.allow_launch}
    return dump(offer | ({"serve": report.serve} if report.serve else {}))


@lru_cache(maxsize=256)  # alike nodes then share their objects
def read_offer(offer: str) -> tuple[str, Shape]:
    return offer, shape_of(Report.model_validate(orjson.loads(offer)))


def load_of(use: Use) -> Load:
    cards = tuple((round(card.share * WHOLE), card.memory) for card in use.gpus)
    vector = round(use.cpu * WHOLE), use.memory, use.disk, use.net, use.workloads, sum(share for share, _ in cards)
    return Load(vector, cards)
