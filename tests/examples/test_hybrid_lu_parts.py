"""The parts of the solver that need neither MPI nor a device."""

from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
import scipy.stats

from examples.hybrid_lu.choice import GPU_TILE, choose, tile_for
from examples.hybrid_lu.matrix import entries
from examples.hybrid_lu.options import Refused
from examples.hybrid_lu.split import Rate, adapted_columns, balanced_share


def device(name, kind=cl.device_type.GPU, extensions="cl_khr_icd cl_khr_fp64"):
    return SimpleNamespace(name=name, type=kind, extensions=extensions, local_mem_size=32 << 10)


def test_entries_are_uniform_and_depend_on_their_place_and_the_seed_alone():
    whole, rows, columns = entries(7, np.arange(200), np.arange(201)), np.array([3, 150]), np.array([0, 64, 200])
    assert (entries(7, rows, columns) == whole[np.ix_(rows, columns)]).all()
    assert not (entries(8, np.arange(200), np.arange(201)) == whole).any()
    assert scipy.stats.kstest(whole.ravel(), "uniform", (-0.5, 1)).pvalue > 0.01


def test_ranks_take_the_cards_with_double_precision_in_turn():
    devices = [device("host", cl.device_type.CPU), device("old", extensions="cl_khr_fp16"), device("a"), device("b")]
    assert [choose(devices, "", rank).name for rank in range(3)] == ["a", "b", "a"]
    assert choose(devices, "HOST", 1).name == "host"
    with pytest.raises(Refused, match="old lacks double precision"):
        choose(devices, "old", 0)
    with pytest.raises(Refused, match="there is no OpenCL device"):
        choose([], "", 0)


def test_a_device_with_the_least_local_memory_that_opencl_allows_gets_a_tile_that_fits():
    assert tile_for(device("host", cl.device_type.CPU)) == tile_for(device("card")) == GPU_TILE
    assert GPU_TILE.local_bytes <= 32 << 10


def test_the_split_finds_the_ratio_of_the_speeds_and_comes_back_from_either_end():
    host, card, held = Rate(), Rate(), 0
    for card_speed, expected in ((3, 750), (1e-4, 16), (1, 500), (1e4, 900), (0.25, 200)):  # the host's is 1
        for _ in range(30):
            held = adapted_columns(balanced_share([(host.per_s, card.per_s)], 0.5), 1000, 100, held)
            host.record(1000 - held, 1000 - held)
            card.record(held, held / card_speed)
        assert held == pytest.approx(expected, rel=0.11)


def test_the_slowest_rank_of_a_grids_column_sets_its_split():
    assert balanced_share([(10, 90), (30, 10), (0, 0)], 0.9) == 0.5
