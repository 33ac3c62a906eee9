"""What the agent says of the GPUs, and of each workload's part in them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from controllers.gpu.values import Why
from qosagent.gpu.devices import Device
from qosagent.gpu.strays import Stray
from qosagent.gpu.table import Table
from qosagent.model.wire import Json


@dataclass(frozen=True, slots=True)
class Portion:
    """Of one device."""

    id: str
    share: float = 0.0
    memory_bytes: int = 0
    granted_share: float | None = None


@dataclass(frozen=True, slots=True)
class Turns:
    """A workload on all its devices. Where there is one figure, it is that of the busiest."""

    portions: tuple[Portion, ...] = ()
    busy: float = 0.0  # in the last round, running or held back by its own limits
    waited: float = 0.0
    why: Why | None = None
    is_seated: bool = False
    problem: str | None = None  # why its gpu section, or its frames signal, is not honoured
    stray: Stray | None = None

    @property
    def busiest(self) -> Portion:
        return max(self.portions, key=lambda one: (one.share, one.granted_share or 0), default=Portion(""))


NO_TURNS = Turns()


def portions(
    tables: Mapping[str, Table], devices: Iterable[Device], owners: Mapping[int, str]
) -> dict[str, dict[str, Portion]]:
    """By workload and device. The driver also sees what the shim does not: contexts, graphics, and strays."""
    shares: dict[tuple[str, str], float] = defaultdict(float)
    sizes: dict[tuple[str, str], int] = defaultdict(int)
    for device in devices:
        for use in device.processes:
            if use.pid in owners:
                shares[owners[use.pid], device.id] += use.share or 0.0
                sizes[owners[use.pid], device.id] += use.memory_bytes or 0
    found: dict[str, dict[str, Portion]] = defaultdict(dict)
    for (name, id), share in shares.items():
        found[name][id] = Portion(id, min(share, 1.0), sizes[name, id])
    for id, table in tables.items():
        for name, account in table.accounts.items():
            told = found[name].get(id, Portion(id))
            share = round(min(account.shown_share, 1.0), 3) or told.share
            granted = round(account.allotment.share, 3) if account.allotment else None
            found[name][id] = Portion(id, share, max(account.memory_bytes, told.memory_bytes), granted)
    return found


def devices(surveyed: Sequence[Device], tables: Mapping[str, Table]) -> list[Json]:
    known = {device.id for device in surveyed}
    rows = []
    unlisted = [Device(id, table.model, "shim") for id, table in tables.items() if table.accounts and id not in known]
    for device in (*surveyed, *unlisted):
        accounts = tables[device.id].accounts if device.id in tables else {}
        row = {key: getattr(device, key) for key in Device.__slots__ if key not in ("processes", "index")}
        shares = {name: round(min(account.shown_share, 1.0), 3) for name, account in accounts.items()}
        if device.used_share is None:
            row["used_share"] = round(min(1.0, sum(shares.values())), 3)
        if device.used_memory_bytes is None:
            row["used_memory_bytes"] = sum(account.memory_bytes for account in accounts.values())
        rows.append(row | {"workloads": sorted(accounts), "shares": shares})
    return rows
