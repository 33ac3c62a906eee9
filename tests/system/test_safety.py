"""The host is never left worse than it was found."""

import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from testbed import mortal
from testbed.agent import Agent
from testbed.sandbox import BURST, QUOTA, SPIN, WEIGHT
from testbed.waiting import PATIENCE, until
from tests.system.checks import await_cores, spinning


@pytest.fixture
def hog(box):
    group = spinning(box, "hog")
    group.set_weight(300)
    return group


def held(group):
    return group.is_idle() and group.quota() == 0.25


def hold(agent, group):
    return agent.manage(group, "--best-effort", "--cpu-max", 0.25)


def test_a_stop_restores_and_the_next_start_applies_again(box, agent, hog):
    hog.set_quota(0.8, 50_000)
    hog.set(BURST, 30_000)
    before = box.settings()
    hold(agent, hog)
    assert held(hog)
    changes = json.loads(agent.ctl("changes", "--json").stdout)["changes"]
    assert (before[str(hog.folder)][WEIGHT], "idle") in [(change["original"], change["current"]) for change in changes]
    assert agent.stop() == 0
    assert box.settings() == before
    await_cores([hog], lambda cores: cores > 0.6)
    agent.start()
    assert held(hog)
    agent.ctl("remove", "hog")
    assert box.settings() == before
    assert agent.ask("changes") == {"changes": []}


def test_an_overwritten_setting_is_repaired_and_becomes_the_one_to_restore(agent, hog):
    hold(agent, hog)
    hog.set_quota(0.9)
    until(lambda: held(hog), timeout_s=3)
    until(lambda: "was overwritten" in agent.log())
    agent.stop()
    assert hog.quota() == 0.9


def test_the_operators_limit_stays_a_ceiling_whenever_it_is_set(agent, hog):
    hog.set_quota(0.2)
    assert "stays a ceiling" in agent.manage(hog, "--cpu-min", 0.4, "--cpu-max", 0.5).stderr
    assert hog.quota() == 0.2
    hog.set_quota(0.9)
    until(lambda: hog.quota() == 0.5)
    hog.set_quota(0.1)
    seen = set()
    until(lambda: seen.add(hog.quota()) or QUOTA not in [c["setting"] for c in agent.ask("changes")["changes"]])
    assert seen == {0.1}
    agent.stop()
    assert hog.quota() == 0.1


def test_caps_fit_between_a_parents_quota_and_a_childs(box, agent):
    parent, middle, child = box.group("a"), box.group("a/b"), spinning(box, "a/b/c")
    parent.set_quota(0.8)
    child.set_quota(0.6)
    before = box.settings()
    agent.manage(middle, "--cpu-max", 1.5)
    assert agent.status("b")["state"] == "no-target"
    agent.manage(middle, "--cpu-max", 0.2)
    await_cores([child], lambda cores: 0.15 < cores < 0.25)
    assert agent.stop() == 0
    assert box.settings() == before


def test_a_cgroup_may_come_late_vanish_and_come_back(box, agent):
    group = box.group("hog", create=False)
    assert "waiting" in hold(agent, group).stdout
    for _ in range(2):
        group.create().start(SPIN)
        until(lambda: held(group), timeout_s=3)
        until(lambda: 0.15 < agent.status("hog")["observed"]["cpu_cores"] < 0.35)
        group.destroy()
    agent.await_state("hog", "waiting")
    assert agent.ask("changes") == {"changes": []}


def test_a_pause_restores_leaves_the_operator_alone_and_outlasts_a_restart(box, agent, hog):
    before = box.settings()
    hold(agent, hog)
    agent.ctl("pause")
    assert box.settings() == before
    hog.set_quota(0.7)
    agent.stop(signal.SIGKILL)
    agent.start()
    assert (agent.status("hog")["state"], hog.quota()) == ("paused", 0.7)
    assert "whole node" in agent.ctl("resume", "hog", code=1).stderr
    agent.ctl("resume")
    assert held(hog)
    agent.ctl("pause", "hog", "--for", f"{2 * PATIENCE}s")
    assert hog.quota() == 0.7
    until(lambda: held(hog))


def test_observing_and_dry_runs_change_nothing(box, hog):
    before, agent = box.settings(), Agent(box).start("--dry-run")
    hold(agent, hog)
    agent.ctl("set-sla", "one", "--pid", hog.start(SPIN).pid, "--cpu-max", 0.1)
    until(lambda: "hog: would set" in agent.log())
    until(lambda: agent.status("one")["observed"]["cpu_cores"] > 0.3)
    assert box.settings() == before
    agent.stop()
    assert not (box.folder / "state").exists()
    agent.start().manage(hog, "--observe", "--stall", "1%", "--cpu-max", 0.1)
    agent.await_state("hog", "violated")
    assert box.settings() == before


def test_restore_undoes_a_dead_agents_work_even_with_a_broken_configuration(box, agent, hog):
    before = box.settings()
    hold(agent, hog)
    for command in ("run", "restore"):
        assert "already running" in agent.command(command, code=1).stderr
    assert held(hog) and agent.answers()
    agent.stop(signal.SIGKILL)
    agent.config_path.write_text(agent.config_path.read_text() + "{oops")
    agent.command("restore", code=2)
    assert box.settings() == before
    agent.configure()
    assert "undone: 0" in agent.command("restore").stdout


@pytest.mark.parametrize("seed", range(4))
def test_kills_at_seeded_writes_lose_no_original_and_no_acknowledged_sla(box, hog, seed):
    service, shared = spinning(box, "a/api"), box.group("session")
    process, _ = shared.start(SPIN), shared.start(SPIN)
    before, agent, chance = box.settings(), Agent(box), random.Random(seed)
    wanted = {
        "hog": ["--cgroup", hog.path, "--best-effort", "--cpu-max", "0.25"],
        "api": ["--cgroup", service.path, "--stall", "5%"],
        "one": ["--pid", str(process.pid), "--cpu-max", "0.1"],
    }
    acknowledged = set()
    for point in (chance.randrange(8), chance.randrange(8, 30), chance.randrange(30, 60)):
        agent.spawn(launcher=[sys.executable, "-P", mortal.__file__, str(point)])
        until(lambda: agent.answers() or agent.process.poll() is not None)
        for name, flags in wanted.items():
            command = [agent.programs / "qosctl", "set-sla", name, *flags]
            if subprocess.run(command, env=agent.env, capture_output=True).returncode == 0:
                acknowledged.add(name)
        agent.stop()  # if it still lives, the kill comes while it restores
        if chance.random() < 0.5:
            agent.command("restore")
            assert box.settings() == before
    assert agent.log().count("dying") >= 2
    agent.start()
    assert acknowledged <= {workload["name"] for workload in agent.ask("status")["workloads"]}
    assert agent.stop() == 0
    assert box.settings() == before


def test_a_full_state_folder_loses_nothing_and_throttles_nobody_unjournalled(box, hog):
    state, late = box.folder / "state", box.group("late", create=False)
    state.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128k", "qostest", state], check=True)
    box.cleanups.callback(subprocess.run, ["umount", state], check=True)
    other, agent = box.group("other"), Agent(box).start()
    original = box.settings()[str(hog.folder)]
    hold(agent, hog)
    hold(agent, late)
    with pytest.raises(OSError, match="No space"):
        (state / "filler").write_bytes(bytes(1 << 20))

    refusal = agent.ctl("set-sla", "other", "--cgroup", other.path, "--best-effort", code=1).stderr
    assert "No space left" in refusal and not other.is_idle()
    late.create()
    agent.await_state("late", "unenforced", "cannot be journalled")
    assert not late.is_idle() and late.quota() is None
    hog.set_quota(0.9)
    until(lambda: held(hog))

    agent.stop(signal.SIGKILL)
    agent.start()
    assert [workload["name"] for workload in agent.ask("status")["workloads"]] == ["hog", "late"]
    (state / "filler").unlink()
    until(lambda: held(late))
    with pytest.raises(OSError, match="No space"):
        (state / "filler").write_bytes(bytes(1 << 20))
    assert "will not outlast" in agent.ctl("pause", "late").stderr
    assert agent.stop() == 0
    assert (hog.get(WEIGHT), hog.quota(), late.quota()) == (original[WEIGHT], 0.9, None)


def test_a_pid_is_taken_with_its_children_but_not_its_session_and_is_put_back(box, agent):
    session = box.group("session")
    session.set_quota(0.9)
    bystander, target = session.start(SPIN), session.start(["sh", "-c", "while :; do :; done & wait"])
    before, home = box.settings(), Path(f"/proc/{target.pid}/cgroup").read_text()
    agent.ctl("set-sla", "job", "--pid", target.pid, "--cpu-max", 0.1)
    assert Path(f"/proc/{bystander.pid}/cgroup").read_text() == home
    await_cores(
        [box.group(f"session/qos-job-{target.pid}", create=False), session],
        lambda job, both: 0.05 < job < 0.15 < 0.7 < both,
    )
    agent.stop(signal.SIGKILL)
    agent.start()
    assert agent.stop() == 0
    assert (box.settings(), Path(f"/proc/{target.pid}/cgroup").read_text()) == (before, home)
    agent.start()
    target.kill()
    agent.await_state("job", "waiting", "has ended")
    until(lambda: box.settings() == before)


def test_a_reused_pid_is_not_taken_for_the_old_process(box, agent):
    first, second = box.group("first"), box.group("second")
    old = first.start(SPIN)
    agent.ctl("set-sla", "job", "--pid", old.pid, "--best-effort")
    assert first.is_idle()
    agent.stop()
    time.sleep(0.05)
    stored = box.folder / "state/workloads.json"  # as if the kernel had given its pid to a newer process
    stored.write_text(stored.read_text().replace(f'"pid": {old.pid}', f'"pid": {second.start(SPIN).pid}'))
    assert agent.start().status("job")["state"] == "waiting"
    assert not second.is_idle()


def test_files_are_applied_at_start_and_on_sighup_and_a_bad_one_changes_nothing(box, hog):
    folder, other = box.folder / "workloads.d", box.group("other")
    folder.mkdir()
    (folder / "hog.yaml").write_text(
        f"name: hog\nattach: {{cgroup: {hog.folder}}}\nbest_effort: true\ncpu: {{max: 250m}}"
    )
    agent = Agent(box).start()
    assert held(hog)
    for command in (["remove", "hog"], ["set-sla", "hog", "--priority", 1]):
        assert f"defined in {folder}/hog.yaml:1" in agent.ctl(*command, code=1).stderr

    (folder / "hog.yaml").write_text(f"name: other\nattach: {{cgroup: {other.path}}}\nbest_effort: true")
    (folder / "later.yaml").write_text("name: later\nsla:\n  latency: {p99: 20}")
    agent.reload()
    assert "later.yaml:3: sla.latency.p99" in agent.log()
    assert "later.yaml:3: sla.latency.p99" in agent.command("check", code=2).stderr
    assert "later.yaml:3" in agent.ctl("doctor", code=1).stdout
    assert held(hog) and not other.is_idle()

    (folder / "later.yaml").unlink()
    agent.command("check")
    agent.reload()
    until(lambda: other.is_idle() and not hog.is_idle() and hog.quota() is None)


def test_never_touch_covers_what_is_inside_and_what_contains_it(box):
    guarded = box.group("system/ssh.service")
    agent = Agent(box, never_touch=[f"{box.top.path}/*/ssh*"]).start()
    process, before = guarded.start(SPIN), box.settings()
    for target in (guarded.path, f"{guarded.path}/inner", f"{box.top.path}/system"):
        assert "never_touch" in agent.ctl("set-sla", "x", "--cgroup", target, "--best-effort", code=1).stderr
    assert "never_touch" in agent.ctl("set-sla", "x", "--pid", process.pid, "--best-effort", code=1).stderr
    assert box.settings() == before
    hog = box.group("system/hog")
    hold(agent, hog)
    agent.configure(never_touch=[hog.path])
    agent.reload()
    agent.await_state("hog", "unenforced", "never_touch")
    assert not hog.is_idle()


def test_a_parent_limited_meanwhile_does_not_keep_the_child_throttled(box, agent):
    parent, child = box.group("parent"), spinning(box, "parent/child")
    child.set_quota(0.8)
    for lifted in (True, False):
        agent.manage(child, "--cpu-max", 0.05)
        parent.set_quota(0.5)
        agent.ctl("remove", "child")
        await_cores([child], lambda cores: cores > 0.4)
        if lifted:
            parent.set_quota(0.9)
            until(lambda: child.quota() == 0.8)
    assert agent.stop() == 0
    assert child.quota() >= 0.5


def test_correcting_a_pid_frees_the_first_process(box, agent):
    session = box.group("session")
    wrong, right, _ = (session.start(["sleep", "100"]) for _ in range(3))
    home = Path(f"/proc/{wrong.pid}/cgroup").read_text()
    agent.ctl("set-sla", "job", "--pid", wrong.pid, "--cpu-max", 0.1)
    agent.ctl("set-sla", "job", "--pid", right.pid)
    assert Path(f"/proc/{wrong.pid}/cgroup").read_text() == home != Path(f"/proc/{right.pid}/cgroup").read_text()


def test_a_paused_or_observed_ancestor_is_not_raised(box, agent):
    outer, inner, hog = box.group("outer"), spinning(box, "outer/inner"), spinning(box, "hog")
    outer.set_weight(100)
    original = outer.get(WEIGHT)
    agent.manage(hog)
    agent.manage(inner, "--cpu-min", 0.8)
    for command in (["set-sla", "outer", "--observe"], ["pause", "outer"]):
        agent.manage(outer, "--enforce")
        until(lambda: outer.get(WEIGHT) != original)
        agent.ctl(*command)
        assert outer.get(WEIGHT) == original


def test_neither_an_odd_path_nor_a_clash_with_a_file_keeps_the_agent_from_starting(box, hog):
    agent = Agent(box, never_touch=["/nothing"]).start()
    hold(agent, hog)
    assert "waiting" in agent.ctl("set-sla", "odd", "--cgroup", f"{hog.path}/cgroup.procs").stdout
    agent.stop()
    (box.folder / "workloads.d").mkdir()
    (box.folder / "workloads.d/hog.yaml").write_text(f"name: hog\nattach: {{cgroup: {hog.path}}}")
    assert "hog.yaml:1: name: hog is defined by qosctl" in agent.command("check", code=1).stderr
    agent.start()
    assert held(hog)
    agent.ctl("remove", "hog")
    agent.reload()
    until(lambda: [w["origin"] for w in agent.ask("status")["workloads"]] == ["file", "qosctl"])
