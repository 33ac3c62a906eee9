"""Turns the master's assignments into enforced, running workloads.

The daemon makes its one Crew with `qosagent.daemon.registry.make_crew(registry, tick, config_getter, facts)`.
"""

import base64
import logging
import threading
import time
from typing import NamedTuple

from qosagent.launch import output
from qosagent.model.cluster import MAX_LOG_CHUNK_BYTES, MAX_REPORT_BYTES, NOTICE_S, LogChunk, Phase, Progress
from qosagent.model.errors import BadInput
from qosagent.model.validation import validate
from qosagent.model.wire import Json
from qosagent.uplink import crew_run
from qosagent.uplink.crew_job import Job, Key, Means

HURRIED_S, SETTLED_S, IDLE_S = 0.03, 0.25, 3600.0  # between rounds
LOOKS_PER_S = 100  # at settled work, however much there is
STUCK_S = 3 * NOTICE_S  # work that even SIGKILL does not end holds up no other name for longer
LOG_BYTES_PER_REPORT = MAX_REPORT_BYTES // 4

log = logging.getLogger(__name__)


class _View(NamedTuple):
    progress: Progress
    folder: str
    log_end: int


def _key_of(item: object) -> Key | None:
    fields = item if isinstance(item, dict) else {}
    try:
        named = validate(Progress, {key: fields.get(key) for key in ("name", "generation")} | {"phase": "refused"})
    except BadInput as error:
        log.warning("an assignment is passed over: %s", error)
        return None
    return named.name, named.generation


def _is_reservation(item: Json) -> bool:
    spec = item.get("spec")
    return isinstance(spec, dict) and spec.get("run") is None and spec.get("attach") is None and "loan" not in item


class Crew:
    """`serve` is its thread. The other methods may be called from any thread, and never wait for it."""

    def __init__(self, means: Means) -> None:
        self.news = threading.Event()  # a phase has changed, or there is new output; the reader clears it
        self.means = means
        self._bell = threading.Event()
        self._is_stopped = False
        self._items: list[Json] | None = None
        self._taken: list[Json] | None = None
        self._jobs: dict[Key, Job] = {}
        self._views: dict[Key, _View] = {}  # replaced whole
        self._delivered: dict[Key, tuple[int, float]] = {}  # the offset that the master has reached, and when
        self._errors = 0
        self._swept_at = -IDLE_S

    def assign(self, items: list[Json]) -> None:
        """The complete list, as the master sent it. An item that does not validate is refused on its own."""
        self._items = list(items)
        self._bell.set()

    def progress(self) -> list[Progress]:
        """Each assignment's phase, with its next chunk of output. The end is told only with the last of that."""
        found, room = [], LOG_BYTES_PER_REPORT
        views, delivered = self._views, dict(self._delivered)
        for key in sorted(views, key=lambda key: delivered.get(key, (0, 0.0))[1]):  # so that each has its turn
            progress, folder, log_end = views[key]
            reached = delivered.get(key, (0, 0.0))[0]
            if reached < log_end and room > 0:
                offset, data = output.read(folder, reached, MAX_LOG_CHUNK_BYTES)
                room, reached = room - len(data), offset + len(data) if data else log_end
                chunk = LogChunk(offset=offset, data=base64.b64encode(data).decode()) if data else None
                progress = progress.model_copy(update={"log": chunk})
            if reached < log_end and progress.phase in (Phase.SUCCEEDED, Phase.FAILED):
                progress = progress.model_copy(update={"phase": Phase.RUNNING})
            found.append(progress)
        return found

    def delivered(self, sent: list[Progress]) -> None:
        """The master has stored these."""
        for one in sent:
            if one.log:
                reached = one.log.offset + len(base64.b64decode(one.log.data))
                self._delivered[one.name, one.generation] = reached, time.monotonic()
        if any(one.log for one in sent) and any(
            self._delivered.get(key, (0, 0.0))[0] < view.log_end for key, view in self._views.items()
        ):
            self.news.set()

    def job(self, key: Key) -> Job | None:
        """While the master assigns it to this node. It is only to be read."""
        job = self._jobs.get(key)
        return job if job and job.left_at is None and job.is_confirmed else None

    def loan(self, ticket: str) -> tuple[str, int] | None:
        """The name and the uid of the server that has this ticket, also while the master cannot be reached."""
        for job in list(self._jobs.values()):
            orders = job.run.orders
            if orders and job.left_at is None and (orders.assignment.get("loan") or {}).get("ticket") == ticket:
                return job.name, orders.uid
        return None

    def stop(self) -> None:
        """Launched work keeps running."""
        self._is_stopped = True
        self._bell.set()

    def serve(self) -> None:
        """Runs with or without a master, since launched work must still be looked after."""
        for orders in () if self.means.dry_run else self.means.runs.glob("*@*/orders.json"):
            name, _, generation = orders.parent.name.partition("@")
            if key := _key_of({"name": name, "generation": generation}):
                self._jobs[key] = Job(key, self.means)
        while not self._is_stopped:
            self._bell.clear()
            try:
                rest_s = self._round()
            except Exception:  # the node's own SLAs matter more
                self._complain("a round of the master's work was skipped")
                rest_s = 1.0
            self._bell.wait(rest_s)

    def _complain(self, message: str) -> None:
        self._errors += 1
        if self._errors.bit_count() == 1:
            log.exception(message)

    def _round(self) -> float:
        """Returns how long the next can wait."""
        now, items = time.monotonic(), self._items
        if items is not None and items is not self._taken:
            self._take(items, now)
            self._taken = items
        held = self.means.node.assigned()
        for key, job in sorted(self._jobs.items(), key=lambda one: (one[1].left_at is None, not one[1].holds)):
            if job.holds and job.name not in held:  # qosctl has removed it, on a node that has left its master
                job.holds, job.left_at = False, job.left_at or now
            job.awaited = [
                other
                for other in job.awaited
                if not other.is_gone and (other.name == job.name or now < (other.left_at or now) + STUCK_S)
            ]
            try:
                job.step()
                if job.is_gone:
                    job.run.retire()
                    del self._jobs[key]
                    self._delivered.pop(key, None)
                    self._taken = None  # the list may have this generation again
                    self._bell.set()
            except Exception:  # nothing in one assignment may hold up the others
                self._complain(f"{job.name} could not be looked after")
        self._publish()
        if now - self._swept_at >= IDLE_S and not self.means.dry_run:
            self._swept_at = now
            crew_run.forget_old(self.means.runs)
        has_children = self.means.starter.reap()
        if not all(job.is_settled for job in self._jobs.values()):
            return max(HURRIED_S, len(self._jobs) / LOOKS_PER_S / 10)
        return max(SETTLED_S, len(self._jobs) / LOOKS_PER_S) if self._jobs or has_children else IDLE_S

    def _take(self, items: list[Json], now: float) -> None:
        wanted = {key: item for item in items if (key := _key_of(item)) and not _is_reservation(item)}
        wanted = dict({key[0]: (key, item) for key, item in sorted(wanted.items())}.values())  # one for each name
        for key, job in self._jobs.items():
            if key not in wanted and job.left_at is None:
                job.left_at = now
                log.info("%s: the master no longer assigns generation %d to this node", *key)
        leaving = [job for job in self._jobs.values() if job.left_at is not None]
        for key, item in wanted.items():
            job = self._jobs[key] = self._jobs.get(key) or Job(key, self.means)
            if not job.is_confirmed and not job.run.has_begun and job.left_at is None:
                job.awaited = leaving
            job.item, job.is_confirmed = item, True
        names = {name for name, _ in self._jobs}
        if unwanted := [name for name in self.means.node.assigned() if name not in names]:
            self.means.node.release(unwanted)

    def _publish(self) -> None:
        old = self._views
        self._views = {
            key: _View(job.progress(), str(job.run.folder), job.run.log_end)
            for key, job in self._jobs.items()
            if job.left_at is None
        }
        if any(view != old.get(key) for key, view in self._views.items()):
            self.news.set()
