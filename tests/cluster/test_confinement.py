"""A tenant's signals reach its own workload only. Every file and listener here is the test's own."""

import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qosagent.model.selector import check_pattern
from qosagent.model.signal import Signal
from qosagent.signals import sock_diag, statsd, untrusted, warden
from qosagent.signals.inbox import Inbox
from qosagent.signals.own_socket import OwnSocket
from qosagent.signals.pollers import Pollers
from qosagent.signals.samples import Report, Unreadable
from testbed.cluster import SYSTEM_PYTHON as PYTHON
from testbed.cluster import Cluster
from testbed.redis import free_port
from testbed.sandbox import IS_V2, Sandbox
from testbed.waiting import until

SERVER = """
import contextlib, itertools, socket, sys, threading
host, port = sys.argv[1], int(sys.argv[2])
family, six = (socket.AF_INET6, host == "::") if ":" in host else (socket.AF_INET, False)
server = socket.create_server((host, port), family=family, reuse_port=True, dualstack_ipv6=six)
count = itertools.count()
def serve(client):
    with client, contextlib.suppress(OSError):
        request = client.recv(4096)
        while request.startswith(b"PING"):
            client.sendall(b"+PONG\\r\\n")
            request = client.recv(4096)
        if b"/to/" in request:
            place = b"http://127.0.0.1:" + request.split()[1][4:]
            client.sendall(b"HTTP/1.0 302 Found\\r\\nLocation: %s\\r\\n\\r\\n" % place)
        elif request:
            client.sendall(b'HTTP/1.0 200 OK\\r\\n\\r\\njobs{id="%sb"} %d\\n' % (b"a" * 80, next(count)))
        while b"/endless" in request:
            client.sendall(bytes(1 << 16))
while True:
    threading.Thread(target=serve, args=(server.accept()[0],)).start()
"""
ENCODE = "ffmpeg -nostdin -v error -re -f lavfi -i testsrc=size=16x16 -t 30 -f null - -progress"
NOT_LISTENING = "does not listen on port"
_uids, _keys = itertools.count(61_000), itertools.count()


class Node:
    def __init__(self, box):
        self.box, self.pollers, self.sources = box, Pollers(), {}
        box.folder.chmod(0o755)
        threading.Thread(target=self.pollers.serve, daemon=True).start()
        box.cleanups.callback(self.pollers.stop)
        self.secret = box.folder / "secret"
        self.secret.write_text("step 1\n")
        self.secret.chmod(0o644)

    def publish(self):
        self.pollers.follow(dict(self.sources))


class Tenant:
    def __init__(self, node, uid=None):
        self.node, self.name = node, f"t{next(_keys)}"
        self.uid = next(_uids) if uid is None else uid
        self.group, self.workdir = node.box.group(self.name), node.box.folder / self.name
        self.workdir.mkdir(0o700)
        os.chown(self.workdir, self.uid, self.uid)
        self.unified = next((str(f) for f in self.group.folders if IS_V2 or "unified" in f.parts), None)

    def start(self, *command):
        user = ["setpriv", f"--reuid={self.uid}", f"--regid={self.uid}", "--clear-groups"]
        return self.group.start([*user, *map(str, command)], cpus=(), cwd=self.workdir)

    def sh(self, script):
        assert self.start("sh", "-c", script).wait() == 0

    def serve(self, host="127.0.0.1", port=None):
        port = port or free_port()
        server = self.start(PYTHON, "-S", "-c", SERVER, host, port)
        until(lambda: any(c.status == "LISTEN" for c in psutil.Process(server.pid).net_connections()))
        return port, server

    def follow(self, kind, by_cgroup=True, **given):
        bounds = {"tenant": self.name, "account": (self.uid, self.uid), "workdir": str(self.workdir)}
        bounds |= {"folder": str(self.group.folder), "unified": self.unified if by_cgroup else None}
        settings = dict(getattr(Signal.model_validate({kind: given}), kind))
        self.key, inbox = f"key{next(_keys)}", Inbox()
        self.node.sources[self.key] = settings | {"kind": kind, "for_latency": False, "confined": bounds}, inbox
        self.node.publish()
        return inbox

    def log(self, path, pattern=r"step (\d+)"):
        return self.follow("log", path=str(path), pattern=pattern)

    def probe(self, url, **options):
        return self.follow("probe", url=url, **options)

    def counts_steps(self, name="steps.log"):
        self.start("sh", "-c", f"for n in $(seq 6000); do echo step $n >> {name}; sleep 0.1; done")
        return self.log(name)

    def helper(self):
        def found():
            for child in psutil.Process().children():
                with contextlib.suppress(psutil.Error):
                    if "qosagent.signals.confined" in child.cmdline() and child.uids().real == self.uid:
                        return child
            return None

        return until(found)


@pytest.fixture(scope="module")
def node():
    with Sandbox() as box:
        yield Node(box)


@pytest.fixture(scope="module")
def alice(node):
    """With one signal that always works, and keeps her helper running."""
    tenant = Tenant(node)
    tenant.steps = tenant.counts_steps()
    tenant.steps_key = tenant.key
    tenant.port, _ = tenant.serve()
    heard(tenant.steps)
    return tenant


@pytest.fixture(autouse=True)
def forget_signals(node, alice):
    yield
    node.sources = {alice.steps_key: node.sources[alice.steps_key]}
    node.publish()


@pytest.fixture
def stranger():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as listener:
        listener.setblocking(False)
        yield listener


def port_of(listener):
    return listener.getsockname()[1]


def assert_untouched(listener):
    with pytest.raises(BlockingIOError):
        listener.accept()


def awaited(inbox, condition):
    seen = []

    def came():
        if report := inbox.take():
            seen.append(report)
        return report if report and condition(report) else None

    return until(came, lambda: seen[-3:], every_s=0.01)


def heard(inbox):
    inbox.take()
    awaited(inbox, lambda report: (report.work or report.counts) and not report.problem)


def problem(inbox, text):
    return awaited(inbox, lambda report: text in (report.problem or ""))


def refused(inbox, text):
    report = problem(inbox, text)
    assert not report.counts and report.work is None
    return report.problem


def test_the_helper_has_no_privilege_and_bounded_memory(alice):
    helper = alice.helper()
    status = dict(line.split(":", 1) for line in Path(f"/proc/{helper.pid}/status").read_text().splitlines())
    assert status["Uid"].split() == status["Gid"].split() == [str(alice.uid)] * 4
    assert not status["Groups"].split() and int(status["NoNewPrivs"])
    assert not any(int(status[f"Cap{kind}"], 16) for kind in ("Inh", "Prm", "Eff", "Amb"))
    assert re.search(rf"data size +{256 << 20} +{256 << 20} ", Path(f"/proc/{helper.pid}/limits").read_text())
    assert Path(f"/proc/{helper.pid}/oom_score_adj").read_text() == "1000\n"
    alice.sh(f"! ls /proc/{helper.pid}/fd 2>/dev/null")  # so its user cannot write to the agent through it


@pytest.mark.parametrize("account", [None, (0, 0)])
def test_a_tenants_signal_is_never_read_as_root(node, account):
    inbox = Inbox()
    node.sources["root"] = {"kind": "log", "path": str(node.secret), "confined": {"account": account}}, inbox
    node.publish()
    refused(inbox, "none but root")


def test_only_the_workloads_own_files_are_followed(node, alice):
    work, outside = alice.workdir, node.box.folder / "outside"
    outside.write_text("step 1\n")
    os.chown(outside, alice.uid, alice.uid)
    os.link(outside, work / "hard")
    (work / "roots").write_text("step 1\n")
    os.mknod(work / "device", 0o20666, os.makedev(1, 5))
    alice.sh(f"ln -s {node.secret} link && ln -s {node.box.folder} up && mkfifo pipe && mkdir logs")
    causes = {
        node.secret: "leads out",
        "../secret": "leads out",
        "../absent": "leads out",
        "logs/../../outside": "leads out",
        f"{work}-2/log": "leads out",
        f"/proc/self/root{node.secret}": "leads out",
        "link": "symbolic link",
        "up/outside": "symbolic link",
        "up/absent": "symbolic link",
        "hard": "hard link",
        "roots": "another user",
        "pipe": "not a regular file",
        "device": "not a regular file",
        "logs": "not a regular file",
        "later.log": "No such file",
    }
    inboxes = [(alice.log(path), cause) for path, cause in causes.items()]
    inboxes += [(alice.follow("ffmpeg", path=str(path)), cause) for path, cause in causes.items()]
    for inbox, cause in inboxes:
        refused(inbox, cause)
    heard(alice.counts_steps("logs/inner.log"))
    heard(alice.log(work / "steps.log"))


def test_a_link_that_is_swapped_in_later_is_refused_and_rotation_is_followed(node, alice):
    alice.sh("touch swap.log")
    inbox = alice.log("swap.log", "step")
    awaited(inbox, lambda report: not report.problem)
    alice.sh(f"ln -sf {node.secret} swap.log")
    refused(inbox, "symbolic link")
    alice.sh("echo step > new.log && mv new.log swap.log")
    assert awaited(inbox, lambda report: report.work).work == 1


def test_ffmpegs_progress_is_found_only_in_its_own_folder(node):
    inside, outside = Tenant(node), Tenant(node)
    (elsewhere := node.box.folder / "progress").touch()
    os.chown(elsewhere, outside.uid, outside.uid)
    encode = ENCODE.split()
    programs = [inside.start(*encode, "progress"), outside.start(*encode, elsewhere)]
    heard(inside.follow("ffmpeg"))
    until(elsewhere.read_text)
    refused(outside.follow("ffmpeg"), "no ffmpeg in it")
    for program in programs:
        program.kill()


@pytest.mark.parametrize("by_cgroup", [True, False], ids=["by cgroup", "by descriptor"])
def test_its_own_listeners_are_reached(alice, by_cgroup):
    urls = [f"{scheme}://127.0.0.1:{alice.port}" for scheme in ("http", "redis", "tcp")]
    urls += [f"http://{host}:{alice.port}/" for host in ("localhost", "[::ffff:127.0.0.1]")]
    inboxes = [alice.probe(url, by_cgroup=by_cgroup) for url in urls]
    inboxes.append(alice.follow("prometheus", by_cgroup, url=urls[0], work="jobs", interval="50ms"))
    for inbox in inboxes:
        heard(inbox)


def test_its_own_https_listener_is_reached_and_verified(node, monkeypatch):
    tenant, port = Tenant(node), free_port()
    tenant.sh(
        "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=localhost"
        " -addext subjectAltName=DNS:localhost 2>/dev/null"
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(tenant.workdir / "cert"))
    tenant.start(
        "openssl", "s_server", "-www", "-quiet", "-key", "key", "-cert", "cert", "-accept", f"127.0.0.1:{port}"
    )
    heard(tenant.probe(f"https://localhost:{port}/"))
    refused(tenant.probe(f"https://127.0.0.1:{port}/"), "certificate")


def test_a_wildcard_listener_is_reached_on_loopback_addresses_only(node):
    tenant = Tenant(node)
    namespace = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    check = """
import socket, sys
from qosagent.signals.own_socket import OwnSocket
kept = socket.create_server(("", 1)), socket.create_server(("", 2), family=socket.AF_INET6, dualstack_ipv6=True)
kept += (socket.create_server(("", 3), family=socket.AF_INET6),)
for place in sys.argv[2:]:
    try:
        print(bool(OwnSocket(f"tcp://{place}", sys.argv[1], None).connect(5)))
    except Exception as error:
        print(error)
"""
    cases = dict.fromkeys(("127.0.0.9:1", "127.0.0.1:2", "[::1]:2", "localhost:3"), "True")
    cases |= dict.fromkeys(("[::1]:1", "127.0.0.1:3", "127.0.0.1:0"), NOT_LISTENING)
    others = ("0.0.0.0:1", "[::]:2", "192.0.2.1:1", "[::ffff:192.0.2.1]:2", "name.invalid:1", "127.1:1", "[::1%lo]:2")
    cases |= dict.fromkeys(others, "not a loopback address")
    command = [*namespace, sys.executable, "-c", check, str(tenant.group.folder), *cases]
    lines = tenant.group.start(command, stdout=subprocess.PIPE, text=True).communicate()[0].splitlines()
    for (place, expected), line in zip(cases.items(), lines, strict=True):
        assert expected in line, place


@pytest.mark.parametrize("by_cgroup", [True, False], ids=["by cgroup", "by descriptor"])
def test_anothers_port_is_not_touched_and_looks_closed(alice, stranger, by_cgroup):
    reasons = set()
    for port in (port_of(stranger), free_port()):
        urls = [f"{scheme}://127.0.0.1:{port}" for scheme in ("http", "https", "redis", "tcp")]
        inboxes = [alice.probe(url, by_cgroup=by_cgroup) for url in urls]
        inboxes.append(alice.follow("prometheus", by_cgroup, url=urls[0], work="jobs"))
        reasons |= {refused(inbox, NOT_LISTENING).replace(str(port), "N") for inbox in inboxes}
    assert len(reasons) == 1
    assert_untouched(stranger)


def test_a_redirect_is_not_followed(alice, stranger):
    url = f"http://127.0.0.1:{alice.port}/to/{port_of(stranger)}"
    refused(alice.follow("prometheus", url=url, work="jobs"), "answers 302")
    heard(alice.probe(url))
    assert_untouched(stranger)


def test_a_port_is_followed_only_while_it_is_the_workloads_alone(node, alice):
    port = free_port()
    inbox = alice.probe(f"http://127.0.0.1:{port}")
    refused(inbox, NOT_LISTENING)
    _, server = alice.serve(port=port)
    heard(inbox)
    _, sharer = Tenant(node, alice.uid).serve(port=port)  # the same user, in another workload
    problem(inbox, NOT_LISTENING)
    sharer.kill()
    heard(inbox)
    server.kill()
    server.wait()
    problem(inbox, NOT_LISTENING)
    with socket.create_server(("127.0.0.1", port)) as successor:
        successor.setblocking(False)
        heard(alice.steps)
        heard(alice.steps)
        assert_untouched(successor)


@pytest.mark.parametrize("by_cgroup", [True, False], ids=["by cgroup", "by descriptor"])
@pytest.mark.parametrize("hides", [False, True], ids=["stays", "accepts and stops listening"])
def test_one_who_takes_the_port_after_the_check_is_sent_nothing(alice, stranger, monkeypatch, by_cgroup, hides):
    real, hers, taken = sock_diag.listeners, sock_diag.listeners(sock_diag.IPv4Address("127.0.0.1"), alice.port), []
    calls = itertools.count()

    def listeners(*place):
        if not next(calls):
            return hers
        stranger.settimeout(5)
        taken.append(stranger.accept()[0])
        return hers if hides else real(*place)

    monkeypatch.setattr(sock_diag, "listeners", listeners)
    own = OwnSocket(
        f"http://127.0.0.1:{port_of(stranger)}", str(alice.group.folder), alice.unified if by_cgroup else None
    )
    with pytest.raises(Unreadable, match=NOT_LISTENING):
        own.connect(5)
    with taken[0] as connection:
        assert connection.recv(1) == b""


def test_runaway_patterns_and_replies_cost_only_their_tenant(node, alice, monkeypatch):
    hers, other, spinner = alice.helper(), Tenant(node), Tenant(node, alice.uid)
    refused(other.follow("prometheus", url=f"http://127.0.0.1:{other.serve()[0]}/endless", work="jobs"), "larger than")
    other.start("sh", "-c", f"for n in $(seq 300); do echo {'a' * 80}b >> slow.log; sleep 0.1; done")
    slow = other.log("slow.log", "(?:a+)+$")
    monkeypatch.setattr(warden, "HELPER_CORES", 0.01)  # which a spinning helper gets on the busiest machine
    monkeypatch.setattr(warden, "HELPER_BURST_S", 0.7)
    stuck = spinner.follow("prometheus", url=f"http://127.0.0.1:{spinner.serve()[0]}", work='jobs{id=~"(a+)+"}')
    heard(alice.steps)
    refused(slow, "takes too long")
    refused(stuck, "too much CPU")
    heard(alice.steps)
    assert hers.is_running()


def test_a_tenant_that_stops_or_kills_its_helper_costs_only_itself(node, alice):
    stopper, killer = Tenant(node), Tenant(node)
    own = os.getpriority(os.PRIO_PROCESS, 0)
    serving = [thread.native_id for thread in threading.enumerate() if thread.name.endswith("(serve)")]
    for thread in serving:
        os.setpriority(os.PRIO_PROCESS, thread, -10)  # as the agent's are
    inboxes = stopper.counts_steps(), killer.counts_steps()
    for inbox in inboxes:
        heard(inbox)
    for thread in serving:
        os.setpriority(os.PRIO_PROCESS, thread, own)
    stopped = stopper.helper()
    assert serving and stopped.nice() == 0
    stopper.sh(f"kill -{signal.SIGSTOP} {stopped.pid}")
    killer.sh(f"kill -{signal.SIGKILL} {killer.helper().pid}")
    problem(inboxes[0], "was stopped")
    problem(inboxes[1], "ended")
    assert not stopped.is_running()
    for inbox in (alice.steps, *inboxes):
        heard(inbox)


def line(key, **fields):
    return json.dumps([key, {"counts": {}, "work": None, "quantiles": {}, "edges": [], "problem": None} | fields])


@pytest.mark.parametrize(("last", "why"), [("echo junk", "not a report"), ("cat /dev/zero", "too long")])
def test_a_helper_speaks_only_for_its_own_keys_and_in_reports(node, alice, monkeypatch, last, why):
    tenant, idle = Tenant(node), alice.log("absent.log")
    refused(idle, "No such file")
    real = subprocess.Popen
    script = f"""read orders; key=$(echo "$orders" | cut -d'"' -f2)
        echo '{line(alice.key, work=7)}'; echo '{line("KEY", work=3)}' | sed s/KEY/$key/; {last}"""
    monkeypatch.setattr(subprocess, "Popen", lambda _, **options: real(["sh", "-c", script], **options))
    inbox = tenant.log("any.log")
    until(lambda: why in (getattr(inbox._report, "problem", None) or ""))
    assert inbox.take().work >= 3 and idle.is_empty


@pytest.mark.parametrize(
    "fields",
    [{"work": value} for value in (float("nan"), float("inf"), -1, "1", 10**400)]
    + [{"counts": {"99999": 1}}, {"counts": {"1": -1}}, {"quantiles": {"nan": 1}}, {"edges": [1] * 1001}],
)
def test_values_out_of_range_are_not_taken(fields):
    _, report = untrusted.parse(line("key", **fields).encode())
    assert report == Report(problem=report.problem) and "out of range" in report.problem


JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.text("a\x1b\n"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("019.", max_size=3), inner, max_size=3),
    max_leaves=4,
)


@given(st.sampled_from(["counts", "work", "quantiles", "edges", "problem"]), JSON)
def test_any_report_is_safe_to_merge_and_to_show(field, value):
    _, report = untrusted.parse(line("key", **{field: value}).encode())
    Report().absorb(report)
    assert (report.problem or "").isprintable()


def test_a_tenants_statsd_flood_is_dropped_unparsed(node):
    listener = statsd.Listener(str(node.box.folder / "statsd.sock"), {1: "flooder", 2: "other"}.get)
    listener.routes = {name: statsd.Route(b"latency", b"work", Inbox(), name) for name in ("flooder", "other")}
    for _ in range(200):
        listener._deliver(1, [b"work:1|c\n" * 7000])
    listener._deliver(2, [b"work:1|c"])
    assert 0 < listener.routes["flooder"].inbox.take().work < 100 * 7000
    assert listener.routes["other"].inbox.take().work == 1


@pytest.mark.parametrize("wide", ["\uffee", r"\uffee", r"\U0000ffee", r"\N{HALFWIDTH WHITE CIRCLE}"])
def test_validation_does_not_pay_for_wide_ranges(wide):
    def cost_s(compile_it):
        re.purge()
        started = time.thread_time()
        compile_it("(?i)" + f"[ -{wide}]" * 20)
        return time.thread_time() - started

    assert (
        cost_s(lambda pattern: Signal.model_validate({"log": {"path": "a", "pattern": pattern}}))
        < cost_s(re.compile) / 2
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(
    st.lists(st.sampled_from([*"[]-\\()a*é中丮", r"\u4e2c", r"\U00110000", r"\N{EN DASH}", r"\N{x}", "[中-", "丮]"]))
)
def test_validation_accepts_exactly_what_compiles(parts):
    def groups(compile_it):
        with contextlib.suppress(re.error, ValueError):
            return compile_it("".join(parts)).groups

    assert groups(check_pattern) == groups(re.compile)


def test_through_a_real_master_a_tenant_reads_and_probes_only_its_own(box, stranger):
    cluster = Cluster(box)
    agent, token = cluster.node("n1"), cluster.master.new_token("acme", "tenant", tenant="acme")
    cluster.master.put_node("n1")  # with room, however busy this machine is
    (secret := box.folder / "secret").write_text("step 1\n")
    secret.chmod(0o644)
    port, log = free_port(), {"log": {"path": "job.log", "pattern": r"step (\d+)"}}
    steps = "for n in $(seq 600); do echo step $n >> job.log; sleep 0.1; done"
    cases = {
        "link": (["sh", "-c", f"ln -s {secret} job.log; sleep 60"], log),
        "aimed": (["sleep", "60"], {"probe": {"url": f"http://127.0.0.1:{port_of(stranger)}"}}),
        "job": (["sh", "-c", steps], log),
        "web": ([PYTHON, "-S", "-c", SERVER, "127.0.0.1", str(port)], {"probe": {"url": f"http://127.0.0.1:{port}"}}),
    }
    for name, (command, source) in cases.items():
        sla = {"rate": 1} if source is log else {"latency": {"p50": "1s"}}
        cluster.master.submit(name, token=token, run={"command": command}, sla=sla, signal=source)
    cluster.start()
    until(lambda: len(agent.ask("status")["workloads"]) == len(cases), cluster.logs, 30)
    agent.await_state("link", "no-signal", "symbolic link")
    agent.await_state("aimed", "no-signal", NOT_LISTENING)
    agent.await_state("job", "met", "meets")
    agent.await_state("web", "met", "is within")
    assert_untouched(stranger)
    [helper] = [child for child in psutil.Process(agent.process.pid).children() if "signals" in str(child.cmdline())]
    assert helper.uids().effective and helper.nice() == 0
    helper.suspend()
    agent.process.kill()
    until(lambda: not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE)
