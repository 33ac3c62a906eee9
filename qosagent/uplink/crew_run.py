"""One generation of launched work as the agent sees it: a folder, and a supervisor that may or may not be alive."""

import contextlib
import os
import shutil
import time
from pathlib import Path

from qosagent.launch import output
from qosagent.launch.folder import (
    ENDED,
    NEW,
    STOPPED,
    Orders,
    Status,
    StatusFile,
    encode_orders,
    encode_status,
    read_orders,
)
from qosagent.launch.starter import Starter
from qosagent.launch.supervisor import DISMISS, REREAD
from qosagent.state import store
from qosagent.state.journal import boot_id

START_S = 60.0  # for a supervisor to show itself, on the busiest host
REMEMBERED_S = 86_400.0  # a finished generation, after the master has dropped it
_FAILED = 255  # the exit code where the program gave none


class Run:
    def __init__(self, folder: Path, starter: Starter) -> None:
        self.folder = folder
        self.orders = read_orders(str(folder))  # None before it is written, and once it is only remembered
        self.status = Status()
        self.log_end = 0
        self._starter, self._boot = starter, boot_id()
        self._pid: int | None = None
        self._awaited_until = 0.0  # while a supervisor is on its way
        self._has_cleared = False
        self.look()

    def look(self) -> None:
        with contextlib.suppress(FileNotFoundError), contextlib.closing(StatusFile(str(self.folder))) as file:
            self._pid = file.holder()  # first, so that the status of one that has gone is its last
            damaged = Status(ENDED, exit_code=_FAILED, message="the node's record of it is damaged")
            status = file.read() or (self.status if self._pid else damaged)
            if self._pid or status != self.status:
                self._awaited_until = 0.0
            self.status, self.log_end = status, output.end(str(self.folder))

    @property
    def is_supervised(self) -> bool:
        return self._pid is not None or time.monotonic() < self._awaited_until

    @property
    def has_begun(self) -> bool:
        """In this boot. Otherwise it starts only on the master's word."""
        return self.is_supervised or self.status.boot == self._boot or self.status.state == ENDED

    @property
    def is_over(self) -> bool:
        return not self.is_supervised and (self.orders is None or self.status.is_clean or self._has_cleared)

    def _signal(self, number: int) -> None:
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def order(self, orders: Orders) -> None:
        if orders == self.orders:
            return
        if not (self.folder / "status.json").exists():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            store.write(self.folder / "status.json", encode_status(Status()))
        store.write(self.folder / "orders.json", encode_orders(orders))
        self.orders = orders
        self.look()
        self._signal(REREAD)

    def start(self, task: str = "work") -> None:
        assert self.orders
        self._starter.start(str(self.folder), self.orders, task)
        self._awaited_until = time.monotonic() + START_S

    def end(self, message: str) -> None:
        """For good, while it has no supervisor. If it has not run in this boot, that is a refusal."""
        ended = Status(ENDED, self._boot, message=message, is_clean=self.status.state == NEW)
        if self.status.boot == self._boot:
            ended = ended._replace(exit_code=self.status.exit_code or _FAILED, restarts=self.status.restarts)
        self.status, self._awaited_until = ended, 0.0
        with contextlib.suppress(OSError), contextlib.closing(StatusFile(str(self.folder))) as file:
            file.write(self.status)

    def tend(self) -> None:
        """Makes up for a supervisor that has gone before its time."""
        if self.is_supervised or self.is_over:
            return
        if self.status.state != ENDED and self._awaited_until:
            self.end("its supervisor did not start. See the node's system log.")
        elif (self.status.state, self.status.boot) == (STOPPED, self._boot):
            self.end("it was stopped on the node")
        if self.status.state == ENDED:
            self.dismiss()
        elif self.has_begun:
            self.start()

    def dismiss(self) -> None:
        if self.is_supervised:
            self._signal(DISMISS)
        elif not self.is_over:
            if self.status.state != NEW:
                self.start("clear")
            self._has_cleared = True

    def retire(self) -> None:
        if self.status.state == ENDED and self.status.exit_code is not None:
            (self.folder / "orders.json").unlink(missing_ok=True)
            output.discard(str(self.folder))
        else:
            shutil.rmtree(self.folder, ignore_errors=True)


def forget_old(runs: Path) -> None:
    for folder in runs.glob("*@*"):
        if not (folder / "orders.json").exists() and time.time() - folder.stat().st_mtime > REMEMBERED_S:
            shutil.rmtree(folder, ignore_errors=True)
