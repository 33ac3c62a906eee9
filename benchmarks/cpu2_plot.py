"""Draws runs of cpu-2 side by side: latency, frame rate and allocations over time."""

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.report import percentile

COLOURS = {"service": "#0072b2", "frame job": "#e69f00", "batch job": "#b0b0b0"}


def draw(path, runs, target_s, options):
    plt.switch_backend("agg")
    figure, grid = plt.subplots(3, len(runs), figsize=(3.8 * len(runs), 6), sharex=True, sharey="row", squeeze=False)
    seconds = options.phase * len(options.rates)
    ends = np.arange(1, seconds + 0.01, 0.1)
    for (arm, run), (latency, rate, cpu) in zip(runs.items(), grid.T, strict=True):
        latency.set_title(arm)
        p99s = [1000 * percentile([s for at, s in run.requests if end - 1 <= at < end], 0.99) for end in ends]
        latency.semilogy(ends, p99s, color=COLOURS["service"])
        latency.axhline(1000 * target_s, color="black", linestyle="--", linewidth=0.8, label="target")
        done = np.searchsorted(run.frames, ends) - np.searchsorted(run.frames, ends - 1)
        rate.plot(ends, done, color=COLOURS["frame job"])
        rate.axhline(options.fps, color="black", linestyle="--", linewidth=0.8)
        samples = np.array(run.cpu)[::5]
        steps = np.diff(samples, axis=0)
        cores = np.vstack([steps[:, 1:] / steps[:, :1], steps[-1:, 1:] / steps[-1:, :1]])
        cpu.stackplot(samples[:, 0], cores.T, colors=COLOURS.values(), labels=COLOURS, step="post")
        cpu.set(xlabel="seconds", xlim=(0, seconds), ylim=(0, 1), xticks=np.arange(0, seconds + 0.01, options.phase))
    grid[0, 0].set_ylabel("service p99, ms")
    grid[1, 0].set(ylabel="frames a second", ylim=(0, None))
    grid[2, 0].set_ylabel("cores")
    grid[0, -1].legend(loc="upper right", frameon=False)
    grid[2, -1].legend(loc="upper center", ncols=3, fontsize="small", columnspacing=0.8, handlelength=1)
    figure.tight_layout()
    figure.savefig(path, dpi=90)
