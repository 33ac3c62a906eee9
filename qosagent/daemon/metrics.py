"""Prometheus metrics, built at each scrape from what the tick last published."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from qosagent import __version__
from qosagent.daemon.observer import Observer
from qosagent.daemon.tick import Tick
from qosagent.model.wire import Json, State, split_address
from qosagent.signals.statsd import Listener

_GAUGES = {
    "latency_target_seconds": ("The latency target.", "percentile"),
    "latency_seconds": ("The latency over the SLA's window.", "percentile"),
    "rate_target": ("The rate target, in units of work a second.",),
    "rate": ("Units of work a second over the SLA's window.",),
    "stall_target_ratio": ("The stall target.",),
    "stall_ratio": ("The share of the SLA's window spent waiting for a CPU.",),
    "cpu_used_cores": ("Cores used over the last second.",),
    "cpu_wanted_cores": ("Cores that it would have used over the last second, had it never waited for one.",),
    "cpu_granted_cores": ("Cores allotted by the last decision.",),
    "wait_ratio": ("The share of the SLA's window spent waiting for a resource.", "resource"),
    "net_bytes_per_second": ("Sent on the shaped interfaces, of late.",),
    "net_granted_bytes_per_second": ("Allotted on its busiest interface by the last decision.",),
    "io_bytes_per_second": ("Read from disks and written for them, of late.",),
    "io_limit_bytes_per_second": ("The lowest limit that the agent holds on its I/O.",),
    "gpu_used_ratio": ("Its share of a GPU's time, of late.", "gpu"),
    "gpu_granted_ratio": ("The share of a GPU's time allotted by the last decision.", "gpu"),
    "gpu_memory_bytes": ("What it holds of a GPU's memory.", "gpu"),
    "state": ("1 for the workload's present state, 0 for the others.", "state"),
}
_GPU_GAUGES = {
    "used_ratio": ("used_share", "The share of the time that it was busy, of late."),
    "memory_bytes": ("memory_bytes", "All its memory."),
    "used_memory_bytes": ("used_memory_bytes", "Its memory that is in use."),
    "temperature_celsius": ("temperature_celsius", "As its driver reports it."),
    "power_watts": ("power_watts", "As its driver reports it."),
    "healthy": ("healthy", "0 while its driver reports a fault."),
}


class _Metrics(Collector):
    def __init__(self, tick: Tick, observer: Observer, statsd: Listener, facts: Json) -> None:
        self._tick = tick
        self._observer = observer
        self._statsd = statsd
        self._facts = facts

    def collect(self) -> Iterator[Metric]:
        yield from self._workloads()
        yield from self._interfaces()
        yield from self._gpus()
        tick, statsd, kernel = self._tick, self._statsd, self._tick.shaping.kernel
        for name, text, value in (
            ("ticks", "Ticks completed.", tick.count),
            ("tick_seconds", "Time spent in ticks.", tick.busy_s),
            ("tick_overruns", "Ticks that ended after the next was due.", tick.overruns),
            (
                "tick_errors",
                "Times that a workload or a resource was skipped because of an error.",
                tick.errors + tick.shaping.errors + tick.slicing.errors + self._observer.errors,
            ),
            ("writes", "Writes to cgroups, qdiscs and rules.", tick.settings.writes + kernel.writes),
            ("repairs", "Settings set again after someone else changed them.", tick.settings.repairs + kernel.repairs),
            ("statsd_lines", "StatsD lines taken in.", statsd.lines),
            ("statsd_ignored_lines", "StatsD lines that were malformed or had another name.", statsd.ignored_lines),
            ("statsd_stray_datagrams", "Datagrams from processes of no StatsD workload.", statsd.stray_datagrams),
        ):
            yield CounterMetricFamily(f"qosagent_{name}", text, value)
        for name, text, value in (
            ("tick_longest_gap_seconds", "The longest time between two ticks since the start.", tick.longest_gap_s),
            ("journal_entries", "Changes that a stop would undo.", len(tick.settings.entries)),
            ("failed_settings", "Settings that cannot be written.", len(tick.settings.failures)),
            ("gpu_stray_processes", "Processes that use a GPU and take no turns.", len(tick.slicing.strays)),
            ("gpu_driver_failed", "1 while a GPU driver cannot be read.", bool(tick.slicing.collector.survey.problem)),
        ):
            yield GaugeMetricFamily(f"qosagent_{name}", text, value)
        if master := self._facts["master"]:
            yield GaugeMetricFamily("qosagent_master_connected", "1 while the master answers.", master["connected"])
        build = GaugeMetricFamily("qosagent_build_info", "The agent's version.", labels=["version"])
        build.add_metric([__version__], 1)
        yield build

    def _interfaces(self) -> Iterator[Metric]:
        for name, text in (
            ("shaped", "1 while the agent's classes are on it."),
            ("capacity_bits_per_second", "As configured, or its link speed."),
            ("bits_per_second", "Sent through the agent's classes, of late."),
            ("unmanaged_bits_per_second", "The part of that which belongs to no workload."),
        ):
            gauge = GaugeMetricFamily(f"qosagent_interface_{name.replace('bits', 'bytes')}", text, labels=["interface"])
            for interface in self._tick.shaping.shaper.interfaces:
                if interface[name] is not None:
                    gauge.add_metric([interface["name"]], interface[name] / (8 if "bits" in name else 1))
            yield gauge
        problem = GaugeMetricFamily("qosagent_interface_failed", "1 while it cannot be shaped.", labels=["interface"])
        for interface in self._tick.shaping.shaper.interfaces:
            problem.add_metric([interface["name"]], bool(interface["problem"]))
        yield problem

    def _gpus(self) -> Iterator[Metric]:
        devices = [device | {"healthy": not device["problem"]} for device in self._tick.slicing.devices]
        for name, (key, text) in _GPU_GAUGES.items():
            gauge = GaugeMetricFamily(f"qosagent_gpu_{name}", text, labels=["gpu", "model"])
            for device in devices:
                if device[key] is not None:
                    gauge.add_metric([device["id"], device["model"]], device[key])
            yield gauge

    def _workloads(self) -> Iterator[Metric]:
        gauges = {
            name: GaugeMetricFamily(f"qosagent_workload_{name}", text, labels=["workload", *labels])
            for name, (text, *labels) in _GAUGES.items()
        }
        violation = CounterMetricFamily(
            "qosagent_workload_violation_seconds", "Time in violation.", labels=["workload"]
        )
        for name, managed in self._tick.workloads.items():
            status, sla = managed.status, managed.posting.record.workload.sla
            if not status:
                continue
            observed, gpus = status["observed"], status["gpus"]
            for gauge, value in (
                ("rate_target", sla.rate),
                ("rate", observed["rate"]),
                ("stall_target_ratio", sla.stall),
                ("stall_ratio", observed["stall"]),
                ("cpu_used_cores", observed["cpu_cores"]),
                ("cpu_wanted_cores", observed["cpu_wanted_cores"]),
                ("cpu_granted_cores", status["granted"]["cpu_cores"]),
                ("net_bytes_per_second", observed["net_bits_per_second"] / 8),
                ("net_granted_bytes_per_second", (bits := status["granted"]["net_bits_per_second"]) and bits / 8),
                ("io_bytes_per_second", observed["io_bytes_per_second"]),
                ("io_limit_bytes_per_second", status["granted"]["io_bytes_per_second"]),
            ):
                if value is not None:
                    gauges[gauge].add_metric([name], value)
            for gauge, values in (
                ("latency_target_seconds", sla.latencies),
                ("latency_seconds", observed["latencies_seconds"]),
                (
                    "wait_ratio",
                    {"cpu": observed["stall"] or 0}
                    | {key: observed[f"{key}_wait_share"] for key in ("net", "io", "gpu")},
                ),
                ("gpu_used_ratio", {gpu["id"]: gpu["share"] for gpu in gpus}),
                ("gpu_granted_ratio", {g["id"]: g["granted_share"] for g in gpus if g["granted_share"] is not None}),
                ("gpu_memory_bytes", {gpu["id"]: gpu["memory_bytes"] for gpu in gpus}),
                ("state", {state.value: int(state is status["state"]) for state in State}),
            ):
                for label, value in values.items():
                    gauges[gauge].add_metric([name, label], value)
            violation.add_metric([name], managed.violation_s)
        yield from gauges.values()
        yield violation


def serve(address: str, tick: Tick, observer: Observer, statsd: Listener, facts: Json) -> str:
    """Starts serving in the background, and returns the address, which tells the port if 0 was asked for."""
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Metrics(tick, observer, statsd, facts))
    ProcessCollector(registry=registry)
    host, port = split_address(address)
    server, _ = start_http_server(port, host, registry)
    return f"{address.rpartition(':')[0]}:{server.server_port}"
