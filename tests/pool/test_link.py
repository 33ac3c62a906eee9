"""Who gets in, what can be read on the way, and that the pool is off until it is asked for."""

import os
import struct
import subprocess
import sys

import psutil
import pytest

from qosagent.pool import door, programs
from testbed.cluster import Cluster
from testbed.pool import Pool
from testbed.waiting import until

HELLO, NEW_CONTEXT, NEW_BUFFER, NEW_PROGRAM, MARKER = 0, 9, 11, 13, 29
KNOCKS = """
import socket, sys
held = [socket.create_connection((sys.argv[1], sys.argv[2])) for _ in range(int(sys.argv[3]))]
for one in held[-20:]:
    one.sendall(b"GET / HTTP/1.1\\r\\n" * 300)
print(flush=True)
input()
"""


def request(name, *words, made=0, listed=0, size=0):
    return struct.pack(f"<BBHIQ{len(words)}Q", name, 1, listed, made, size, *words)


def clinfo_with(pool, loan):
    env = os.environ | {"OCL_ICD_VENDORS": programs.client(), "QOS_LOAN": " ".join(loan)}
    return pool.sandbox.start(
        [*pool.network.peer.enter, "clinfo", "--list"], env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def test_only_the_key_of_a_loan_that_lasts_gets_in(pool):
    (ticket, key, *address), other, ended = pool.idle("mine"), pool.idle("other"), pool.idle("ended")
    pool.borrowers[-1].kill()
    until(lambda: len(pool.agents["n"].ask("status")["workloads"]) == 2)
    wrong = [[ticket, other[1], *address], ["0" * 32, key, *address], ended]
    right, *refused = [clinfo_with(pool, loan) for loan in ([ticket, key, *address], *wrong)]
    assert b"Device #0" in right.communicate()[0]
    for process in refused:
        listed, said = process.communicate()
        assert b"Device" not in listed and b"there is no such loan, or the key is wrong" in said


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (request(NEW_PROGRAM, 1, 0, made=2, size=(64 << 20) + 1), "a request is too large"),
        (request(NEW_BUFFER, 1, 0, 1 << 60, made=2, size=1 << 60), "a request is too large"),
        (request(MARKER, 1, listed=4097), "a request lists too many objects"),
        (request(NEW_CONTEXT, made=1 << 22), "a request gives a new object a wrong number"),
        (request(MARKER, 1), "a request names an object that is not there"),
        (request(200), "a request is of no known kind"),
    ],
    ids=["source", "buffer", "list", "number", "kind", "name"],
)
def test_a_request_that_breaks_a_rule_ends_its_connection_alone_before_its_bytes_are_read(pool, sent, cause):
    """The client here is OpenSSL's own, so the link is plain TLS 1.3."""
    ticket, key, host, port = pool.idle("rude")
    tls = ["openssl", "s_client", "-quiet", "-tls1_3", "-psk_identity", f"qosagent-loan-{ticket}", "-psk", key]
    command = [*pool.network.peer.enter, *tls, "-connect", f"{host}:{port}"]
    subprocess.run(
        command, input=request(HELLO, 1, 0) + request(NEW_CONTEXT, made=1) + sent, capture_output=True, timeout=30
    )
    until(lambda: cause in pool.master.output("rude"), lambda: pool.master.output("rude"))
    assert b"Device #0" in clinfo_with(pool, [ticket, key, host, port]).communicate()[0]


def test_callers_that_say_nothing_keep_no_borrower_out(pool):
    agent = psutil.Process(pool.agents["n"].process.pid)
    before, address = agent.num_fds(), pool.reported("n")["serve"].split(":")
    command = [sys.executable, "-c", KNOCKS, *address, 2 * door.MOST_WAITING]
    pool.borrowers.append(knocker := pool.network.peer.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    assert knocker.stdout.readline() and agent.num_fds() < before + door.MOST_WAITING + 20
    assert "Device #0" in pool.run("polite", [], ["clinfo", "--list"]).stdout
    knocker.kill()
    until(lambda: agent.num_fds() < before + 20, "the door to hang up")


def test_nothing_can_be_read_on_the_way(box, calls):
    pool, record = Pool(box), box.folder / "wire"
    pool.relayed("n", 0, record)
    key = pool.run("calls", [], ["sh", "-c", f'{calls} > /dev/null && echo "$QOS_LOAN"']).stdout.split()[1]
    wire = record.read_bytes()
    assert len(wire) > 1 << 20 and b"qosagent-loan-" in wire
    for secret in (b"get_global_id", struct.pack("<4I", 5, 6, 7, 8), key.encode(), bytes.fromhex(key)):
        assert secret not in wire


def test_a_node_that_cannot_be_reached_is_passed_over_and_named(box):
    pool = Pool(box)
    pool.serving("hidden", "127.0.0.1:0")
    said = pool.run("look", [], ["true"], code=1).stderr
    assert "hidden has the device, but cannot be reached at 127.0.0.1:" in said and "Connection refused" in said
    pool.serving("open")
    pool.only("open")
    pool.idle("crowd", ["--gpu-min", "50%"])
    pool.only("hidden")
    pool.master.call("POST", "/v1/nodes/open/uncordon")
    assert pool.idle("look")[2] == "10.1.0.1"
    events = pool.master.call("GET", "/v1/events?workload=look")["items"]
    assert sum("refused by hidden: the borrower cannot reach" in event["message"] for event in events) == 2


def test_it_is_off_until_a_reload_turns_it_on_and_says_what_is_wrong(box):
    cluster = Cluster(box)
    agent = cluster.join("n", gpu={"backend": "opencl"})
    process = psutil.Process(agent.process.pid)

    def ports():
        return {one.laddr.port for one in process.net_connections() if one.status == psutil.CONN_LISTEN}

    def serve(address):
        agent.configure(gpu={"backend": "opencl", "serve": address})
        agent.reload()
        return agent.ask("about")["pool"]

    def borrow(code):
        return agent.ctl("run", "look", "--gpu-remote", "--", "clinfo", "--list", code=code)

    until(lambda: cluster.reported("n")["capacity"].get("gpus"))
    metrics, threads = ports(), process.num_threads()
    assert len(metrics) == 1 and "set gpu.serve" in borrow(1).stderr
    assert "Address already in use" in serve(f"127.0.0.1:{min(metrics)}")["problem"]
    address = serve("127.0.0.1:0")["address"]
    until(lambda: cluster.reported("n").get("serve") == address)
    assert "Device #0" in borrow(0).stdout and len(ports()) == 2
    assert not serve(None) and ports() == metrics
    until(lambda: process.num_threads() <= threads and not cluster.reported("n").get("serve"))


def test_an_agent_loads_none_of_the_door_while_it_is_off():
    script = "import sys, qosagent.daemon.agent, qosagent.ctl.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "qosagent.daemon.joining" in loaded and not {"qosagent.pool.door", "qosagent.pool.keeper"} & {*loaded}
