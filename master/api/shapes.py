"""Parameters, and the shapes of replies, for OpenAPI. Replies are built as plain values, which is faster."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import Path, Query
from pydantic import BaseModel, BeforeValidator, ConfigDict

from master.store.rows import State
from qosagent.model import cluster, wire
from qosagent.model.fields import NAME_PATTERN

T = TypeVar("T")
NamePath = Annotated[str, Path(pattern=f"^{NAME_PATTERN}$")]
NameFilter = Annotated[str | None, Query(pattern=f"^{NAME_PATTERN}$")]
AddressQuery = Annotated[str | None, Query(pattern=f"^({cluster.ADDRESS_PATTERN})$")]
Limit = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[str, Query(pattern=r"^[A-Za-z0-9_./-]{0,127}$", description="`next` from the page before")]
Search = Annotated[str, Query(pattern=r"^[^\x00]{0,200}$", description="part of a name, in any letter case")]
After = Annotated[int, Query(ge=0, le=1 << 62), BeforeValidator(lambda text: text or 0)]
PROBLEM = {"content": {"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}}}


class Reply(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Page(Reply, Generic[T]):
    items: list[T]
    next: str | None


class Reason(Reply):
    cause: str
    nodes: int
    message: str


class CardAmounts(Reply):
    share: float
    memory: int | None


class Amounts(Reply):
    cpu: float
    memory: int
    disk: int
    net: int
    workloads: int | None
    gpus: list[CardAmounts]


class Candidate(Reply):
    node: str
    score: float | None
    gpus: list[int]
    left: Amounts


class Placement(Reply):
    """How the node was chosen. Only in the reply to an administrator's dry run."""

    policy: str
    nodes: int
    fitting: int
    compared: int
    candidates: list[Candidate]
    preempts: list[str]
    ruled_out: list[Reason]


class FieldError(Reply):
    field: str  # such as sla.latency.p99; empty if it is of the whole
    message: str


class Problem(Reply):
    type: str
    title: str
    status: int
    detail: str
    errors: list[FieldError] = []
    reasons: list[Reason] = []
    placement: Placement | None = None


class Health(Reply):
    status: Literal["ok"]


class Reservation(Reply):
    cpu: float
    memory: int
    disk: int
    net: int
    gpu: float
    gpu_memory: int


class SlaStatus(Reply):
    state: wire.State
    reason: str
    observed: dict[str, float | None]


class RankItem(Reply):
    rank: int
    name: str
    state: State
    node: str | None
    gpus: list[int]
    message: str
    exit_code: int | None
    reserved: Reservation
    need: cluster.Need | None
    sla: SlaStatus | None


class WorkloadItem(Reply):
    name: str
    state: State
    node: str | None
    gpus: list[int]
    tenant: str | None
    priority: int
    message: str
    reasons: list[Reason]
    generation: int
    exit_code: int | None
    restarts: int
    reserved: Reservation
    need: cluster.Need | None
    sla: SlaStatus | None
    submitted_at: float
    finished_at: float | None
    spec: dict[str, Any]
    ranks: list[RankItem] = []


class Submitted(WorkloadItem):
    placement: Placement | None = None


class Loan(Reply):
    name: str
    state: State
    node: str | None
    message: str
    address: str | None


class NewLoan(Loan):
    ticket: str
    key: str


class Logs(Reply):
    text: str
    next: int
    skipped: int
    ended: bool


class Event(Reply):
    id: int
    at: float
    kind: str
    message: str
    workload: str | None
    tenant: str | None
    node: str | None


class Events(Reply):
    items: list[Event]
    next: int | None


class NodeItem(Reply):
    name: str
    address: str | None
    state: Literal["ready", "silent", "lost"]
    cordoned: bool
    draining: bool
    at_risk: list[str]
    allow_launch: bool
    serve: str | None = None
    labels: dict[str, str]
    heard_at: float
    heartbeat_seconds: float
    capacity: dict[str, Any]
    total: Amounts
    reserved: Amounts
    free: Amounts
    used: Amounts
    unmanaged: Amounts


class HeardNode(NodeItem):
    wishes: cluster.Wishes


class Sums(Reply):
    cpu: float
    memory: float
    gpu: float


class NodeCounts(Reply):
    ready: int
    silent: int
    lost: int
    cordoned: int
    at_risk: int
    capacity: Sums
    reserved: Sums
    used: Sums


class Summary(Reply):
    now: float
    workloads: dict[State, int]
    slas: dict[wire.State, int]
    waiting: int
    nodes: NodeCounts | None


class Caller(Reply):
    name: str
    role: str
    tenant: str | None
    node: str | None
    version: str


class Assignments(Reply):
    items: list[cluster.Assignment]
    revision: str
    cluster: str


class TenantItem(Reply):
    name: str
    quota: dict[str, float | str]
    max_priority: int
    reserved: dict[str, float]


class ProfileItem(Reply):
    name: str
    tenant: str | None
    rate: float | None
    need: cluster.Need | None
    calibrated: bool


class TokenItem(Reply):
    name: str
    role: str
    tenant: str | None
    node: str | None
    created_at: float


class IssuedToken(TokenItem):
    token: str


def gives(*problems: int, takes: str | None = None, **replies: Any) -> dict[str, Any]:
    """The arguments that document a route. Replies are named as in `s200=Model`, and `takes` names the body's model."""
    described: dict[int, Any] = {int(key[1:]): {"model": model} if model else {} for key, model in replies.items()}
    statuses = {401, 403, 422, 429, 503, *problems, *((400, 413) if takes else ())}
    body = {"required": True, "content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{takes}"}}}}
    return {
        "status_code": min(described),
        "responses": described | dict.fromkeys(sorted(statuses), PROBLEM),
        "openapi_extra": {"security": [{"token": []}]} | ({"requestBody": body} if takes else {}),
    }
