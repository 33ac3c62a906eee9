"""Puts a node's report together, and says when there is something new to tell."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import islice, starmap

from controllers.cpu.values import Why
from qosagent.model.cluster import (
    MAX_AMOUNT,
    MAX_FIGURE,
    MAX_REPORT_BYTES,
    Insight,
    Need,
    Phase,
    ProfileSample,
    Progress,
    Report,
    Wishes,
)
from qosagent.model.wire import Json, State
from qosagent.state.store import MASTER, Record
from qosagent.uplink import room
from qosagent.uplink.explainer import Explainer
from qosagent.uplink.node import Node, Watched
from qosagent.uplink.risk import Risk
from qosagent.uplink.sampler import CPU, Sampler
from qosagent.uplink.squeeze import squeezed
from qosagent.uplink.tally import Tally

PROGRESS_BYTES = MAX_REPORT_BYTES - (2 << 20)  # the rest of a report cannot fill what this leaves
MAX_PROFILES, MAX_AT_RISK, MAX_SENTENCE = 1000, 5000, 2000
MATERIAL = 0.05  # of a need; a smaller change waits for the next heartbeat, as does one below these:
_NEGLIGIBLE = {"cpu_cores": 0.005, "net_bits_per_second": 1e5, "gpu_share": 0.005}
MATERIAL_LOAD = 0.1  # of the node's CPUs, in unmanaged use

Gist = tuple[Record, State | None, Json | None]


def _need(status: Json) -> Need | None:
    if not (need := status.get("need")):
        return None
    return Need(cpu=need["cpu_cores"], net=min(need["net_bits_per_second"], MAX_AMOUNT), gpu=need["gpu_share"])


def _has_moved(old: Json | None, new: Json | None) -> bool:
    if not (old and new):
        return old != new
    return any(abs(new[key] - old[key]) > max(MATERIAL * old[key], least) for key, least in _NEGLIGIBLE.items())


def _current(workloads: Mapping[str, Watched], progress: Sequence[Progress]) -> dict[str, Watched]:
    """Without the master's superseded work, whose name may be another tenant's by now."""
    current = {name: watched for name, watched in workloads.items() if watched.record.origin != MASTER}
    for one in progress:
        if one.phase in (Phase.STARTING, Phase.RUNNING) and (watched := workloads.get(one.name)):
            folder = watched.record.workdir
            if folder.endswith(f"@{one.generation}") if folder else one.phase is Phase.RUNNING:
                current[one.name] = watched
    return {name: watched for name, watched in current.items() if watched.status}


def _with_sla(progress: Progress, watched: Watched | None, tally: Tally | None) -> Progress:
    if not (watched and watched.record.origin == MASTER):
        return progress
    status = watched.status
    figures = {key: value for key, value in status["observed"].items() if not isinstance(value, dict)}
    observed = {key: value and round(min(max(value, 0), MAX_FIGURE), 6) for key, value in figures.items()}
    reason = status["reason"].encode(errors="replace").decode()[:MAX_SENTENCE]
    told = {"sla": status["state"], "reason": reason, "observed": observed, "need": _need(status)}
    return progress.model_copy(update=told | {"figures": tally.figures(watched) if tally else {}})


def _profile(watched: Watched) -> ProfileSample | None:
    """The master learns the needs of its own workloads from their progress."""
    record, status = watched.record, watched.status
    workload = record.workload
    need = _need(status) if record.origin != MASTER and status.get("decision") is not Why.IMPOSSIBLE else None
    if not (workload.profile and (need or record.model)):
        return None
    model = asdict(record.model) if record.model else None
    rate = workload.sla.rate and min(workload.sla.rate, MAX_FIGURE)
    return ProfileSample(profile=workload.profile, tenant=workload.tenant, rate=rate, need=need, model=model)


def _plain(section: Progress | Report) -> Json:
    return section.model_dump(mode="json", exclude_defaults=True)


class Reporter:
    def __init__(self, node: Node, announce: Callable[[], None]) -> None:
        """`announce` is called, on another thread, when an explanation is ready."""
        self.wishes: Wishes | None = None  # the master's, if it has any
        self._explainer = Explainer(node, announce)
        self.is_behind = False  # some output did not fit in the last report
        self._node = node
        self._sampler = Sampler(node)
        self._tally, self._turn = Tally(), -1
        self._violated: set[str] = set()  # as of the last sample
        self._busy: dict[int, float] = {}
        self._risk = Risk()
        self._told: dict[str, Gist] = {}
        self._told_of_node: object = None
        self._told_stray = 0.0
        self._listed: dict[str, Progress] = {}  # at the last report, as are:
        self._squeezes: object = None
        self._told_at = -math.inf
        self._first = 0  # of the assignments, so that each has its turn when not all fit

    def _of_node(self) -> object:
        cards = [(device["id"], bool(device["problem"])) for device in self._node.devices()]
        links = [(link["capacity_bits_per_second"], bool(link["problem"])) for link in self._node.interfaces()]
        return self._risk.names, self._node.config(), self._node.cpus(), cards, links, self._node.serve()

    def _gists(self) -> Iterator[tuple[str, Gist]]:
        for name, watched in self._node.workloads().items():
            status = watched.status
            yield name, (watched.record, status.get("state"), status.get("need"))

    def _is_news(self, name: str, gist: Gist) -> bool:
        told, (record, state, need) = self._told.get(name), gist
        return told is None or record is not told[0] or state is not told[1] or _has_moved(told[2], need)

    def _has_news(self) -> bool:
        return any(starmap(self._is_news, self._gists())) or len(self._node.workloads()) != len(self._told)

    def look(self) -> bool:
        """Takes a sample, and returns whether the master should hear of it before the next heartbeat."""
        workloads = self._node.workloads()
        reading = self._sampler.sample()
        self._busy = reading.busy
        if self.wishes:
            self._tally.add(reading, workloads.values())
        self._risk.update({name: watched.status for name, watched in workloads.items()}, time.monotonic())
        if self._of_node() != self._told_of_node or self._has_news():
            return True
        return abs(self._sampler.load(CPU).stray - self._told_stray) > MATERIAL_LOAD * len(self._node.cpus())

    def _due_tally(self, wishes: Wishes, current: Mapping[str, Watched]) -> Tally | None:
        """One in each of the master's steps, and one more for a violation, which may be over by the next."""
        turn = int(time.monotonic() // wishes.sample_seconds)
        violated = {n for n, w in current.items() if w.record.origin == MASTER and w.status["state"] is State.VIOLATED}
        is_due = turn != self._turn or wishes.sample_seconds <= wishes.report_seconds or violated - self._violated
        if not (is_due and self._tally.seconds):
            return None
        due, self._tally, self._turn, self._violated = self._tally, Tally(), turn, violated
        return due

    def _insight(self, current: Mapping[str, Watched], tally: Tally | None) -> Insight:
        return Insight(
            sample=tally.sample(self._node, current) if tally else None,
            squeezed=squeezed(current, self._busy, self._node.interfaces()),
            explanations=self._explainer.take(current),
        )

    def _may_be_brief(self, insight: Insight | None) -> bool:
        """Not after a silence, in which the master may have taken the node for lost, and its workloads with it."""
        before, told_at, self._told_at = self._squeezes, self._told_at, time.monotonic()
        self._squeezes = {(one.name, one.resource, frozenset(one.to)) for one in insight.squeezed} if insight else None
        if not (insight and self.wishes and self.wishes.only_news) or insight.sample or insight.explanations:
            return False
        return self._squeezes == before and self._told_at - told_at < 2 * self.wishes.report_seconds

    def hear(self, wishes: Wishes | None) -> None:
        """None also after a report that has failed, so that the next is whole, and one that any master takes."""
        self.wishes = wishes
        if wishes is None:
            self._tally = Tally()
        elif wishes.explain:
            self._explainer.ask(wishes.explain)

    def report(self, progress: Sequence[Progress]) -> tuple[Json, list[Progress]]:
        """The body, and those of `progress` that are in it."""
        node = self._node
        gists, self._told_of_node = dict(self._gists()), self._of_node()
        self._told_stray = self._sampler.load(CPU).stray
        master, workloads = node.config().master, node.workloads()
        used, unmanaged = room.uses(node, self._sampler)
        profiles = (_profile(watched) for watched in workloads.values() if watched.record.workload.profile)
        current = _current(workloads, progress)
        tally = self._due_tally(self.wishes, current) if self.wishes else None
        insight = self._insight(current, tally) if self.wishes else None
        before, self._listed = self._listed, {one.name: one for one in progress}
        if self._may_be_brief(insight):
            news = {name for name, gist in gists.items() if self._is_news(name, gist)}
            progress = [one for one in progress if one.name in news or one != before.get(one.name)]
            gists |= {name: self._told[name] for name in gists.keys() - news}  # so that small changes add up
            insight = Insight(is_as_before=True)
        self._told = gists
        report = Report(
            capacity=room.capacity(node),
            labels=master.labels if master else {},
            allow_launch=bool(master and master.allow_launch),
            serve=node.serve(),
            used=used,
            unmanaged=unmanaged,
            at_risk=tuple(sorted(self._risk.names)[:MAX_AT_RISK]),
            profiles=tuple(islice(filter(None, profiles), MAX_PROFILES)),
            insight=insight,
        )
        first = self._first % max(1, len(progress))
        queue, items, size = [*progress[first:], *progress[:first]], [], 0
        for one in queue:
            item = _plain(_with_sla(one, current.get(one.name), tally))
            if (size := size + len(json.dumps(item))) > PROGRESS_BYTES:
                break
            items.append(item)
        self._first, self.is_behind = first + len(items), any(one.log for one in queue[len(items) :])
        if len(items) < len(queue):
            self._told_at = -math.inf
        return _plain(report) | {"workloads": items}, queue[: len(items)]
