"""Each kind of cgroup setting that the agent changes: how to read it, and the writes that set it."""

import errno
import math
import os

from qosagent.cgroups import fs

IDLE = "idle"
_WHILE_IDLE = ("0", "1", "3")  # what an idle group's weight reads, by kernel and cgroup version

Step = tuple[str, str, str]  # the file, the text to write, and what the setting then reads


class Knob:
    """A setting that is one file. Settings are applied in rising `rank`, and restored in falling."""

    def __init__(self, name: str, rank: int, default: str = "") -> None:
        self.name = name
        self.rank = rank
        self.default = default

    def read(self, folder: str) -> str:
        return fs.read(f"{folder}/{self.name}")

    def holds(self, folder: str, value: str) -> bool:
        """The quick check, made twice a second. It may say no when the answer is yes."""
        return fs.read(f"{folder}/{self.name}") == value

    def steps(self, current: str, value: str) -> list[Step]:
        return [(self.name, value, value)]

    def write(self, folder: str, step: Step) -> None:
        fs.write(f"{folder}/{step[0]}", step[1])

    def traces(self, value: str) -> tuple[str, ...]:
        """What the setting may read, once it was set to `value`, without anyone else having chosen that."""
        return (value,)

    def may_restore(self, folder: str) -> bool:
        return True

    def is_stricter(self, value: str, than: str) -> bool:
        """Whether both are limits, and the first is the lower."""
        return False

    def nearest_allowed(self, folder: str) -> str | None:
        """What to settle for when the kernel refuses the original."""
        return None


class Quota(Knob):
    def is_stricter(self, value: str, than: str) -> bool:
        return cores_of(value) < cores_of(than)

    def nearest_allowed(self, folder: str) -> str | None:
        """On v1 an ancestor may since have been limited to less than the original."""
        ceiling, above = math.inf, os.path.dirname(folder)
        while self is QUOTA_V1 and os.path.exists(f"{above}/{self.name}"):
            ceiling = min(ceiling, cores_of(f"{self.read(above)} {PERIOD_V1.read(above)}"))
            above = os.path.dirname(above)
        return str(int(ceiling * int(PERIOD_V1.read(folder)))) if ceiling < math.inf else None


def cores_of(quota_and_period: str) -> float:
    quota, _, period = quota_and_period.partition(" ")
    return math.inf if quota in ("max", "-1") else int(quota) / int(period or 1)


class Weight(Knob):
    """The weight and cpu.idle as one setting: an idle group has no weight, and leaves idle with the default one."""

    def read(self, folder: str) -> str:
        try:
            if fs.read(f"{folder}/cpu.idle") == "1":
                return IDLE
        except fs.CgroupGone:
            pass  # before Linux 5.15
        return super().read(folder)

    def holds(self, folder: str, value: str) -> bool:
        if value == IDLE:
            return fs.read(f"{folder}/cpu.idle") == "1"
        return value not in _WHILE_IDLE and super().holds(folder, value)

    def steps(self, current: str, value: str) -> list[Step]:
        if value == IDLE:
            return [("cpu.idle", "1", IDLE)]
        return [("cpu.idle", "0", self.default)] * (current == IDLE) + super().steps(current, value)

    def traces(self, value: str) -> tuple[str, ...]:
        return (IDLE, self.default) if value == IDLE else (value,)


class Controller(Knob):
    """Whether a v2 cgroup's children have the cpu controller."""

    def read(self, folder: str) -> str:
        return "+cpu" if "cpu" in super().read(folder).split() else "-cpu"

    def write(self, folder: str, step: Step) -> None:
        # The kernel may accept this by making the cgroup a thread root, whose ordinary children are then unusable.
        is_domain = os.path.exists(f"{folder}/cgroup.type") and fs.read(f"{folder}/cgroup.type") == "domain"
        if step[1] == "+cpu" and is_domain and fs.read(f"{folder}/cgroup.procs"):
            raise OSError(errno.EBUSY, "it holds processes itself; move them into a child cgroup")
        super().write(folder, step)

    def may_restore(self, folder: str) -> bool:
        """Turning it off would wipe what others have since set in the children."""
        for child in fs.children(folder):
            try:
                if any(knob.read(child) != knob.default for knob in (self, WEIGHT_V2, MAX_V2)):
                    return False
            except fs.CgroupGone:
                continue
        return True


CONTROLLER = Controller("cgroup.subtree_control", 0, "-cpu")
WEIGHT_V2 = Weight("cpu.weight", 1, "100")
BURST_V2 = Knob("cpu.max.burst", 2, "0")
MAX_V2 = Quota("cpu.max", 4, "max 100000")
WEIGHT_V1 = Weight("cpu.shares", 1, "1024")
BURST_V1 = Knob("cpu.cfs_burst_us", 2, "0")
PERIOD_V1 = Knob("cpu.cfs_period_us", 3, "100000")
QUOTA_V1 = Quota("cpu.cfs_quota_us", 4, "-1")

KNOBS = {k.name: k for k in (CONTROLLER, WEIGHT_V2, BURST_V2, MAX_V2, WEIGHT_V1, BURST_V1, PERIOD_V1, QUOTA_V1)}
