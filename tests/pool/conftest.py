import subprocess
from pathlib import Path

import pytest

from testbed.pool import Pool
from testbed.sandbox import Sandbox
from testbed.waiting import until


@pytest.fixture(scope="session")
def calls(tmp_path_factory):
    """calls.c, built."""
    program = tmp_path_factory.mktemp("calls") / "calls"
    subprocess.run(["gcc", "-O1", "-o", program, Path(__file__).with_name("calls.c"), "-lOpenCL"], check=True)
    return program


@pytest.fixture(scope="session")
def shared_pool():
    with Sandbox() as sandbox:
        pool = Pool(sandbox)
        pool.serving("n")
        yield pool


@pytest.fixture
def pool(shared_pool):
    """One node, n, which lends PoCL. Whatever a test has borrowed must be free again once its programs have ended."""
    shared_pool.borrowers.clear()
    yield shared_pool
    for process in shared_pool.borrowers:
        process.kill()
        process.wait()
    until(lambda: shared_pool.is_free("n"), shared_pool.logs, 20, 0.05)
    assert "Traceback" not in shared_pool.logs(), shared_pool.logs()
