"""Which targets are missed, or nearly, for want of room. The master sends such a node only best-effort work."""

from collections.abc import Mapping

from controllers.blame import Resource
from controllers.cpu.values import Why
from controllers.gpu.values import Why as GpuWhy
from controllers.net.values import Why as NetWhy
from qosagent.model.wire import Json, State

ONSET_S, RELIEF_S = 2.5, 5.0  # how long it must be so, and then no longer so
WAITING = 0.2  # of its runnable time, as when unmanaged work takes what it was allotted


def lacks_room(status: Json) -> bool:
    """Not if its own cap or an impossible target is to blame, and not before its need is known."""
    if status.get("state") not in (State.VIOLATED, State.AT_RISK) or not status["need"]:
        return False
    if status["net_decision"] is NetWhy.SHORT or status["gpu_decision"] is GpuWhy.SHORT:
        return True
    if status["decision"] in (Why.SHORT, Why.SQUEEZING):
        return True
    waits = status["waits_for"] is Resource.CPU and status["observed"]["cpu_wait_share"] > WAITING
    return waits and status["decision"] in (Why.FIRST, Why.NEED)


class Risk:
    def __init__(self) -> None:
        self.names: frozenset[str] = frozenset()
        self._spells: dict[str, tuple[float, float]] = {}  # when each first lacked room, and when last

    def update(self, statuses: Mapping[str, Json], now: float) -> None:
        spells = {name: (first, last) for name, (first, last) in self._spells.items() if now - last < RELIEF_S}
        spells = {name: spell for name, spell in spells.items() if name in self.names and name in statuses}
        for name, status in statuses.items():
            if lacks_room(status):
                spells[name] = self._spells.get(name, (now, now))[0], now
        self._spells = spells
        self.names = frozenset(name for name, (first, last) in spells.items() if last - first >= ONSET_S)
