"""What a node and the master say to each other. The node always speaks first.

Capacity is written by people too, so it takes quantities. Measurements are plain numbers: cores, bytes, bits a second
and shares of a card.
"""

import re
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from qosagent.model.fields import BitsPerS, Bytes, Cores, Name, Section, Text, Whole, between
from qosagent.model.loan import Credentials
from qosagent.model.wire import State, split_address

DEFAULT_LISTEN = "127.0.0.1:9467"
MAX_BODY_BYTES = 128 << 10  # of a request; a node's report may be MAX_REPORT_BYTES
MAX_LISTED = 10_000  # workloads in a report
MAX_REPORT_BYTES = 8 << 20
MAX_CARDS = 64
MAX_LOG_CHUNK_BYTES = 64 << 10
MAX_NAMED, MAX_SQUEEZED, MAX_FAVOURED = 8, 100, 3  # users of a resource; in a report; by one squeeze
MAX_EXPLAINED, MAX_EXPLANATION = 8, 6000  # in a report; characters
MAX_FIGURE = 1e15
MAX_AMOUNT = 1 << 52  # the master counts in doubles, which are exact up to twice this
NOTICE_S = 10.0  # from SIGTERM to SIGKILL, for work that is deleted, moved or preempted
OTHER_CLUSTER = (
    "this node holds work from another cluster's database, and keeps it running. Check the master's --db. "
    "To stop that work and follow this master, remove cluster.json from the agent's state_dir."
)
ADDRESS_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}|[0-9A-Fa-f]{0,4}:[0-9A-Fa-f]{0,4}:[0-9A-Fa-f:.]{0,40}"


def _address(text: str) -> str:
    if not re.fullmatch(ADDRESS_PATTERN, text):
        raise ValueError(f'"{text}" is not an address. Write an IP address or a host name, with no port or brackets.')
    return text


def host_and_port(text: str) -> str:
    split_address(text)
    return text


Address = Annotated[Text, AfterValidator(_address)]
HostAndPort = Annotated[Text, AfterValidator(host_and_port)]
Bounded = between(0, MAX_AMOUNT, int)
Count = Annotated[int, Field(ge=0, le=MAX_AMOUNT)]
Figure = Annotated[float, Field(ge=0, le=MAX_FIGURE, allow_inf_nan=False)]
CoresUsed = Annotated[float, Field(ge=0, le=1e6, allow_inf_nan=False)]
CardShare = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)]
Sentence = Annotated[str, Field(max_length=2000)]


class Card(Section):
    model: Text = "unknown"
    memory: Annotated[Bytes, Bounded] | None = None  # unknown memory refuses nothing
    healthy: bool = True


class Capacity(Section):
    """What may be reserved. A node without `disk` or `net` takes no workload that reserves those."""

    cpu: Cores
    memory: Annotated[Bytes, Bounded]
    disk: Annotated[Bytes, Bounded] | None = None
    net: Annotated[BitsPerS, Bounded] | None = None
    workloads: Annotated[Whole, Bounded] | None = None
    gpus: Annotated[tuple[Card, ...], Field(max_length=MAX_CARDS)] = ()


class CardUse(Section):
    share: CardShare = 0.0
    memory: Count = 0


class Use(Section):
    cpu: CoresUsed = 0.0
    memory: Count = 0
    disk: Count = 0
    net: Count = 0
    workloads: Count = 0
    gpus: Annotated[tuple[CardUse, ...], Field(max_length=MAX_CARDS)] = ()


class Need(Section):
    """What a workload needs for its target, with a margin. `gpu` is for each of its cards."""

    cpu: CoresUsed = 0.0
    net: Count = 0
    gpu: CardShare = 0.0


class Phase(StrEnum):
    STARTING = "starting"  # also between two runs of a program that is restarted
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    REFUSED = "refused"  # it never started here, and another node may take it


class LogChunk(Section):
    offset: Count  # of its first byte, in all that this generation has written
    data: Annotated[str, Field(max_length=MAX_LOG_CHUNK_BYTES * 4 // 3 + 4, pattern=r"^[A-Za-z0-9+/]*={0,2}$")]


class Progress(Section):
    """How one assignment is doing."""

    name: Name
    generation: Count
    phase: Phase
    message: Sentence = ""  # why it is in that phase, or why a change to it could not be applied
    exit_code: Annotated[int, Field(ge=0, le=255)] | None = None  # of its last run; 128 + N for signal N
    restarts: Annotated[int, Field(ge=0, lt=1 << 31)] = 0
    log: LogChunk | None = None
    sla: State | None = None
    reason: Sentence = ""  # for `sla`
    observed: Annotated[dict[Text, Figure | None], Field(max_length=32)] = {}
    need: Need | None = None  # once it has been measured
    figures: Annotated[dict[str, Figure], Field(max_length=32)] = {}  # with a Sample: its targets, grants and mean use


class ProfileSample(Section):
    """What the node knows of a profile from a workload of its own, or from a calibration."""

    profile: Name
    tenant: Name | None = None
    rate: Figure | None = None  # the target that `need` is for
    need: Need | None = None
    model: dict[str, Any] | None = None  # controllers.cpu.open_loop.Model, as the store writes it


class Usage(Section):
    """The mean use of the node's CPUs, of its links together, or of one card."""

    kind: Literal["cpu", "net", "gpu"]
    card: Annotated[int, Field(ge=0, lt=MAX_CARDS)] | None = None
    capacity: Figure
    total: Figure
    users: Annotated[dict[Name, Figure], Field(max_length=MAX_NAMED)] = {}  # the largest, of any origin


class Sample(Section):
    """The time since the last one."""

    seconds: Annotated[float, Field(ge=0.001, le=86_400)]
    resources: Annotated[tuple[Usage, ...], Field(max_length=MAX_CARDS + 2)]


class Squeeze(Section):
    """A workload that gives way to others' targets."""

    name: Name
    resource: Literal["cpu", "net", "io", "gpu"]
    gets: Figure
    wants: Figure | None = None  # of a link, all that it could send; of a disk, not known
    to: Annotated[tuple[Name, ...], Field(min_length=1, max_length=MAX_FAVOURED)]


class Explanation(Section):
    name: Name
    text: Annotated[str, Field(max_length=MAX_EXPLANATION)]
    tenant_text: Annotated[str, Field(max_length=MAX_EXPLANATION)]  # names nothing that is not its tenant's


class Insight(Section):
    """Sent, like Progress.figures, only while the master's replies have `wishes`. An older one would refuse it."""

    is_as_before: bool = False  # but for those in `workloads`, which have news. `squeezed` is left out.
    sample: Sample | None = None
    squeezed: Annotated[tuple[Squeeze, ...], Field(max_length=MAX_SQUEEZED)] = ()
    explanations: Annotated[tuple[Explanation, ...], Field(max_length=MAX_EXPLAINED)] = ()


class Wishes(Section, extra="ignore"):
    """`wishes` in the reply to a report."""

    report_seconds: Annotated[float, Field(gt=0)]  # sooner than the heartbeat, if that costs the node little
    sample_seconds: Annotated[float, Field(gt=0)]
    only_news: bool = False  # between samples, a report should be `is_as_before` if it can
    explain: tuple[str, ...] = ()


class Report(Section):
    """The body of PUT /v1/nodes/{name}."""

    capacity: Capacity
    instance: Name | None = None  # tells two agents of one name apart
    cluster: Name | None = None  # whose work it holds
    labels: Annotated[dict[Text, Text], Field(max_length=64)] = {}
    allow_launch: bool = True
    serve: HostAndPort | None = None  # where borrowers reach its devices
    used: Use = Use()  # by everything on the node
    unmanaged: Use = Use()  # not the master's to give: other processes' use, and the node's own workloads' needs
    at_risk: Annotated[tuple[Name, ...], Field(max_length=5000)] = ()  # miss a target, or nearly, for want of room
    workloads: Annotated[tuple[Progress, ...], Field(max_length=MAX_LISTED)] = ()
    profiles: Annotated[tuple[ProfileSample, ...], Field(max_length=1000)] = ()
    insight: Insight | None = None

    @property
    def is_brief(self) -> bool:
        return bool(self.insight and self.insight.is_as_before)


class Assignment(Section):
    """One item of GET /v1/nodes/{name}/assignments."""

    name: Name
    generation: Count  # a new one is a new run; a changed SLA keeps its generation
    spec: dict[str, Any]  # the workload document
    gpus: tuple[int, ...] = ()  # positions in the node's capacity.gpus
    floors: Need = Need()  # what is reserved for it: at least the document's own minimums
    confined: bool = False  # a tenant wrote the document, so nothing in it is trusted
    loan: Credentials | None = None
