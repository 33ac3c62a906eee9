"""The agent's side of the helper process: starts it when a signal needs it, and delivers its reports."""

import contextlib
import json
import logging
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

from qosagent.model.wire import Json, encode
from qosagent.signals.inbox import Inbox
from qosagent.signals.samples import Report

log = logging.getLogger(__name__)


class Pollers:
    def __init__(self) -> None:
        self._sources: Mapping[str, tuple[Json, Inbox]] = {}
        self._changed = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False

    def follow(self, sources: Mapping[str, tuple[Json, Inbox]]) -> None:
        """Never blocks. A source keeps its place in a log, and its connection, for as long as its key stays."""
        changed = sources.keys() != self._sources.keys()
        self._sources = sources
        if changed:
            self._changed.set()

    def serve(self) -> None:
        while self._changed.wait() and not self._stopped:
            self._changed.clear()
            if not self._sources:
                self._end_helper()
                continue
            with contextlib.suppress(BrokenPipeError):  # its reader notices, and asks for another
                if self._process is None or self._process.poll() is not None:
                    command = [sys.executable, "-P", "-m", "qosagent.signals.helper"]
                    self._process = subprocess.Popen(
                        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
                    )
                    threading.Thread(target=self._deliver, args=(self._process,), daemon=True).start()
                assert self._process.stdin
                self._process.stdin.write(encode({key: source[0] for key, source in self._sources.items()}))
                self._process.stdin.flush()

    def _deliver(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout
        with contextlib.suppress(ValueError):  # a line cut short by its death
            for line in process.stdout:
                key, plain = json.loads(line)
                plain["counts"] = {int(index): count for index, count in plain["counts"].items()}
                plain["quantiles"] = {float(fraction): value for fraction, value in plain["quantiles"].items()}
                if source := self._sources.get(key):
                    source[1].put(Report(**plain))
        process.kill()
        process.wait()
        if process is self._process:
            log.warning("the signal helper ended with status %s; starting another", process.returncode)
            time.sleep(1)
            self._changed.set()

    def _end_helper(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()

    def stop(self) -> None:
        self._stopped = True
        self._end_helper()
