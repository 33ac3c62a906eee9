"""The agent's configuration file."""

import posixpath
import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from qosagent.model.accelerators import AcceleratorsConfig
from qosagent.model.cdi import CdiConfig
from qosagent.model.cluster import Address, HostAndPort, host_and_port
from qosagent.model.containers import ContainersConfig
from qosagent.model.fields import (
    AnyCase,
    BitsPerS,
    Bytes,
    Cores,
    CpuList,
    Name,
    Path,
    Positive,
    Seconds,
    Section,
    Share,
    Text,
    Weight,
    Whole,
    between,
)
from qosagent.model.kubernetes import KubernetesConfig
from qosagent.model.quantities import format_seconds
from qosagent.model.wire import DEFAULT_RUNTIME_DIR
from qosagent.model.workload import Account, Bounded, CgroupPath, Interface, Io


def _off(value: object) -> object:
    return "off" if str(value).strip().lower() in ("", "off", "none", "false") else value


def _not_root(path: str) -> str:
    if path == "/":
        raise ValueError("the root cgroup cannot be used. Name one below it, such as /qos.")
    return path


def _master_url(url: str) -> str:
    if "@" in url:
        raise ValueError("a password in a URL would show in logs. Write the URL without it, and set token_file.")
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable or not url.isascii() or re.search(r"[ ?#]", url):
        raise ValueError(f'"{url}" cannot be used. Write it like https://master:9467, with http or https.')
    return url.rstrip("/")


def _mount(text: str) -> str:
    if re.search(r'[:,"]', text.removesuffix(":ro")):
        raise ValueError(f'"{text}" cannot be mounted. Write one path, such as /scratch, or /data:ro for read-only.')
    return text


class CpuConfig(Section):
    cpus: CpuList | None = None


class InterfaceConfig(Section):
    capacity: Annotated[BitsPerS, Positive] | None = None
    policy: Annotated[Literal["sharing", "fair"], AnyCase] = "sharing"


class NetConfig(Section):
    interfaces: dict[Interface, InterfaceConfig | None] = {}

    @property
    def shaped(self) -> dict[str, InterfaceConfig]:
        return {name: interface or InterfaceConfig() for name, interface in self.interfaces.items()}


class GpuConfig(Section):
    backend: Annotated[Literal["auto", "nvml", "opencl", "none"], AnyCase] = "auto"
    policy: Annotated[Literal["credit", "sla", "fair-sla", "enhanced-sla", "fds"], AnyCase] = "credit"
    reschedule: Annotated[Literal["events", "timer"], AnyCase] = "events"
    serve: HostAndPort | None = None


class TenantCpu(Bounded):
    min: Cores | None = None
    max: Annotated[Cores, Positive] | None = None


class TenantNet(Bounded):
    min: BitsPerS | None = None
    max: Annotated[BitsPerS, Positive] | None = None


class TenantGpu(Bounded):
    min: Share | None = None
    max: Annotated[Share, Positive] | None = None
    memory: Annotated[Bytes, Positive] | None = None


class TenantConfig(Section):
    """A `max` caps its workloads together. A `min` is how much its users may reserve, in all, without root."""

    weight: Weight = 1.0
    users: tuple[Account, ...] = ()  # its members, whom run.user may name; the first is the default
    cpu: TenantCpu = TenantCpu()
    net: TenantNet = TenantNet()
    io: Io = Io()
    gpu: TenantGpu = TenantGpu()


class UsersConfig(Section):
    """What accounts other than root may do."""

    allow: bool = True
    max_priority: Annotated[Whole, between(0, 1000)] = 100
    max_workloads: Annotated[Whole, between(1, 10_000)] = 64  # for each account


class MasterConfig(Section):
    url: Annotated[Text, AfterValidator(_master_url)]
    token_file: Path | None = None
    ca_file: Path | None = None
    labels: Annotated[dict[Text, Text], Field(max_length=64)] = {}
    allow_launch: bool = False
    allow_shell: bool = False
    users: tuple[Account, ...] = ()  # that an administrator's workloads may name in run.user
    address: Address | None = None  # at which the other ranks of a gang reach this node
    runtimes: tuple[Annotated[Literal["docker", "podman", "apptainer"], AnyCase], ...] = (
        "podman",
        "docker",
        "apptainer",
    )
    images: tuple[Text, ...] = ("*",)  # globs of what run.image may name
    pull: bool = False  # whether root fetches an image that Docker or Podman lacks
    mounts: tuple[Annotated[Path, AfterValidator(_mount)], ...] = ()  # that every launched container sees

    @property
    def token_path(self) -> str:
        return self.token_file or "/etc/qosagent/token"


class Config(Section):
    node: Text | None = None
    runtime_dir: Path = DEFAULT_RUNTIME_DIR
    state_dir: Path = "/var/lib/qosagent"
    socket_group: Account | None = None
    cgroup_root: Annotated[CgroupPath, AfterValidator(_not_root)] = "/qos"
    metrics_listen: Annotated[
        Text, BeforeValidator(_off), AfterValidator(lambda text: text if text == "off" else host_and_port(text))
    ] = "127.0.0.1:9466"
    tick: Annotated[Seconds, between(0.01, 1, format_seconds)] = 0.1
    never_touch: tuple[CgroupPath, ...] = ()
    cpu: CpuConfig = CpuConfig()
    net: NetConfig = NetConfig()
    gpu: GpuConfig = GpuConfig()
    tenants: dict[Name, TenantConfig] = {}
    users: UsersConfig = UsersConfig()
    master: MasterConfig | None = None
    containers: ContainersConfig = ContainersConfig()
    cdi: CdiConfig = CdiConfig()
    accelerators: AcceleratorsConfig = {}
    kubernetes: KubernetesConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_kubernetes(cls, data: Any) -> Any:
        """A `kubernetes:` with nothing after it turns it on, since all its keys are optional."""
        return data | {"kubernetes": {}} if isinstance(data, dict) and data.get("kubernetes", {}) is None else data

    @property
    def work_dir(self) -> str:
        """Holds launched work's folders. It is beside state_dir, since only root may enter that."""
        return f"{posixpath.normpath(self.state_dir)}-work"
