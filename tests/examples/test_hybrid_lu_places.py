"""The solver on bare metal, in Apptainer, as a gang, on a remote device, and under an agent that changes its shares."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

from testbed import hpl, images, lu
from testbed.agent import BIN
from testbed.apptainer import Apptainer
from testbed.checkout import REPO
from testbed.cluster import Cluster
from testbed.guide import Guide
from testbed.network import Namespace

slow = pytest.mark.slow


@pytest.mark.parametrize("place", lu.PLACES)
@pytest.mark.parametrize(("sweep", "grid", "solves"), [("each", "1x2", 12), pytest.param("all", "2x1", 64, marks=slow)])
def test_both_modes_pass_the_residual_check(box, place, sweep, grid, solves):
    found = lu.PLACES[place](box)(
        "--size", 250, "--block", 32, "--strip", 32, "--grid", grid, "--sweep", sweep, "--shuffle"
    )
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


def build_image(folder):
    """HPL's, with PoCL, the linker that it calls, the solver and its Python packages."""
    root, libraries = hpl.build_image(folder / "lu"), next(Path("/usr/lib").glob("*/pocl")).parent
    opened = ("libpocl.so*", "libm.so*", "libm-*.a", "libmvec*", "libpthread.so*", "libdl.so*", "librt.so*")
    links = [path for name in (*opened, "libc.so", "libc_nonshared.a") for path in libraries.glob(name)]
    links += [path for name in ("libgcc*", "crt*.o") for path in Path("/usr/lib/gcc").glob(f"*/*/{name}")]
    pocl = images.build(folder / "pocl", ["ld"], [libraries / "pocl", *links, "/usr/share/pocl", "/etc/OpenCL"])
    subprocess.run(["cp", "-a", "--remove-destination", f"{pocl}/.", root], check=True)
    packages, installed = root / "usr/lib/python3/dist-packages", Path(numpy.__file__).parents[1]
    packages.mkdir(parents=True)
    names = ("numpy", "scipy", "pyopencl", ".pyopencl", "mpi4py", "pytools", "platformdirs", "siphash", "typing_ext")
    subprocess.run(["cp", "-a", *(path for name in names for path in installed.glob(f"{name}*")), packages], check=True)
    shutil.copytree(REPO / "examples/hybrid_lu", root / "opt/hybrid_lu")
    return root


@slow
def test_the_guide(box):
    cluster = Cluster(box)
    agent = cluster.join("n", gpu={"backend": "opencl", "serve": "127.0.0.1:0"})
    (agent.folder / "examples").symlink_to(REPO / "examples")
    joins = "".join(f"echo 0 > {folder}/cgroup.procs; " for folder in box.group("login").folders)
    apart = shlex.join(Namespace(box).enter)
    replace = {
        "apptainer exec": f"{apart} apptainer exec --contain --drop-caps=CAP_SYS_RESOURCE",
        "/shared/images/lu.sif": build_image(box.folder),
        "mpirun --oversubscribe": f"{apart} mpirun --allow-run-as-root --oversubscribe",
        "mpirun -n": "mpirun --allow-run-as-root --oversubscribe --mca plm isolated -n",  # the image has no ssh
        "python -m": f"{apart} python -m",
        "qosctl run solver": f"{joins} {apart} qosctl run solver",
        "30% -- python": "30% -- env OMPI_MCA_btl=self OMPI_MCA_ess_singleton_isolated=1 python",  # so it opens no port
        "qos-mpirun, python3, /shared/hybrid_lu": ", ".join([*cluster.mpi(sys.executable), str(lu.SOLVER[1])]),
        "cpu: {min: 0.9}": "",  # which is admitted only while other tests leave the cores free
    }
    guide = Guide.in_sandbox("hybrid-lu", agent, replace)
    guide.env |= lu.environment() | Apptainer(box).env | {"TMPDIR": str(box.folder)}
    guide.env["PATH"] = f"{BIN}:{guide.env['PATH']}"
    for text in ("python -m", "--sweep", "apptainer", "qosctl logs", "--gpu-remote", "qosctl run"):
        assert guide.run_to(text).count("PASSED") == (12 if text == "--sweep" else 1), guide.transcript
    guide.finish()
    print(guide.transcript)
