"""The solver on bare metal, in Apptainer, as a gang, and under an agent that changes its shares."""

import shlex
import sys

import pytest

from testbed import lu
from testbed.apptainer import Apptainer
from testbed.checkout import REPO
from testbed.cluster import Cluster
from testbed.guide import Guide
from testbed.network import Namespace

slow = pytest.mark.slow


@pytest.mark.parametrize("place", lu.PLACES)
@pytest.mark.parametrize(("sweep", "grid", "solves"), [("each", "1x2", 12), pytest.param("all", "2x1", 64, marks=slow)])
def test_both_modes_pass_the_residual_check(box, place, sweep, grid, solves):
    found = lu.PLACES[place](box)("--size", 250, "--block", 32, "--strip", 32, "--grid", grid, "--sweep", sweep)
    assert len({(result["mode"], *result["off"]) for result in found}) == solves
    assert all(result["residual"] < 16 and result["device_share"] > 0 for result in found), found


@pytest.mark.parametrize("mode", [pytest.param("cpu", marks=slow), "device"])
def test_work_leaves_the_device_while_the_agent_caps_its_time(box, mode):
    shares, result = lu.shares_around_a_cap(box, "gpu.max", mode)
    assert shares["capped"] < 0.5 * min(shares["before"], shares["lifted"]) and result["passed"], shares


@slow
@pytest.mark.parametrize("mode", ["cpu", "device"])
def test_work_moves_to_the_device_while_the_agent_caps_the_cpu(box, mode):
    shares, result = lu.shares_around_a_cap(box, "cpu.max", mode)
    assert shares["capped"] > 1.15 * max(shares["before"], shares["lifted"]) and result["passed"], shares


@slow
def test_the_guide(box):
    cluster = Cluster(box)
    agent = cluster.join("n", gpu={"backend": "opencl"})
    (agent.folder / "examples").symlink_to(REPO / "examples")
    joins = "".join(f"echo 0 > {folder}/cgroup.procs; " for folder in box.group("login").folders)
    apart, image = shlex.join(Namespace(box).enter), Apptainer(box)
    inside = image.command(["sh", "-c", 'ip link set lo up; exec "$@"', "sh"], ["--bind=/etc/openmpi"])
    mpirun = "mpirun --allow-run-as-root --oversubscribe"
    replace = {
        "apptainer exec --cleanenv /shared/images/lu.sif mpirun": f"{shlex.join(inside)} {mpirun}",
        "python3 /opt/hybrid_lu": f"{sys.executable} {REPO}/examples/hybrid_lu",
        "mpirun -n 4": f"{apart} {mpirun} -n 4",
        "python -m": f"{apart} python -m",
        "qosctl run": f"{joins} {apart} qosctl run",
        "qos-mpirun, python3, /shared/hybrid_lu": ", ".join([*cluster.mpi(sys.executable), str(lu.SOLVER[1])]),
        "cpu: {min: 0.9}": "",  # which is admitted only while other tests leave the cores free
    }
    guide = Guide.in_sandbox("hybrid-lu", agent, replace)
    guide.env |= lu.environment() | {"TMPDIR": str(box.folder)}
    for text, solves in (("python -m", 1), ("mpirun -n 4", 12), ("apptainer", 1), ("qosctl logs", 1), ("qosctl run", 1)):
        assert guide.run_to(text).count("PASSED") == solves, guide.transcript
    guide.finish()
    print(guide.transcript)
