"""A pool: serving nodes in one network namespace, the master on a router, and borrowers beyond it with no agent."""

import contextlib
import itertools
import os
import subprocess
from types import SimpleNamespace

import psutil

from testbed.agent import BIN
from testbed.cluster import Cluster
from testbed.gpu import ONE_THREAD, Program, steps_per_ms
from testbed.network import HOST, Network
from testbed.partition import HubMaster
from testbed.sandbox import tenant
from testbed.waiting import until

ROUTER = "10.1.0.2"
_ports = itertools.count(7100)


class Errands:
    """A running tenants/errands.py."""

    def __init__(self, process):
        self.process = process
        self.do("run 0 1 1")

    def begin(self, errand):
        print(errand, file=self.process.stdin, flush=True)

    def do(self, errand):
        self.begin(errand)
        seconds = self.process.stdout.readline()
        assert seconds, self.process.stderr.read()
        return float(seconds)


class Pool(Cluster):
    def __init__(self, sandbox):
        self.network, self.borrowers = Network(sandbox, mbit=None), []
        super().__init__(sandbox, master=HubMaster(self.network.router, address=ROUTER).start())
        self.env = os.environ | self.master.env | {"QOS_SOCKET": str(sandbox.folder / "no-agent.sock")}

    def serving(self, name, serve=f"{HOST}:0", master=(), **config):
        """A node that lends PoCL, with one thread, and launches nothing else."""
        config |= {"gpu": {"backend": "opencl", "serve": serve}, "engines": [SimpleNamespace(env=ONE_THREAD)]}
        agent = self.join(name, master={"allow_launch": False, **dict(master)}, namespace=self.network.host, **config)
        until(lambda: self.reported(name)["capacity"].get("gpus"), agent.log, 30, 0.1)
        return agent

    def relayed(self, name, delay_ms, *record):
        """A node that borrowers reach through a relay on the router, as if it were behind NAT."""
        port = next(_ports)
        self.network.router.start(tenant("relay", port, HOST, delay_ms, *record))
        return self.serving(name, f"0.0.0.0:{port}", master={"address": ROUTER})

    def only(self, node):
        """New loans go there."""
        for name in self.agents:
            self.master.call("POST", f"/v1/nodes/{name}/{'uncordon' if name == node else 'cordon'}")

    def errands(self, name, flags=(), **options):
        return Errands(self.borrow(name, flags, tenant("errands", steps_per_ms()), stdin=subprocess.PIPE, **options))

    def idle(self, name, flags=()):
        """A borrower that only waits. Gives its QOS_LOAN as the ticket, the key, the host and the port."""
        return self.borrow(name, flags, ["sh", "-c", 'echo "$QOS_LOAN"; exec sleep 600']).stdout.readline().split()

    def kernels(self, name, flags, kernel_ms, batch, node=None):
        """Launches batches for ever: by a loan, or on `node` itself."""
        out = self.sandbox.folder / f"{name}.batches"
        command = tenant("kernels", kernel_ms, "--batch", batch, "--out", out, "--steps", steps_per_ms())
        if agent := self.agents.get(node):
            process = self.sandbox.start(
                agent.ctl_command("run", name, *flags, "--", *command), env=agent.env | ONE_THREAD
            )
        else:
            process = self.borrow(name, flags, command, stderr=None)
        return Program(process, out, kernel_ms * batch / 1000).running()

    def command(self, name, flags, command):
        words = [BIN / "qosctl", "run", name, "--gpu-remote", *flags, "--", *command]
        return [*self.network.peer.enter, *map(str, words)]

    def borrow(self, name, flags, command, **options):
        options = {"env": self.env, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        self.borrowers.append(self.sandbox.start(self.command(name, flags, command), **options))
        return self.borrowers[-1]

    def run(self, name, flags, command, code=0, timeout_s=150, **options):
        process = self.borrow(name, flags, command, **options)
        stdout, stderr = process.communicate(timeout=timeout_s)
        assert process.returncode == code, f"{stdout}\n{stderr}"
        return SimpleNamespace(stdout=stdout, stderr=stderr)

    def is_free(self, node):
        """Nothing is reserved of its device, and no server is left."""
        return not self.card(node)["share"] and not self.agents[node].ask("status")["workloads"]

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
