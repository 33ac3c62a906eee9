from controllers.cpu.values import IDLE_WEIGHT, Goal, Grant, Plan, Why
from qosagent.cgroups import layout
from qosagent.cpu.actuator import Actuator
from qosagent.state.journal import Journal
from qosagent.state.settings import Settings


def act(actuator, path, fence=None, weights=None):
    actuator.survey(path, 0)
    actuator.apply(Plan({"hog": Grant(0.3, 0, Why.SPARE, fence)}, weights or {}), {"hog": Goal(path, frozenset({0}))})


def test_without_cpu_idle_the_least_weight_stands_in(tmp_path):
    """On a stand-in for the folder that a kernel before 5.15 shows."""
    (tmp_path / "hog").mkdir()
    for name, value in {"cpu.shares": "9", "cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}.items():
        (tmp_path / "hog" / name).write_text(value)
    settings = Settings(Journal(tmp_path))
    act(Actuator(layout.Hierarchy(str(tmp_path), "cpu"), settings), "/hog", weights={"/hog": (IDLE_WEIGHT, "hog")})
    assert (tmp_path / "hog/cpu.shares").read_text() == "2"
    assert settings.restore_all() == []
    assert (tmp_path / "hog/cpu.shares").read_text() == "9"


def test_a_fence_is_not_rewritten_for_small_moves_since_each_write_refills_it(box):
    hog, settings = box.group("hog"), Settings(Journal(box.folder))
    actuator = Actuator(layout.detect().cpu, settings)
    act(actuator, hog.path, 0.3)
    writes = settings.writes
    for fence in (0.305, 0.295, 0.31, 0.3):
        act(actuator, hog.path, fence)
    assert (settings.writes, hog.quota()) == (writes, 0.3)
    act(actuator, hog.path, 0.4)
    assert (settings.writes, hog.quota()) == (writes + 1, 0.4)
