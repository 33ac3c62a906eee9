"""Says why a workload is in its state: what it waited for, who gave way, and who is not managed."""

import contextlib
import re
import shlex
import time
from collections import defaultdict

import psutil

from qosagent.attach import systemd
from qosagent.cgroups import layout
from qosagent.model.quantities import show_seconds
from qosagent.model.wire import Json

SAMPLE_S = 0.3
WORTH_NAMING = 0.05  # cores
MOST_NAMED = 5


def _cpu_seconds() -> dict[psutil.Process, float]:
    found = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found[process] = sum(process.cpu_times()[:2])
    return found


def _unmanaged(workloads: list[Json], cpus: set[int]) -> list[str]:
    """Sampled here and now, so that the agent need not watch every process."""
    main = layout.detect().main
    managed = [workload["cgroup"] for workload in workloads if workload["cgroup"]]
    before, started = _cpu_seconds(), time.monotonic()
    time.sleep(SAMPLE_S)
    after, seconds = _cpu_seconds(), time.monotonic() - started
    users: dict[tuple[str, str], float] = defaultdict(float)
    for process, cpu_s in after.items():
        used = (cpu_s - before.get(process, cpu_s)) / seconds
        path = main.path_of(process.pid) if main and used > 0 and process != psutil.Process() else None
        with contextlib.suppress(psutil.Error):
            if (
                path is None
                or any(layout.is_within(path, m) for m in managed)
                or not cpus & set(process.cpu_affinity())
            ):
                continue
            leaf = path.rpartition("/")[2]
            if path == "/" or leaf.startswith("session-"):
                users[process.name(), f"--pid {process.pid}"] += used
            elif systemd.is_running() and re.search(r"\.(service|scope)$", leaf) and "user@" not in path:
                users[leaf, f"--unit {shlex.quote(leaf)}"] += used
            else:
                users[path, f"--cgroup {shlex.quote(path)}"] += used
    lines = []
    for (who, flag), used in sorted(users.items(), key=lambda user: -user[1])[:MOST_NAMED]:
        name = re.sub(r"[^A-Za-z0-9_.-]", "-", who.rpartition("/")[2].removesuffix(".service")).strip("_.-")[:63]
        if used >= WORTH_NAMING and name != "qosagent":
            lines.append(
                f"{who} uses {used:.2f} cores and is not managed: qosctl set-sla {name or 'hog'} {flag} --best-effort"
            )
    return lines


def explanation(workload: Json, workloads: list[Json]) -> list[str]:
    name, seen, cpus = workload["name"], workload["observed"], set(workload["cpus"] or ())
    lasted = workload["violated_for_seconds"]
    lines = [f"{name}  {workload['state']}  {workload['reason']}" + (f", for {show_seconds(lasted)}" if lasted else "")]
    if workload["defined_at"]:
        lines.append(f"It is defined in {workload['defined_at']}.")
    if not cpus:
        return lines
    lines.append(
        f"It uses {seen['cpu_cores']:.2f} cores, and waited for a CPU {seen['cpu_wait_share']:.0%} of its busy time."
    )
    if workload["decision"] and workload["decision"] not in workload["reason"]:
        lines.append(f"It {workload['decision']}.")
    if workload["spec"].get("mode") == "observe":
        lines.append(f"It is only observed. To enforce its SLA: qosctl set-sla {name} --enforce")
    neighbours = [other for other in workloads if other is not workload and cpus & set(other["cpus"] or ())]
    for other in sorted(neighbours, key=lambda other: -other["observed"]["cpu_wanted_cores"])[:MOST_NAMED]:
        used, wanted = other["observed"]["cpu_cores"], other["observed"]["cpu_wanted_cores"]
        if wanted >= WORTH_NAMING:
            amount = (
                f"gets {used:.2f} of the {wanted:.2f} cores that it wants"
                if used < 0.9 * wanted
                else f"uses {used:.2f} cores"
            )
            lines.append(f"{other['name']} {amount}" + (f": it {other['decision']}." if other["decision"] else "."))
    return lines + _unmanaged(workloads, cpus)
