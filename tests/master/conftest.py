import pytest

from testbed.master import Master
from testbed.sandbox import Sandbox


@pytest.fixture(scope="module")
def shared_master():
    with Sandbox() as sandbox:
        yield Master(sandbox).start()


@pytest.fixture
def master(shared_master):
    """An empty cluster, on a master that a file's tests share."""
    yield shared_master
    assert "Traceback" not in shared_master.log(), shared_master.log()
    for kind in ("workloads", "nodes", "tokens"):
        for item in shared_master.all(f"/v1/{kind}"):
            shared_master.call("DELETE", f"/v1/{kind}/{item['name']}", status=204)
