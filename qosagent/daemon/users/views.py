"""What a user is shown of the node, and of the workloads that they are under. What is not listed here is hidden."""

from collections.abc import Collection, Iterable, Mapping

from controllers.cpu.values import lineage
from qosagent.cgroups.binding import Binding
from qosagent.daemon.managed import Posting
from qosagent.daemon.users.limits import LIMITS
from qosagent.model.wire import Json
from qosagent.state.store import USER

_NODE = ("offers", "node", "dry_run", "version", "pid", "statsd", "interfaces")
_GPUS = ("gpu_backend", "gpu_environment", "gpu_policy", "gpu_problem")
_STATUS = ("name", "state", "tenant", "origin", "cpus", "granted", "gpus", "waits_for")
_DECISIONS = ("decision", "net_decision", "io_decision", "gpu_decision")
_FROM_THE_SIGNAL: Json = {"latency_seconds": None, "latencies_seconds": {}, "rate": None}


def node(whole: Json, names: Collection[str]) -> Json:
    return {key: whole[key] for key in (*_NODE, *_GPUS) if key in whole} | {
        "gpus": [
            gpu | {"workloads": list(shares), "shares": shares}
            for gpu in whole["gpus"]
            for shares in [{name: share for name, share in sorted(gpu["shares"].items()) if name in names}]
        ],
        "gpu_strays": [stray for stray in whole["gpu_strays"] if stray["workload"] in names],
    }


def enclosing(paths: Iterable[str], roster: Mapping[str, Posting]) -> set[str]:
    """The administrator's workloads that hold any of these cgroups."""
    outer = {part for path in paths for part in lineage(path)}
    return {
        name
        for name, posting in roster.items()
        if posting.record.origin != USER
        and (
            any(part.path in outer for part in posting.place.parts)
            if isinstance(posting.place, Binding)
            else posting.place.path in outer
        )
    }


def from_below(status: Json) -> Json:
    """Its state and limits. Its own reason may quote its signal."""
    spec = {key: value for key, value in status["spec"].items() if key in LIMITS}
    for section, key in (field.split(".") for field in sorted(LIMITS) if "." in field):
        if key in status["spec"].get(section, ()):
            spec.setdefault(section, {})[key] = status["spec"][section][key]
    limits = ", ".join(
        f"{section}.{key} {spec[section][key]}"
        for section in ("cpu", "net", "io", "gpu")
        for key in ("max", "ingress_max", "memory")
        if key in spec.get(section, ())
    )
    return (
        dict.fromkeys(status)
        | {key: status[key] for key in (*_STATUS, *_DECISIONS)}
        | {
            "reason": "an administrator's workload, which you are under" + (f": {limits}" if limits else ""),
            "spec": spec,
            "observed": status["observed"] | _FROM_THE_SIGNAL,
        }
    )
