"""Sweeps a workload's allocation, fits the open-loop model to what it measures, and draws the curve."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict

import click
import numpy as np
from scipy.optimize import least_squares

from controllers.cpu.open_loop import LatencyCurve, Model, RateCurve, allocation
from qosagent.ctl import render
from qosagent.ctl.client import Client
from qosagent.model.errors import Refused
from qosagent.model.quantities import parse_seconds, show_number, show_seconds
from qosagent.model.wire import Json

# Multiples of what it uses when unhindered. A service is swept down towards that; a job, below it.
SERVICE_STEPS = (3.0, 2.2, 1.7, 1.4, 1.2, 1.05, 0.9)
JOB_STEPS = (0.8, 0.6, 0.45, 0.3, 0.2)
FAR_PAST_TARGET = 3.0  # the sweep stops there, to spare the service's users
_BAR_WIDTH = 40


def _targets(spec: Json) -> dict[str, float]:
    return {name: parse_seconds(time) for name, time in spec.get("sla", {}).get("latency", {}).items()}


def sweep(client: Client, workload: Json, step_s: float) -> list[Json]:
    name = workload["name"]
    targets = _targets(workload["spec"])
    most = min(len(workload["cpus"] or [0]), workload["spec"].get("cpu", {}).get("max", math.inf))
    steps = SERVICE_STEPS if targets else JOB_STEPS
    with click.progressbar(length=1 + len(steps), label=f"Calibrating {name}", file=sys.stderr) as bar:
        points = [client.ask("trial", name=name, cores=most, seconds=step_s)]
        used = points[0]["used_cores"]
        if not (points[0]["latencies_seconds"] if targets else points[0]["rate"]) or used < 0.005:
            raise Refused(
                f"{name} reported no work. Put it under its usual load, and check its signal in qosctl status."
            )
        if used * min(steps[:-3]) >= most:  # it takes all that it is given
            steps = JOB_STEPS
        for step in steps:
            bar.update(1)
            if used * step < most:
                points.append(client.ask("trial", name=name, cores=round(max(used * step, 0.001), 3), seconds=step_s))
            late = points[-1]["latencies_seconds"]
            if len(points) >= 4 and any(late[p] > FAR_PAST_TARGET * targets[p] for p in late):
                break
        bar.update(bar.length or 0)
    return points


def fit_rate(used: Sequence[float], rates: Sequence[float]) -> RateCurve:
    """The slope comes from the CPU really used, which is known even where the allocation did not bind."""
    fit = least_squares(lambda p: p[0] * np.array(used) - np.array(rates), [max(rates) / max(used)], loss="soft_l1")
    return RateCurve(float(fit.x[0]), max(rates))


def fit_latency(cores: Sequence[float], latencies_s: Sequence[float]) -> LatencyCurve:
    """In logarithms, so that one huge latency past the knee does not decide the fit."""

    def errors(p: Sequence[float]) -> list[float]:
        curve = LatencyCurve(*np.exp(p))
        return [math.log(curve.at(c) / max(seconds, 1e-9)) for c, seconds in zip(cores, latencies_s, strict=True)]

    least = max(min(latencies_s), 1e-9)
    bounds = np.log([[least / 2, min(cores) / 2, 1], [max(latencies_s) * 2 + 1e-9, max(cores) * 2, 30]])
    fits = [least_squares(errors, np.log([least, knee, 4]), bounds=bounds) for knee in cores]
    return LatencyCurve(*map(float, np.exp(min(fits, key=lambda fit: fit.cost).x)))


def fit(points: Sequence[Json]) -> Model:
    used, rates = ([point[key] for point in points] for key in ("used_cores", "rate"))
    latencies = {}
    for name in points[0]["latencies_seconds"]:
        known = [point for point in points if name in point["latencies_seconds"]]
        latencies[name] = fit_latency([p["cores"] for p in known], [p["latencies_seconds"][name] for p in known])
    return Model(fit_rate(used, rates) if any(rates) else None, latencies)


def _chart(
    title: str, measured: dict[float, float], curve: Callable[[float], float], show: Callable[[float], str]
) -> str:
    top = max(*measured.values(), *map(curve, measured))
    lines = [f"CORES  {title:>10}  {'FITTED':>10}  (# measured, | fitted)"]
    for cores, value in sorted(measured.items()):
        bar = list(("#" * round(value / top * _BAR_WIDTH)).ljust(_BAR_WIDTH + 1))
        bar[round(curve(cores) / top * _BAR_WIDTH)] = "|"
        lines.append(f"{cores:5.2f}  {show(value):>10}  {show(curve(cores)):>10}  {''.join(bar).rstrip()}")
    return "\n".join(lines)


def charts(points: Sequence[Json], model: Model) -> str:
    drawn = []
    for name, curve in model.latencies.items():
        measured = {p["cores"]: p["latencies_seconds"][name] for p in points if name in p["latencies_seconds"]}
        drawn.append(_chart(name.upper(), measured, curve.at, show_seconds))
    if model.rate:
        drawn.append(_chart("RATE", {p["cores"]: p["rate"] for p in points}, model.rate.at, show_number))
    return "\n\n".join(drawn)


def calibrate_workload(client: Client, name: str, step_s: float, as_json: bool) -> None:
    workload = client.ask("status", name=name)["workloads"][0]
    points = sweep(client, workload, step_s)
    model = fit(points)
    client.ask("set_model", name=name, model=asdict(model))
    spec = workload["spec"]
    cores = allocation(model, spec.get("sla", {}).get("rate"), _targets(spec), spec.get("cpu", {}).get("min", 0.0))
    if as_json:
        render.print_json({"name": name, "points": points, "model": asdict(model), "cpu_cores": cores})
        return
    click.echo(charts(points, model))
    click.echo("\nThe model is stored." + (f" By it, {name} needs {cores:.2f} cores." if cores else ""))
    if spec.get("cpu", {}).get("policy") != "open-loop":
        click.echo(f"To hold it at what it needs: qosctl set-sla {name} --cpu-policy open-loop")
