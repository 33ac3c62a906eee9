import random

from pytest import approx

from controllers.cpu.open_loop import allocation
from qosagent.ctl.calibrate import fit


def test_the_fit_finds_the_cores_that_a_queue_needs():
    """An M/M/1 queue with 0.3 cores of load and 2 ms requests has a p99 of ln(100) × 2 ms / (cores - 0.3)."""
    chance = random.Random(1)
    points = [
        {
            "cores": c,
            "used_cores": 0.3,
            "rate": 150,
            "latencies_seconds": {"p99": 0.0092 / (c - 0.3) * chance.gauss(1, 0.05)},
        }
        for c in (1, 0.9, 0.66, 0.51, 0.42, 0.36)
    ]
    cores = allocation(fit(points), None, {"p99": 0.04}, 0)
    assert 0.025 < 0.0092 / (cores - 0.3) < 0.04


def test_the_fit_finds_the_cost_of_a_frame_and_never_goes_below_the_floor():
    points = [
        {"cores": c, "used_cores": min(c, 1), "rate": 100 * min(c, 1), "latencies_seconds": {}} for c in (4, 0.8, 0.3)
    ]
    assert allocation(fit(points), 30, {}, 0) == approx(0.315, abs=0.005)
    assert allocation(fit(points), 30, {}, 0.5) == allocation(None, 30, {}, 0.5) == 0.5
