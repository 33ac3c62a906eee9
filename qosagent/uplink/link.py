"""The link to one master: a thread that sends reports, and one that waits for assignments.

Neither holds anything that the tick needs, and no failure here changes a workload.
"""

import logging
import os
import random
import re
import threading
import time
from collections.abc import Callable
from typing import Self
from urllib.parse import quote

from pydantic import ValidationError

from controllers.numbers import clamp
from qosagent.master_client import MasterClient, MasterError
from qosagent.model.cluster import Wishes
from qosagent.model.config import MasterConfig
from qosagent.model.errors import Refused
from qosagent.model.fields import NAME_PATTERN
from qosagent.model.wire import Json
from qosagent.uplink.crew import Crew
from qosagent.uplink.membership import Membership
from qosagent.uplink.node import Node
from qosagent.uplink.report import Reporter

REPORTS, ASSIGNMENTS = "reports", "assignments"  # the threads
FIRST_LOOK_S, LOOK_S = 0.3, 1.0
LEAST_GAP_S = 0.25  # between two reports
MOST_BUSY = 0.05  # of a core, however much there is to report
LIVE_BUSY = 0.003  # of a core, for reports that come sooner than the heartbeat only because the master would like it
HEARTBEAT_BOUNDS_S = (LEAST_GAP_S, 30.0)
WAIT_S = 25  # for a change of assignments, in one request
TIMEOUT_S = 10.0
REFUSED_AS_IT_IS = (413, 422)
BACK_OFF_BOUNDS_S = (0.1, 3.0)
MOST_RETRY_AFTER_S = 10.0

log = logging.getLogger(__name__)


def _wishes(reply: Json) -> Wishes | None:
    try:
        return Wishes.model_validate(reply["wishes"]) if "wishes" in reply else None
    except ValidationError:
        return None


class Link:
    def __init__(self, name: str | None, master: MasterConfig, node: Node, crew: Crew, facts: Json) -> None:
        self._name, self._master, self._url = name or os.uname().nodename, master, master.url
        self._path = f"/v1/nodes/{self._name}"
        self._node, self._crew, self._facts = node, crew, facts
        self._membership = Membership(node)
        self._clients: dict[str, MasterClient] = {}  # by thread
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._registered = threading.Event()
        self._problems: dict[str, str | None] = {}  # by thread, once it has had an answer or a failure
        self._logged: set[str] = set()
        self._reporter: Reporter | None = None
        self._look_at = self._report_at = 0.0
        self._interrupts = 0
        self._known: str | None = None  # the revision that the crew has

    def start(self) -> Self:
        self._facts["master"] = {"url": self._url, "connected": False, "problem": None}
        for name, step in ((REPORTS, self._tell), (ASSIGNMENTS, self._ask)):
            threading.Thread(target=self._repeat, args=(name, step), name=name, daemon=True).start()
        return self

    def close(self) -> None:
        """Does not wait for the threads, but the crew hears no more from them."""
        with self._lock:
            self._closed.set()
        self._interrupt()

    def _interrupt(self) -> None:
        self._interrupts += 1
        if client := self._clients.get(ASSIGNMENTS):
            client.interrupt()

    def _client(self, thread: str) -> MasterClient:
        """A failure drops the client, so that a token or a CA that has been mended is read again."""
        if thread not in self._clients:
            if not re.fullmatch(NAME_PATTERN, self._name):
                raise Refused(
                    f"{self._name[:80]!r} cannot be a node's name. In the agent's configuration, set node to "
                    "at most 63 letters, digits, '_', '.' or '-', from a letter or digit."
                )
            master = self._master
            self._clients[thread] = MasterClient(master.url, master.token_path, master.ca_file)
        return self._clients[thread]

    def _call(self, thread: str, method: str, path: str, body: Json | None, timeout_s: float) -> Json | None:
        return self._client(thread).call(method, self._path + path, body, timeout_s)

    def _hang_up(self, thread: str) -> None:
        if client := self._clients.pop(thread, None):
            client.close()

    def _repeat(self, name: str, step: Callable[[], None]) -> None:
        failures = 0
        while not self._closed.is_set():
            try:
                step()
                failures = 0
                continue
            except Refused as error:
                self._note(name, str(error))
                asked_s = min(error.retry_after_s, MOST_RETRY_AFTER_S) if isinstance(error, MasterError) else 0.0
            except Exception as error:  # SLAs matter more than the link
                self._note(name, f"its {name} failed: {type(error).__name__}. Please report the agent's log.", error)
                asked_s = 0.0
            self._hang_up(name)
            # The master may count this node as lost by now. A list from before it has heard otherwise would be short.
            self._registered.clear()
            self._known, self._report_at, failures = None, 0.0, failures + 1
            longest_s = min(BACK_OFF_BOUNDS_S[0] * 2 ** min(failures, 10), BACK_OFF_BOUNDS_S[1])
            self._closed.wait(asked_s + longest_s * random.uniform(0.5, 1))
        self._hang_up(name)

    def _note(self, name: str, problem: str | None, fault: Exception | None = None) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            self._problems[name] = problem
            standing = self._problems.get(REPORTS) or self._problems.get(ASSIGNMENTS)
            is_connected = len(self._problems) == 2 and not standing
            if problem and problem not in self._logged and len(self._logged) < 5:  # in one outage
                self._logged.add(problem)
                log.warning("master: %s Every SLA is kept meanwhile.", problem, exc_info=fault)
            if is_connected and not self._facts["master"]["connected"]:
                self._logged.clear()
                log.info("connected to the master at %s", self._url)
            self._facts["master"] = {"url": self._url, "connected": is_connected, "problem": standing}

    def _tell(self) -> None:
        """Waits until there is reason to report, and does."""
        news = self._crew.news
        if self._reporter is None:
            self._reporter, self._look_at = Reporter(self._node, news.set), time.monotonic() + FIRST_LOOK_S
            self._closed.wait(FIRST_LOOK_S)
        is_due = self._reporter.is_behind
        while not self._closed.is_set():
            if (now := time.monotonic()) >= self._look_at:
                self._look_at = now + LOOK_S
                is_due |= self._reporter.look()
            if is_due or now >= self._report_at or news.wait(min(self._look_at, self._report_at) - now):
                self._send(self._reporter)
                return

    def _put(self, body: Json) -> Json:
        master = self._node.config().master
        address = (master and master.address) or self._client(REPORTS).local_address(TIMEOUT_S)
        query = (
            f"?address={quote(address, safe='')}"  # an older master ignores it here, but would refuse it in the body
        )
        return self._call(REPORTS, "PUT", query, body | self._membership.for_a_report(), TIMEOUT_S) or {}

    def _send(self, reporter: Reporter) -> None:
        if self._closed.is_set():
            return
        started, started_s = time.monotonic(), time.thread_time()
        self._crew.news.clear()
        try:
            body, sent = reporter.report(self._crew.progress())
            reply = self._put(body)
        except Exception as error:
            was_plain = reporter.wishes is None
            reporter.hear(None)
            if was_plain or not (isinstance(error, MasterError) and error.status in REFUSED_AS_IT_IS):
                raise
            self._report_at = 0.0  # an older master may be at this address now, which is no outage
            return
        heartbeat_s = reply.get("heartbeat_seconds")
        if not isinstance(heartbeat_s, int | float) or not heartbeat_s > 0:
            raise self._stranger()
        with self._lock:
            if not self._closed.is_set():
                self._crew.delivered(sent)
        if self._problems.get(REPORTS):
            self._interrupt()  # its connection may have been cut without a word
        reporter.hear(wishes := _wishes(reply))
        spent_s = time.thread_time() - started_s
        pause_s = min(heartbeat_s, max(wishes.report_seconds, spent_s / LIVE_BUSY)) if wishes else heartbeat_s
        self._report_at = started + clamp(pause_s, *HEARTBEAT_BOUNDS_S) * random.uniform(0.9, 1)
        self._note(REPORTS, None)
        self._registered.set()
        self._closed.wait(clamp(spent_s / MOST_BUSY, LEAST_GAP_S, 3.0))

    def _ask(self) -> None:
        """Waits for a new list of assignments, and hands it to the crew."""
        while not (self._registered.wait(LOOK_S) or self._closed.is_set()):
            self._report_at = 0.0
        if self._closed.is_set():
            return
        started, known, interrupts = time.monotonic(), self._known, self._interrupts
        query = "" if known is None else f"?known={quote(known, safe='')}&wait={WAIT_S}"
        try:
            reply = self._call(ASSIGNMENTS, "GET", f"/assignments{query}", None, TIMEOUT_S + WAIT_S * bool(query))
        except MasterError:
            if interrupts == self._interrupts:
                raise
            return
        if reply is None and known is not None:
            revision: object = known
        else:
            cluster, revision, items = map((reply or {}).get, ("cluster", "revision", "items"))
            is_a_list = isinstance(items, list) and all(isinstance(item, dict) and "name" in item for item in items)
            if not (is_a_list and isinstance(revision, int | str) and isinstance(cluster, str)):
                raise self._stranger()
            self._membership.accept(cluster)
            with self._lock:
                if not self._closed.is_set():
                    self._crew.assign((reply or {})["items"])
            self._known = str(revision)
        self._note(ASSIGNMENTS, None)
        # A master that is stopping answers at once. A burst of changes is taken in a few lists, not in one each.
        self._closed.wait(started + (LOOK_S if str(revision) == known else 0.05) - time.monotonic())

    def _stranger(self) -> Refused:
        return Refused(f"{self._url} answered, but not as a master does. Check the URL, and any proxy there.")
