"""Waits on what the kernel and the tenants themselves show, never on what the agent says of them."""

import json
import time

from testbed.sandbox import SPIN, cores_used, tenant
from testbed.waiting import until


def spinning(box, name, count=1, **options):
    group = box.group(name, **options)
    for _ in range(count):
        group.start(SPIN)
    return group


def await_cores(groups, condition, seconds=1.0):
    """Until one measurement of the groups' cores satisfies the condition."""
    seen = []

    def holds():
        seen.append([round(cores, 3) for cores in cores_used(groups, seconds)])
        return condition(*seen[-1])

    until(holds, lambda: f"the expected shares; saw {seen}", timeout_s=20)


def p90_of_service(group, agent, seconds=3):
    """At 60% load, which queues without end beside an unmanaged hog."""
    out = group.sandbox.folder / "latencies"
    flags = ("--phase", seconds, "--start", time.monotonic() + 0.5, "--out", out)
    group.start(tenant("service", 300, *flags), env=agent.env).wait(60)
    latencies = sorted(latency for _, latency in json.loads(out.read_text()))
    return latencies[int(0.9 * len(latencies))]


def framing(box, agent, name, cost_ms, *flags):
    group = box.group(name)
    agent.manage(group, "--fps", 30, *flags)
    group.start(tenant("frames", cost_ms), env=agent.env)
    return group
