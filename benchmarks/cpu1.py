"""cpu-1: one service and one hog on one core."""

import argparse
import json
import statistics
import time

from benchmarks import report
from testbed.agent import Agent
from testbed.redis import start_redis
from testbed.sandbox import OTHER_CPU, Sandbox, cores_used, tenant

ARMS = ("alone", "unmanaged", "quota 20% of 100 ms", "quota 20% of 10 ms", "cpulimit 20%", "cpu.idle=1", "qosagent")
LEAD_S = 1.5  # for everything to start before the first request


def run_arm(arm, kind, rate, seconds, seed, target_s=None):
    """Returns the latencies, and the hog's cores."""
    with Sandbox() as box:
        service, hog = box.group("service"), box.group("hog")
        port = start_redis(service) if kind == "redis" else None
        if arm != "alone":
            stress = hog.start(["stress-ng", "--cpu", "4", "--quiet", "--timeout", str(int(seconds + 30))])
        environment = None
        if arm.startswith("quota"):
            hog.set_quota(0.2, 100_000 if "100 ms" in arm else 10_000)
        elif arm == "cpu.idle=1":
            hog.set("cpu.idle", 1)
        elif arm.startswith("cpulimit"):  # Debian's limits single processes, so each worker gets a quarter
            time.sleep(0.3)
            for pid in set(hog.get("cgroup.procs").split()) - {str(stress.pid)}:
                box.start(["cpulimit", "--quiet", "--lazy", "--pid", pid, "--limit", "5"])
        elif arm == "qosagent":
            agent = Agent(box).start()
            agent.manage(hog, "--best-effort")
            probe = ["--probe", f"redis://127.0.0.1:{port}"] if port else []
            agent.manage(service, "--p99", f"{target_s:.6f}s", *probe)
            environment = agent.env

        start, out = time.monotonic() + LEAD_S, box.folder / "latencies.json"
        common = (rate, "--phase", seconds, "--start", start, "--seed", seed, "--out", out)
        if port:
            load = box.group("client").start(tenant("redis_client", *common, "--port", port), cpus=[OTHER_CPU])
        else:
            load = service.start(tenant("service", *common), env=environment)
        time.sleep(max(0, start - time.monotonic()))
        (cores,) = cores_used([hog], seconds)
        load.wait(120)
        return [latency for _, latency in json.loads(out.read_text())], cores


def compare(kind, options, targets):
    targets_s = {}

    def run(arm, repeat):
        latencies, cores = run_arm(
            arm, kind, options.rate, options.seconds, options.seed + repeat, targets_s.get(repeat)
        )
        p99 = report.percentile(latencies, 0.99)
        targets_s.setdefault(repeat, 2 * p99)  # "alone" runs first
        return {"p99": p99, "strain": p99 / targets_s[repeat], "cores": cores}

    results = report.interleaved(ARMS, options.repeats, run)
    rows = []
    for arm, runs in results.items():
        for one, idle in zip(runs, results["cpu.idle=1"], strict=True):
            one["of_idle"] = one["cores"] / idle["cores"]
        p99s, *others = ([one[key] for one in runs] for key in ("p99", "strain", "cores", "of_idle"))
        rows.append([arm, report.spread(p99s, 1000, 1), *map(report.spread, others)])
    print(f"{kind}, {options.rate:g} requests a second\n")
    report.table(("arm", "p99, ms", "p99 / target", "hog's cores", "of cpu.idle's"), rows)
    ours = results["qosagent"]
    targets.check("p99 / target", statistics.median(one["strain"] for one in ours), at_most=1)
    targets.check("hog's share of cpu.idle's", statistics.median(one["of_idle"] for one in ours), at_least=0.97)
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--service", nargs="+", choices=["synthetic", "redis"], default=["synthetic", "redis"])
    parser.add_argument("--rate", type=float, default=300, help="requests a second")
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    report.prepare()
    targets = report.Targets()
    for kind in options.service:
        compare(kind, options, targets)
    targets.exit()


if __name__ == "__main__":
    main()
