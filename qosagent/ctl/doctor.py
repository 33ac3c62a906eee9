"""What this host supports, and how to get what it lacks."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from qosagent import __version__
from qosagent.attach import systemd
from qosagent.cgroups import fs, layout
from qosagent.ctl import render
from qosagent.ctl.client import Client
from qosagent.gpu import library
from qosagent.model.errors import Refused
from qosagent.model.wire import Json
from qosagent.net import nft

LOW_SPACE_BYTES = 16 << 20
FIREWALL_FILES = ("etc/nftables.conf", "etc/nftables*/*", "etc/sysconfig/nftables.conf", "var/lib/nftables/*")


def _finding(check: str, good: bool, detail: str, remedy: str, lack: str = "warn") -> Json:
    return {"check": check, "result": "ok" if good else lack, "detail": detail, "remedy": None if good else remedy}


def _problem(check: str, problem: str, lack: str = "warn") -> Json:
    cause, _, remedy = problem.partition("; ")
    return _finding(check, False, cause, f"{remedy[:1].upper()}{remedy[1:]}.", lack)


def _kernel_has(cpu: layout.Hierarchy, name: str) -> bool | None:
    """None if there is no cgroup to look in: on v2 the root has no cpu settings."""
    weight = "cpu.weight" if cpu.is_v2 else "cpu.shares"
    folder = next((f for f in (cpu.mount, *fs.children(cpu.mount)) if os.path.exists(f"{f}/{weight}")), None)
    return os.path.exists(f"{folder}/{name}") if folder else None


def _disks(host: layout.Layout, has_pressure: bool) -> Iterator[Json]:
    io = host.io
    can_limit = io is not None and (io.is_v2 or os.path.exists(f"{io.mount}/blkio.throttle.read_bps_device"))
    detail = f"io.max is held by the controller at {io.mount}" if io and can_limit else "no controller can limit I/O"
    yield _finding("disk limits", can_limit, detail, "Use a kernel with CONFIG_BLK_DEV_THROTTLING, and mount cgroup2.")
    if io and not io.is_v2:
        yield _finding("buffered writes", False, "cgroup v1 cannot limit them", "Boot with cgroup v2 alone.")
    detail = "stalls are read from io.pressure" if has_pressure else "stalls cannot be read, so no disk hog is slowed"
    yield _finding("disk feedback", has_pressure, detail, "Boot with psi=1, and with cgroup v2 mounted.")


def _network(interfaces: list[Json] | None) -> Iterator[Json]:
    """What the kernel has for shaping shows when the agent tries it, and is in the interface's finding."""
    lack = "fail" if interfaces else "warn"
    program = shutil.which("nft", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    yield _finding("nft", bool(program), program or "it is missing, and shaping needs it", "Install nftables.", lack)
    for path in nft.saved_in(path for pattern in FIREWALL_FILES for path in Path("/").glob(pattern)):
        detail = f"{path} holds a copy of the agent's table, so it may fail to load at boot"
        yield _finding("firewall", False, detail, f"Delete every table named {nft.TABLE} from that file.", "fail")
    if interfaces == []:
        yield _finding("network", False, "no interface is shaped", "Name the uplink under net.interfaces.")
    for interface in interfaces or ():
        check, problem = f"interface {interface['name']}", interface["problem"]
        yield _problem(check, problem, lack) if problem else _finding(check, True, render.link_line(interface), "")


def _shim() -> Json:
    try:
        return _finding("gpu shim", True, library.path(), "")
    except Refused as error:
        return _problem("gpu shim", str(error))


def _gpus(about: Json) -> Iterator[Json]:
    if about.get("gpu_problem"):
        yield _problem("gpu driver", about["gpu_problem"])
    elif not about.get("gpus"):
        detail = "gpu.backend is none" if about.get("gpu_backend") == "none" else "none was found by NVML or OpenCL"
        yield _finding("gpu", True, detail, "")
    for gpu in about.get("gpus", ()):
        yield _finding("gpu", not gpu["problem"], render.gpu_line(gpu).rstrip("."), "See its driver's log.")
    for stray in about.get("gpu_strays", [])[: render.MOST_STRAYS]:
        remedy = "Resume its workload; or start it with qosctl run, or as qosctl set-sla NAME --gpu-weight 1 prints."
        yield _finding("gpu process", False, render.stray_line(stray).rstrip("."), remedy)


def _host() -> Iterator[Json]:
    host = layout.detect()
    cpu = host.cpu
    detail = f"{host.kind}, with the cpu controller at {cpu.mount}" if cpu else "no cpu controller is mounted"
    yield _finding("cgroups", cpu is not None, detail, "Mount cgroup2, and boot without cgroup_disable=cpu.", "fail")
    if cpu:
        if os.statvfs(cpu.mount).f_flag & os.ST_RDONLY:
            yield _finding("access", False, f"{cpu.mount} is read-only", "Run the agent on the host itself.", "fail")
        for check, name, use, remedy in (
            (
                "quotas",
                "cpu.max" if cpu.is_v2 else "cpu.cfs_quota_us",
                "caps",
                "Use a kernel with CONFIG_CFS_BANDWIDTH.",
            ),
            ("cpu.idle", "cpu.idle", "best-effort work", "Use Linux 5.15 or later; the least weight stands in for it."),
        ):
            if (present := _kernel_has(cpu, name)) is not None:
                yield _finding(check, present, f"{name}, for {use}, is {'there' if present else 'missing'}", remedy)
    try:
        pressure = host.unified is not None and bool(Path("/proc/pressure/cpu").read_text())
    except OSError:
        pressure = False
    detail = "waiting is read from " + ("cpu.pressure" if pressure else "each thread, which costs more")
    yield _finding("pressure", pressure, detail, "Boot with psi=1, and with cgroup v2 mounted.")
    yield from _disks(host, pressure)
    try:
        if not systemd.is_running():
            raise Refused("it is not running, so there are no units")
        systemd.Systemd().cgroup_of("init.scope")
        yield _finding("systemd", True, "units can be looked up over D-Bus", "")
    except Refused as error:
        yield _finding("systemd", False, str(error), "Attach by --cgroup or --pid, or use qosctl run.")


def _master(link: Json) -> Json:
    if link["connected"] and not link["problem"]:
        return _finding("master", True, f"connected to {link['url']}", "")
    detail, _, remedy = (link["problem"] or f"{link['url']} has not answered yet").partition(". ")
    return _finding("master", False, detail.rstrip("."), remedy or "See the agent's log.")


def _agent(client: Client) -> Iterator[Json]:
    try:
        about = client.ask("about")
    except Refused as error:
        detail, _, remedy = str(error).partition(". ")
        yield _finding("agent", False, detail, remedy)
        yield from _network(None)
        return
    detail = f"version {about['version']}, pid {about['pid']}" + (", a dry run" if about["dry_run"] else "")
    yield _finding("agent", about["version"] == __version__, detail, f"Restart it: this qosctl is {__version__}.")
    if limits := about.get("users"):
        detail = (
            f"you are {about['user']}, of tenant {about['tenant']}, and may have {limits['max_workloads']} workloads"
        )
        yield _finding("user", True, f"{detail} at a priority of up to {limits['max_priority']}", "")
    else:
        detail = f"http://{about['metrics']}/metrics" if about["metrics"] else "not served"
        yield _finding("metrics", bool(about["metrics"]), detail, "Set metrics_listen to a free address.")
    yield _finding("statsd", os.path.exists(about["statsd"]), about["statsd"], "Restart the agent.", "fail")
    yield from _network(about.get("interfaces"))
    yield from _gpus(about)
    for check, line in sorted(about.get("platforms", {}).items()):
        yield _finding(check, True, line["words"], "") if line["is_good"] else _problem(check, line["words"])
    if link := about.get("master"):
        yield _master(link)
    if pool := about.get("pool"):
        problem = pool["problem"] or (not about.get("gpus") and "it has no device to lend. See the line on GPUs.")
        detail, _, remedy = (problem or f"its devices are lent at {pool['address']}").partition(". ")
        yield _finding("pool", not problem, detail, remedy)
    if about.get("reload_error"):
        yield _finding("reload", False, about["reload_error"], "Mend that, and reload again.", "fail")
    if os.path.isdir(about.get("state_dir", "")):
        free = shutil.disk_usage(about["state_dir"]).free
        yield _finding(
            "state", free > LOW_SPACE_BYTES, f"{free >> 20} MiB free in {about['state_dir']}", "Free some space."
        )


def findings(client: Client) -> list[Json]:
    return [*_host(), _shim(), *_agent(client)]
