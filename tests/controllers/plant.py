"""A simulated core, as a fluid: weights divide it down the cgroup tree, and quotas cap what each may take."""

import math
import random
from collections import defaultdict
from dataclasses import dataclass, field

from controllers.cpu.plan import decide
from controllers.cpu.values import DEFAULT_WEIGHT, Goal, Observation, Snapshot

TICK_S = 0.1


def at(value, now):
    return value(now) if callable(value) else value


@dataclass
class Tenant:
    """A hog, unless it has a `cost` (a frame job) or a `load` (a service)."""

    path: str
    goal: dict | None = field(default_factory=dict)  # None for one that is not managed
    demand: object = 1.0  # cores, or a function of time, like `cost`, `load` and `reporting`
    cost: object = None  # CPU seconds for a frame
    load: object = None  # cores' worth of requests
    floor_strain: object = 0.4  # latency over target, with the core to itself
    delay_ticks: object = 0
    report_every: int = 1
    reporting: object = True
    backlog_s: float = 0.0
    progress: float = 0.0
    used: list = field(default_factory=list)
    frames: list = field(default_factory=list)
    strains: list = field(default_factory=list)
    grants: list = field(default_factory=list)

    def mean(self, series, start_s, end_s):
        values = getattr(self, series)[round(start_s / TICK_S) : round(end_s / TICK_S)]
        return sum(values) / len(values)

    def fps(self, start_s, end_s):
        return round(self.mean("frames", start_s, end_s) / TICK_S, 6)


def divide(capacity, parent, wants, weights):
    """By bisection on the fair level, so that it shares no code with the allocator under test."""
    if parent in wants:
        return {parent: min(capacity, wants[parent])}
    children = defaultdict(float)
    for path, want in wants.items():
        if path.startswith(parent + "/"):
            children[parent + "/" + path[len(parent) + 1 :].partition("/")[0]] += want
    low, high = 0.0, 10.0
    for _ in range(40):
        level = (low + high) / 2
        taken = sum(min(want, level * weights.get(child, DEFAULT_WEIGHT)) for child, want in children.items())
        low, high = (level, high) if taken < capacity else (low, level)
    given = {}
    for child, want in children.items():
        given |= divide(min(want, low * weights.get(child, DEFAULT_WEIGHT)), child, wants, weights)
    return given


def simulate(seconds, *tenants, noise=0.0, seed=1, limits=None):
    chance = random.Random(seed)
    goals = {t.path: Goal(t.path, frozenset({0}), **t.goal) for t in tenants if t.goal is not None}
    weights, quotas, memories, mail = {}, {}, {}, defaultdict(float)
    for tick in range(round(seconds / TICK_S)):
        now, demands = tick * TICK_S, {}
        for t in tenants:
            if t.load is not None:
                t.backlog_s += max(0.0, at(t.load, now) * chance.gauss(1, noise)) * TICK_S
            demands[t.path] = min(1.0, t.backlog_s / TICK_S if t.load is not None else at(t.demand, now))
        wants = {path: min(demand, quotas.get(path, 1.0)) for path, demand in demands.items()}
        given, seen = divide(1.0, "", wants, weights), {}
        for t in tenants:
            used, work, strain = given[t.path], 0, None
            # While it is runnable it goes at the speed that it would have if it never slept.
            speed = divide(1.0, "", wants | {t.path: 1.0}, weights)[t.path]
            if t.load is not None:
                others = {p: min(1.0, quotas.get(p, 1.0)) if w > 0.9 * given[p] > 0 else w for p, w in wants.items()}
                speed = min(divide(1.0, "", others | {t.path: 1.0}, weights)[t.path], quotas.get(t.path, 1.0))
                t.backlog_s = max(0.0, t.backlog_s - used * TICK_S)
                strain = at(t.floor_strain, now) / speed + t.backlog_s / 0.02
                t.strains.append(strain)
                strain = t.strains[max(0, tick - at(t.delay_ticks, now))]
            if t.cost is not None:
                t.progress += used * TICK_S / (at(t.cost, now) * max(0.2, chance.gauss(1, noise)))
                t.frames.append(math.floor(t.progress))
                t.progress %= 1
                due = tick + at(t.delay_ticks, now)
                mail[t.path, due + -due % t.report_every] += t.frames[-1]
                work = mail.pop((t.path, tick), 0)
            if not at(t.reporting, now):
                work, strain = 0, None
            t.used.append(used)
            if t.goal is not None and demands[t.path] > 0:
                wanted = 1.0 if demands[t.path] >= 1 else min(1.0, used / max(speed, 1e-9))
                cap = t.goal.get("cap", math.inf)
                seen[t.path] = Observation(TICK_S, used, wanted, work, strain, used >= 0.999 * cap)
        plan, memories = decide(Snapshot(goals, seen, limits=limits or {}), memories)
        weights = {path: weight if weight < 1 else round(weight) for path, (weight, _) in plan.weights.items()}
        quotas = {n: min(goals[n].cap, goals[n].fixed or 1.0, grant.fence or 1.0) for n, grant in plan.grants.items()}
        for t in tenants:
            t.grants.append(plan.grants.get(t.path))
