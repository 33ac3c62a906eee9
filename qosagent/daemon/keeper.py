"""Keeps each workload bound to its cgroups as they come and go, and hands the tick its roster."""

import time
from collections.abc import Mapping
from dataclasses import replace

from controllers.numbers import clamp
from qosagent.attach.resolver import Resolver, carved_name
from qosagent.cgroups.binding import Absence, Binding
from qosagent.daemon.managed import Posting
from qosagent.daemon.tick import Tick
from qosagent.model.wire import State
from qosagent.state.journal import boot_id
from qosagent.state.settings import CARVED
from qosagent.state.store import FOREVER, MASTER, Record, Stored

# How long a finding stands before the workload is looked at again.
SOUGHT_S, BUSY_S, RESTING_S = 0.2, 1.0, 10.0
FLEETING_PER_S = 15  # looks at those at rest that may end or fill at any moment
ROUND_BUDGET_S = 0.02  # of CPU time; those that a round does not reach go first in the next


def _paused(stored: Stored, record: Record) -> Absence | None:
    until = max(stored.paused_until or 0.0, record.paused_until or 0.0)
    if until <= time.time():
        return None
    end = "qosctl resume" if until >= FOREVER else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(until))
    return Absence(State.PAUSED, f"its settings are the originals until {end}")


class Keeper:
    """Used under the registry's lock."""

    def __init__(self, resolver: Resolver, tick: Tick, dry_run: bool) -> None:
        self.resolver = resolver
        self._tick = tick
        self._dry_run = dry_run
        self._looked_at: dict[str, float] = {}
        self._last_bound: dict[str, Binding] = {}

    def _is_due(self, name: str, posting: Posting, now: float) -> bool:
        age_s = now - self._looked_at[name]
        if isinstance(posting.place, Absence):
            return age_s >= (SOUGHT_S if posting.place.state is State.WAITING else BUSY_S) * 0.9
        if name in self._tick.busy:
            return age_s >= BUSY_S
        record = posting.record
        fleeting = (record.launched and not record.site) or record.process or not posting.place.threads
        return age_s >= (clamp(len(self._looked_at) / FLEETING_PER_S, BUSY_S / 2, RESTING_S) if fleeting else RESTING_S)

    def look(self, stored: Stored, urgent: frozenset[str] = frozenset()) -> None:
        """Looks up the new, the changed, the lost and the `urgent` at once, and others as they fall due."""
        old, now = self._tick.roster, time.monotonic()
        lost = {self._tick.lost.pop() for _ in range(len(self._tick.lost))}
        first = [
            n for n, r in stored.records.items() if n not in old or old[n].record is not r or n in urgent or n in lost
        ]
        due = [n for n in stored.records.keys() - first if self._is_due(n, old[n], now)]
        roster = {name: old[name] for name in stored.records if name in old}
        changed = len(roster) != len(old)
        owners = (
            {p.place.path: name for name, p in roster.items() if isinstance(p.place, Binding)} if first or due else {}
        )
        started_s = time.thread_time()
        for position, name in enumerate([*first, *sorted(due, key=self._looked_at.__getitem__)]):
            if position >= len(first) and (
                time.thread_time() - started_s > ROUND_BUDGET_S or time.monotonic() > now + 1
            ):
                break
            posting = Posting(stored.records[name], self._find(stored, name, owners))
            self._looked_at[name] = now
            if (
                name in lost
                or name not in old
                or old[name].record is not posting.record
                or old[name].place != posting.place
            ):
                roster[name], changed = posting, True
        if changed:
            self._tick.roster = roster
            for known in (self._looked_at, self._last_bound):
                for name in known.keys() - roster.keys():
                    del known[name]

    def _find(self, stored: Stored, name: str, owners: dict[str, str]) -> Binding | Absence:
        record, before = stored.records[name], self._tick.roster.get(name)
        if before and (before.record.workload.attach, before.record.process) != (
            record.workload.attach,
            record.process,
        ):
            self._last_bound.pop(name, None)
        if before and isinstance(before.place, Binding):
            owners.pop(before.place.path, None)
        may_change = not self._dry_run and record.workload.mode == "enforce"
        paused = _paused(stored, record)
        if paused and before and before.record is record and isinstance(was := before.place, Absence) and was.path:
            return replace(paused, path=was.path)
        try:
            place = self.resolver.resolve(record, may_change and not paused, self._last_bound.get(name))
        except Exception as error:  # one workload's failure must not end the agent
            place = Absence(State.UNENFORCED, f"it cannot be attached: {error!r}")
        if paused:
            return replace(paused, path=place.path)
        if isinstance(place, Binding):
            if owners.setdefault(place.path, name) != name:
                return Absence(State.UNENFORCED, f"{place.path} already belongs to {owners[place.path]}; remove one")
            self._last_bound[name] = place
        return place

    def has_ended(self, posting: Posting) -> bool:
        """Whether the program of a `qosctl run` is over."""
        record, place = posting.record, posting.place
        if not record.launched or record.origin == MASTER:
            return False
        if isinstance(place, Absence) and place.state is State.PAUSED:
            place = self.resolver.resolve(record, False, None)
        gone = not place.threads if isinstance(place, Binding) else place.state is State.WAITING
        return gone or record.launched != boot_id()

    def tidy(self) -> None:
        """Removes the cgroups that the agent made and no longer needs."""
        settings = self._tick.settings
        if not settings.made:
            return
        roster: Mapping[str, Posting] = self._tick.roster
        leaves = {
            carved_name(p.record)
            for p in roster.values()
            if p.record.process
            and isinstance(p.place, Binding)
            and p.record.workload.mode == "enforce"
            and p.place.path.endswith(f"/{carved_name(p.record)}")
        }
        with self._tick.lock:
            settings.remove_cgroups(
                {f for f, kind in settings.made if kind == CARVED and f.rpartition("/")[2] in leaves}
            )
