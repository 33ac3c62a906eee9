import os

import pytest

from testbed.master import Master
from testbed.postgres import Postgres
from testbed.sandbox import Sandbox


@pytest.fixture(scope="session")
def postgres():
    """It acknowledges commits early, as some are set to, unless its client asks for better."""
    with Sandbox() as sandbox:
        yield Postgres(sandbox, synchronous_commit="off", wal_writer_delay="10s").start()


@pytest.fixture(scope="module")
def shared_master(request):
    """On PostgreSQL if QOS_TEST_POSTGRES is set."""
    db = request.getfixturevalue("postgres").new_database() if os.environ.get("QOS_TEST_POSTGRES") else None
    with Sandbox() as sandbox:
        yield Master(sandbox, db=db).start()


@pytest.fixture
def master(shared_master):
    """An empty cluster, on a master that a file's tests share."""
    yield shared_master
    assert "Traceback" not in shared_master.log(), shared_master.log()
    for kind in ("workloads", "nodes", "tokens"):
        for item in shared_master.all(f"/v1/{kind}"):
            shared_master.call("DELETE", f"/v1/{kind}/{item['name']}", status=204)
