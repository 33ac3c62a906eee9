"""Reads a confined helper's reports. It runs as the tenant, so nothing in them is taken on trust."""

import json
from typing import Any

from qosagent.signals.samples import LEAST_S, MOST_S, MOST_WORK, Report, bucket

MAX_LINE_BYTES = 256 << 10  # a report with every bucket in use takes half of it
MAX_POINTS = 1000  # edges, or quantiles
MAX_PROBLEM_CHARACTERS = 500

_BUCKETS = range(bucket(LEAST_S), bucket(MOST_S) + 1)


def _number(value: object, least: float = 0.0, most: float = MOST_WORK) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:  # NaN fails too
        raise ValueError
    return float(value)


def _report(plain: Any) -> Report:
    counts = {int(index): _number(count) for index, count in plain["counts"].items()}
    quantiles = {_number(float(part), most=1): _number(seconds) for part, seconds in plain["quantiles"].items()}
    edges = [_number(edge, least=-MOST_WORK) for edge in plain["edges"]]
    if any(index not in _BUCKETS for index in counts) or max(len(quantiles), len(edges)) > MAX_POINTS:
        raise ValueError
    problem = plain["problem"]
    if problem is not None:
        if not isinstance(problem, str):
            raise ValueError
        problem = "".join(c if c.isprintable() else "?" for c in problem[:MAX_PROBLEM_CHARACTERS])
    return Report(counts, None if plain["work"] is None else _number(plain["work"]), quantiles, edges, problem)


def parse(line: bytes) -> tuple[str, Report]:
    """The key and the report. Raises ValueError, and nothing else, if it does not even have a key."""
    try:
        key, plain = json.loads(line)
    except (TypeError, RecursionError):
        raise ValueError from None
    if not isinstance(key, str):
        raise ValueError
    try:
        return key, _report(plain)
    except (ValueError, TypeError, KeyError, AttributeError):
        return key, Report(problem=f"the signal has values out of range, or over {MAX_POINTS} buckets; check them")
