"""A real etcd, kube-apiserver and kube-scheduler in a network namespace, binding a fleet's requests as pods."""

import asyncio
import contextlib
import ctypes
import json
import os
import re
import secrets
import shutil
import ssl
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.admission_fleet import thousandths
from benchmarks.admission_load import Client, closed_loop
from testbed.network import Namespace
from testbed.sandbox import CPUS

PREFIX = Path(__file__).parents[1] / ".cache" / "kubernetes"
PACKAGES = ("kubernetes-server=1.34", "etcd")
ETCD, API_PORT, SCHEDULER_PORT = "http://127.0.0.1:2379", 6443, 10259
GPU = "example.com/gpu-thousandths"  # Kubernetes has no shares of a card, so a node's cards are one pool
PODS = "/api/v1/namespaces/default/pods"
TRIED = rb"^scheduler_scheduling_algorithm_duration_seconds_count (\d+)"
BOUND = rb'^scheduler_schedule_attempts_total\{[^}]*result="scheduled"\} (\d+)'  # counted once the binding is stored


def install():
    if all((PREFIX / "bin" / name).exists() for name in ("etcd", "kube-apiserver", "kube-scheduler")):
        return
    if not shutil.which("micromamba"):
        sys.exit("error: kube-scheduler is installed with micromamba. Put that on the PATH, or pass --without-kube.")
    print(f"Installing Kubernetes into {PREFIX} ...", file=sys.stderr)
    command = ["micromamba", "create", "-qy", "-p", PREFIX, "--override-channels", "-c", "conda-forge", *PACKAGES]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit("error: micromamba could not install Kubernetes. See its message above, or pass --without-kube.")


@contextlib.contextmanager
def _inside(namespace):
    """Sockets that this thread makes meanwhile belong to the namespace."""

    def enter(file):
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):  # os.setns came with Python 3.12
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    with open("/proc/thread-self/ns/net") as home, open(f"/proc/{namespace.pid}/ns/net") as away:
        enter(away)
        try:
            yield
        finally:
            enter(home)


def _node(name, capacity):
    room = {"cpu": capacity["cpu"], "memory": capacity["memory"], "pods": 110, GPU: 1000 * len(capacity["gpus"])}
    return {"metadata": {"name": name}, "status": {"capacity": room, "allocatable": room}}


def _pod(workload):
    limits = {GPU: thousandths(workload["gpu"]["min"])} if "gpu" in workload else {}
    resources = {"requests": {"cpu": workload["cpu"]["min"], "memory": workload["memory"]}, "limits": limits}
    container = {"name": "main", "image": "none", "resources": resources}
    return {"metadata": {"name": workload["name"]}, "spec": {"containers": [container]}}


class _ControlPlane:
    def __init__(self, namespace, folder):
        self.namespace, self.folder, self.token, self.processes = namespace, folder, secrets.token_hex(), {}

    def _start(self, name, **flags):
        """With every core, though the master gets one."""
        command = ["taskset", "-c", ",".join(map(str, CPUS)), PREFIX / "bin" / name]
        command += [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = self.namespace.start(command, stderr=log, cwd=self.folder)

    def start_api(self):
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self._start("etcd", listen_client_urls=ETCD, advertise_client_urls=ETCD)
        self._start(
            "kube-apiserver",
            etcd_servers=ETCD,
            cert_dir=".",
            bind_address="127.0.0.1",
            advertise_address="192.0.2.1",  # it refuses loopback here, and the namespace has no route to anywhere
            secure_port=API_PORT,
            token_auth_file="tokens.csv",
            service_account_issuer="benchmark",
            service_account_key_file="apiserver.key",  # any key will do, and it makes this one itself
            service_account_signing_key_file="apiserver.key",
            service_cluster_ip_range="10.0.0.0/24",
            disable_admission_plugins="ServiceAccount,TaintNodesByCondition",
        )

    def start_scheduler(self):
        cluster = {"server": f"https://127.0.0.1:{API_PORT}", "certificate-authority": "apiserver.crt"}
        access = {
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": self.token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": {"leaderElect": False},
            "clientConnection": {"kubeconfig": "access.json", "qps": 100_000, "burst": 100_000},  # 50 by default
        }
        (self.folder / "access.json").write_text(json.dumps(access))
        (self.folder / "scheduler.json").write_text(json.dumps(config))
        self._start(
            "kube-scheduler",
            config="scheduler.json",
            bind_address="127.0.0.1",
            secure_port=SCHEDULER_PORT,
            authorization_always_allow_paths="/metrics",
        )

    def client(self, port):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE  # both servers sign their own certificates
        return Client(port, self.token, tls)

    async def until(self, client, path, condition=bool):
        """Gives the time at which the page first met the condition."""
        async with asyncio.timeout(300):
            while True:
                for name, process in self.processes.items():
                    assert process.poll() is None, (self.folder / f"{name}.log").read_text()[-2000:]
                with contextlib.suppress(ConnectionError):
                    status, page = await client.call("GET", path, statuses=(200, 404, 500))
                    if status == 200 and condition(page):
                        return time.monotonic()
                await asyncio.sleep(0.2)


def _counted(pattern, at_least):
    return lambda page: (found := re.search(pattern, page, re.MULTILINE)) and int(found[1]) >= at_least


async def bind(box, folder, fleet, pods):
    """Gives the seconds from the first pod tried to the last one bound, and the three programs' processes."""
    namespace = Namespace(box)
    plane = _ControlPlane(namespace, folder)
    with _inside(namespace), plane.client(API_PORT) as api, plane.client(SCHEDULER_PORT) as scheduler:
        plane.start_api()
        await plane.until(api, "/readyz")
        await plane.until(api, "/api/v1/namespaces/default")
        nodes = (_node(*node) for node in fleet.nodes.items())
        await closed_loop(lambda node: api.call("POST", "/api/v1/nodes", node, (201,)), nodes, 32)
        await closed_loop(lambda n: api.call("POST", PODS, _pod(fleet.workload(n)), (201,)), range(pods), 32)
        plane.start_scheduler()
        started = await plane.until(scheduler, "/metrics", _counted(TRIED, 1))
        ended = await plane.until(scheduler, "/metrics", _counted(BOUND, pods))
        assert not (await api.get(f"{PODS}?fieldSelector=spec.nodeName%3D"))["items"], "some pods have no node"
    return ended - started, list(plane.processes.values())
