"""Shaping is repaired while the agent runs, gone when it stops, and never costs anyone else a qdisc."""

import itertools
import json
import os
import re
import shutil
import signal
import sys
import time

import pytest

from qosagent.net import nft
from testbed.agent import BIN, Agent
from testbed.checkout import REPO
from testbed.waiting import until
from tests.system.checks import await_mbits, near

ETH0 = {"interfaces": {"eth0": {"capacity": "100mbit"}}}


def capped(box, shaper, *flags):
    group = box.group("hog")
    shaper.manage(group, "--net-max", "20mbit", *flags)
    return group


def await_the_cap(network, group, **options):
    flow = network.flow(group, **options)
    await_mbits([flow], lambda rate: near(rate, 19), seconds=0.5)
    flow.stop()


@pytest.mark.parametrize("ending", ["stop", "kill", "remove", "pause", "observe", "unconfigure"])
def test_nothing_is_left(box, network, shaper, ending):
    network.guest("guest0", 3, "br0")
    before = network.host.shaping()
    group = capped(box, shaper, "--net-ingress-max", "20mbit", "--net-device", "guest0")
    for made in ("htb 7173:", "table inet qosagent", "table bridge qosagent", "table netdev qosagent", "qosagent0"):
        assert made in network.host.shaping()
    if ending == "stop":
        assert shaper.stop() == 0
    elif ending == "kill":
        shaper.stop(signal.SIGKILL)
        assert "undone: 0" not in shaper.command("restore").stdout
    elif ending == "unconfigure":
        shaper.configure(net={})
        shaper.reload()
        shaper.await_state("hog", "unenforced", "no interface is shaped")
    elif ending == "observe":
        shaper.manage(group, "--observe")
    else:
        shaper.ctl(ending, "hog")
    assert network.host.shaping() == before
    assert not list(box.folder.glob("state/journal/*/*"))


def test_a_kill_at_any_point_leaves_nothing_that_restore_does_not_remove(box, network):
    before, group = network.host.shaping(), box.group("hog")
    (box.folder / "workloads.d").mkdir()
    spec = {"name": "hog", "attach": {"cgroup": group.path}, "net": {"ingress_max": "1mbit"}}
    (box.folder / "workloads.d/hog.json").write_text(json.dumps(spec))
    agent = Agent(box, namespace=network.host, net=ETH0).start()
    agent.stop()
    for point in itertools.count(0, 5):
        agent.spawn(launcher=["env", f"PYTHONPATH={REPO}", sys.executable, "-m", "testbed.mortal", str(point)])
        until(lambda: agent.process.poll() is not None or "table netdev" in network.host.shaping(), agent.log, 5)
        status = agent.process.poll() or agent.stop()
        agent.command("restore")
        assert network.host.shaping() == before, f"after a kill at point {point}"
        if status == 0:
            break
    assert point > 30


@pytest.mark.parametrize("journal_is_lost", [False, True])
def test_what_a_crash_left_is_taken_over_without_a_new_root_and_then_removed(box, network, shaper, journal_is_lost):
    before = network.host.shaping()
    group = capped(box, shaper)
    await_the_cap(network, group)
    shaper.stop(signal.SIGKILL)
    network.host.sh("tc class add dev eth0 parent 7173:1 classid 7173:99 htb rate 1mbit")
    for entry in box.folder.glob("state/journal/*/*") if journal_is_lost else ():
        entry.unlink()
    shaper.start()
    until(lambda: "7173:99" not in network.host.classes())
    assert int(re.search(r"Sent (\d+)", network.host.sh("tc -s qdisc show dev eth0 root"))[1]) > 500_000
    await_the_cap(network, group)
    shaper.stop()
    assert network.host.shaping() == before


@pytest.mark.parametrize(
    "damage",
    [
        "nft flush ruleset",
        "nft flush chain inet qosagent output",
        "nft 'add table inet qosagent { flags dormant; }'",
        "tc qdisc del dev eth0 root",
        "tc class change dev eth0 classid 7173:10 htb rate 90mbit",
        "tc class del dev eth0 classid 7173:10",
    ],
)
def test_damage_is_repaired_and_logged(box, network, shaper, damage):
    group = capped(box, shaper)
    network.host.sh(damage)
    until(lambda: "repaired" in shaper.log(), shaper.log, timeout_s=3)
    await_the_cap(network, group)
    assert shaper.metric("qosagent_repairs_total") == 1


def test_a_deleted_ingress_device_is_made_again(box, network, shaper):
    group = capped(box, shaper, "--net-ingress-max", "10mbit")
    flow = network.flow(group, "-R")
    network.host.sh("ip link del qosagent0")
    until(lambda: "qosagent0" in network.host.shaping(), timeout_s=3)
    await_mbits([flow], lambda rate: near(rate, 9.6))


def test_someone_elses_firewall_is_neither_touched_nor_a_reason_to_reload(box, network, shaper):
    capped(box, shaper)
    writes = shaper.metric("qosagent_writes_total")
    network.host.sh("nft 'add table inet theirs; add chain inet theirs in { type filter hook input priority 0; }'")
    time.sleep(1.2)
    assert shaper.metric("qosagent_writes_total") == writes
    shaper.stop()
    assert network.host.sh("nft list tables") == "table inet theirs\n"


def test_a_recreated_cgroup_a_new_veth_and_an_interface_that_returns_are_followed(box, network, shaper):
    group = capped(box, shaper)
    group.destroy()
    await_the_cap(network, group.create())

    shaper.ctl("set-sla", "vm", "--net-device", "guest0", "--net-max", "20mbit")
    shaper.await_state("vm", "unenforced", "guest0 does not exist")
    for _ in range(2):
        await_the_cap(network, None, source=network.guest("guest0", 3))
        network.host.sh("ip link del guest0")

    network.host.sh("ip link del eth0")
    shaper.await_state("hog", "unenforced", "there is no interface eth0")
    network.plug_in()
    await_the_cap(network, group)
    shaper.await_state("hog", "no-target")


def test_the_root_qdisc_is_made_once_however_the_workloads_change(box, network, shaper):
    events = box.folder / "events"
    group = capped(box, shaper)
    with events.open("w") as file:
        network.host.start(["tc", "monitor"], stdout=file)
    until(lambda: shaper.manage(group, "--net-max", f"{time.time() % 50 + 1:.2f}mbit") and events.read_text())
    shaper.manage(box.group("other"), "--best-effort")
    shaper.ctl("remove", "other")
    group.destroy()
    shaper.await_state("hog", "waiting")
    until(lambda: "deleted class" in events.read_text())
    assert "qdisc htb" not in events.read_text()


@pytest.mark.parametrize("is_first", [True, False], ids=["before the agent", "in place of the agent's"])
def test_someone_elses_qdisc_is_never_deleted(box, network, shaper, is_first):
    theirs = "tc qdisc replace dev eth0 root handle 1: tbf rate 50mbit burst 50k latency 9ms"
    network.host.sh(theirs * is_first)
    group = capped(box, shaper, "--best-effort")
    network.host.sh(theirs)
    reason = shaper.await_state("hog", "unenforced", "someone else's qdisc (tbf 1:)")["reason"]
    assert "tc qdisc del dev eth0 root" in reason and group.is_idle()
    assert "qosagent" not in network.host.shaping()
    assert "someone else's qdisc" in shaper.ctl("doctor", code=1).stdout
    assert "not shaped: eth0 has someone" in shaper.manage(box.group("api"), "--p99", "1s").stderr
    shaper.stop()
    assert "tbf 1:" in network.host.shaping()
    shaper.start()
    network.host.sh("tc qdisc del dev eth0 root")
    await_the_cap(network, group)


def test_someone_elses_ingress_qdisc_stays_and_a_multiqueue_default_comes_back(box, network):
    host = network.host
    host.sh("ip tuntap add dev tap0 mode tap multi_queue; ip link set tap0 up; tc qdisc add dev tap0 clsact")
    before = host.shaping()
    assert "qdisc mq 0: dev tap0 root" in before
    agent = Agent(box, namespace=host, net={"interfaces": {"tap0": {"capacity": "1gbit"}}}).start()
    capped(box, agent, "--net-ingress-max", "1mbit")
    assert {"htb 7173: dev tap0", "clsact ffff: dev tap0"} <= set(
        re.findall(r"qdisc (\w+ \w+: dev \w+)", host.shaping())
    )
    agent.stop()
    assert host.shaping() == before


@pytest.mark.parametrize(
    ("capacity", "cap", "shown"),
    [("100mbit", "1.5mbit", "1500Kbit"), ("100mbit", "1MB/s", "8Mbit"), ("400gbit", "100gbit", "100Gbit")],
)
def test_rates_reach_the_kernel_exactly_with_bursts_that_fit_them(box, network, capacity, cap, shown):
    agent = Agent(box, namespace=network.host, net={"interfaces": {"eth0": {"capacity": capacity}}}).start()
    agent.manage(box.group("hog"), "--net-max", cap, "--net-min", cap, "--net-ingress-max", cap)
    line = next(line for line in network.host.sh("tc -d -raw class show dev eth0").splitlines() if "7173:10 " in line)
    assert f"rate {shown} ceil {shown}" in line and "quantum 70000" in line
    assert [int(ticks, 16) * 64e-9 >= 0.0019 for ticks in re.findall(r"\[(\w+)\]", line)] == [True, True]
    writes = agent.metric("qosagent_writes_total")
    time.sleep(1.1)
    assert (agent.metric("qosagent_writes_total"), agent.status("hog")["state"]) == (writes, "no-target")


def test_the_link_speed_is_that_of_the_agents_own_namespace(box, network):
    agent = Agent(box, namespace=network.host, net={"interfaces": {"eth0": None}}).start()
    capped(box, agent)
    assert agent.ask("status")["interfaces"][0]["capacity_bits_per_second"] == 10e9  # what a veth reports


@pytest.mark.parametrize(
    ("interfaces", "has_nft", "said"),
    [
        ({"eth9": {"capacity": "1gbit"}}, True, "there is no interface eth9"),
        ({"br0": {}}, True, "set net.interfaces.br0.capacity"),
        (ETH0["interfaces"], False, "install the nftables package"),
        ({"eth0": {"capacity": "10mbit"}}, True, "add up to 15 Mbit/s, and eth0 has room for 9.5 Mbit/s"),
    ],
)
def test_what_cannot_be_shaped_is_said_and_the_cpu_is_still_controlled(box, network, interfaces, has_nft, said):
    network.host.sh("ip link add br0 up type bridge")
    group = box.group("hog")
    (box.folder / "workloads.d").mkdir()
    spec = {"name": "hog", "attach": {"cgroup": group.path}, "best_effort": True, "net": {"min": "15mbit"}}
    (box.folder / "workloads.d/hog.json").write_text(json.dumps(spec))
    agent = Agent(box, namespace=network.host, net={"interfaces": interfaces})
    agent.start(launcher=None if has_nft else ["env", "PATH=/nowhere", BIN / "qosagent"])
    agent.await_state("hog", "unenforced", said)
    until(lambda: said in agent.log(), agent.log)
    assert group.is_idle()
    assert (agent.stop(), "Traceback" in agent.log()) == (0, False)


def test_rules_that_nft_refuses_leave_no_classes_or_only_cost_ingress_its_queue(box, network):
    """On a stand-in for an older nft, which refuses scripts with the word that a file holds."""
    (box.folder / "nft").write_text(
        f'#!/bin/sh\nscript=$(cat)\ncase $script in *"$(cat {box.folder}/word)"*) echo Error: old >&2; exit 1; esac\n'
        f'echo "$script" | {shutil.which("nft")} "$@"'
    )
    (box.folder / "nft").chmod(0o755)
    (box.folder / "word").write_text("cgroupv2")
    before, agent = network.host.shaping(), Agent(box, namespace=network.host, net=ETH0)
    agent.start(launcher=["env", f"PATH={box.folder}:{os.environ['PATH']}", BIN / "qosagent"])
    group = capped(box, agent, "--net-ingress-max", "10mbit")
    agent.await_state("hog", "unenforced", "nft refused the inet rules (old)")
    assert network.host.shaping() == before
    (box.folder / "word").write_text("hook egress")
    agent.await_state("hog", "no-target", "kept by dropping packets")
    assert "qosagent0" not in network.host.shaping()
    await_the_cap(network, group)


def test_floors_above_the_link_and_a_shared_device_are_refused(box, shaper):
    shaper.manage(box.group("a"), "--net-min", "60mbit", "--net-device", "tap0")
    other = box.group("b").path
    said = shaper.ctl("set-sla", "b", "--cgroup", other, "--net-min", "40mbit", code=1).stderr
    assert "100mbit" in said and "95mbit" in said and "a 60mbit" in said
    assert "tap0 already belongs to a" in shaper.ctl("set-sla", "b", "--net-device", "tap0", code=1).stderr
    assert [workload["name"] for workload in shaper.ask("status")["workloads"]] == ["a"]


def test_a_workload_whose_packets_cannot_be_matched_says_why(box, network, shaper):
    boxed = box.group("boxed")
    network.host.start(["sleep", "100"], boxed)
    network.peer.start(["sleep", "100"], boxed)
    shaper.manage(boxed, "--net-max", "1mbit")
    shaper.await_state("boxed", "unenforced", "another network namespace; name its veth")
    shaper.manage(boxed, "--net-device", "eth0")
    shaper.await_state("boxed", "unenforced", "name the host's uplink")


def test_a_guest_with_limits_that_need_a_cgroup_is_not_shown_as_kept(network, shaper):
    network.guest("guest0", 3)
    assert (
        "waiting  it is attached to nothing"
        in shaper.ctl("set-sla", "vm", "--net-device", "guest0", "--cpu-max", 1).stdout
    )


def test_a_saved_copy_of_the_rules_is_marked_and_recognised(box, network, shaper):
    capped(box, shaper)
    saved, clean = box.folder / "saved.conf", box.folder / "clean.conf"
    saved.write_text(network.host.sh("nft list ruleset"))
    clean.write_text("# no table inet qosagent { here\ntable inet filter {\n}\n")
    assert "Never save this table" in saved.read_text()
    assert nft.saved_in([saved, clean, box.folder / "absent"]) == [saved]


def test_a_dry_run_shapes_nothing(box, network):
    before = network.host.shaping()
    agent = Agent(box, namespace=network.host, net=ETH0).start("--dry-run")
    capped(box, agent, "--net-ingress-max", "1mbit")
    until(lambda: "would shape eth0" in agent.log())
    assert network.host.shaping() == before


def test_a_restore_in_another_namespace_changes_nothing_there_and_keeps_the_journal(box, network, shaper):
    before = network.host.shaping()
    capped(box, shaper)
    shaper.stop(signal.SIGKILL)
    shaper.enter = network.peer.enter
    assert "another network namespace" in shaper.command("restore", code=1).stderr
    shaper.enter = network.host.enter
    shaper.command("restore")
    assert network.host.shaping() == before
    assert not os.listdir(next(box.folder.glob("state/journal/*")))
