"""Each signal, from a real program to the status."""

import http.server
import socket
import sys
import threading
import time

import psutil
import pytest
from prometheus_client import CollectorRegistry, Histogram, start_http_server
from pytest import approx

from testbed.redis import free_port, start_redis
from testbed.sandbox import OTHER_CPU, tenant
from testbed.waiting import until
from tests.system.checks import await_cores, spinning

ENCODE = "ffmpeg -nostdin -re -f lavfi -i testsrc=size=160x120:rate=25 -t 60 -f null -"
DOGSTATSD = """
import os, time
from datadog.dogstatsd import DogStatsd
path = os.environ["QOS_STATSD"]
client = DogStatsd(socket_path=path, namespace="shop", constant_tags=["env:test"], disable_buffering=False)
start = time.monotonic()
for n in range(3000):
    time.sleep(max(0, start + n / 100 - time.monotonic()))
    getattr(client, ("timing", "histogram", "distribution")[n % 3])("request", 12, tags=["route:/a"], sample_rate=0.5)
    client.increment("orders", 2)
"""


def observed(agent, name, key, expected, rel):
    until(lambda: agent.status(name)["observed"][key] == approx(expected, rel=rel), lambda: agent.status(name))


def test_a_real_dogstatsd_client_reports_latency_and_work(box, agent):
    group = box.group("shop")
    spec = {"name": "shop", "attach": {"cgroup": group.path}, "sla": {"latency": {"p50": "20ms"}, "rate": 150}}
    agent.ask("put", specs=[spec | {"signal": {"statsd": {"latency": "shop.request", "work": "shop.orders"}}}])
    assert agent.status("shop")["state"] == "no-signal"
    group.start([sys.executable, "-c", DOGSTATSD], env=agent.env)
    observed(agent, "shop", "latency_seconds", 0.012, 0.01)
    observed(agent, "shop", "rate", 200, 0.1)
    agent.await_state("shop", "met")


def test_a_workload_speaks_only_for_itself(box, agent):
    outer, inner, quiet = box.group("outer"), box.group("outer/inner"), box.group("quiet")
    for group in (outer, inner, quiet):
        agent.manage(group, "--p99", "1s")
    inner.start(tenant("service", 50), env=agent.env)
    box.group("stranger").start(tenant("service", 50), env=agent.env)
    agent.await_state("inner", "met")
    until(lambda: agent.metric("qosagent_statsd_stray_datagrams_total") > 10)
    assert [agent.status(name)["state"] for name in ("outer", "quiet")] == ["no-signal"] * 2


def test_a_prometheus_endpoint_is_followed_through_an_outage(box, agent):
    registry, port = CollectorRegistry(), free_port()
    seconds = Histogram("request_seconds", "", ["route"], buckets=[0.01, 0.02, 0.1], registry=registry)
    flags = ("--prometheus", f"http://127.0.0.1:{port}/metrics", "--metric", 'request_seconds{route="/"}')
    agent.manage(box.group("api"), "--p99", "20ms", "--window", "1s", *flags)
    agent.await_state("api", "no-signal", "cannot be read")
    server, _ = start_http_server(port, "127.0.0.1", registry)
    box.cleanups.callback(server.shutdown)
    for latency_s, state in ((0.05, "violated"), (0.005, "met")):

        def reached(latency_s=latency_s, state=state):
            for _ in range(20):
                seconds.labels("/").observe(latency_s)
                seconds.labels("/report").observe(3)
            status = agent.status("api")
            return status["state"] == state and status["observed"]["latency_seconds"]

        until(reached)
    agent.await_state("api", "met", "no requests")


@pytest.mark.parametrize("options", [(), ("--requirepass", "secret")])
def test_a_redis_probe_sees_the_server_stall(box, agent, options):
    group = box.group("cache")
    port = start_redis(group, *options)
    agent.manage(group, "--p90", "100ms", "--window", "2s", "--probe", f"redis://127.0.0.1:{port}")
    agent.await_state("cache", "met", "is within")
    redis = psutil.Process(int(group.get("cgroup.procs").split()[0]))
    redis.suspend()
    agent.await_state("cache", "violated")
    redis.resume()
    agent.await_state("cache", "met")


class SlowPage(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(0.05)
        self.send_response(200 if self.path == "/health?deep=1" else 404)
        self.end_headers()

    def log_message(self, *_):
        pass


def test_http_and_tcp_probes(box, agent):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowPage)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    box.cleanups.callback(server.shutdown)
    address = f"127.0.0.1:{server.server_port}"
    agent.manage(box.group("web"), "--p50", "20ms", "--probe", f"http://{address}/health?deep=1")
    assert 0.05 <= agent.await_state("web", "violated")["observed"]["latency_seconds"] < 0.5
    agent.ctl("set-sla", "web", "--probe", f"http://{address}/typo")
    agent.await_state("web", "no-signal", "answers 404")
    assert "times the kernel" in agent.ctl("set-sla", "web", "--probe", f"tcp://{address}").stderr
    agent.await_state("web", "met")


def test_a_log_pattern_gives_a_rate_and_the_helper_is_replaced_if_it_dies(box, agent):
    group = box.group("train")
    agent.manage(group, "--rate", 10, "--window", "2s", "--log", "train.log", "--pattern", r"step (\d+)")
    agent.await_state("train", "no-signal", f"{box.folder}/train.log cannot be read")
    [helper] = psutil.Process(agent.process.pid).children()
    helper.kill()
    group.start(["sh", "-c", 'for n in $(seq 5 5 5000); do echo "step $n loss 0.1" >> train.log; sleep 0.1; done'])
    observed(agent, "train", "rate", 50, 0.2)
    [helper] = psutil.Process(agent.process.pid).children()
    agent.process.kill()
    until(lambda: not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    "command",
    [["--", *ENCODE.replace("-nostdin", "-nostdin -v error -nostats").split()], ["--ffmpeg", "--", "sh", "-c", ENCODE]],
    ids=["direct", "wrapped"],
)
def test_ffmpeg_under_qosctl_run_needs_no_flag_of_its_own(box, agent, command):
    box.start([agent.programs / "qosctl", "run", "live", "--fps", "24", "--window", "3s", *command], env=agent.env)
    until(lambda: agent.ask("status")["workloads"])
    observed(agent, "live", "rate", 25, 0.1)


@pytest.mark.parametrize("command", [f"{ENCODE} 2>log", f"{ENCODE} -v error -progress progress"])
def test_an_attached_ffmpeg_is_read_from_the_file_that_it_writes(box, agent, command):
    group = box.group("live")
    agent.manage(group, "--fps", 24, "--window", "3s", "--ffmpeg")
    agent.await_state("live", "no-signal", "-progress FILE")
    group.start(["sh", "-c", command])
    observed(agent, "live", "rate", 25, 0.1)


FLOOD = """
import contextlib, os, socket, time
sender, end = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), time.monotonic() + 20
sender.settimeout(1)
junk = [os.urandom(60000), b"\\n" * 60000, b"latency:" + b"1:" * 30000 + b"1|ms", b"a:1|c\\n" * 10000]
junk += [b"", b"x" * 100000]
while time.monotonic() < end:
    for datagram in junk:
        with contextlib.suppress(OSError):
            sender.sendto(datagram, os.environ["QOS_STATSD"])
"""


def test_floods_hanging_sources_and_runaway_patterns_do_not_hold_up_the_tick(box, agent):
    silent = box.cleanups.enter_context(socket.create_server(("127.0.0.1", 0)))
    url = f"http://127.0.0.1:{silent.getsockname()[1]}/"
    agent.manage(box.group("scraped"), "--p99", "1s", "--prometheus", url, "--metric", "x")
    agent.manage(box.group("probed"), "--p99", "1s", "--probe", url)
    agent.manage(box.group("logged"), "--rate", 1, "--log", "slow.log", "--pattern", "(?:a+)+$")
    agent.await_state("logged", "no-signal", "cannot be read")
    (box.folder / "slow.log").write_text("a" * 100 + "b\n")
    idle_client = box.cleanups.enter_context(socket.socket(socket.AF_UNIX))
    idle_client.connect(str(agent.socket))
    flooder = box.group("flooder")
    agent.manage(flooder, "--p99", "1s")
    flooder.start([sys.executable, "-c", FLOOD], cpus=[OTHER_CPU], env=agent.env)

    hog = spinning(box, "hog")
    agent.manage(hog, "--cpu-max", 0.2)
    await_cores([hog], lambda cores: cores < 0.25)
    agent.await_state("logged", "no-signal", "takes too long")
    agent.await_state("scraped", "no-signal", "did not answer")
    assert agent.metric("qosagent_statsd_ignored_lines_total") > 100_000
    assert (
        agent.metric("qosagent_tick_longest_gap_seconds") < 1
    )  # a tick that waited for any of them would take seconds
