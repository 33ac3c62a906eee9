"""The journalled writer, on the real kernel."""

import itertools
import os
import signal

import pytest

from qosagent.cgroups import knobs
from qosagent.state.journal import Journal
from qosagent.state.settings import CARVED, Settings, Wish
from testbed.mortal import die_at
from testbed.sandbox import BURST, IS_V2, QUOTA, WEIGHT


def quota(microseconds):
    return f"{microseconds} 100000" if IS_V2 else str(microseconds)


def wishes(group, values):
    return {(str(group.folder), name): Wish(value, "w", "is tested") for name, value in values.items()}


@pytest.fixture
def group(box):
    """With settings that are not the defaults, so that only the true originals will do."""
    made = box.group("tuned")
    made.set_weight(300)
    made.set_quota(0.8)
    made.set(BURST, 50_000)
    return made


def test_a_kill_at_every_point_loses_no_original(box, group):
    before = box.settings()
    for point in itertools.count():
        if not (child := os.fork()):
            status = 1
            try:
                die_at(point)
                settings = Settings(Journal(box.folder))
                settings.make_cgroup(f"{box.top.folder}/made", CARVED)
                for values in (
                    {WEIGHT: knobs.IDLE, QUOTA: quota(20_000), BURST: "0"},
                    {WEIGHT: "77", QUOTA: quota(30_000), BURST: "0"},
                    {WEIGHT: knobs.IDLE},
                ):
                    settings.hold(wishes(group, values))
                    assert not settings.failures
                status = len(settings.restore_all())
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert Settings(Journal(box.folder)).restore_all() == []
        assert box.settings() == before, f"after a kill at point {point}"
        assert not list(box.folder.glob("journal/*/*"))
        if status != -signal.SIGKILL:
            break
    assert (status, point > 50) == (0, True)


def test_a_value_that_someone_else_set_after_a_crash_is_left_alone(box, group):
    Settings(Journal(box.folder)).hold(wishes(group, {WEIGHT: "77", QUOTA: quota(60_000)}))
    group.set(WEIGHT, 55)
    assert Settings(Journal(box.folder)).restore_all() == []
    assert (group.get(WEIGHT), group.quota()) == ("55", 0.8)


def test_an_entry_for_an_earlier_cgroup_at_the_same_path_is_dropped(box, group):
    Settings(Journal(box.folder)).hold(wishes(group, {WEIGHT: "77"}))
    group.destroy()
    group.create().set(WEIGHT, 77)
    assert Settings(Journal(box.folder)).restore_all() == []
    assert group.get(WEIGHT) == "77"


def test_clearing_cpu_idle_behind_the_agent_does_not_cost_the_original_weight(box, group):
    original, settings = group.get(WEIGHT), Settings(Journal(box.folder))
    settings.hold(wishes(group, {WEIGHT: knobs.IDLE}))
    group.set("cpu.idle", 0)
    settings.verify(list(settings.wishes))
    assert (group.is_idle(), settings.repairs) == (True, 1)
    settings.restore_all()
    assert (group.is_idle(), group.get(WEIGHT)) == (False, original)


def test_a_group_that_was_idle_is_idle_again_afterwards(box, group):
    group.set("cpu.idle", 1)
    settings = Settings(Journal(box.folder))
    settings.hold(wishes(group, {WEIGHT: "77"}))
    assert (group.is_idle(), group.get(WEIGHT)) == (False, "77")
    settings.restore_all()
    assert group.is_idle()


def test_what_already_has_the_wished_value_is_neither_written_nor_journalled(box, group):
    settings = Settings(Journal(box.folder))
    settings.hold(wishes(group, {QUOTA: quota(80_000)}))
    settings.verify(list(settings.wishes))
    assert (settings.writes, settings.entries) == (0, {})
