"""The open-loop policy: the allocation follows from a calibrated model, and takes no feedback from the signal."""

from collections.abc import Mapping
from dataclasses import dataclass

RATE_MARGIN = 1.05
LATENCY_MARGIN = 0.8  # of the target, to aim at


@dataclass(frozen=True)
class RateCurve:
    per_core: float
    most: float

    def at(self, cores: float) -> float:
        return min(self.per_core * cores, self.most)

    def cores_for(self, rate: float) -> float:
        return min(rate, self.most) * RATE_MARGIN / self.per_core


@dataclass(frozen=True)
class LatencyCurve:
    """Flat at `base_s` with plenty of CPU, twice that at `knee` cores, and steep below."""

    base_s: float
    knee: float
    steepness: float

    def at(self, cores: float) -> float:
        return float(self.base_s * (1 + (self.knee / cores) ** self.steepness))

    def cores_for(self, latency_s: float) -> float:
        """For a target below the flat part, the point where more CPU stops paying."""
        excess = max(latency_s * LATENCY_MARGIN / self.base_s - 1, 0.05)
        return float(self.knee / excess ** (1 / self.steepness))


@dataclass(frozen=True)
class Model:
    rate: RateCurve | None
    latencies: Mapping[str, LatencyCurve]  # by percentile, such as p99


def allocation(model: Model | None, rate: float | None, latencies: Mapping[str, float], floor: float) -> float:
    """The cores to hold. A target that the model does not cover adds nothing to the floor."""
    needs = [floor]
    if model and model.rate and rate:
        needs.append(model.rate.cores_for(rate))
    if model:
        needs += [curve.cores_for(latencies[name]) for name, curve in model.latencies.items() if name in latencies]
    return max(needs)
