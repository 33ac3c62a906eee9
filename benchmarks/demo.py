"""A real Redis beside a real CPU hog on one core: alone, unmanaged, and with an SLA."""

import argparse
import statistics

from benchmarks import report
from benchmarks.cpu1 import run_arm

LOAD = 0.45  # of the core, for Redis: near the half that it gets unmanaged
TRIAL_RATE = 200
RUNS = 3


def main():
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each run")
    seconds = parser.parse_args().seconds
    report.prepare()
    _, spare = run_arm("cpu.idle=1", "redis", TRIAL_RATE, 2, 1)  # what a request costs on this machine
    rate = round(TRIAL_RATE * LOAD / max(1 - spare, 0.05))
    print(f"Redis sorts a list {rate} times a second, on the same core as `stress-ng --cpu 4`.\n")
    rows, target_s = [], None
    for arm, label in (("alone", "Redis alone"), ("unmanaged", "unmanaged"), ("qosagent", "with an SLA")):
        print(f"Running {RUNS} times for {seconds:g} s: {label}", flush=True)
        if arm == "qosagent":
            print("  qosctl set-sla hog --cgroup ... --best-effort")
            print(f"  qosctl set-sla redis --cgroup ... --p99 {target_s * 1000:.0f}ms --probe redis://...", flush=True)
        runs = [run_arm(arm, "redis", rate, seconds, seed, target_s) for seed in range(RUNS)]
        p99 = statistics.median(report.percentile(latencies, 0.99) for latencies, _ in runs)
        cores = statistics.median(cores for _, cores in runs)
        target_s = target_s or max(round(2 * p99, 3), 0.001)
        rows.append((label, f"{p99 * 1000:.1f} ms", "met" if p99 <= target_s else "missed", f"{cores:.0%} of the core"))
    print()
    report.table(("", "Redis' p99", f"target of {target_s * 1000:.0f} ms", "the hog's share"), rows)
    print("These are medians. The client timed the requests, and the kernel counted the hog's share.")


if __name__ == "__main__":
    main()
