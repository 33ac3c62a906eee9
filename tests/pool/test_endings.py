"""Whichever end dies, the other learns of it; and what need not end a loan does not."""

import contextlib
import os
import signal
import subprocess

import psutil
import pytest

from testbed.pool import Pool
from testbed.waiting import never, until


def busy(pool, name="busy", flags=()):
    borrower = pool.errands(name, ["--gpu-min", "30%", "--gpu-memory", "256Mi", *flags])
    borrower.do("move 64")
    borrower.begin("run 10 10 100000")
    return borrower.process


def error_of(process):
    said = process.communicate(timeout=30)[1]
    assert process.returncode == 1 and "the remote device is lost" in said and "-5" in said, said
    return said


def test_a_killed_program_frees_its_share_and_its_memory(pool):
    process, servers = busy(pool), pool.servers("n", "busy")
    until(lambda: pool.agents["n"].status("busy")["observed"]["gpu_memory_bytes"] >= 64 << 20)
    assert pool.card("n") == {"share": 0.3, "memory": 256 << 20}
    process.kill()
    until(lambda: pool.is_free("n"), pool.logs)
    assert pool.card("n") == {"share": 0, "memory": 0} and not psutil.wait_procs(servers, 5)[1]
    pool.master.call("GET", "/v1/workloads/busy", status=404)


def test_a_host_that_is_cut_off_loses_its_share_and_its_program_gets_an_error(pool):
    process = busy(pool)
    pool.network.router.sh("ip route add blackhole 10.2.0.2; ip rule add iif far blackhole")
    try:
        until(lambda: pool.is_free("n"), pool.logs)
        assert "silent" in error_of(process)
    finally:
        pool.network.router.sh("ip route del blackhole 10.2.0.2; ip rule del iif far blackhole")


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "ended by signal 9"), (signal.SIGSTOP, "silent")])
def test_a_dead_server_is_an_opencl_error(pool, number, cause):
    process = busy(pool)
    pool.servers("n", "busy")[-1].send_signal(number)
    assert cause in error_of(process)


def test_a_loan_that_is_deleted_says_so(pool):
    process = busy(pool)
    pool.master.call("DELETE", "/v1/workloads/busy", status=204)
    assert "the loan busy has ended: it was deleted" in error_of(process)


def test_a_loan_that_is_preempted_says_so(pool):
    process = pool.errands("cheap", ["--best-effort", "--priority", 1, "--gpu-memory", "1Gi"])
    process.begin("run 10 10 100000")
    free = pool.reported("n")["free"]["gpus"][0]["memory"]
    assert "Device #0" in pool.run("dear", ["--gpu-memory", free + (512 << 20)], ["clinfo", "--list"]).stdout
    assert "preempted on n by dear" in error_of(process.process)


def test_a_program_that_is_told_to_stop_with_all_its_processes_can_still_use_the_device(pool):
    script = 'trap "sleep 1; clinfo --list; exit" TERM; echo; while :; do sleep 0.1; done'
    unit = pool.sandbox.group("unit")
    process = unit.start(
        pool.command("unit", [], ["sh", "-c", script]), cpus=None, env=pool.env, stdout=subprocess.PIPE
    )
    assert process.stdout.readline()
    for pid in (unit.folders[0] / "cgroup.procs").read_text().split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGTERM)
    assert b"Device #0" in process.communicate()[0]


@pytest.mark.slow
def test_a_stopped_program_keeps_its_loan(pool):
    borrower = pool.errands("paused")
    borrower.process.send_signal(signal.SIGSTOP)
    never(lambda: pool.is_free("n"), 6)  # longer than either end's patience
    borrower.process.send_signal(signal.SIGCONT)
    assert borrower.do("run 1 5 1") > 0


def test_a_program_outlasts_the_agent_and_the_master_and_is_cleared_up_after(box):
    pool = Pool(box)
    agent = pool.serving("n", "10.1.0.1:9470")
    borrower = pool.errands("steady", ["--gpu-min", "30%"])
    servers = pool.servers("n", "steady")
    pool.master.stop()
    for number in (signal.SIGKILL, signal.SIGTERM):
        agent.stop(number)
        borrower.do("run 1 5 2")
        agent.start().await_state("steady", "no-target")
        borrower.do("run 1 5 2")
    assert pool.servers("n", "steady") == servers
    borrower.process.kill()
    assert not psutil.wait_procs(servers, 10)[1]
    pool.master.start()
    until(lambda: pool.is_free("n"), pool.logs, 40)
    assert "Device #0" in pool.run("steady", [], ["clinfo", "--list"]).stdout
    assert "Traceback" not in pool.logs()
