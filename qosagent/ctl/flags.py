"""The flags of `set-sla` and `run`, and how they change a workload document."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from qosagent.model import quantities as q
from qosagent.model.errors import BadInput
from qosagent.model.wire import Json

F = TypeVar("F", bound=Callable[..., Any])

_PARSERS: dict[str, Callable[[str], object]] = {
    "TIME": q.parse_seconds,
    "CORES": q.parse_cores,
    "SHARE": q.parse_share,
    "RATE": q.parse_rate,
    "WEIGHT": q.parse_number,
    "BANDWIDTH": q.parse_bits_per_s,
    "SIZE": q.parse_bytes,
}


@dataclass(frozen=True)
class Flag:
    names: str
    field: str
    kind: str | None  # None for a switch
    help: str

    @property
    def name(self) -> str:
        return self.names.split()[0].partition("/")[0]

    @property
    def key(self) -> str:
        return self.name[2:].replace("-", "_")


ATTACH_FLAGS = [
    Flag("--unit", "attach.unit", "UNIT", "A systemd unit, or a glob such as 'worker@*'."),
    Flag("--cgroup", "attach.cgroup", "PATH", "A cgroup, as in /proc/PID/cgroup, or a glob; '*' is all the rest."),
    Flag("--pid", "attach.pid", "PID", "A process, with its descendants."),
    Flag("--user", "attach.user", "USER", "Every process of an account, by name or number."),
    Flag("--group", "attach.group", "GROUP", "Every process in a group, by name or number."),
    Flag("--container", "attach.container", "NAME", "A Docker or Podman container, by name or id, or a glob."),
    Flag("--pod", "attach.pod", "NAMESPACE/NAME", "A Kubernetes pod on this node, or a glob."),
    Flag("--label", "attach.label", "KEY=VALUE", "The containers and pods with these labels, joined by commas."),
    Flag("--each/--no-each", "attach.each", None, "Make each match a workload of its own."),
]
SLA_FLAGS = [
    *(
        Flag(f"--{p}", f"sla.latency.{p}", "TIME", f"The {p} latency target.")
        for p in ("p50", "p90", "p95", "p99", "p999")
    ),
    Flag("--rate --fps", "sla.rate", "RATE", "Units of work a second, at least."),
    Flag("--stall", "sla.stall", "SHARE", "Time spent waiting for a CPU, at most. Needs no signal."),
    Flag("--window", "sla.window", "TIME", "What the state is judged over (10s)."),
    Flag("--best-effort/--no-best-effort", "best_effort", None, "No target: run on what others leave."),
    Flag("--priority", "priority", "N", "0 to 1000 (100); the lowest gives way first."),
    Flag("--tenant", "tenant", "NAME", "What is spare is shared by tenant first."),
    Flag("--observe/--enforce", "mode", None, "Measure and report, but change nothing."),
    Flag("--prometheus", "signal.prometheus.url", "URL", "Read the signal from this endpoint."),
    Flag("--metric", "signal.prometheus.latency", "SELECTOR", "Its histogram or summary; for a rate, its counter."),
    Flag("--work-metric", "signal.prometheus.work", "SELECTOR", "Its counter, beside a latency metric."),
    Flag("--probe", "signal.probe.url", "URL", "Time requests to an http(s), postgresql, redis or tcp URL."),
    Flag("--password-file", "signal.probe.password_file", "PATH", "Holds the password of a PostgreSQL probe."),
    Flag("--log", "signal.log.path", "PATH", "Read the signal from this file."),
    Flag("--pattern", "signal.log.pattern", "REGEX", "The lines that count, such as 'step (\\d+)'."),
    Flag("--ffmpeg", "signal.ffmpeg", None, "Read the frame rate from ffmpeg's progress."),
    Flag("--frames", "signal.frames", None, "Read the frame rate from GLX and EGL buffer swaps."),
    Flag("--cpu-min", "cpu.min", "CORES", "A floor, such as 0.5, 500m or 50%."),
    Flag("--cpu-max", "cpu.max", "CORES", "A cap."),
    Flag("--cpu-weight", "cpu.weight", "WEIGHT", "Its part of the spare CPU (1)."),
    Flag("--cpu-policy", "cpu.policy", "POLICY", "adaptive or open-loop."),
    Flag("--net-min", "net.min", "BANDWIDTH", "A floor on what it sends, such as 50mbit."),
    Flag("--net-max", "net.max", "BANDWIDTH", "A cap on what it sends."),
    Flag("--net-weight", "net.weight", "WEIGHT", "Its part of the spare bandwidth (1)."),
    Flag("--net-ingress-max", "net.ingress_max", "BANDWIDTH", "A cap on what it receives."),
    Flag("--net-device", "net.device", "INTERFACE", "The tap of a VM, or a veth that is not found."),
    Flag("--net-address", "net.address", "IP", "The address of a VM, or of a container without a veth."),
    Flag("--io-max", "io.max", "BANDWIDTH", "A cap on its reads, and on its writes, on each disk: 100MB/s."),
    Flag("--gpu-min", "gpu.min", "SHARE", "A floor on its part of each card's time, such as 30%."),
    Flag("--gpu-max", "gpu.max", "SHARE", "A cap on that."),
    Flag("--gpu-weight", "gpu.weight", "WEIGHT", "Its part of the spare GPU time (1)."),
    Flag("--gpu-memory", "gpu.memory", "SIZE", "A cap on its memory on each card, such as 4Gi."),
    Flag("--gpu-count", "gpu.count", "N", "How many cards it is shown (1)."),
    Flag("--gpu-models", "gpu.models", "MODELS", "The cards that suit it, such as A10,T4."),
    Flag("--gpu-remote", "gpu.remote", None, "With run: borrow an OpenCL device from the master's pool."),
]
_ALL = ATTACH_FLAGS + SLA_FLAGS


def options(flags: Sequence[Flag]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for flag in reversed(flags):
            kind: dict[str, Any] = (
                {"metavar": flag.kind, "multiple": True} if flag.kind else {"is_flag": True, "default": None}
            )
            command = click.option(*flag.names.split(), flag.key, help=flag.help, **kind)(command)
        return command

    return decorate


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that the flags set. Quantities are checked here, so that a slip is reported without an agent."""
    fields: dict[str, Any] = {}
    for flag in _ALL:
        value = values.get(flag.key)
        if value is None or value == ():
            continue
        if flag.kind and len(set(value)) > 1:
            raise BadInput(f"{flag.name} is given twice. Keep one.")
        value = fields[flag.field] = value[0] if flag.kind else value
        try:
            _PARSERS.get(flag.kind or "", str)(value)
        except ValueError as error:
            raise BadInput(f"{flag.name}: {flag.field}: {error}") from None
    if "mode" in fields:
        fields["mode"] = "observe" if fields["mode"] else "enforce"
    for field in ("signal.ffmpeg", "signal.frames"):
        if fields.pop(field, False):
            fields[field] = {}
    if "gpu.models" in fields:
        fields["gpu.models"] = [model.strip() for model in fields["gpu.models"].split(",")]
    for field in filter(fields.get, ("signal.log.path", "signal.probe.password_file")):
        fields[field] = os.path.abspath(fields[field])
    return fields


def _unset(document: Json, field: str) -> None:
    """`field` is a path such as `cpu.max`, or a flag's name without its dashes."""
    from qosagent.model.validation import keys_at
    from qosagent.model.workload import Workload

    by_flag = {name.partition("/")[0][2:]: flag.field for flag in _ALL for name in flag.names.split()}
    path = by_flag.get(field.lstrip("-"), field).removesuffix(".url" if "." not in field else "\0").split(".")
    for depth, key in enumerate(path):
        if key not in (known := keys_at(Workload, tuple(path[:depth]))) or key == "name":
            raise BadInput(
                f"--unset: there is no field {field} to unset. The keys there are: {', '.join(known) or 'none'}."
            )
    if path[0] == "attach" and path[-1] != "each" and path[-1] in document.get("attach", {}):
        path = ["attach"]
    section = document
    for key in path[:-1]:
        section = section.get(key, {})
    section.pop(path[-1], None)
    if path[0] == "gpu" and not document.get("gpu"):
        document.pop("gpu", None)


def changed(document: Json, fields: Mapping[str, Any], unset: Sequence[str] = ()) -> Json:
    document, fields = copy.deepcopy(document), dict(fields)
    for field in unset:
        _unset(document, field)
    for section in ("attach", "signal"):  # each is of one kind, so a new kind replaces the old
        if kinds := {field.split(".")[1] for field in fields if field.startswith(f"{section}.")} - {"each"}:
            document[section] = {
                key: value for key, value in document.get(section, {}).items() if key in {*kinds, "each"}
            }
    has_latency = document.get("sla", {}).get("latency") or any(field.startswith("sla.latency") for field in fields)
    has_rate = "rate" in document.get("sla", {}) or "sla.rate" in fields
    if has_rate and not has_latency and "signal.prometheus.latency" in fields:
        fields.setdefault("signal.prometheus.work", fields.pop("signal.prometheus.latency"))
    for field, value in fields.items():
        *path, last = field.split(".")
        inner = document
        for key in path:
            inner = inner.setdefault(key, {})
        inner[last] = value
    return document


def with_flag_names(message: str) -> str:
    """Puts the flag before each line of an error that begins with its field."""
    flags = {flag.field: f"{flag.name}: " for flag in _ALL}
    return "\n".join(flags.get(line.partition(":")[0], "") + line for line in message.splitlines())
