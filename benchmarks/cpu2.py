"""cpu-2: a service, a frame job and a batch job on one core, under a load that shifts."""

import argparse
import bisect
import json
import re
import statistics
import threading
import time
from dataclasses import dataclass, field
from subprocess import PIPE

from benchmarks import report
from testbed.agent import BIN, Agent
from testbed.sandbox import CONTENDED_CPU, Sandbox, tenant

ARMS = ("alone", "unmanaged", "fixed quota", "fixed weights", "open-loop", "qosagent", "parents", "ffmpeg")
LABELS = {"parents": "qosagent, different parents", "ffmpeg": "qosagent, ffmpeg", "open-loop": "qosagent, open-loop"}
LEAD_S = 1.5
SERVICE_COST_S = 0.002
TOLERANCE = 0.98  # 29.4 frames meet 30
HINDSIGHT_MARGIN = 1.05
ENCODE = ["ffmpeg", "-nostdin", "-v", "error", "-f", "lavfi", "-i", "testsrc2=size=960x540", "-threads", "1"]
ENCODE += ["-c:v", "libx264", "-preset", "veryfast", "-tune", "zerolatency"]
ENCODE += ["-flush_packets", "1", "-f", "framecrc", "-"]  # a line for each frame, which is timed as it comes


@dataclass
class Run:
    requests: list = field(default_factory=list)  # arrival, latency
    frames: list = field(default_factory=list)  # when each was done
    stolen_s: float = 0.0  # by the hypervisor, and so spare to nobody
    cpu: list = field(default_factory=list)  # a time, then the CPU seconds of the service, the frame job and the batch


def levels(values):
    return ",".join(map(str, values))


def fix_in_hindsight(arm, service, frames, batch, options):
    """The least that carries the frame job through its worst phase, which only hindsight knows."""
    needs = [options.fps * cost / 1000 * HINDSIGHT_MARGIN for cost in options.costs]
    service.set_weight(10_000)
    if arm == "fixed quota":
        frames.set_quota(max(needs), 20_000)
        batch.set("cpu.idle", 1)
    else:
        part = max(need / (1 - rate * SERVICE_COST_S) for need, rate in zip(needs, options.rates, strict=True))
        frames.set_weight(round(200 * part))
        batch.set_weight(max(1, round(200 * (1 - part))))


def calibrate(agent, service, frames, options):
    """At the mean load, which is all that a model without feedback can know."""
    for group, program, mean in ((service, "service", options.rates), (frames, "frames", options.costs)):
        load = group.start(tenant(program, statistics.mean(mean)), env=agent.env)
        name = group.path.rpartition("/")[2]
        agent.ctl("calibrate", name, "--step", "1.5s")
        agent.ctl("set-sla", name, "--cpu-policy", "open-loop")
        load.kill()


def start_ffmpeg(box, agent, options, start, done):
    command = [BIN / "qosctl", "run", "frames", "--fps", str(options.fps), "--", *ENCODE]
    encoder = box.start(command, env=agent.env, stdout=PIPE)

    def count():
        for line in encoder.stdout:
            if re.match(rb"0,", line):
                done.append(time.monotonic() - start)

    threading.Thread(target=count, daemon=True).start()


def run_arm(arm, options, seed, target_s):
    run, seconds = Run(), options.phase * len(options.rates)
    with Sandbox() as box:
        names = ("service", "frames", "batch")
        groups = [box.group(f"{name}s/{name}" if arm == "parents" else name) for name in names]
        if arm == "ffmpeg":
            groups[1] = box.group("frames", create=False)
        service, frames, batch = groups
        environment = None
        if arm in ("open-loop", "qosagent", "parents", "ffmpeg"):
            agent = Agent(box, cgroup_root=box.top.path, cpu={"cpus": str(CONTENDED_CPU)}).start()
            environment = agent.env
            agent.manage(batch, "--best-effort")
            agent.manage(service, "--p99", f"{target_s:.6f}s")
            if arm != "ffmpeg":
                agent.manage(frames, "--fps", options.fps)
            if arm == "open-loop":
                calibrate(agent, service, frames, options)
        elif arm.startswith("fixed"):
            fix_in_hindsight(arm, *groups, options)

        start = time.monotonic() + LEAD_S * (2 if arm == "ffmpeg" else 1)
        common = ("--phase", options.phase, "--start", start, "--seed", seed, "--out")
        loads = {
            "requests": service.start(tenant("service", levels(options.rates), *common, "requests"), env=environment)
        }
        if arm == "ffmpeg":
            start_ffmpeg(box, agent, options, start, run.frames)
        elif arm != "alone":
            loads["frames"] = frames.start(tenant("frames", levels(options.costs), *common, "frames"), env=environment)
        time.sleep(max(0, start - 0.3 - time.monotonic()))
        if arm != "alone":
            batch.start(["stress-ng", "--cpu", "4", "--quiet", "--timeout", str(int(seconds + 5))])
        run.stolen_s = -report.stolen_s()
        for step in range(int(seconds * 10) + 1):
            time.sleep(max(0, start + step / 10 - time.monotonic()))
            run.cpu.append((time.monotonic() - start, *(group.cpu_seconds() for group in groups)))
        run.stolen_s += report.stolen_s()
        for name, load in loads.items():
            load.wait(120)
            setattr(run, name, json.loads((box.folder / name).read_text()))
    run.frames = [moment for moment in run.frames if 0 <= moment <= seconds]
    return run


def frames_in(run, start, end):
    return bisect.bisect(run.frames, end) - bisect.bisect(run.frames, start)


def score(arm, run, options, target_s):
    phases, phase_s = len(options.rates), options.phase
    seconds, service_s, frames_s, batch_s = (last - first for first, last in zip(run.cpu[0], run.cpu[-1], strict=True))
    cost_s = frames_s / len(run.frames) if arm == "ffmpeg" else statistics.mean(options.costs) / 1000
    # Every second that starts on a tenth, so that a step cannot hide at a boundary.
    starts = [tenth / 10 for tenth in range(int((phases * phase_s - 1) * 10) + 1)]
    slow = [start for start in starts if frames_in(run, start, start + 1) < TOLERANCE * options.fps]
    # After a step: when the first second begins that is at the frame rate.
    recoveries = [
        next((start for start in starts if start >= step * phase_s and start not in slow), seconds) - step * phase_s
        for step in range(1, phases)
    ]
    settled = [latency for at, latency in run.requests if at > phase_s and at % phase_s >= 1]
    return {
        "strain": report.percentile([latency for _, latency in run.requests], 0.99) / target_s,
        "at_rate": 1 - len(slow) / len(starts),
        "harvest": batch_s / (seconds - run.stolen_s - service_s - options.fps * cost_s * seconds),
        "stolen": run.stolen_s / seconds,
        "recovery_s": max(recoveries),
        "settled_strain": report.percentile(settled, 0.99) / target_s,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", nargs="+", type=float, default=[80, 220, 120, 200], help="requests a second")
    parser.add_argument("--costs", nargs="+", type=float, default=[10, 5, 14, 6], help="milliseconds a frame")
    parser.add_argument("--fps", type=float, default=30)
    parser.add_argument("--phase", type=float, default=4, help="seconds")
    parser.add_argument("--arms", nargs="+", choices=ARMS[1:], default=ARMS[1:])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plot", metavar="FILE", help="draw the unmanaged and qosagent runs of median harvest")
    options = parser.parse_args()
    if len(options.rates) != len(options.costs):
        parser.error("give as many costs as rates")
    report.prepare()
    targets_s, runs = {}, {}

    def run_and_score(arm, repeat):
        runs[arm, repeat] = run = run_arm(arm, options, options.seed + repeat, targets_s.get(repeat))
        if arm == "alone":
            targets_s[repeat] = 2 * report.percentile([latency for _, latency in run.requests], 0.99)
            return None
        return score(arm, run, options, targets_s[repeat])

    results = report.interleaved(["alone", *options.arms], options.repeats, run_and_score)
    del results["alone"]
    keys = ("strain", "at_rate", "harvest", "recovery_s", "settled_strain", "stolen")
    print(f"p99 target, twice that alone: {report.spread(targets_s.values(), 1000, 1)} ms\n")
    report.table(
        ("arm", "p99 / target", "seconds at the rate", "harvest", "recovery, s", "p99 / target, 1 s on", "stolen"),
        [
            [LABELS.get(a, a), *(report.spread([s[key] for s in scores]) for key in keys)]
            for a, scores in results.items()
        ],
    )
    medians = {a: {key: statistics.median(s[key] for s in scores) for key in keys} for a, scores in results.items()}
    targets = report.Targets()
    for arm in (arm for arm in ("qosagent", "parents", "ffmpeg") if arm in medians):
        ours, label = medians[arm], LABELS.get(arm, arm)
        targets.check(f"{label}: p99 / target", ours["strain"], at_most=1)
        targets.check(f"{label}: seconds at the rate", ours["at_rate"], at_least=0.95)
        targets.check(f"{label}: harvest", ours["harvest"], at_least=0.7 if arm == "parents" else 0.92)
        targets.check(f"{label}: recovery of the rate, s", ours["recovery_s"], at_most=1)
        targets.check(f"{label}: p99 / target from 1 s after a step", ours["settled_strain"], at_most=1)
    if (fixed := [medians[a]["harvest"] for a in medians if a.startswith("fixed")]) and "qosagent" in medians:
        targets.check("harvest over the best fixed setting's", medians["qosagent"]["harvest"] / max(fixed), at_least=1)
    if options.plot:
        from benchmarks.cpu2_plot import draw

        repeat = sorted(range(options.repeats), key=lambda r: results["qosagent"][r]["harvest"])[options.repeats // 2]
        shown = {arm: runs[arm, repeat] for arm in ("unmanaged", "fixed weights", "qosagent") if arm in results}
        draw(options.plot, shown, targets_s[repeat], options)
    targets.exit()


if __name__ == "__main__":
    main()
