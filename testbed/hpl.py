"""HPL, from Debian's hpcc, as work that a real master places: in Apptainer or not, on one node or across two."""

import os
import re
from pathlib import Path

from testbed import apptainer, images
from testbed.cluster import SYSTEM_PYTHON
from testbed.partition import SplitCluster
from testbed.sandbox import CPUS

YIELDING = {"OMPI_MCA_mpi_yield_when_idle": "1"}  # for cores that others share
RESULT = re.compile(r"^W[RC]\w+ +\d+ +\d+ +\d+ +\d+ +\S+ +(\S+)$", re.M)  # its group is the Gflop/s
PASSED = re.compile(r"^\|\|Ax-b\|\|_oo/.* PASSED$", re.M)


def input_file(size, solves=1, block=64, ranks=2):
    """For one row of ranks. Repeating a variant repeats HPL alone; a size would repeat hpcc's other tests."""
    inner = min(solves, 20)  # the most that a line takes
    outer = -(-solves // inner)
    lines = ["HPL", "", "HPL.out", 8, 1, size, 1, block, 0, 1, 1, ranks, 16.0, inner, "2 " * inner, 1, 4, 1, 2]
    lines += [outer, "1 " * outer, 1, 1, 1, 1, 2, 64, 0, 0, 1, 8, "#", 0, 1200, 0, 40]
    return "".join(f"{line}\n" for line in lines)


def build_image(root):
    """hpcc, Open MPI and the Python that qos-mpirun needs."""
    python = Path(SYSTEM_PYTHON).resolve().name
    libraries = [
        path for name in ("openmpi/lib/openmpi3", "pmix2/lib/pmix") for path in Path("/usr/lib").glob(f"*/{name}")
    ]
    modules = [path for path in Path("/usr/lib", python).iterdir() if not path.name.startswith(("config-", "test"))]
    programs = (*images.SHELL, "mv", "hpcc", "mpirun", "orted", "python3")
    return images.build(root, programs, [*libraries, *modules, "/etc/openmpi", "/usr/share/openmpi"])


class Machine:
    """A cluster with two CPUs in all, on one node or on two. Each node has a network namespace of its own."""

    def __init__(self, sandbox, nodes):
        self.cluster, self.nodes = SplitCluster(sandbox), nodes
        self.master, self.results = self.cluster.master, self.cluster.results
        link = {"runtimes": ["apptainer"], "mounts": [str(self.results), f"{self.cluster.programs}:ro"]}
        for number, cpus in enumerate([CPUS[:2]] if nodes == 1 else [CPUS[:1], CPUS[1:2]]):
            agent = self.cluster.node(f"n{number}", link, cpu={"cpus": ",".join(map(str, cpus))})
            agent.spawn(launcher=apptainer.agent_launcher(agent))
        for agent in self.cluster.agents.values():
            self.cluster.await_link(agent)

    def submit(self, name, image, size, solves=1, env=(), is_piped=False, **document):
        """Returns the file that gets hpcc's output. With no image, it runs on the node itself."""
        (folder := self.results / name).mkdir()
        (folder / "hpccinf.txt").write_text(input_file(size, solves))
        if is_piped:
            os.mkfifo(folder / "hpccoutf.txt")
        for path in (folder, *folder.iterdir()):
            path.chmod(0o777)
        command = self.cluster.mpi("-n", 2 // self.nodes, "sh", "-c", f"cd {folder} && exec hpcc")
        run = {"command": command, "env": dict(env)} | ({"image": str(image)} if image else {})
        if self.nodes == 1:
            self.master.submit(name, run=run, **document)
        else:  # over half a node's memory keeps the ranks apart, and is given back for the next gang
            memory = round(0.55 * self.cluster.reported("n0")["free"]["memory"])
            item = self.master.submit(name, ranks=2, run=run, memory=memory, **document)
            assert {rank["node"] for rank in item["ranks"]} == {"n0", "n1"}, item
            self.master.call("PATCH", f"/v1/workloads/{name}", {"memory": "1Gi"})
        return folder / "hpccoutf.txt"
