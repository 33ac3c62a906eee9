import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controllers.sizing import Amounts, Sizing, Target, step, urgency

TICK_S = 0.1
FPS_30 = Target(rate=30)
P99_50_MS = Target(urgency=urgency(0.99, 0.05))


def frames(state, target, cost_s, cores, seconds, batch=1, bits=0.0, gpu_s=0.0):
    """A job that takes all of `cores`, and reports whole batches."""
    done = 0.0
    for _ in range(round(seconds / TICK_S)):
        work, done = divmod(done + cores * TICK_S / cost_s, batch)
        pace = cores / cost_s
        state = step(state, target, TICK_S, work * batch, Amounts(cores, pace * bits, pace * gpu_s))
    return state


def silent(state, target, cores, seconds):
    for _ in range(round(seconds / TICK_S)):
        state = step(state, target, TICK_S, 0, Amounts(cores))
    return state


def requests(state, target, rate, cost_s, seconds, seed=1):
    chance = random.Random(seed)
    at = chance.expovariate(rate)
    for tick in range(1, round(seconds / TICK_S) + 1):
        count = 0
        while at < tick * TICK_S:
            count, at = count + 1, at + chance.expovariate(rate)
        state = step(state, target, TICK_S, count, Amounts(count * cost_s / TICK_S))
    return state


@given(st.floats(0.001, 0.03), st.floats(0.2, 5), st.floats(0, 3))
def test_a_rate_needs_its_cost_times_its_target_whatever_it_gets_and_however_long_it_took_to_start(
    cost_s, given_part, start_up_s
):
    exact = 30 * cost_s
    state = silent(Sizing(), FPS_30, 1.0, start_up_s)
    assert state.need is None
    state = frames(state, FPS_30, cost_s, exact * given_part, 4)
    assert 1.02 * exact < state.need.cpu < 1.15 * exact


def test_the_link_and_the_gpu_are_sized_in_the_same_way():
    need = frames(Sizing(), FPS_30, 0.005, 0.5, 4, bits=1e5, gpu_s=0.008).need
    assert need == pytest.approx((0.159, 3.18e6, 0.254), rel=0.02)


def test_nothing_is_said_after_a_second_of_work():
    assert frames(Sizing(), FPS_30, 0.005, 0.15, 1).need is None


@pytest.mark.parametrize(("target", "cost_s", "batch"), [(Target(rate=0.1), 3.0, 1), (FPS_30, 0.01, 900)])
def test_rare_reports_size_it_too(target, cost_s, batch):
    assert frames(Sizing(), target, cost_s, 0.3, 200, batch).need.cpu == pytest.approx(0.318, rel=0.03)


def test_a_need_rises_within_seconds_and_fades_over_minutes():
    state = frames(Sizing(), FPS_30, 0.005, 0.3, 400)
    state = frames(state, FPS_30, 0.01, 0.3, 4)
    assert state.need.cpu > 0.31
    state = frames(state, FPS_30, 0.005, 0.3, 20)
    assert state.need.cpu > 0.29
    assert frames(state, FPS_30, 0.005, 0.3, 1200).need.cpu < 0.18


def test_a_costly_warm_up_is_soon_forgotten():
    assert frames(frames(Sizing(), FPS_30, 0.02, 1, 2.5), FPS_30, 0.005, 1, 120).need.cpu < 0.22


@pytest.mark.parametrize("is_told", [True, False])
def test_the_start_up_of_a_second_run_is_no_cost_either(is_told):
    state = frames(Sizing(), FPS_30, 0.005, 0.15, 5)
    state = silent(state.restarted(), FPS_30, 1.0, 0.5) if is_told else silent(state, FPS_30, 1.0, 2)
    assert frames(state, FPS_30, 0.005, 0.15, 3).need.cpu < 0.18


def test_a_quiet_spell_leaves_a_service_its_need():
    busy = requests(Sizing(), P99_50_MS, 200, 0.002, 60)
    assert silent(busy, P99_50_MS, 0.001, 600).need == busy.need
    assert requests(busy, P99_50_MS, 0.2, 0.002, 3600).need.cpu > 0.85 * busy.need.cpu


@pytest.mark.parametrize(("rate", "cost_s", "target_s"), [(50, 0.002, 0.1), (200, 0.002, 0.02), (20, 0.005, 0.02)])
def test_a_core_that_is_filled_with_services_by_their_needs_meets_their_latency(rate, cost_s, target_s):
    cores = requests(Sizing(), Target(urgency=urgency(0.99, target_s)), rate, cost_s, 20).need.cpu
    chance, backlog_s, latencies = random.Random(2), 0.0, []
    for _ in range(30_000):
        backlog_s = max(0.0, backlog_s - chance.expovariate(rate / cores)) + cost_s
        latencies.append(backlog_s)
    assert 0.1 * target_s < sorted(latencies)[-300] < target_s


def test_a_stall_target_is_sized_from_its_use_alone():
    target = Target(stall=True)
    assert 0.3 < silent(silent(Sizing(), target, 1.0, 0.8), target, 0.3, 4).need.cpu < 0.65


@given(
    st.builds(Target, st.sampled_from([0, 0.01, 30]), st.sampled_from([0, 1, 1e6]), st.booleans()),
    st.lists(st.tuples(st.floats(1e-6, 100), st.sampled_from([0, 1e-3, 1, 1e15]), st.floats(0, 1e4)), max_size=30),
)
def test_a_need_is_always_a_finite_amount(target, readings):
    state = Sizing()
    for seconds, work, used in readings:
        state = step(state, target, seconds, work, Amounts(used, used, used))
        assert all(0 <= amount < math.inf for amount in state.need or ())
