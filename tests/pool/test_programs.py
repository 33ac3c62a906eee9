"""Real programs, unchanged, in a namespace with no agent, give what they give on the device itself."""

import hashlib
import os
import re
import subprocess
import sys

import pytest

from testbed.checkout import REPO
from testbed.gpu import ONE_THREAD

PYOPENCL = [sys.executable, REPO / "tests/gpu/opencl_program.py"]
INVALID_OPERATION, INVALID_MEM_OBJECT, OUT_OF_RESOURCES = -59, -38, -5


def locally(command):
    return subprocess.run(command, env=os.environ | ONE_THREAD, capture_output=True, text=True, check=True).stdout


def test_each_call_gives_the_local_result_or_the_local_error(pool, calls):
    expected = locally([calls])
    assert expected.endswith("done\n") and expected.count("\n") > 50
    assert pool.run("calls", [], [calls]).stdout == expected


def test_what_it_lacks_gives_opencls_own_errors(pool, calls):
    found = list(map(int, pool.run("lacking", [], [calls, "lacking"]).stdout.split()))
    in_a_child, afterwards = OUT_OF_RESOURCES, 0
    assert found == [*[INVALID_OPERATION] * 5, True, INVALID_MEM_OBJECT, in_a_child, afterwards]


def test_clinfo_shows_the_device_as_its_node_does(pool):
    def facts(text):
        return dict(re.findall(r"^\[\w+/0\] +CL_(?:DEVICE_)?(\w+) +(.*)", text, re.M))

    here, there = facts(locally(["clinfo", "--raw"])), facts(pool.run("clinfo", [], ["clinfo", "--raw"]).stdout)
    withheld = r"IMAGE|VERSION$|EXTENSIONS|PARTITION|BUILT_IN|EXECUTION_CAP|UNIFIED|SAMPLERS|QUEUE_PROP"
    follow_free_memory = r"GLOBAL_MEM_SIZE|MAX_MEM_ALLOC"
    compared = [name for name in there if not re.search(f"{withheld}|{follow_free_memory}", name)]
    assert len(compared) > 40 and {name: there[name] for name in compared} == {name: here[name] for name in compared}
    assert there["VERSION"].startswith("OpenCL 1.2 ") and there["IMAGE_SUPPORT"] == "CL_FALSE"
    assert "cl_khr_fp64" in there["EXTENSIONS"] and set(there["EXTENSIONS"].split()) < set(here["EXTENSIONS"].split())
    assert not re.search("<.*: error", pool.run("clinfo", [], ["clinfo"]).stdout)


@pytest.mark.parametrize(
    "flags", [["--kernel-latency"], pytest.param([], marks=[pytest.mark.slow, pytest.mark.timeout(1500)])]
)
def test_clpeak_takes_the_same_measurements(pool, flags):
    def measured(text):
        return [name for name, value in re.findall(r"^ +(\S.*?) +: ([\d.]+)(?: us)?$", text, re.M) if float(value) > 0]

    expected = measured(locally(["clpeak", *flags]))
    found = pool.run("clpeak", [], ["clpeak", *flags], timeout_s=900).stdout
    assert "Kernel launch latency" in expected and measured(found) == expected, found


def test_a_pyopencl_program_with_threads_and_user_events(pool):
    command = [*PYOPENCL, "results", "late_gate", "devices"]
    assert pool.run("pyopencl", [], command).stdout == locally(command)


@pytest.mark.slow
def test_hashcat_finds_the_password_with_kernels_that_include_files(pool, tmp_path):
    digest = hashlib.md5(b"zebra").hexdigest()
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"), str(tmp_path))
    command = ["hashcat", "-m0", "-a3", "--quiet", "--force", digest, "z?l?l?l?l"]
    assert pool.run("hashcat", ["--gpu-memory", "2Gi"], command, env=pool.env | folders).stdout == f"{digest}:zebra\n"
