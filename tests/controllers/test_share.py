import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from controllers.share import Claim, Pool, Tier, share, share_pools

EPSILON = 1e-6
amounts = st.integers(0, 4000).map(lambda thousandths: thousandths / 1000)
claim = st.builds(
    Claim,
    limit=amounts,
    floor=amounts.map(lambda amount: amount / 8),
    need=amounts,
    margin=amounts.map(lambda amount: amount / 8),
    priority=st.sampled_from([0, 100, 1000]),
    weight=st.sampled_from([0.01, 1, 3, 10_000]),
    tier=st.sampled_from(Tier),
    tenant=st.sampled_from(["", "a", "b"]),
)
claims = st.dictionaries(st.sampled_from("abcdefgh"), claim, min_size=1)
capacities = st.integers(1, 16).map(lambda halves: halves / 2)


def totals(shared):
    return {name: amount.total for name, amount in shared.items()}


@given(capacities, claims)
def test_nothing_is_overbooked_and_nothing_wanted_is_left_idle(capacity, claims):
    shared = share(capacity, claims, {"a": 2})
    assert all(0 <= a.guaranteed <= a.total <= claims[name].limit + EPSILON for name, a in shared.items())
    assert sum(totals(shared).values()) == approx(min(capacity, sum(c.limit for c in claims.values())), abs=EPSILON)


@given(claims)
def test_floors_that_fit_are_always_met(claims):
    shared = share(sum(c.floor for c in claims.values()), claims)
    assert all(shared[name].guaranteed >= min(c.floor, c.limit) - EPSILON for name, c in claims.items())


@given(capacities, claims)
def test_a_need_goes_short_only_when_all_below_it_are_at_their_floors(capacity, claims):
    got = totals(share(capacity, claims))
    for name, short in claims.items():
        if got[name] < min(short.need, short.limit) - EPSILON:
            assert all(got[n] <= c.floor + EPSILON for n, c in claims.items() if c.priority < short.priority)


@given(capacities, claims)
def test_a_later_tier_gets_a_surplus_only_when_earlier_ones_are_full(capacity, claims):
    shared = share(capacity, claims)
    for name, later in claims.items():
        if shared[name].total > shared[name].guaranteed + EPSILON:
            assert all(shared[n].total >= c.limit - EPSILON for n, c in claims.items() if c.tier < later.tier)


@given(capacities, claims)
def test_the_order_of_claims_does_not_matter(capacity, claims):
    assert totals(share(capacity, dict(reversed(claims.items())))) == approx(
        totals(share(capacity, claims)), abs=EPSILON
    )


@given(claims, st.lists(st.tuples(capacities, st.sets(st.sampled_from("abcdefgh"))), max_size=4))
def test_no_pool_is_overfilled(claims, shapes):
    pools = [Pool(8, claims), *(Pool(capacity, members & claims.keys()) for capacity, members in shapes)]
    got = totals(share_pools(pools, claims))
    assert all(sum(got[name] for name in pool.members) <= pool.capacity + EPSILON for pool in pools)


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ({"a": Claim(9, weight=3), "b": Claim(9)}, {"a": 0.75, "b": 0.25}),
        ({"a": Claim(9, floor=0.6), "b": Claim(9)}, {"a": 0.8, "b": 0.2}),
        ({"a": Claim(9, need=0.9), "b": Claim(9, need=0.6)}, {"a": 0.6, "b": 0.4}),
        ({"a": Claim(9, need=0.9, priority=1), "b": Claim(9, need=0.6)}, {"a": 0.9, "b": 0.1}),
        ({"a": Claim(9, need=0.3, tier=Tier.TARGET), "b": Claim(9, tier=Tier.BEST_EFFORT)}, {"a": 0.3, "b": 0.7}),
        ({"a": Claim(0.1, floor=0.5), "b": Claim(9)}, {"a": 0.1, "b": 0.9}),
        ({"a": Claim(9, tenant="x"), "b": Claim(9), "c": Claim(9)}, {"a": 0.5, "b": 0.25, "c": 0.25}),
    ],
)
def test_worked_examples_on_one_core(claims, expected):
    assert totals(share(1, claims)) == approx(expected)


def test_two_pinned_to_one_core_compete_while_the_host_is_idle():
    claims = {"a": Claim(1, need=0.7), "b": Claim(1, tier=Tier.BEST_EFFORT), "free": Claim(16)}
    got = totals(share_pools([Pool(16, claims), Pool(1, ["a", "b"])], {**claims, "a": Claim(0.7, need=0.7)}))
    assert got["a"] == approx(0.7)
    assert got["b"] <= 0.3 + EPSILON
    assert sum(got.values()) == approx(16)
