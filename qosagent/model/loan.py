"""A loan: a share of one device for a program elsewhere. On the serving node it is a workload like any other."""

from typing import Annotated

from pydantic import Field

from qosagent.model.errors import BadInput
from qosagent.model.fields import Section
from qosagent.model.workload import Workload

KEYS = ("name", "tenant", "priority", "best_effort", "preemptible", "gpu", "net", "cpu", "memory", "node_selector")


class Credentials(Section):
    ticket: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]  # names it to its node and to the master; it is no secret
    key: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]  # TLS's pre-shared key


def check(workload: Workload) -> None:
    """Both the master and the node call this."""
    if foreign := [key for key in workload.canonical() if key not in KEYS]:
        raise BadInput(f"{foreign[0]}: a loan cannot have this. Keep to {', '.join(KEYS)}.")
    if workload.net.names_a_guest:
        key = workload.net.given("device", "address")[0]
        raise BadInput(f"net.{key}: a loan's limits are for its own link. Leave this out.")
    if not (workload.gpu and workload.gpu.remote):
        raise BadInput("gpu.remote: a loan needs it. Write true.")
    if workload.gpu.count != 1:
        raise BadInput("gpu.count: a loan is of one device. Give each process, or each rank, a loan of its own.")
