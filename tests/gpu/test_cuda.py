"""Driver-API programs under the shim and a real agent, on the stand-in for libcuda."""

import itertools
import os
import re
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

from qosagent.gpu.shim.build import build
from testbed import cuda
from testbed.agent import Agent
from testbed.gpu import Program
from testbed.nvml import Card, Nvml
from testbed.sandbox import Sandbox
from testbed.waiting import until

CASES = Path(__file__).parent / "cuda/cases.c"
SANITIZERS = {"address": "-fsanitize=address,undefined", "thread": "-fsanitize=thread"}
LIMITS = {
    "alone": ("--gpu-memory", "100Mi"),
    "paced": ("--gpu-memory", "100Mi", "--gpu-max", "99%"),
    "tenth": ("--gpu-max", "10%"),
}
RUNS = [
    *((case, "paced") for case in re.findall(r"CASE\((\w+)\),", CASES.read_text()) if "no_turn" not in case),
    ("collectives_and_captured_launches_wait_for_no_turn", "tenth"),
    ("threads_launch_allocate_and_end_contexts_at_once", "alone"),
]
RUNS.remove(("print_cards", "paced"))


@pytest.fixture(scope="module")
def agent():
    with Sandbox() as box:
        running = Agent(box, gpu={"backend": "opencl"}).start()
        running.env |= cuda.environment(box.folder, cards=8)
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture(scope="module")
def groups(agent):
    made = {name: agent.sandbox.group(name) for name in LIMITS}
    for name, group in made.items():
        agent.manage(group, *LIMITS[name])
    return made


def build_cases(folder, *flags):
    command = [os.environ.get("CC", "cc"), *cuda.FLAGS, *flags, CASES, cuda.built() / "libcuda.so.1"]
    subprocess.run([*command, "-pthread", "-ldl", "-o", folder / "cases"], check=True)
    return folder / "cases"


@pytest.fixture(scope="module", params=SANITIZERS)
def sanitized(request, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("cuda"), [SANITIZERS[request.param], "-fno-sanitize-recover=all", "-O0"]
    build(folder / "libqosgpu.so", [*flags, "-g", "-Werror"])
    options = ["ASAN_OPTIONS=verify_asan_link_order=0", "TSAN_OPTIONS=atexit_sleep_ms=0:halt_on_error=1"]
    # The sanitizers of gcc 12 cannot cope with the address randomisation of newer kernels.
    return ["setarch", "-R", "env", *options, f"LD_PRELOAD={folder}/libqosgpu.so", build_cases(folder, *flags)]


@pytest.mark.parametrize(("case", "limits"), RUNS)
def test_under_a_sanitizer(agent, groups, sanitized, case, limits):
    environment = agent.env | {"QOS_GPU_SOCKET": str(agent.statsd.with_name("gpu.sock"))}
    program = groups[limits].start([*sanitized, case], cpus=None, env=environment, stderr=subprocess.PIPE, text=True)
    try:
        errors = program.communicate(timeout=30)[1]
    finally:
        program.kill()  # or its memory would count against the cases that follow
    assert program.returncode == 0, errors


def run(agent, name, flags, *tenants):
    """One workload of several tenants, each of which runs for two seconds."""
    outs = [agent.folder / f"{name}-{number}" for number in range(len(tenants))]
    commands = (cuda.tenant(out=out, seconds=2, **options) for out, options in zip(outs, tenants, strict=True))
    script = "".join(f"{shlex.join(command)} & " for command in commands) + "wait"
    command = [agent.programs / "qosctl", "run", name, *flags, "--", "sh", "-c", script]
    process = agent.sandbox.start(command, env=agent.env)
    return [Program(process, out, t["kernel_ms"] * t["batch"] / 1000) for out, t in zip(outs, tenants, strict=True)]


def shares(programs):
    """Over the time in which all were running, once they had settled."""
    assert all(program.process.wait(30) == 0 for program in programs)
    start, end = max(p.batches()[0][0] for p in programs) + 0.3, min(p.batches()[-1][0] for p in programs)
    assert end - start > 0.3
    return [program.rate(start, end) * program.batch_s for program in programs]


def test_every_way_to_launch_and_to_look_up_is_held_to_a_cap(agent):
    ways = list(itertools.product(("kernel", "ex", "cooperative", "graph"), (0, 1)))
    programs, labels = [], []
    for lookup in ("link", "dlsym", "proc"):
        common = {"lookup": lookup, "kernel_ms": 5, "batch": 2}
        tenants = [common | {"launch": way[0], "per_thread": way[1], "device": card} for card, way in enumerate(ways)]
        programs += run(agent, lookup, ("--gpu-max", "10%"), *tenants)
        labels += [(lookup, *way) for way in ways]
    assert dict(zip(labels, shares(programs), strict=True)) == dict.fromkeys(labels, pytest.approx(0.1, abs=0.05))


def test_a_card_is_divided_by_weight_whatever_the_kernels_lengths(agent):
    programs = run(agent, "short", ("--gpu-weight", "3"), {"kernel_ms": 0.5, "batch": 40})
    programs += run(agent, "long", ("--gpu-weight", "1"), {"kernel_ms": 5, "batch": 4})
    short, long = shares(programs)
    assert short / (short + long) == pytest.approx(0.75, abs=0.1)
    assert short + long > 0.6


def test_a_lone_programs_use_is_known_though_few_of_its_kernels_are_timed(agent):
    (program,) = run(agent, "lone", ("--gpu-weight", "1"), {"kernel_ms": 0.05, "batch": 200, "rest_ms": 10})
    until(lambda: any(workload["name"] == "lone" for workload in agent.ask("status")["workloads"]))
    shown = []
    while program.process.poll() is None:
        shown += [device["used_share"] for device in agent.ask("status")["gpus"] if device["id"] == cuda.uuid()]
        time.sleep(0.1)
    # The figure is smoothed over a second, so after two it has come most of the way.
    assert statistics.median(shown[-4:]) == pytest.approx(0.85 * shares([program])[0], rel=0.35)


def test_allocation_ends_at_the_cap_with_the_drivers_own_error(agent):
    done = agent.ctl("run", "filler", "--gpu-memory", "100Mi", "--", *cuda.tenant(fill_mib=30))
    assert done.stdout.split() == [str(100 << 20), str(90 << 20), "2"]


def test_a_program_sees_the_cards_chosen_for_it_unless_it_has_chosen_its_own(box, monkeypatch):
    cards = [Card(cuda.uuid(number), model) for number, model in enumerate(("T4", "A10", "T4", "A10"))]
    monkeypatch.setenv("LD_LIBRARY_PATH", Nvml(box.folder / "nvml", *cards).env["LD_LIBRARY_PATH"])
    agent, group = Agent(box, gpu={"backend": "nvml"}).start(), box.group("picky")
    until(lambda: len(agent.ask("status")["gpus"]) == 4)
    agent.manage(group, "--gpu-models", "A10", "--gpu-count", "2")
    environment = agent.env | cuda.environment(box.folder, cards=4) | agent.ask("about")["gpu_environment"]
    command = [build_cases(box.folder), "print_cards"]

    def seen(**variables):
        return sorted(
            group.start(command, env=environment | variables, stdout=subprocess.PIPE).communicate()[0].split()
        )

    until(lambda: seen() == [b"1", b"3"], seen)
    assert seen(CUDA_VISIBLE_DEVICES="2") == [b"2"]


def test_the_check_of_a_card_says_when_there_is_none():
    command, hidden = [sys.executable, "-m", "benchmarks.card"], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=cuda.REPO, env=hidden, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"error: .*NVIDIA driver.*--stand-in.*\n", done.stderr)
