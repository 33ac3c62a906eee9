"""A real agent's link to a real master: what it reports, and what becomes of it when the master is gone."""

import json
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from qosagent.master_client import MasterClient
from testbed.agent import Agent
from testbed.cluster import SYSTEM_PYTHON, Cluster
from testbed.master import Master
from testbed.nvml import Card, Nvml
from testbed.sandbox import CONTENDED_CPU, SPIN, Sandbox, tenant
from testbed.waiting import until


@pytest.fixture(scope="module")
def running():
    with Sandbox() as box:
        cluster = Cluster(box, "--lost-after", "9s")
        cluster.join("n1", master={"labels": {"zone": "a"}}, cpu={"cpus": str(CONTENDED_CPU)})
        yield cluster
        assert "Traceback" not in cluster.logs(), cluster.logs()


@pytest.fixture
def cluster(running):
    yield running
    for item in running.master.all("/v1/workloads"):
        running.master.call("DELETE", f"/v1/workloads/{item['name']}", status=204)
    print(running.logs())


@pytest.fixture
def node(cluster):
    agent = cluster.agents["n1"]
    yield agent
    for status in agent.ask("status")["workloads"]:
        if status["origin"] != "master":
            agent.ask("remove", name=status["name"])


@pytest.fixture
def local(cluster, node):
    """Starts a program as a workload of the node's own."""
    groups = []

    def start(name, command=None, **document):
        groups.append(group := cluster.sandbox.group(name))
        node.ask("put", specs=[{"name": name, "attach": {"cgroup": group.path}, **document}])
        if command:
            group.start(command, env=node.env)
        return group

    yield start
    for group in groups:
        group.destroy()


def held(agent):
    return {status["name"]: status for status in agent.ask("status")["workloads"]}


def assign(cluster, name, **document):
    """It reserves no CPU, so it is placed however busy this machine is."""
    group = cluster.sandbox.group(name)
    cluster.master.submit(name, attach={"cgroup": group.path}, **document)
    return group


def would_reserve(cluster, **document):
    """In cores, on a node with room to spare."""
    cluster.master.put_node("roomy", cpu=64)
    reply = cluster.master.submit("asked", query="dry_run=true", node_selector={"node": "roomy"}, **document)
    cluster.master.call("DELETE", "/v1/nodes/roomy", status=204)
    return reply["reserved"]["cpu"]


def await_profile(cluster, name):
    return until(lambda: [one for one in cluster.master.all("/v1/profiles") if one["name"] == name], cluster.logs, 30)


def test_a_node_joins_with_its_capacity_and_labels(cluster, node):
    reported = cluster.reported("n1")
    assert (reported["state"], reported["labels"]["zone"], reported["capacity"]["cpu"]) == ("ready", "a", 1)
    assert reported["free"]["memory"] == pytest.approx(psutil.virtual_memory().available, rel=0.3)
    assert node.ask("about")["master"] == {"url": cluster.master.url, "connected": True, "problem": None}
    assert node.metric("qosagent_master_connected") == 1


def test_an_assignment_arrives_and_leaves_without_waiting_for_a_heartbeat(cluster, node):
    waits = []
    for name in ("first", "second", "third"):
        assign(cluster, name, best_effort=True)
        started = time.monotonic()
        until(lambda name=name: name in held(node), cluster.logs, every_s=0.01)
        waits.append(time.monotonic() - started)
    assert sorted(waits)[1] < 1
    until(lambda: (cluster.master.workload("first")["sla"] or {}).get("state") == "no-target", cluster.logs)
    cluster.master.call("DELETE", "/v1/workloads/first", status=204)
    until(lambda: "first" not in held(node), cluster.logs)


def test_a_rate_alone_is_sized_from_what_an_earlier_job_needed_and_not_from_what_it_took(cluster, node, local):
    local("greedy", tenant("frames", 2), sla={"rate": 20}, profile="render")
    await_profile(cluster, "render")
    assert node.status("greedy")["need"]["cpu_cores"] == pytest.approx(0.045, rel=0.3)
    assert would_reserve(cluster, sla={"rate": 200}, profile="render") == pytest.approx(0.45, rel=0.3)


def test_a_rate_alone_is_sized_from_a_calibration(cluster, node, local):
    local("calibrated", sla={"rate": 30}, profile="encode")
    node.ask("set_model", name="calibrated", model={"rate": {"per_core": 50, "most": 400}, "latencies": {}})
    assert await_profile(cluster, "encode")[0]["calibrated"]
    assert would_reserve(cluster, sla={"rate": 100}, profile="encode") == pytest.approx(2.1, rel=0.1)


def test_unmanaged_use_and_the_floors_of_its_own_workloads_are_not_the_masters_to_give(cluster, node, local):
    def is_counted():
        reported = cluster.reported("n1")
        unmanaged, used = reported["unmanaged"], reported["used"]
        return unmanaged["cpu"] > 0.25 + 0.4 and unmanaged["memory"] == used["memory"] + (1 << 30)

    local("own", cpu={"min": 0.25}, memory="1Gi")
    hog = cluster.sandbox.group("unmanaged")
    hog.start(SPIN)
    try:
        until(is_counted, lambda: cluster.reported("n1"), 30)
        refusal = cluster.master.submit("late", 409, cpu={"min": 0.5})
        assert [reason["cause"] for reason in refusal["reasons"]] == ["cpu"]
    finally:
        hog.destroy()


def test_with_the_master_killed_slas_are_kept_and_an_error_page_stops_nothing(cluster, node, local):
    hog = assign(cluster, "hog", best_effort=True)
    hog.start(SPIN)
    until(hog.is_idle, cluster.logs)
    before, (host, port) = len(node.log()), cluster.master.listen.split(":")
    cluster.master.stop(signal.SIGKILL)
    try:
        cluster.await_link(node, connected=False)
        assert node.metric("qosagent_master_connected") == 0
        local("service", tenant("service", 50), sla={"latency": {"p90": "300ms"}, "window": "1s"})
        hog.set("cpu.idle", 0)
        until(hog.is_idle, "the repair")
        node.await_state("service", "met", "p90")

        lists = [b"<html>Sign in</html>", b'{"items": []}', b'{"revision": 1, "items": null}']
        with ThreadingHTTPServer((host, int(port)), proxy(lists)) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            until(lambda: not lists, node.log, 30)
            until(lambda: "not as a master does" in (node.ask("about")["master"]["problem"] or ""), node.log)
            server.shutdown()
    finally:
        cluster.master.start()
    cluster.await_link(node)
    assert "hog" in held(node) and hog.is_idle()
    assert node.log()[before:].count("no master is listening") == 1
    hog.destroy()


def proxy(lists):
    """Accepts reports, and answers each request for assignments with the next of `lists`."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self, body):
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.reply(json.dumps({"heartbeat_seconds": 1}).encode())

        def do_GET(self):
            self.reply(lists.pop(0) if lists else b"{}")

    return Handler


def test_a_node_that_was_deleted_registers_again(cluster, node):
    cluster.master.call("DELETE", "/v1/nodes/n1", status=204)
    until(lambda: cluster.master.request("GET", "/v1/nodes/n1").status == 200, cluster.logs)
    assign(cluster, "after", best_effort=True)
    until(lambda: "after" in held(node), cluster.logs)


def test_a_reload_joins_over_tls_once_the_name_the_ca_and_the_token_are_right(box, monkeypatch):
    key, certificate, token = box.folder / "key.pem", box.folder / "certificate.pem", box.folder / "token"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=master -addext"
    command = [*request.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    for name, value in Nvml(
        box.folder / "nvml", Card(percent=40), Card("GPU-1", "T4", retirement_pending=1)
    ).env.items():
        monkeypatch.setenv(name, value)
    agent = Agent(box, node="two words", gpu={"backend": "nvml"})
    agent.spawn()
    master = Master(box, "--tls-cert", certificate, "--tls-key", key).start()
    until(agent.answers, agent.log)
    assert agent.ask("about")["master"] is None

    def await_problem(text, **config):
        agent.configure(**config)
        agent.reload()
        until(lambda: text in (agent.ask("about")["master"]["problem"] or ""), agent.log)

    token.write_text("wrong")
    link = {"url": master.url, "token_file": str(token)}
    await_problem("cannot be a node's name", master=link)
    await_problem("is not trusted", node="n2")
    await_problem("does not accept the token", master=link | {"ca_file": str(certificate)})
    admin = MasterClient(master.url, master.token_file, certificate)
    token.write_text(admin.call("POST", "/v1/tokens", {"name": "n2", "role": "node", "node": "n2"})["token"])
    until(lambda: agent.ask("about")["master"]["connected"], agent.log)

    reported = until(lambda: (one := admin.call("GET", "/v1/nodes/n2"))["unmanaged"]["gpus"] and one, agent.log)
    cards = [(card["model"], card.get("healthy", True)) for card in reported["capacity"]["gpus"]]
    assert cards == [("NVIDIA A10", True), ("T4", False)]
    assert reported["unmanaged"]["gpus"][0]["share"] == pytest.approx(0.4) and not reported["allow_launch"]

    agent.configure(master=None)
    agent.reload()
    assert agent.ask("about")["master"] is None and "Traceback" not in agent.log()


def test_a_master_on_the_wrong_database_stops_nothing_until_the_node_is_told_to_follow_it(box):
    cluster = Cluster(box)
    agent = cluster.join("n1", master={"token_file": str(cluster.master.token_file)})
    cluster.master.submit("job", run={"command": ["sleep", "600"]})
    cluster.master.await_state("job", "running")
    cluster.master.stop()
    cluster.master.db = f"sqlite:///{box.folder}/mistyped.db"
    cluster.master.start()
    until(lambda: "another cluster" in (agent.ask("about")["master"]["problem"] or ""), cluster.logs)
    assert (list(held(agent)), cluster.master.all("/v1/nodes")) == (["job"], [])
    (agent.folder / "state/cluster.json").unlink()
    until(lambda: not held(agent), cluster.logs)


def test_launched_work_reaches_statsd_below_a_folder_that_is_closed_to_it(box):
    cluster = Cluster(box)
    cluster.join("n1").folder.chmod(0o700)
    send = "import os, socket; socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).connect(os.environ['QOS_STATSD'])"
    cluster.master.submit("job", run={"command": [SYSTEM_PYTHON, "-c", send]})
    cluster.master.await_state("job", "succeeded")
