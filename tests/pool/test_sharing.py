"""A loan is a workload on its node: shares, caps and accounts apply to it."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from testbed.agent import as_user, unused_uid
from testbed.checkout import REPO
from testbed.gpu import rates, shares
from testbed.pool import Pool
from testbed.waiting import never, until

MEM_OBJECT_ALLOCATION_FAILURE = -4
TAKES_ALL_MEMORY = """
import pyopencl as cl
context, kept = cl.Context(dev_type=cl.device_type.ALL), []
try:
    while len(kept) < 20:
        kept.append(cl.Buffer(context, 0, 16 << 20))
except cl.Error as error:
    print(context.devices[0].global_mem_size >> 20, len(kept), error.code)
"""


def token_for(pool, uid):
    (token := pool.sandbox.folder / f"{uid}.token").write_text(pool.master.new_token(f"u{uid}", "tenant", tenant="lab"))
    os.chown(token, uid, uid)
    return pool.master.env | {"QOS_TOKEN_FILE": str(token)}


def test_a_local_and_a_remote_program_split_the_device_and_an_update_turns_that_round(pool):
    programs = (
        pool.kernels("near", ["--gpu-weight", 3], 2, 10, node="n"),
        pool.kernels("far", ["--gpu-weight", 1], 2, 10),
    )

    def remote_part():
        found = rates(programs, 1)
        return found[1] / sum(found)

    try:
        until(lambda: 0.17 < remote_part() < 0.33, remote_part)
        pool.master.call("PATCH", "/v1/workloads/far", {"gpu": {"weight": 9}})
        until(lambda: 0.67 < remote_part() < 0.83, remote_part)
    finally:
        programs[0].stop()


def test_a_cap_holds_on_an_idle_device(pool):
    program = pool.kernels("capped", ["--gpu-max", "20%"], 2, 5)
    until(lambda: 0.05 < shares([program])[0] < 0.35, lambda: shares([program]))
    never(lambda: pool.agents["n"].status("capped")["state"] != "no-target", 2.5)  # the lookout takes two looks


def test_the_memory_cap_is_the_devices_size(pool):
    done = pool.run("memory", ["--gpu-memory", "64Mi"], [sys.executable, "-c", TAKES_ALL_MEMORY])
    assert done.stdout.split() == ["64", "4", str(MEM_OBJECT_ALLOCATION_FAILURE)]


def test_neither_end_grows_with_the_calls(pool):
    borrower = pool.errands("long")
    ends = psutil.Process(borrower.process.pid), pool.servers("n", "long")[-1]
    borrower.do("run 0 1 1000")
    before = [end.memory_info().rss for end in ends]
    borrower.do("run 0 1 8000")
    assert all(end.memory_info().rss - rss < 500_000 for end, rss in zip(ends, before, strict=True))


def test_the_server_has_no_privilege_and_each_tenants_has_its_own_account(pool):
    accounts = []
    for name, flags in {"one": [], "two": ["--tenant", "lab"]}.items():
        pool.errands(name, flags)
        servers = pool.servers("n", name)
        assert [server.name() for server in servers] == ["qos-lender"] * 3  # itself, the keeper's and the program's
        for server in servers:
            with open(f"/proc/{server.pid}/status") as file:
                facts = dict(line.rstrip("\n").split(":\t", 1) for line in file)
            assert int(facts["CapPrm"], 16) == 0 and facts["NoNewPrivs"] == "1"
            assert Path(f"/proc/{server.pid}/oom_score_adj").read_text() == "1000\n"
        (account,) = {number for server in servers for number in (*server.uids(), *server.gids())}
        accounts.append(account)
    assert 0 not in accounts and accounts[0] != accounts[1]


def test_a_share_that_does_not_fit_is_refused_before_the_program_starts(pool):
    pool.idle("first", ["--gpu-min", "80%"])
    assert pool.card("n")["share"] == pytest.approx(0.8)
    refused = pool.run("second", ["--gpu-min", "30%"], ["echo", "started"], code=1)
    assert refused.stdout == "" and "30%" in refused.stderr and "20%" in refused.stderr
    assert "already a workload first" in pool.run("first", [], ["true"], code=1).stderr


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [
        (["--gpu-count", 2], 2, "a loan is of one device"),
        (["--observe"], 2, "always enforced"),
        (["--gpu-models", "H100"], 1, "H100"),
        (["--cpu-max", 1], 1, "no-agent.sock"),
    ],
)
def test_what_a_loan_cannot_have(pool, flags, code, cause):
    assert cause in pool.run("odd", flags, ["true"], code=code).stderr


def test_an_account_without_root_borrows_with_a_tenants_token_and_keeps_its_exit_code(pool):
    uid = unused_uid()
    script = f"clinfo --list && {REPO}/.venv/bin/qosctl workloads own --json; exit 7"
    enter, command = pool.network.peer.enter, pool.command("own", [], ["sh", "-c", script])
    words = [*enter, *as_user(uid), *command[len(enter) :]]
    done = subprocess.run(words, env=pool.env | token_for(pool, uid), capture_output=True, text=True, cwd="/")
    assert done.returncode == 7 and "Device #0" in done.stdout and '"tenant": "lab"' in done.stdout, done


@pytest.mark.parametrize("is_root", [True, False])
def test_on_the_lender_itself_the_cpu_terms_are_a_workload_of_their_own(pool, is_root):
    """Root borrows with the node's token."""
    agent, uid = pool.agents["n"], None if is_root else unused_uid()
    env = {name: value for name, value in agent.env.items() if name not in pool.master.env}
    env |= {} if is_root else token_for(pool, uid)
    words = ["run", "both", "--gpu-remote", "--cpu-max", 0.5, "--", "sh", "-c", "clinfo --list && exec cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    login = pool.sandbox.group(f"login-{uid}")
    pool.borrowers.append(login.start(agent.ctl_command(*words, uid=uid), cpus=None, env=env, cwd="/", **pipes))
    assert pool.borrowers[-1].stdout.readline() == "Platform #0: qosagent pool\n"
    assert agent.status("both-local")["spec"]["cpu"] == {"max": 0.5}
    assert "cpu" not in pool.master.workload("both")["spec"]


def test_two_nodes_are_both_used_and_a_bandwidth_cap_holds(box):
    pool = Pool(box)
    pool.serving("shaped", net={"interfaces": {"eth0": {"capacity": "1gbit"}}})
    pool.serving("plain")
    for name in "abcd":
        pool.errands(name).do("run 1 5 1")
    assert sorted(pool.master.workload(name)["node"] for name in "abcd") == ["plain", "plain", "shaped", "shaped"]

    pool.only("shaped")
    free, capped = pool.errands("free"), pool.errands("capped", ["--net-max", "32mbit", "--net-ingress-max", "32mbit"])
    for direction in ("down", "up"):  # 2 MiB take 0.52 s at that rate
        until(lambda direction=direction: capped.do(f"move 2 {direction}") > 0.4, direction)
        until(lambda direction=direction: free.do(f"move 2 {direction}") < 0.2, direction)
    assert "Traceback" not in pool.logs()
