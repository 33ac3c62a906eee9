"""The solver of examples/hybrid_lu, on PoCL, in each place where it must work.

solve = PLACES["Apptainer"](box)
results = solve("--size", 500, "--sweep", "each")   # a dict for each solve, as --json prints it

A new place is a function of a sandbox that gives such a `solve`, most simply by `through`, and an entry in PLACES.
"""

import functools
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile

import psutil

from testbed.agent import Agent
from testbed.apptainer import Apptainer
from testbed.checkout import REPO
from testbed.gpu import ONE_THREAD
from testbed.hpl import YIELDING
from testbed.network import Namespace
from testbed.partition import SplitCluster
from testbed.pool import Pool
from testbed.sandbox import IS_V2
from testbed.waiting import PATIENCE, until

SOLVER = (sys.executable, REPO / "examples/hybrid_lu", "--json")
LONGEST_S = 150 * PATIENCE
CAPS = {"gpu.max": "10%", "cpu.max": "0.25"}
SETTLING_STEPS, COUNTED_STEPS = 6, 4


@functools.cache
def _kernel_cache():
    """PoCL takes seconds to compile, so all runs of this process share what it has made."""
    return tempfile.TemporaryDirectory(prefix="qos-lu-")


def environment():
    """A thread for each rank's CPU side, and one for its device."""
    threads = ONE_THREAD | YIELDING | {"OPENBLAS_NUM_THREADS": "1"}
    return threads | {"POCL_CACHE_DIR": _kernel_cache().name, "PYOPENCL_NO_CACHE": "1"}


def command(*flags, ranks=1, program=SOLVER):
    """Open MPI listens on every interface, so run it in a network namespace."""
    mpirun = ("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", ranks)
    return list(map(str, (*(mpirun if ranks > 1 else ()), *program, *flags)))


def results(text):
    """Of the lines of --json, those that end a solve."""
    return [item for line in text.splitlines() if line.startswith("{") and "residual" in (item := json.loads(line))]


def bytes_moved(result):
    return result["bytes_to_device"] + result["bytes_from_device"]


def run(box, words, code=0, env=()):
    """Gives the ended process, with its `stdout` and `stderr`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env = os.environ | environment() | {"TMPDIR": str(box.folder)} | dict(env)
    process = box.group("lu-runs").start(list(map(str, words)), cpus=None, env=env, **pipes)
    done = subprocess.CompletedProcess(words, code, *process.communicate(timeout=LONGEST_S))
    assert process.returncode == code, f"{words} gave {process.returncode}:\n{done.stdout}{done.stderr}"
    return done


def through(box, wrap, ranks=2, env=()):
    """A `solve`. `wrap` takes the solver's command, and gives the one that runs it in the place."""

    def solve(*flags, ranks=ranks):
        return results(run(box, wrap(command(*flags, ranks=ranks)), env=env).stdout)

    return solve


def on_bare_metal(box):
    namespace = Namespace(box)
    return through(box, lambda words: [*namespace.enter, *words])


def in_apptainer(box):
    apptainer, env = Apptainer(box), environment()
    flags = ["--bind=/etc/openmpi:/etc/openmpi:ro", *(f"--env={name}={value}" for name, value in env.items())]
    inside = ["sh", "-c", 'test -n "$APPTAINER_CONTAINER" && ip link set lo up && exec "$@"', "sh"]
    return through(box, lambda words: apptainer.command([*inside, *words], flags, [env["POCL_CACHE_DIR"]]))


def across_two_agents(box):
    """As a gang with a rank on each, which talk by TCP between their network namespaces."""
    cluster, serial = SplitCluster(box), itertools.count()
    cluster.start(cluster.node("n0"), cluster.node("n1"))
    master, cache = cluster.master, cluster.results / "kernels"
    shutil.copytree(_kernel_cache().name, cache)
    subprocess.run(["chmod", "-R", "a+rwX", cache], check=True)  # ranks do not run as root
    memory = round(0.55 * cluster.reported("n0")["free"]["memory"])  # so much that a node holds one rank

    def solve(*flags):
        name, env = f"lu{next(serial)}", environment() | {"POCL_CACHE_DIR": str(cache)}
        item = master.submit(name, ranks=2, memory=memory, run={"command": cluster.mpi(*SOLVER, *flags), "env": env})
        assert {rank["node"] for rank in item["ranks"]} == {"n0", "n1"}, item
        until(lambda: master.workload(name)["finished_at"], lambda: master.output(name), LONGEST_S, 0.2)
        assert master.workload(name)["state"] == "succeeded", master.output(name)
        return results(master.output(name))

    return solve


def on_a_remote_device(box):
    """Both ranks share one loan, from another network namespace."""
    pool, serial = Pool(box), itertools.count()
    pool.serving("n")
    inside = ["sh", "-c", 'test "$(clinfo --list | grep Platform)" = "Platform #0: qosagent pool" && exec "$@"', "sh"]
    return through(box, lambda words: pool.command(f"lu{next(serial)}", [], [*inside, *words]), env=pool.env)


PLACES = {
    "bare metal": on_bare_metal,
    "Apptainer": in_apptainer,
    "two agents": across_two_agents,
    "a remote device": on_a_remote_device,
}


def _move_device_thread(pid, group):
    """A card does not run on its job's CPU time, so PoCL's thread must not. After the first, it is the busiest."""
    others = (thread for thread in psutil.Process(pid).threads() if thread.id != pid)
    busiest = max(others, key=lambda thread: thread.user_time)
    for folder in group.folders:
        if (file := folder / ("cgroup.threads" if IS_V2 else "tasks")).exists():
            file.write_text(str(busiest.id))


def shares_around_a_cap(box, field, mode, size=4800, block=88):
    """In one solve, an agent gives the job one of CAPS, and later lifts it. Gives the device's share of the columns
    before, under and after the cap, and the solve's result."""
    agent = Agent(box, gpu={"backend": "opencl"}).start()
    job, device = box.group("host/job"), box.group("host/device")
    if IS_V2:
        for group in (job, device):
            (group.folder / "cgroup.type").write_text("threaded")
    agent.manage(job, "--gpu-weight", 1)
    env = agent.env | agent.ask("about")["gpu_environment"] | environment() | {"TMPDIR": str(box.folder)}
    words = [*Namespace(box).enter, *command("--size", size, "--block", block, "--mode", mode, "--trace")]
    trace = box.folder / "lu.trace"
    with trace.open("w") as file:
        process = job.start(words, cpus=None, env=env, stdout=file)

    def steps():
        return [json.loads(line) for line in trace.read_text().split("\n")[:-1] if '"step"' in line]

    def settled_share():
        last = len(steps()) + SETTLING_STEPS + COUNTED_STEPS
        until(lambda: process.poll() is not None or len(steps()) >= last, trace.read_text, LONGEST_S)
        assert len(steps()) >= last, f"it ended too soon:\n{trace.read_text()}"
        return statistics.median(step["device_columns"] / step["columns"] for step in steps()[:last][-COUNTED_STEPS:])

    shares = {"before": settled_share()}
    _move_device_thread(process.pid, device)
    agent.ctl("set-sla", "job", f"--{field.replace('.', '-')}", CAPS[field])
    shares["capped"] = settled_share()
    agent.ctl("set-sla", "job", "--unset", field)
    shares["lifted"] = settled_share()
    assert process.wait(LONGEST_S) == 0 and "Traceback" not in agent.log(), trace.read_text() + agent.log()
    return shares, *results(trace.read_text())
