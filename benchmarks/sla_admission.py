"""sla-admission: more frame jobs and services are offered than one core can hold. Who is let in, and do they meet?"""

import argparse
import json
import random
import statistics
import sys
import time
from collections import defaultdict

from benchmarks import report
from testbed.agent import Agent
from testbed.cluster import Cluster
from testbed.sandbox import CONTENDED_CPU, Sandbox, cores_used, tenant
from testbed.waiting import until

FPS, TOLERANCE = 30, 0.02
REQUESTS_PER_S, P99_S = 100, 0.03
COSTS_MS = {"light": 1.5, "medium": 2.0, "heavy": 3.0, "service": 0.5}  # of a frame or a request, by profile
OFFERED = {"light": 7, "medium": 7, "heavy": 6, "service": 4}
OFFER_EVERY_S = 0.4
START_UP_S = 2  # of each workload, which its SLA does not cover
HELD = 0.99  # of the workloads' seconds
ARMS = ("qosagent's admission", "admit everything", "the most that can be held")
CPU = {"cpus": str(CONTENDED_CPU)}


def cores(profile):
    return COSTS_MS[profile] / 1000 * (REQUESTS_PER_S if profile == "service" else FPS)


def sla(profile):
    return {"latency": {"p99": f"{P99_S}s"}} if profile == "service" else {"rate": FPS}


def program(profile, start, end, *more):
    timing = ("--start", start, "--phase", end - start, *more)
    if profile == "service":
        return "service", REQUESTS_PER_S, "--cost", COSTS_MS[profile], *timing
    return "frames", COSTS_MS[profile], *timing


def seconds_met(profile, path, lasted_s):
    """For each whole second after its start-up, by the workload's own log."""
    by_second = defaultdict(list)
    for entry in json.loads(path.read_text()):
        at, latency = entry if profile == "service" else (entry, 0)
        by_second[int(at)].append(latency)
    seconds = [by_second[second] for second in range(START_UP_S, int(lasted_s))]
    if profile == "service":
        return [not latencies or report.percentile(latencies, 0.99) <= P99_S for latencies in seconds]
    return [len(frames) >= FPS * (1 - TOLERANCE) for frames in seconds]


def outcome(profiles, verdicts):
    met = [verdict for one in verdicts for verdict in one]
    return {"count": len(profiles), "cores": sum(map(cores, profiles)), "met": sum(met), "seconds": len(met)}


def share_met(run):
    return run["met"] / run["seconds"] if run["seconds"] else 0.0


def learn_profiles(cluster):
    """One earlier run of each. The floor only lets them all start at once."""
    master, now = cluster.master, time.monotonic()
    while (busy := cluster.reported("node")["unmanaged"]["cpu"]) > 0.5:
        if time.monotonic() > now + 20:
            sys.exit(f"error: other work takes {busy:.0%} of CPU {CONTENDED_CPU}. Run this on a quiet machine.")
        time.sleep(0.5)
    for profile in COSTS_MS:
        run = {"command": cluster.tenant(*program(profile, now, now + 120))}
        document = {"name": profile, "profile": profile, "sla": sla(profile), "cpu": {"min": 0.01}, "run": run}
        assert master.request("POST", "/v1/workloads?queue=true", document).status in (201, 202), cluster.logs()
    until(lambda: len(master.all("/v1/profiles")) == len(COSTS_MS), cluster.logs, 90, 0.5)
    for profile in COSTS_MS:
        master.call("DELETE", f"/v1/workloads/{profile}", status=204)
    until(lambda: not cluster.agents["node"].ask("status")["workloads"], cluster.logs, 30, 0.2)


def with_admission(offers, seconds, seed):
    """Each asks with its target and its profile alone. Also returns the profiles that were let in, and the others."""
    with Sandbox() as box:
        cluster = Cluster(box)
        cluster.join("node", cpu=CPU)
        learn_profiles(cluster)
        end, admitted, refused = time.monotonic() + len(offers) * OFFER_EVERY_S + START_UP_S + seconds, {}, []
        for index, profile in enumerate(offers):
            name, start = f"{profile}-{index}", time.monotonic()
            arguments = program(profile, start, end, "--seed", seed + index, "--out", cluster.results / name)
            document = {"name": name, "profile": profile, "sla": sla(profile)}
            reply = cluster.master.request(
                "POST", "/v1/workloads", document | {"run": {"command": cluster.tenant(*arguments)}}
            )
            assert reply.status in (201, 409), reply.body
            if reply.status == 201:
                admitted[name] = profile, end - start
            else:
                refused.append(profile)
            time.sleep(max(0, start + OFFER_EVERY_S - time.monotonic()))
        unmanaged = cluster.reported("node")["unmanaged"]["cpu"]
        time.sleep(max(0, end - time.monotonic()))
        for name in admitted:
            cluster.master.await_state(name, "succeeded", 60)
        verdicts = [seconds_met(profile, cluster.results / name, s) for name, (profile, s) in admitted.items()]
    profiles = [profile for profile, _ in admitted.values()]
    return outcome(profiles, verdicts) | {"unmanaged": unmanaged}, profiles, refused


def without_admission(profiles, seconds, seed):
    """The same agent with the same targets, but no master to ask."""
    with Sandbox() as box:
        agent = Agent(box, cpu=CPU).start()
        groups = [box.group(f"w{index}") for index in range(len(profiles))]
        documents = [
            {"name": f"w{index}", "attach": {"cgroup": group.path}, "sla": sla(profile)}
            for index, (group, profile) in enumerate(zip(groups, profiles, strict=True))
        ]
        agent.ask("put", specs=documents)
        start, lasted_s, running = time.monotonic() + 1 + 0.05 * len(profiles), START_UP_S + seconds, []
        for index, (group, profile) in enumerate(zip(groups, profiles, strict=True)):
            out = box.folder / f"w{index}.json"
            arguments = program(profile, start, start + lasted_s, "--seed", seed + index, "--out", out)
            running.append((group.start(tenant(*arguments), env=agent.env), profile, out))
        time.sleep(max(0, start + START_UP_S - time.monotonic()))
        noise = max(0.0, 1 - sum(cores_used(groups, 0.9 * seconds)))  # frame jobs take all that is left
        for process, _, _ in running:
            process.wait(lasted_s + 120)
        return outcome(profiles, [seconds_met(profile, out, lasted_s) for _, profile, out in running]) | {
            "noise": noise
        }


def most_held(admitted, refused, ours, seconds, seed):
    """Adds the refused to the admitted, the cheapest first, for as long as they are all held.

    A size that fails is tried twice, since a noisy run must not make the admission look better than it is.
    """
    order, failed = [*admitted, *sorted(refused, key=cores)], []

    def trial(count, tries=2):
        noises = []
        for _ in range(tries):
            run = without_admission(order[:count], seconds, seed)
            print(f"  {count} workloads, {run['cores']:.2f} cores: {share_met(run):.1%} met", file=sys.stderr)
            if share_met(run) >= HELD:
                return run
            noises.append(run["noise"])
        failed.append(min(noises))
        return None

    best = ours if share_met(ours) >= HELD else None
    for count in range(len(admitted) + 1, len(order) + 1):
        if not (run := trial(count)):
            break
        best = run
    for count in range(len(admitted), 0, -1)[:3]:  # the admission has failed anyway
        best = best or trial(count, 1)
    return (best or outcome([], [])) | {"noise": max(failed, default=0.0)}


def main():
    parser = argparse.ArgumentParser(prog="scripts/benchmark sla-admission", description=__doc__)
    parser.add_argument("--seconds", type=int, default=20, help="after the last offer; other arms run half as long")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    report.prepare()
    offers, decided = [profile for profile, count in OFFERED.items() for _ in range(count)], []

    def run(arm, repeat):
        seed, shorter_s = 100 * (options.seed + repeat), max(1, options.seconds // 2)
        shuffled = random.Random(seed).sample(offers, len(offers))
        if arm == ARMS[0]:
            ours, admitted, refused = with_admission(shuffled, options.seconds, seed)
            decided[:] = admitted, refused, ours
            return ours
        return without_admission(shuffled, shorter_s, seed) if arm == ARMS[1] else most_held(*decided, shorter_s, seed)

    results = report.interleaved(ARMS, options.repeats, run)
    print(f"{len(offers)} workloads are offered to one core. Their targets take {sum(map(cores, offers)):.2f} cores.\n")
    rows = [
        (
            arm,
            report.spread(report.column(runs, "count"), digits=0),
            report.spread(report.column(runs, "cores")),
            report.spread(list(map(share_met, runs)), 100, 1),
        )
        for arm, runs in results.items()
    ]
    report.table(("arm", "workloads", "cores that their targets take", "seconds that met the SLA, %"), rows)
    ours, most = results[ARMS[0]], results[ARMS[2]]
    print(f"Unmanaged work used {report.spread(report.column(ours, 'unmanaged'))} of the core.\n")
    targets, totals = report.Targets(), {key: sum(report.column(ours, key)) for key in ("met", "seconds")}
    targets.check("admitted workloads' seconds that met their SLA, %", 100 * share_met(totals), at_least=100 * HELD)
    shares = [mine["count"] / max(1, mine["count"], best["count"]) for mine, best in zip(ours, most, strict=True)]
    targets.check("admitted, of the most that can be held", statistics.mean(shares), at_least=0.85)
    # A size that failed beside other work says nothing of what the core can hold.
    targets.check("other work's share of the core where a size failed", max(report.column(most, "noise")), at_most=0.05)
    targets.exit()


if __name__ == "__main__":
    main()
