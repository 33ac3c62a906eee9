"""One workload as the tick sees it: its sensor, its meter, its goal and its latest status."""

import itertools
import logging
import math
from dataclasses import dataclass

from controllers.cpu import open_loop
from controllers.cpu.values import DEFAULT_WEIGHT, Goal, Grant, Observation, Why
from qosagent.attach import process
from qosagent.cgroups.binding import Absence, Binding
from qosagent.cgroups.layout import Hierarchy
from qosagent.cpu.sensor import Sensor
from qosagent.model.wire import Json, State
from qosagent.signals.inbox import Inbox
from qosagent.signals.meter import AT_REST, Meter
from qosagent.signals.verdict import judge
from qosagent.state.store import Record

BUSY_FOR_S = 2.0  # after it last wanted a CPU; until then it is read and planned for on every tick
FADING_REVIEW_S = 1.9  # how often it is judged while nothing happens but that its window empties
CALIBRATION_PRIORITY = 1001
REVIEWED_TOGETHER = 20  # a tick that has nothing to do costs far less than one that has a little

log = logging.getLogger(__name__)
_slots, _serial = itertools.count(), itertools.count()


@dataclass(frozen=True, slots=True)
class Posting:
    """What the registry hands to the tick for one workload."""

    record: Record
    place: Binding | Absence


class Managed:
    def __init__(self, posting: Posting) -> None:
        self.name = posting.record.workload.name
        self.posting = posting
        self.slot = next(_slots) // REVIEWED_TOGETHER  # spreads the reviews of workloads over the ticks
        self.sensor: Sensor | None = None
        self.seen: Observation | None = None
        self.grant: Grant | None = None
        self.busy_until = 0.0
        self.trial: tuple[float, float] | None = None  # while calibrating: cores, and until when
        self.violation_s = 0.0
        self.status: Json = {}  # replaced whole, so that other threads can read it
        self._state: State | None = None
        self._state_since = self._reviewed_at = self._judged_at = 0.0
        self._stirred_at = -math.inf  # when it last ran, waited or reported
        self._judged: object = None
        self._reset_meter()

    def _reset_meter(self) -> None:
        self.meter = Meter(self.posting.record.workload.sla, Inbox())
        self.source_key = f"{self.name} {next(_serial)}"

    def repost(self, posting: Posting, main: Hierarchy | None, now: float) -> None:
        old, new = self.posting.record.workload, posting.record.workload
        self.posting = posting
        if (old.sla, old.signal, old.attach) != (new.sla, new.signal, new.attach):
            self._reset_meter()
        place, sensor, self.sensor = posting.place, self.sensor, None
        if isinstance(place, Absence) or main is None:
            self.seen = self.grant = None
        elif sensor and _counters(sensor.binding) == _counters(place):
            self.sensor, sensor.binding = sensor, place
        elif place.loose_pid:
            family = process.family(place.loose_pid)
            self.sensor = Sensor(place, main, lambda: process.threads_of(family), now)
        else:
            self.sensor = Sensor(place, main, lambda: main.threads(place.path), now)

    def sense(self, now: float, has_quota: bool) -> None:
        assert self.sensor
        reading = self.sensor.read(now)
        if reading.wanted or not self.meter.inbox.is_empty:
            self._stirred_at = now
        elif not (self.seen or self.trial or self._recently_stirred(now)):
            return
        work = self.meter.advance(now, reading.seconds, reading.used, reading.wanted, reading.stall)
        if reading.wanted >= AT_REST or self.trial:
            self.busy_until = now + BUSY_FOR_S
        if now >= self.busy_until:
            self.seen = None
            return
        throttled = has_quota and self.sensor.throttled(now)
        self.seen = Observation(reading.seconds, reading.used, reading.wanted, work, self.meter.strain(now), throttled)

    def _fixed(self) -> float | None:
        record = self.posting.record
        sla, cpu = record.workload.sla, record.workload.cpu
        if cpu.policy != "open-loop":
            return None
        return open_loop.allocation(record.model, sla.rate, sla.latencies, cpu.min or 0.0)

    def goal(self, operators_weight: float) -> Goal | None:
        """None for a workload that is not to be controlled."""
        workload = self.posting.record.workload
        if self.sensor is None or workload.mode == "observe":
            return None
        unweighted = DEFAULT_WEIGHT if workload.best_effort else operators_weight
        return Goal(
            path=self.sensor.binding.path,
            cpus=self.sensor.binding.cpus,
            delay=bool(workload.sla.latencies or workload.sla.stall),
            rate=workload.sla.rate or 0.0,
            floor=workload.cpu.min or 0.0,
            cap=workload.cpu.max or math.inf,
            fixed=self.trial[0] if self.trial else self._fixed() or None,
            weight=DEFAULT_WEIGHT * workload.cpu.weight if workload.cpu.weight else unweighted,
            priority=CALIBRATION_PRIORITY if self.trial else workload.priority,
            tenant=workload.tenant or "",
            best_effort=workload.best_effort,
        )

    def _unenforced(self) -> str | None:
        spec = self.posting.record.spec
        parts: list[str] = [part for part in ("net", "io", "gpu") if part in spec]
        parts += ["signal.frames"] if "frames" in spec.get("signal", ()) else []
        if parts:
            return f"this version stores {' and '.join(parts)} but enforces the CPU only"
        if self._fixed() == 0:
            return f"open-loop has no amount to hold; run qosctl calibrate {self.name}, or set --cpu-min"
        return None

    def review(self, now: float, failure: str | None) -> None:
        """Judges the workload, and publishes its status."""
        posting, workload = self.posting, self.posting.record.workload
        if self._state is State.VIOLATED:
            self.violation_s += now - self._reviewed_at
        self._reviewed_at = now
        judged = posting, self.grant, failure
        if judged == self._judged and not self.seen and self._state is not State.VIOLATED:
            fading = self._recently_stirred(now) and now - self._judged_at > FADING_REVIEW_S
            if self._stirred_at <= self._judged_at and not fading:
                return
        self._judged, self._judged_at = judged, now

        measured = self.meter.measured(now)
        if isinstance(posting.place, Absence):
            state, reason = posting.place.state, posting.place.reason
        elif workload.sla.has_target:
            state, reason = judge(workload.sla, measured, _source(posting.record))
        else:
            state, reason = State.NO_TARGET, f"it {self.grant.why}" if self.grant else "it has no target"
        unenforced = failure or self._unenforced()
        if unenforced and state is not State.PAUSED:
            state, reason = State.UNENFORCED, f"{unenforced} ({reason})"
        elif state is State.VIOLATED and self.grant and self.grant.why not in (Why.FIRST, Why.NEED):
            reason += f"; it {self.grant.why}"
        if state is not self._state:
            log.info("%s: %s: %s", self.name, state, reason)
            self._state, self._state_since = state, now

        binding = posting.place if isinstance(posting.place, Binding) else None
        totals, recent = measured.totals, self.meter.recent()
        targets = workload.sla.latencies
        worst = max(measured.latencies, key=lambda name: measured.latencies[name] / targets.get(name, 1), default="")
        observed = {
            "latency_seconds": measured.latencies.get(worst),
            "latencies_seconds": measured.latencies,
            "rate": measured.rate,
            "stall": totals.per_second(totals.stall_s),
            "cpu_cores": recent.per_second(recent.used_s),
            "cpu_wanted_cores": recent.per_second(recent.wanted_s),
            "cpu_wait_share": totals.waited,
            "net_bits_per_second": 0,
            "gpu_share": 0,
        }
        if binding is None:
            observed |= dict.fromkeys(("latency_seconds", "rate", "stall")) | {"latencies_seconds": {}}
            observed |= {"cpu_cores": 0, "cpu_wanted_cores": 0, "cpu_wait_share": 0}
        self.status = {
            "name": self.name,
            "state": state,
            "reason": reason,
            "decision": self.grant and self.grant.why,
            "spec": posting.record.spec,
            "origin": posting.record.origin,
            "defined_at": posting.record.place or None,
            "cgroup": binding and binding.path,
            "cpus": binding and sorted(binding.cpus),
            "violation_seconds": self.violation_s,
            "violated_for_seconds": now - self._state_since if state is State.VIOLATED else None,
            "observed": observed,
            "granted": {"cpu_cores": self.grant and self.grant.cores, "net_bits_per_second": None, "gpu_share": None},
        }

    def _recently_stirred(self, now: float) -> bool:
        """Whether the window still holds anything; once it does not, the verdict cannot change."""
        return now - self._stirred_at < 1.1 * self.posting.record.workload.sla.window + 2 * FADING_REVIEW_S

    def source(self, main: Hierarchy) -> Json | None:
        """The settings for the signal helper, if the signal needs it."""
        record = self.posting.record
        signal, sla = record.workload.signal, record.workload.sla
        if self.sensor is None or signal.kind in ("statsd", "frames") or (signal.ffmpeg and record.launched):
            return None
        folder = main.folder(self.sensor.binding.path)
        extra = {"kind": signal.kind, "for_latency": bool(sla.latencies), "folder": folder}
        return dict(getattr(signal, signal.kind)) | extra


def _counters(binding: Binding) -> object:
    return binding.path, binding.inode, binding.accounting, binding.unified, binding.loose_pid


def _source(record: Record) -> str:
    names = {"statsd": "StatsD", "prometheus": "its metrics", "probe": "the probe", "log": "the log pattern"}
    return names.get(record.workload.signal.kind, record.workload.signal.kind)
