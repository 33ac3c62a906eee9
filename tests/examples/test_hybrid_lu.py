"""The solver's answers, against scipy's, and its failures. It runs on PoCL, a CPU device."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg

from examples.hybrid_lu.matrix import entries
from testbed import lu
from testbed.agent import Agent
from testbed.checkout import REPO
from testbed.network import Namespace

INSIDE = ("env", f"PYTHONPATH={REPO}", sys.executable, Path(__file__).with_name("inside_lu.py"))
MODES, SWITCHES = ("cpu", "device"), ("look-ahead", "double-buffering", "queues", "tiling", "adaptive")
COMBINATIONS = [
    {"mode": mode, "off": off}
    for mode in MODES
    for count in range(len(SWITCHES) + 1)
    for off in itertools.combinations(SWITCHES, count)
]
SHAPES = [(1, 1), (2, 8), (7, 1), (32, 16), (33, 16), (63, 64), (130, 7), (300, 131)]  # size and block


@pytest.fixture
def run(box):
    enter = Namespace(box).enter

    def ended(*flags, code=0, env=(), **options):
        return lu.run(box, [*enter, *lu.command(*flags, **options)], code, env)

    return ended


@pytest.fixture
def check_against_scipy(box, run):
    def check(cases, ranks=1):
        cases = [{"seed": seed, "strip": 24} | case for seed, case in enumerate(cases)]
        (file := box.folder / "cases.json").write_text(json.dumps(cases))
        found = lu.results(run("solve", file, ranks=ranks, program=INSIDE).stdout)
        assert len(found) == len(cases)
        for case, result in zip(cases, found, strict=True):
            size, x = case["size"], np.array(result["x"])
            system = entries(case["seed"], np.arange(size), np.arange(size + 1))
            a, b = system[:, :-1], system[:, -1]
            expected = scipy.linalg.solve(a, b)
            assert np.abs(x - expected).max() <= 1e-8 * np.abs(expected).max(), case
            assert result["residual"] < 16 < result["residual_if_off"] and np.isnan(result["residual_if_nan"]), case
            error, norm_a, norm_x, norm_b = (np.linalg.norm(v, np.inf) for v in (a @ (x + 1e-6) - b, a, x + 1e-6, b))
            by_hpl = error / (1.110223e-16 * (norm_a * norm_x + norm_b) * size)
            assert result["residual_if_off"] == pytest.approx(by_hpl, rel=1e-3), case
        return found

    return check


def shapes(**more):
    return [{"size": size, "block": block, "mode": mode} | more for size, block in SHAPES for mode in MODES]


def test_one_rank_agrees_with_scipy_for_every_combination_of_switches_and_any_shape(check_against_scipy):
    cases = [{"size": 120 + n, "block": 16} | switches for n, switches in enumerate(COMBINATIONS)]
    fixed = [case for share in (0, 1) for case in shapes(share=share, off=["adaptive"])]
    found = check_against_scipy([*cases, *shapes(), *fixed])
    assert len(cases) == 64 and all(result["device_share"] > 0.05 for result in found[:64])


def test_four_ranks_agree_with_scipy_on_every_grid(check_against_scipy):
    cases = [{"size": 100 + n, "block": 16, "p": 2} | switches for n, switches in enumerate(COMBINATIONS)]
    ragged = [case for p in (1, 2, 4) for case in shapes(p=p) if case["block"] != 7]
    check_against_scipy([*cases, *ragged], ranks=4)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3, 6])
def test_seeded_random_cases_agree_with_scipy_with_either_tile(check_against_scipy, ranks):
    random, rows = np.random.default_rng(ranks), [p for p in range(1, ranks + 1) if ranks % p == 0]
    cases = [
        {"size": int(random.integers(1, 500)), "block": int(random.integers(5, 150)), "share": random.random()}
        | {"strip": int(random.integers(5, 200)), "p": int(random.choice(rows)), "tile": tile}
        | switches
        for switches in COMBINATIONS
        for tile in ("CPU_TILE", "GPU_TILE")
    ]
    check_against_scipy(cases, ranks)


def test_bytes_and_operations_are_counted_and_the_device_centric_mode_moves_fewer_bytes(run):
    size, block = 512, 32
    lines = run("--size", size, "--block", block, "--share", 1, "--no-adaptive", "--sweep", "modes", "--trace").stdout
    cpu, device = lu.results(lines)
    # Under a panel are `left` rows. The device has all columns but the next panel's, and b.
    lefts = range(size - block, 0, -block)
    assert [json.loads(line)["device_columns"] for line in lines.splitlines()[:15]] == [n - block + 1 for n in lefts]
    trailing = sum(8 * left * (left - block + 1) for left in lefts)
    factors = sum(8 * block * (left + left - block + 1) for left in lefts)
    assert (cpu["bytes_to_device"], cpu["bytes_from_device"]) == (trailing + factors, trailing)
    assert 2 * 8 * (size - 2 * block) ** 2 < lu.bytes_moved(device) < 0.6 * lu.bytes_moved(cpu)
    assert cpu["gflops"] * cpu["seconds"] * 1e9 == pytest.approx(size * size * (2 / 3 * size + 1.5))
    assert cpu["is_cpu_device"] and cpu["passed"] and device["passed"]


def test_a_kernel_that_is_left_out_fails_the_check(run):
    [result] = lu.results(run("skip", "--json", "--size", 200, "--block", 16, program=INSIDE, code=1).stdout)
    assert result["residual"] > 1e6 and not result["passed"]


def test_a_fault_in_one_ranks_device_thread_ends_all_ranks(run):
    flags = ("--size", 200, "--block", 16, "--grid", "2x1")
    done = run("crash", *flags, program=INSIDE, ranks=2, code=3)
    assert "rank 1: " in done.stderr and "a planted fault" in done.stderr and "PASSED" not in done.stdout


@pytest.mark.slow
def test_a_rank_without_a_device_says_so_and_ends_the_others(box, run):
    (none := box.folder / "vendors").mkdir()
    done = run(":", "-n", 1, "env", f"OCL_ICD_VENDORS={none}", *lu.SOLVER, ranks=2, code=2)
    assert "error: rank 2: there is no OpenCL device" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "code", "expected"),
    [
        (["--size", 0], 2, "--size: 0 is not from 1 to"),
        (["--share", "nan"], 2, "--share: nan is not from 0 to 1"),
        (["--grid", "2"], 2, "such as 2x4"),
        (["--grid", "2x2"], 2, "2x2 needs 4 ranks, and there are 1"),
        (["--device", "absent"], 2, 'no device has "absent" in its name'),
        (["--size", 10**7], 2, "of the host's memory"),
        (["--size", 50, "--threshold", 0], 1, '"passed": false'),
    ],
)
def test_bad_input_is_refused_in_a_sentence(run, flags, code, expected):
    done = run(*flags, code=code)
    assert expected in done.stdout + done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_matrix_beyond_the_agents_memory_cap_is_refused_and_the_remedy_works(box, run):
    agent = Agent(box, gpu={"backend": "opencl"}).start()
    capped = agent.ctl_command("run", "lu", "--gpu-memory", "12Mi", "--")
    said = run("--size", 1500, program=(*capped, *lu.SOLVER), env=agent.env, code=2).stderr
    assert "and may have 12.0 MiB. Use --mode cpu" in said
    said = run(program=(*capped, *lu.command("--size", 1200, "--strip", 32, ranks=2)), env=agent.env, code=2).stderr
    assert "other ranks or programs have left less" in said
    [result] = lu.results(run("--size", 1500, "--mode", "cpu", program=(*capped, *lu.SOLVER), env=agent.env).stdout)
    assert result["passed"]
