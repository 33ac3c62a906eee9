"""A pool: serving nodes in one network namespace, the master on a router, and borrowers beyond it with no agent."""

import contextlib
import os
import subprocess
from types import SimpleNamespace

import psutil

from testbed.agent import BIN
from testbed.cluster import Cluster
from testbed.gpu import ONE_THREAD
from testbed.network import HOST, Network
from testbed.partition import HubMaster
from testbed.waiting import until

ROUTER = "10.1.0.2"


class Pool(Cluster):
    def __init__(self, sandbox, *flags, mbit=None):
        self.network = Network(sandbox, mbit)
        super().__init__(sandbox, master=HubMaster(self.network.router, *flags, address=ROUTER).start())
        self.env = os.environ | self.master.env | {"QOS_SOCKET": str(sandbox.folder / "no-agent.sock")}

    def serving(self, name, serve=f"{HOST}:0", device=ONE_THREAD, master=(), **config):
        """A node that lends PoCL, with `device` in its environment, and launches nothing else."""
        config |= {"gpu": {"backend": "opencl", "serve": serve}, "engines": [SimpleNamespace(env=device)]}
        agent = self.join(name, master={"allow_launch": False, **dict(master)}, namespace=self.network.host, **config)
        until(lambda: self.reported(name)["capacity"].get("gpus"), agent.log, 30, 0.1)
        return agent

    def command(self, name, flags, command):
        words = [BIN / "qosctl", "run", name, "--gpu-remote", *flags, "--", *command]
        return [*self.network.peer.enter, *map(str, words)]

    def borrow(self, name, flags, command, **options):
        options = {"env": self.env, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return self.sandbox.start(self.command(name, flags, command), **options)

    def run(self, name, flags, command, code=0, timeout_s=150, **options):
        process = self.borrow(name, flags, command, **options)
        stdout, stderr = process.communicate(timeout=timeout_s)
        assert process.returncode == code, f"{stdout}\n{stderr}"
        return SimpleNamespace(stdout=stdout, stderr=stderr)

    def card(self, node):
        """What is reserved of its device."""
        return self.reported(node)["reserved"]["gpus"][0]

    def servers(self, node, name):
        """The lender, and then its sessions, the oldest first."""
        path, found = self.agents[node].status(name)["cgroup"], []
        for pid in (self.sandbox.top.folder.parent / path.lstrip("/") / "cgroup.procs").read_text().split():
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return sorted(found, key=lambda process: (process.create_time(), process.pid))
