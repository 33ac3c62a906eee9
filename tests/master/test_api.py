"""Tokens, roles, limits and the shape of errors."""

import json
import socket
import stat
import subprocess
from types import SimpleNamespace

import pytest

from master.admission.ledger import Identity
from master.api.limiter import Limiter
from testbed.agent import BIN
from testbed.master import Master

RUN = {"run": {"command": ["serve"], "env": {"PASSWORD": "hunter2"}}}


def test_every_route_under_v1_needs_a_token(master):
    paths = master.call("GET", "/openapi.json", token="")["paths"]
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods if path.startswith("/v1")]
    assert len(routes) > 20
    for method, path in routes:
        reply = master.request(method, path.replace("{name}", "n1"), token="")
        assert (reply.status, reply.headers["Content-Type"]) == (401, "application/problem+json"), path
    master.call("GET", "/v1/nodes", status=401, token="wrong")
    master.call("GET", "/healthz", token="")
    assert stat.S_IMODE(master.token_file.stat().st_mode) == 0o600


def test_a_token_is_stored_only_as_a_hash_and_ends_when_it_is_revoked(master):
    token = master.new_token("viewer", "read-only")
    master.call("GET", "/v1/nodes", token=token)
    assert not any(token.encode() in path.read_bytes() for path in master.sandbox.folder.glob("master*"))
    assert token not in json.dumps([master.all("/v1/tokens"), master.call("GET", "/v1/events")])
    master.call("DELETE", "/v1/tokens/viewer", status=204)
    master.call("GET", "/v1/nodes", status=401, token=token)


def test_a_read_only_token_changes_nothing_and_sees_no_environment(master):
    master.put_node("n1")
    master.submit("api", **RUN)
    token = master.new_token("viewer", "read-only")
    for path, methods in master.call("GET", "/openapi.json")["paths"].items():
        for method in methods.keys() - {"get"}:
            query = f"?ticket={'0' * 32}" * path.startswith("/v1/loans/")
            master.call(method.upper(), path.replace("{name}", "api") + query, {}, 403, token)
    for path in ("/v1/tokens", "/v1/nodes/n1/assignments"):
        master.call("GET", path, status=403, token=token)
    seen = json.dumps([master.call("GET", path, token=token) for path in ("/v1/workloads", "/v1/workloads/api")])
    assert "PASSWORD" in seen and "hunter2" not in seen


def test_a_tenant_sees_and_changes_only_its_own(master):
    master.put_node("n1")
    ours, theirs = (master.new_token(name, "tenant", tenant=name) for name in ("ours", "theirs"))
    assert master.submit("mine", token=ours, **RUN)["tenant"] == "ours"
    master.submit("secret", token=theirs, **RUN)
    master.submit("untenanted")
    for path in ("/v1/workloads/secret", "/v1/workloads/untenanted"):
        for method, suffix in (("GET", ""), ("GET", "/logs"), ("PATCH", ""), ("DELETE", "")):
            master.call(method, path + suffix, {} if method == "PATCH" else None, 404, ours)
    assert "hunter2" not in json.dumps(master.submit("secret", 409, token=ours, **RUN))
    assert [item["name"] for item in master.call("GET", "/v1/workloads", token=ours)["items"]] == ["mine"]
    assert master.call("GET", "/v1/workloads?tenant=theirs", token=ours)["items"] == []
    assert {event["workload"] for event in master.call("GET", "/v1/events", token=ours)["items"]} == {"mine"}
    for path in ("/v1/nodes", "/v1/nodes/n1/assignments", "/v1/tokens", "/v1/tenants/theirs", "/metrics"):
        master.call("GET", path, status=403, token=ours)
    master.call("PUT", "/v1/tenants/ours", {}, 403, ours)
    assigned = master.call("GET", "/v1/nodes/n1/assignments")["items"]
    assert {item["name"] for item in assigned if item["confined"]} == {"mine", "secret"}


@pytest.mark.parametrize(
    "document",
    [
        {"tenant": "theirs"},
        {"priority": 101},
        {"run": {"command": ["id"], "user": "root"}},
        {"run": {"command": ["id"], "user": 0}},
        {"run": {"command": ["id"], "user": "+00"}},
        {"attach": {"unit": "db.service"}},
        {"net": {"device": "tap0"}},
        {"signal": {"log": {"path": "/var/log/other.log", "pattern": "x"}}},
        {"signal": {"ffmpeg": {"path": "logs/../../other.log"}}},
        {"signal": {"probe": {"url": "http://192.0.2.1/"}}},
        {"signal": {"prometheus": {"url": "http://other.invalid/", "work": "up"}}},
    ],
)
def test_a_tenant_cannot_reach_beyond_its_workload_by_a_request_or_by_a_change(master, document):
    master.put_node("n1")
    token = master.new_token("lab", "tenant", tenant="lab")
    assert master.submit("direct", 403, token=token, **document)["type"] == "forbidden"
    before = master.submit("changed", token=token)
    assert master.request("PATCH", "/v1/workloads/changed", document, token).status in (403, 422)
    assert master.all("/v1/workloads") == [before]


def test_a_tenant_cannot_aim_the_signal_of_a_workload_that_an_administrator_gave_it(master):
    master.put_node("n1")
    token = master.new_token("lab", "tenant", tenant="lab")
    master.submit("db", tenant="lab", attach={"unit": "db.service"})
    master.call("PATCH", "/v1/workloads/db", {"signal": {"log": {"path": "own.log", "pattern": "x"}}}, 403, token)
    master.call("PATCH", "/v1/workloads/db", {"sla": {"stall": "5%"}}, token=token)


def test_a_node_speaks_only_for_itself(master):
    token, body = master.new_token("n1", "node", node="n1"), {"capacity": {"cpu": 1, "memory": "1Gi"}}
    master.call("PUT", "/v1/nodes/n1", body, token=token)
    master.call("GET", "/v1/nodes/n1/assignments", token=token)
    master.call("PUT", "/v1/nodes/n2", body, 403, token)
    master.call("POST", "/v1/nodes/n1/uncordon", status=403, token=token)
    master.submit("job", 403, token=token)
    for path in ("/v1/nodes/n2/assignments", "/v1/workloads", "/v1/events"):
        master.call("GET", path, status=403, token=token)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b'{"name": "a", "net": {"min": "100mbps"}}', 422, "net.min"),
        (b'{"name": "a", "cpu": {"min": 1, "min": 2}}', 422, "repeated"),
        (b'{"name": "a", "prority": 1}', 422, "Did you mean priority?"),
        (b'{"name": "a", "cpu": {"min": NaN}}', 422, "not JSON"),
        (b'{"name": "a", "run": {"command": ["\\ud800"]}}', 422, "not JSON"),
        (b"name: a", 422, "qosctl submit"),
        (b"[]", 422, "not a JSON object"),
        pytest.param(b'{"name":' + b"[" * 20 + b"]" * 20 + b"}", 422, "nested", id="deep"),
        pytest.param(b"[" * 100_000, 422, "not JSON", id="deeper"),
        pytest.param(b'{"name":[' + b"0," * 6000 + b"0]}", 413, "too many", id="wide"),
        pytest.param(b" " * 140_000, 413, "128 KiB", id="large"),
        pytest.param(b" " * 20_000_000, 413, "128 KiB", id="huge"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(master, body, status, words):
    assert words in master.call("POST", "/v1/workloads", body, status)["detail"]


def test_an_endless_header_is_cut_off(master):
    with socket.create_connection(master.listen.split(":"), 10) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /healthz HTTP/1.1\r\nX-Long: " + b"x" * 30_000_000)
    master.call("GET", "/healthz")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it_reads_like_a_clean_one(master, encoding):
    master.put_node("n1")
    master.call("POST", "/v1/workloads", '{\r\n"name": "a"\r\n}\r\n'.encode(encoding), 201)


def test_pages_hold_every_item_once(master):
    names = sorted(["B", "a", "a-1", "a.1", "a_1", "z", "0"])
    for name in names:
        master.put_node(name), master.submit(name)
    for kind in ("nodes", "workloads"):
        pages = [master.call("GET", f"/v1/{kind}?limit=3")]
        while pages[-1]["next"]:
            pages.append(master.call("GET", f"/v1/{kind}?limit=3&cursor={pages[-1]['next']}"))
        assert [item["name"] for page in pages for item in page["items"]] == names
    master.call("GET", "/v1/nodes?limit=1001", status=422)


def test_a_client_past_the_rate_limit_is_refused_and_others_are_not(box):
    master = Master(box, "--rate-limit", 1).start()
    greedy, quiet = (master.new_token(name, "read-only") for name in ("greedy", "quiet"))
    replies = [master.request("GET", "/v1/nodes", token=greedy) for _ in range(20)]
    assert replies[0].status == 200
    assert {reply.headers["Retry-After"] for reply in replies if reply.status == 429} == {"1"}
    master.call("GET", "/v1/nodes", token=quiet)


def test_the_metrics_pass_promtool_and_count_what_there_is(master):
    master.put_node("n1", cpu=2)
    master.submit("a", cpu={"min": 1.5}), master.submit("b", 202, "queue=true", cpu={"min": 1})
    text = master.call("GET", "/metrics")
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    expected = ['qosmaster_nodes{state="ready"} 1.0', "qosmaster_queue_length 1.0", 'cores{kind="reserved"} 1.5']
    assert all(line in text for line in expected), text


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--listen", "9467"], 2, "HOST:PORT"),
        (["--policy", "random"], 2, "kube"),
        (["--db", "mysql://localhost/qos"], 2, "neither"),
        (["--db", "sqlite:///notes.txt"], 1, "not a database"),
        (["--tls-cert", "notes.txt"], 2, "PEM"),
    ],
)
def test_bad_flags_are_explained(tmp_path, flags, code, words):
    (tmp_path / "notes.txt").write_text("These are somebody's notes.\n" * 50)
    usual = ["--listen", "127.0.0.1:0", "--db", "sqlite:///master.db", "--token-file", "token"]
    done = subprocess.run([BIN / "qosmaster", "serve", *usual, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (code, True, False), done.stderr


def test_a_tenant_whose_requests_are_costly_gets_a_quarter_of_the_masters_time(monkeypatch):
    def work():
        clock.busy_s += 0.05

    clock = SimpleNamespace(now=0.0, busy_s=0.0, monotonic=lambda: clock.now, thread_time=lambda: clock.busy_s)
    monkeypatch.setattr("master.api.limiter.time", clock)
    limiter, who = Limiter(), Identity("costly", "tenant", tenant="lab")
    for step in range(10_000):
        clock.now = step / 100
        if limiter.allows(who.name, 200):
            limiter.metered(who, work)
    assert clock.busy_s == pytest.approx(25, rel=0.05)
