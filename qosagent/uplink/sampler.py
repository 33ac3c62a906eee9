"""Averages the use of the node's CPUs, links and GPUs, and the part of it that the agent cannot take back."""

import math
import os
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from controllers.cpu.values import lineage
from qosagent.state.store import MASTER
from qosagent.uplink.node import Node, Watched

SAMPLES = 10
CPU, LINK, GPU = "cpu", "link", "gpu"

Key = tuple[str, str]  # a kind, and the name of the link or the id of the GPU


class Load(NamedTuple):
    used: float = 0.0
    stray: float = 0.0  # by what nobody manages


class Reading(NamedTuple):
    """The time between two samples."""

    seconds: float
    loads: dict[Key, Load]
    cores: dict[Watched, float]  # of the node's CPUs, by each workload that ran, without those inside it
    busy: dict[int, float]  # by CPU


def is_accounted_for(watched: Watched) -> bool:
    """Whether its floor and need stand for its use. What is only observed, or paused, gives nothing back."""
    record = watched.record
    return bool(watched.status.get("cgroup")) and (record.origin == MASTER or record.workload.mode == "enforce")


class Sampler:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._samples: deque[tuple[float, dict[Key, Load]]] = deque(maxlen=SAMPLES)
        self._idle_s: dict[int, float] = {}
        self._spent_s: dict[Watched, float] = {}
        self._sent: dict[str, int] = {}
        self._at = time.monotonic()
        self.sample()
        self._samples.clear()

    def sample(self) -> Reading:
        now, workloads = time.monotonic(), self._node.workloads()
        seconds, self._at = max(now - self._at, 1e-6), now
        busy, cores = self._busy(seconds), self._cores(workloads, now, seconds)
        used = sum(busy.values())
        managed = _outermost({watched: amount for watched, amount in cores.items() if is_accounted_for(watched)})
        loads = {(CPU, ""): Load(used, used - managed)} | self._links(seconds) | self._gpus(workloads)
        self._samples.append((seconds, loads))
        return Reading(seconds, loads, _without_inner(cores), busy)

    def load(self, kind: str, name: str = "") -> Load:
        """Only the mean is kept from going negative, since counters read a moment apart err both ways."""
        found = [(seconds, loads[kind, name]) for seconds, loads in self._samples if (kind, name) in loads]
        total_s = sum(seconds for seconds, _ in found) or 1.0
        return Load(*(max(0.0, math.fsum(s * load[part] for s, load in found) / total_s) for part in (0, 1)))

    def _busy(self, seconds: float) -> dict[int, float]:
        # Idle time is exact, while busy time is sampled at the timer's ticks. So time stolen by a hypervisor is use.
        before, self._idle_s = self._idle_s, _idle_s()
        cpus = self._node.cpus() & before.keys() & self._idle_s.keys()
        return {cpu: 1 - (self._idle_s[cpu] - before[cpu]) / seconds for cpu in cpus}

    def _cores(self, workloads: Mapping[str, Watched], now: float, seconds: float) -> dict[Watched, float]:
        cpus, before, cores = self._node.cpus(), self._spent_s, {}
        self._spent_s = {watched: watched.cpu_seconds(now) for watched in workloads.values()}
        for watched, total_s in self._spent_s.items():
            if (new_s := total_s - before.get(watched, 0.0)) and (where := watched.status.get("cpus")):
                cores[watched] = new_s / seconds * len(cpus.intersection(where)) / len(where)
        return cores

    def _links(self, seconds: float) -> dict[Key, Load]:
        interfaces, before = self._node.interfaces(), self._sent
        counters = psutil.net_io_counters(pernic=True, nowrap=False) if interfaces else {}
        self._sent = {name: counter.bytes_sent for name, counter in counters.items()}
        loads = {}
        for link in interfaces:
            sent = self._sent.get(link["name"], 0)
            used = max(0, sent - before.get(link["name"], sent)) * 8 / seconds
            loads[LINK, link["name"]] = Load(used, link["unmanaged_bits_per_second"] if link["shaped"] else used)
        return loads

    def _gpus(self, workloads: Mapping[str, Watched]) -> dict[Key, Load]:
        """A workload's status is older than its device's figures, so any change would show in it as stray use."""
        devices = self._node.devices()
        shares = {one["id"]: dict(one["shares"]) for one in devices}
        for name, watched in workloads.items() if devices else ():
            for portion in watched.status.get("gpus", ()):
                on_it = shares.get(portion["id"], {})
                if not is_accounted_for(watched):
                    on_it.pop(name, None)
                elif watched.record.origin == MASTER and not on_it.get(name):  # the driver may see what no shim does
                    on_it[name] = portion["share"]
        return {
            (GPU, one["id"]): Load(one["used_share"], one["used_share"] - sum(shares[one["id"]].values()))
            for one in devices
        }


def _by_path(cores: Mapping[Watched, float]) -> dict[str, tuple[Watched, float]]:
    return {
        path: (watched, amount / len(paths))
        for watched, amount in cores.items()
        for paths in [watched.status["cgroups"]]
        for path in paths
    }


def _outermost(cores: Mapping[Watched, float]) -> float:
    parts = _by_path(cores)
    return sum(amount for path, (_, amount) in parts.items() if parts.keys().isdisjoint(lineage(path)[:-1]))


def _without_inner(cores: Mapping[Watched, float]) -> dict[Watched, float]:
    parts, own = _by_path(cores), dict(cores)
    for path, (_, amount) in parts.items():
        if outer := next(filter(None, map(parts.get, reversed(lineage(path)[:-1]))), None):
            own[outer[0]] -= amount
    return own


def _idle_s() -> dict[int, float]:
    """By CPU. psutil's list would shift the numbers of those after one that is offline."""
    with open("/proc/stat") as file:
        rows = [line.split() for line in file if line.startswith("cpu")][1:]
    return {int(row[0][3:]): (int(row[4]) + int(row[5])) / os.sysconf("SC_CLK_TCK") for row in rows}
