"""soak: three nodes run services, hogs and short jobs, while masters, agents, links and the database fail."""

import argparse
import contextlib
import http.client
import itertools
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from benchmarks import report
from testbed.audit import audit, audit_emptied
from testbed.partition import SplitCluster
from testbed.postgres import Postgres
from testbed.sandbox import CONTENDED_CPU, CPUS, SPIN, Sandbox
from testbed.waiting import until

NODES = ("n1", "n2", "n3")
LOST_AFTER_S = 10
FPS, P99_S, TOLERANCE = 30, 0.05, 0.02
KINDS = {"rate": ({"rate": FPS}, 3.0), "latency": ({"latency": {"p99": f"{P99_S}s"}}, 0.5)}  # with the cost in ms
SERVICES = {"frames-1": "rate", "frames-2": "rate", "api-1": "latency", "api-2": "latency"}
HOGS = 3  # on each node; a fair share beside them is too little for the frames
START_UP_S = 3  # of each copy, which its SLA does not cover
SETTLE_S = 60
JOB_EVERY_S = 2.0
# Services and hogs contend for one core, and the others are left so that the master still finds room.
PINNED = ["taskset", "-c", str(CONTENDED_CPU)]


class Fault(NamedTuple):
    kind: str
    silenced: tuple[str, ...]  # the nodes that a running master could not hear
    start: float
    end: float
    settled_in_s: float


class Soak:
    def __init__(self, box, options):
        self.seconds, self.seed = options.minutes * 60, options.seed
        self.postgres = Postgres(box).start() if options.postgres else None
        db = self.postgres and self.postgres.new_database()
        self.cluster = SplitCluster(box, "--lost-after", f"{LOST_AFTER_S}s", db=db, masters=2 if db else 1)
        self.master, self.chance = self.cluster.master, random.Random(self.seed)
        self.faults, self.jobs, self.is_over = [], {}, threading.Event()

    def start(self):
        cluster, longest_s = self.cluster, self.seconds + 900  # every program ends by itself
        for name in NODES:
            cluster.node(name)
        cluster.start()
        for name, kind in SERVICES.items():
            sla, cost_ms = KINDS[kind]
            run = {"command": [*PINNED, *cluster.witness(name, kind, longest_s, cost_ms)]}
            self.submit({"name": name, "tenant": kind, "sla": sla, "cpu": {"min": 0.01}, "run": run})
        until(self.is_settled, cluster.logs, 2 * SETTLE_S, 0.2)
        for node, number in itertools.product(NODES, range(HOGS)):
            hog = {"best_effort": True, "run": {"command": [*PINNED, "timeout", str(longest_s), *SPIN]}}
            self.submit({"name": f"hog-{node}-{number}", "node_selector": {"node": node}, **hog})

    def submit(self, document):
        """Through whichever master answers, until one has."""

        def is_stored():
            for master in self.cluster.masters:
                with contextlib.suppress(OSError, http.client.HTTPException):
                    reply = master.request("POST", "/v1/workloads?queue=true", document)
                    assert reply.status in (200, 201, 202, 503), reply.body
                    if reply.status != 503:
                        return True
            return False

        until(is_stored, self.cluster.logs, 2 * SETTLE_S, 0.2)

    def churn(self):
        chance = random.Random(f"jobs {self.seed}")
        while not self.is_over.wait(chance.expovariate(1 / JOB_EVERY_S)):
            name, submitted_at = f"job-{len(self.jobs)}", time.monotonic()
            run = {"command": self.cluster.witness(name, "job", chance.uniform(0.5, 6))}
            self.submit({"name": name, "tenant": "jobs", "memory": "64Mi", "run": run})
            self.jobs[name] = submitted_at

    def is_settled(self):
        """Every node is heard, and each service runs once, where the master has it."""
        nodes, workloads = (self.master.request("GET", f"/v1/{path}") for path in ("nodes", "workloads?state=running"))
        if (nodes.status, workloads.status) != (200, 200):
            return False
        where = {item["name"]: [item["node"]] for item in workloads.body["items"]}
        are_ready = all(node["state"] == "ready" for node in nodes.body["items"])
        return are_ready and all(self.cluster.running_on(name) == where.get(name) for name in SERVICES)

    def plan(self, kind):
        """Gives how to break it, how to mend it, and the nodes that fall silent."""
        cluster, chance = self.cluster, self.chance
        if kind == "master killed":
            master = chance.choice(cluster.masters)
            silenced = tuple(name for name in NODES if cluster.master_of[name] is master) if self.postgres else ()
            return lambda: master.stop(signal.SIGKILL), master.start, silenced
        if kind == "agent restarted":
            name, number = chance.choice(NODES), chance.choice((signal.SIGTERM, signal.SIGKILL))
            return lambda: cluster.agents[name].stop(number), cluster.agents[name].start, (name,)
        if kind == "database restarted":
            return lambda: self.postgres.stop(chance.choice(("fast", "immediate"))), self.postgres.start, ()
        names = NODES if kind == "all nodes cut off" else (chance.choice(NODES),)
        return lambda: list(map(cluster.cut, names)), lambda: list(map(cluster.heal, names)), names

    def inject(self, kind):
        start, (cause, mend, silenced) = time.monotonic(), self.plan(kind)
        cause()
        time.sleep(
            self.chance.uniform(0, 2) if kind == "agent restarted" else self.chance.uniform(2, 2.5 * LOST_AFTER_S)
        )
        mend()
        end = time.monotonic()
        while not self.is_settled() and time.monotonic() < end + 2 * SETTLE_S:
            time.sleep(0.25)
        self.faults.append(Fault(kind, silenced, start, end, time.monotonic() - end))
        print(
            f"{kind} {silenced}: {end - start:.0f} s, settled {self.faults[-1].settled_in_s:.1f} s later",
            file=sys.stderr,
        )
        audit(self.master)

    def fail_for(self, seconds, kinds):
        """Each kind once in a round, and at least one round."""
        end = time.monotonic() + seconds
        for turn in itertools.count():
            for kind in self.chance.sample(kinds, len(kinds)):
                if turn and time.monotonic() > end:
                    return
                time.sleep(self.chance.uniform(5, 20))
                self.inject(kind)

    def memory(self):
        processes = {f"master {number + 1}": one.process for number, one in enumerate(self.cluster.masters)}
        processes |= {f"agent {name}": agent.process for name, agent in self.cluster.agents.items()}
        return {name: psutil.Process(process.pid).memory_info().rss / 2**20 for name, process in processes.items()}

    def run(self):
        """No master or agent is restarted in the second half, so that a leak shows. Gives their memory around it."""
        lasting = ["one node cut off", "all nodes cut off", *["database restarted"] * bool(self.postgres)]
        with ThreadPoolExecutor(1) as pool:
            churning = pool.submit(self.churn)
            try:
                self.fail_for(self.seconds / 2, ["master killed", "agent restarted", "one node cut off"])
                before = self.memory()
                self.fail_for(self.seconds / 2, lasting)
            finally:
                self.is_over.set()
            churning.result()
        return before, self.memory()

    def verdicts(self):
        """By the kind of fault in each second, or None: whether a copy met its SLA then, by its own log."""
        found = {}
        for name, kind in SERVICES.items():
            for copy in self.cluster.copies(name):
                logged, missed = copy.seconds(), 0
                for second in range(int(copy.started_at) + START_UP_S, max(logged, default=0)):
                    count, worst = logged.get(second, (0, 0))
                    during = (f.kind for f in self.faults if f.start - 1 < second < f.end + f.settled_in_s)
                    is_met = count >= FPS * (1 - TOLERANCE) if kind == "rate" else count > 0 and worst <= P99_S
                    found.setdefault(next(during, None), []).append(is_met)
                    missed += not is_met
                print(f"{name} on {copy.node} ran for {len(logged)} s, and missed {missed}", file=sys.stderr)
        return found

    def repeats(self):
        """For each run of a job after its first, whether the one before was on a node that fell silent."""
        return [
            any(
                earlier.node in fault.silenced
                and fault.start < later.started_at
                and fault.end + fault.settled_in_s > at
                for fault in self.faults
            )
            for name, at in self.jobs.items()
            for earlier, later in itertools.pairwise(self.cluster.copies(name))
        ]

    def unfinished(self):
        states = {item["name"]: item["state"] for item in self.master.all("/v1/workloads?tenant=jobs")}
        return [name for name in self.jobs if states.get(name) != "succeeded" or not self.cluster.copies(name)]


def eventually_none(find):
    with contextlib.suppress(AssertionError):
        until(lambda: not find(), timeout_s=SETTLE_S, every_s=0.5)
    if found := find():
        print(f"{find.__name__}: {found}", file=sys.stderr)
    return len(found)


def percent(verdicts):
    return 100 * sum(verdicts) / max(len(verdicts), 1)


def main():
    parser = argparse.ArgumentParser(prog="scripts/benchmark soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="or as long as each kind of fault takes once")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--postgres", action="store_true", help="two masters on PostgreSQL, not one on SQLite")
    options = parser.parse_args()
    if len(CPUS) < 2:
        parser.error("this needs two CPUs.")
    report.prepare(pin=False)
    with Sandbox() as box:
        soak = Soak(box, options)
        soak.start()
        before, after = soak.run()
        unfinished = eventually_none(soak.unfinished)
        verdicts, repeats = soak.verdicts(), soak.repeats()
        audit(soak.master)
        audit_emptied(soak.master)
        left = eventually_none(soak.cluster.leftovers)
        logs = [one.log() for one in (*soak.cluster.masters, *soak.cluster.agents.values())]
        print(*(log for log in logs if "Traceback" in log), file=sys.stderr)

    rows = []
    for kind, seconds in verdicts.items():
        settling = [fault.settled_in_s for fault in soak.faults if fault.kind == kind]
        settled = report.spread(settling, digits=1) if kind else ""
        rows.append((kind or "none", len(settling) or "", len(seconds), f"{percent(seconds):.1f}", settled))
    report.table(("fault", "times", "services' seconds", "that met the SLA, %", "settled after, s"), rows)
    rows = [(name, f"{before[name]:.1f}", f"{after[name]:.1f}") for name in before]
    report.table(("memory, MiB", "halfway", "at the end"), rows)
    print(f"{len(soak.jobs)} jobs, and {len(repeats)} repeated runs. All {len(soak.faults) + 2} audits were clean.\n")

    targets, calm = report.Targets(), percent(verdicts.pop(None))
    during = percent([met for seconds in verdicts.values() for met in seconds])
    targets.check("seconds that met the SLA outside faults, %", calm, at_least=95)
    targets.check("points fewer during faults", calm - during, at_most=2)
    slowest_s = max(fault.settled_in_s for fault in soak.faults)
    targets.check("longest from healing until each service ran once, s", slowest_s, at_most=SETTLE_S)
    targets.check("jobs that were acknowledged and did not succeed", unfinished, at_most=0)
    targets.check("repeated runs that no fault explains", repeats.count(False), at_most=0)
    targets.check("processes, cgroups and folders left", left, at_most=0)
    targets.check("tracebacks", sum(log.count("Traceback") for log in logs), at_most=0)
    targets.check("most growth in memory, MiB", max(after[name] - before[name] for name in before), at_most=16)
    targets.exit()


if __name__ == "__main__":
    main()
