"""A cluster whose nodes can be cut off: each has a network namespace, with a veth to the masters' namespace."""

import ctypes
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from testbed.cluster import Cluster
from testbed.master import Master
from testbed.network import Namespace

HUB = "10.9.0.1"
_CLONE_NEWNET = 0x4000_0000


def _enter(namespace):
    """Moves the calling thread alone."""
    with open(f"/proc/{namespace.pid}/ns/net") as handle:
        assert ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET) == 0, ctypes.get_errno()


class HubMaster(Master):
    """It is asked from threads in its own namespace, so that this machine's gains no interface."""

    def __init__(self, hub, *flags, db=None, address=HUB):
        super().__init__(hub.sandbox, *flags, db=db, listen=f"{address}:0", namespace=hub)
        self._inside = hub.sandbox.cleanups.enter_context(ThreadPoolExecutor(4, initializer=_enter, initargs=[hub]))

    def request(self, *arguments, **options):
        return self._inside.submit(super().request, *arguments, **options).result()


class Copy:
    """One run of tenants/witness.py, by its own log."""

    def __init__(self, path, header, sandbox):
        self.path, self.name, self.pid, self.started_at = path, header["name"], header["pid"], header["at"]
        self.node = Path(header["statsd"]).relative_to(sandbox.folder).parts[0]

    def is_alive(self):
        try:
            return {str(self.path.parent), self.name} <= set(psutil.Process(self.pid).cmdline())
        except psutil.NoSuchProcess:
            return False

    def seconds(self):
        """How much it finished in each second, and the longest that took. A second with nothing is missing."""
        return {second: (count, worst) for second, count, worst in map(json.loads, _whole_lines(self.path)[1:])}


def _whole_lines(path):
    return path.read_text().split("\n")[:-1]


class SplitCluster(Cluster):
    def __init__(self, sandbox, *flags, db=None, masters=1):
        self.hub = Namespace(sandbox)
        self.hub.sh(f"ip addr add {HUB}/32 dev lo")
        self.masters = [HubMaster(self.hub, *flags, db=db).start() for _ in range(masters)]
        self.master_of, self._copies = {}, {}
        super().__init__(sandbox, master=self.masters[0])

    def node(self, name, master=(), **config):
        """Nodes take turns among the masters."""
        number, namespace = len(self.agents), Namespace(self.sandbox)
        self.hub.connect(name, namespace, "eth0")
        self.hub.address(name, 10 + number, 1)
        namespace.address("eth0", 10 + number, 2, gateway=1)
        self.master_of[name] = self.masters[number % len(self.masters)]
        return super().node(name, {"url": self.master_of[name].url, **dict(master)}, namespace, **config)

    def cut(self, name):
        self.hub.sh(f"ip link set {name} down")

    def heal(self, name):
        self.hub.sh(f"ip link set {name} up")

    def witness(self, name, kind, seconds, cost_ms=0):
        return self.tenant("witness", self.results, name, kind, seconds, cost_ms)

    def copies(self, name=None):
        """Every run so far, oldest first."""
        for file in set(os.listdir(self.results)) - self._copies.keys():
            if lines := _whole_lines(self.results / file):
                self._copies[file] = Copy(self.results / file, json.loads(lines[0]), self.sandbox)
        found = (copy for copy in self._copies.values() if name in (None, copy.name))
        return sorted(found, key=lambda copy: copy.started_at)

    def running_on(self, name):
        return sorted(copy.node for copy in self.copies(name) if copy.is_alive())

    def leftovers(self):
        """Launched work's processes, cgroups and working folders."""
        groups = [folder for top in self.sandbox.top.folders for folder, _, _ in os.walk(top) if "@" in folder]
        folders = [str(path) for agent in self.agents.values() for path in agent.folder.glob("state-work/*")]
        return [copy.name for copy in self.copies() if copy.is_alive()] + groups + folders
