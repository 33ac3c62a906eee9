"""What the agent answers on its sockets: how the node stands, and what a change has led to."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict

from qosagent import __version__
from qosagent.attach import accounts
from qosagent.daemon import admission
from qosagent.daemon.registry import Registry
from qosagent.daemon.tick import Tick
from qosagent.model.config import Config
from qosagent.model.wire import Json, State
from qosagent.model.workload import Workload
from qosagent.state.store import USER


class Outcomes:
    def __init__(self, registry: Registry, tick: Tick, config: Callable[[], Config], facts: Json) -> None:
        self._registry = registry
        self._tick = tick
        self._config = config
        self._facts = facts

    def changed(self, names: list[str], warnings: Sequence[str] = (), for_user: bool = False) -> Json:
        self._tick.await_roster()
        workloads = self._tick.workloads
        stuck = [*self._tick.settings.stuck.values(), *self._tick.shaping.kernel.stuck.values()]
        warnings = [*warnings, *(f"{why}." for why in stuck if not for_user)]
        statuses = [workloads[name].status for name in names if name in workloads]
        return {"workloads": self._with_owners(statuses), "warnings": warnings}

    def admitted(self, names: list[str], warnings: Sequence[str] = (), for_user: bool = False) -> Json:
        outcome = self.changed(names, warnings, for_user)
        limits = self._tick.actuator.limits if self._tick.actuator else {}
        advice = admission.warnings(names, self._tick.roster, limits)
        outcome["warnings"] += [line for line in advice if not (for_user and "--unit" in line)]  # they cannot take it
        if self._tick.shaping.interfaces:
            problems = (w["net_problem"] for w in outcome["workloads"] if w["state"] != State.UNENFORCED)
            outcome["warnings"] += [f"not shaped: {problem}." for problem in dict.fromkeys(problems) if problem]
        records, dealer = self._registry.stored.records, self._tick.slicing.dealer
        if any(
            not w["gpu_shim"] and records[w["name"]].workload.needs_the_shim
            for w in outcome["workloads"]
            if w["name"] in records
        ):
            outcome["gpu_environment"] = dealer.environment()
        return outcome

    def started(self, workload: Workload, warnings: Sequence[str] = (), for_user: bool = False) -> Json:
        return self.admitted([workload.name], warnings, for_user) | {
            "statsd": self._facts["statsd"],
            "gpu_environment": self._tick.slicing.dealer.environment(workload),
        }

    def _with_owners(self, statuses: list[Json]) -> list[Json]:
        jobs = {n: r.account[0] for n, r in self._registry.stored.records.items() if r.origin == USER and r.account}
        labels = {uid: accounts.label_of(uid) for uid in set(jobs.values())}
        return [w | {"owner": labels[jobs[w["name"]]] if w["name"] in jobs else None} for w in statuses if w]

    def _resources(self) -> Json:
        slicing = self._tick.slicing
        return {
            "interfaces": self._tick.shaping.shaper.interfaces,
            "gpus": slicing.devices,
            "gpu_policy": slicing.dealer.config.policy,
            "gpu_problem": slicing.collector.survey.problem,
            "gpu_strays": [asdict(stray) for stray in slicing.strays],
        }

    def status(self, name: str | None = None) -> Json:
        launched = frozenset(n for n, r in self._registry.stored.records.items() if r.launched and not r.site)
        if 0 < len(launched) <= 50 and self._registry.lock.acquire(timeout=0.05):  # a run that just ended is not shown
            try:
                self._registry.refresh(launched)
            finally:
                self._registry.lock.release()
        if name is not None:
            self._registry.get(name)
            if not ((managed := self._tick.workloads.get(name)) and managed.status):  # it was found a moment ago
                self._tick.await_roster()
        records, workloads = self._registry.records, self._tick.workloads
        statuses = [m.status for n, m in sorted(workloads.items()) if n in records and name in (None, n) and m.status]
        return {
            "node": self._config().node or os.uname().nodename,
            "dry_run": self._facts["dry_run"],
            **self._resources(),
            "workloads": self._with_owners(statuses),
        }

    def _uplink(self) -> Json | None:
        """For qosctl, to borrow a device as this node."""
        if not (master := self._config().master):
            return None
        return {"url": master.url, "token_file": master.token_path, "ca_file": master.ca_file}

    def about(self) -> Json:
        return self._facts | {
            "version": __version__,
            "pid": os.getpid(),
            "state_dir": self._config().state_dir,
            "uplink": self._uplink(),
            "gpu_backend": self._config().gpu.backend,
            "gpu_environment": self._tick.slicing.dealer.environment(),
            **self._resources(),
        }
