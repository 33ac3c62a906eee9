"""A borrowed device against a local one: speed, shares, and how soon a death is noticed. The device is PoCL, a CPU."""

import argparse
import functools
import os
import signal
import statistics
import subprocess
import time

from benchmarks import report
from testbed.gpu import ONE_THREAD, rates, steps_per_ms
from testbed.pool import Errands, Pool
from testbed.sandbox import Sandbox, tenant
from testbed.waiting import until

LOCAL, DIRECT, RELAYED, DELAYED = "local", "remote", "relay, no delay", "relay, 1 ms each way"
COMPUTE = "compute: 10 kernels of 20 ms, a wait"
PROGRAMS = {  # the errand, the work in it, and its unit
    COMPUTE: ("run 20 10 1", 10, "kernels"),
    "transfer: 16 MiB up, then down": ("move 16", 32, "MiB"),
    "launch: 2,000 empty kernels, a wait": ("run 0 2000 1", 2000, "kernels"),
    "launch: a wait after each": ("run 0 1 100", 100, "kernels"),
}
SPLITS = {  # the flags of the local program and of the remote one, and the latter's due
    "weights 3 : 1": (["--gpu-weight", 3], ["--gpu-weight", 1], 0.25),
    "weights 1 : 3": (["--gpu-weight", 1], ["--gpu-weight", 3], 0.75),
    "floors 75% : 25%": (["--gpu-min", "75%"], ["--gpu-min", "25%"], 0.25),
    "floors 25% : 75%": (["--gpu-min", "25%"], ["--gpu-min", "75%"], 0.75),
}


def speeds(options, targets):
    with Sandbox() as box:
        pool, pipes = Pool(box), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        arms = {LOCAL: Errands(box.start(tenant("errands", steps_per_ms()), env=os.environ | ONE_THREAD, **pipes))}
        for number, (arm, delay_ms) in enumerate({DIRECT: None, RELAYED: 0, DELAYED: 1}.items()):
            pool.serving(node := f"n{number}") if delay_ms is None else pool.relayed(node := f"n{number}", delay_ms)
            pool.only(node)
            arms[arm] = pool.errands(f"loan{number}")
        rows = []
        for program, (errand, work, unit) in PROGRAMS.items():
            rounds = [{arm: one.do(errand) for arm, one in arms.items()} for _ in range(options.pairs + 1)][1:]
            rows.append([program, f"{work / report.median(rounds, LOCAL):,.0f} {unit}/s"])
            for arm in (DIRECT, RELAYED, DELAYED):
                ratios = [seconds[LOCAL] / seconds[arm] for seconds in rounds]
                quartiles = report.spread(statistics.quantiles(ratios), digits=3)
                rows[-1].append(f"{quartiles}; {work / report.median(rounds, arm):,.0f}/s")
                if (program, arm) == (COMPUTE, DIRECT):
                    kept = statistics.median(ratios)
    print(f"Speed over the local one's, in {options.pairs} paired runs: the median, with the quartiles; and the rate")
    report.table(["program", *arms], rows)
    targets.check("a compute-bound program's remote speed over its local one", kept, at_least=0.95)


def shares(options, targets):
    with Sandbox() as box:
        pool = Pool(box)
        pool.serving("n")

        def run(arm, repeat):
            (local, remote, _), kernel_ms = SPLITS[arm[0]], arm[1]
            shape, name = (kernel_ms, round(20 / kernel_ms)), f"{repeat}-{time.monotonic_ns()}"
            pair = pool.kernels(f"l{name}", local, *shape, node="n"), pool.kernels(f"r{name}", remote, *shape)
            time.sleep(0.5)
            found = rates(pair, options.seconds)
            for program in pair:
                program.stop()
            until(lambda: pool.reported("n")["free"]["gpus"][0]["share"] > 0.95, "a free device", 60, 0.1)
            return found[1] / sum(found)

        results = report.interleaved([(split, ms) for ms in (0.5, 5) for split in SPLITS], options.repeats, run)
    rows = [[split, f"{ms} ms", report.spread(found, 100, 1)] for (split, ms), found in results.items()]
    report.table(["local : remote", "kernels", "the remote one's %"], rows)
    worst = max(abs(statistics.median(found) - SPLITS[split][2]) for (split, _), found in results.items())
    targets.check("the worst split's error, in points", 100 * worst, at_most=5)


def deaths(options, targets):
    with Sandbox() as box:
        pool = Pool(box)
        pool.serving("n")
        is_free = functools.partial(pool.is_free, "n")

        def run(arm, repeat):
            borrower = pool.errands("doomed", ["--gpu-min", "30%"])
            borrower.do("move 64")
            borrower.begin("run 20 10 10000")
            session, began = pool.servers("n", "doomed")[-1], time.monotonic()
            arms[arm](borrower.process, session)
            until(is_free if "share" in arm else lambda: borrower.process.poll(), arm, 30, 0.02)
            seconds = time.monotonic() - began
            pool.network.router.sh("ip link set far up")
            borrower.process.kill()
            until(is_free, "a free device", 30, 0.05)
            return seconds

        def cut(*_):
            pool.network.router.sh("ip link set far down")

        arms = {
            "the program is killed: share and memory are free": lambda program, _: program.kill(),
            "its host vanishes: share and memory are free": cut,
            "the server is killed: the program has an error": lambda _, session: session.kill(),
            "the server freezes: the program has an error": lambda _, session: session.send_signal(signal.SIGSTOP),
        }
        results = report.interleaved(arms, options.repeats, run)
    report.table(["event", "seconds"], [[what, report.spread(found)] for what, found in results.items()])
    slowest = max(max(found) for what, found in results.items() if "share" in what)
    targets.check("seconds until a dead client's share is free, at worst", slowest, at_most=5)


def main():
    parts = {part.__name__: part for part in (speeds, shares, deaths)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    options, targets = parser.parse_args(), report.Targets()
    report.prepare(pin=False)
    print("The device is PoCL with one thread, a CPU device. The link is veths through a router.\n")
    for name in options.only:
        parts[name](options, targets)
    targets.exit()


if __name__ == "__main__":
    main()
