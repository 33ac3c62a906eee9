"""Holds a loan for as long as a process lives. It is a process of its own, since qosctl becomes the program.

The serving node ends the loan when the keeper's beats stop, so nothing here has to run for a share to be freed.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NoReturn

from qosagent.master_client import MasterClient, MasterError
from qosagent.model.errors import BadInput, Refused
from qosagent.model.wire import Json, split_address
from qosagent.pool import programs

BEAT_S = 0.25  # the node waits 3 s for one
START_S = 30.0  # for the node to start the server, which may follow work that gets 10 s of notice
QUEUED_S = 2.0  # after a node has refused it, for the master to find another
UNREACHED_S = 2.5  # before another node is asked for; an agent restarts in less
TAKEN_S = 1.0  # for the last program of this name to be cleared up after
DIAL_S, ASK_S, FAREWELL_S = 0.03, 0.5, 2.0
DELETED = "it was deleted, or its node heard nothing from here. See qosctl events."


class _Keeper:
    def __init__(self, master: MasterClient, program: int) -> None:
        self._master, self._program, self._path = master, program, ""
        library = ctypes.CDLL(programs.client())
        self._vendors = tempfile.TemporaryDirectory(prefix="qos-loan-", ignore_cleanup_errors=True)
        listing = Path(self._vendors.name, "qosagent.icd")  # the one way to name a driver that all loaders take alike
        listing.write_text(f"{programs.client()}\n")
        listing.chmod(0o644)
        listing.parent.chmod(0o755)  # the program may change its user
        self._dial, self._greet, self._beat = (getattr(library, f"qos_keeper_{n}") for n in ("dial", "greet", "beat"))
        self._dial.restype = self._greet.restype = self._beat.restype = ctypes.c_char_p

    def _has_ended(self, within_s: float) -> bool:
        return bool(select.select([self._program], [], [], within_s)[0])

    def _reserve(self, spec: Json) -> Json:
        until = time.monotonic() + TAKEN_S
        while True:
            try:
                return self._master.call("POST", "/v1/loans", spec) or {}
            except MasterError as error:
                if error.status in (404, 405):
                    raise Refused(f"the master at {self._master.url} lends no devices. Upgrade it.") from None
                if error.type not in ("name-taken", "unavailable") or time.monotonic() > until:
                    raise
            time.sleep(BEAT_S)

    def _ask(self) -> Json:
        """Empty while the master cannot say."""
        try:
            return self._master.call("GET", self._path, None, FAREWELL_S) or {}
        except MasterError as error:
            return {"state": "deleted", "message": DELETED} if error.status == 404 else {}

    def _open(self, item: Json) -> Json | str:
        """What the program is to be told, or why the node was not reached."""
        loan = "{} {} {} {}".format(item["ticket"], item["key"], *split_address(item["address"]))
        if said := self._dial(loan.encode()):
            return str(said.decode(errors="replace"))
        if said := self._greet():
            raise Refused(f"{item['node']} cannot serve its device: {said.decode(errors='replace')}.")
        return {"loan": loan, "node": item["node"], "vendors": f"{self._vendors.name}/"}  # older loaders add no slash

    def borrow(self, spec: Json) -> Json:
        item, started = self._reserve(spec), time.monotonic()
        self._path = f"/v1/loans/{item['name']}?ticket={item['ticket']}"
        asked_at = placed_at = reached_at = started
        problem = ""
        while not self._has_ended(DIAL_S) and (now := time.monotonic()) < started + START_S:
            if now > asked_at + ASK_S:
                item, asked_at = item | self._ask(), now
            if item["state"] in ("placed", "running") and item["address"]:
                if not isinstance(found := self._open(item), str):
                    return found
                placed_at = time.monotonic()
                if "no such loan" in found:  # its server is yet to start
                    reached_at = placed_at
                    continue
                problem = (
                    f"{item['node']} has the device, but cannot be reached at {item['address']}: {found}. "
                    "Check its gpu.serve and master.address, and any firewall on the way."
                )
                if placed_at > reached_at + UNREACHED_S:
                    self._master.call("POST", self._path.replace("?", "/decline?"))
                    item["state"], reached_at = "queued", placed_at
            elif item["state"] != "queued" or now > placed_at + QUEUED_S:
                raise Refused(problem or f"{item['name']} got no device: {item['message']}")
        raise Refused(problem or f"{item['node']} did not start its server in {START_S:g} s. See qosctl doctor there.")

    def keep(self, name: str) -> None:
        while not (self._beat() or self._has_ended(BEAT_S)):
            pass
        if self._beat():  # the program may have ended of just that
            self._has_ended(2 * ASK_S)  # for the node to tell the master why
            if message := self._ask().get("message"):
                print(f"qosctl: the loan {name} has ended: {MasterError(message)}", file=sys.stderr, flush=True)

    def give_back(self) -> None:
        self._vendors.cleanup()
        with contextlib.suppress(MasterError):
            if self._path:
                self._master.call("DELETE", self._path, None, FAREWELL_S)


def _be_the_keeper(master: MasterClient, spec: Json, program: int, pipe: int) -> NoReturn:
    """It keeps standard error, so that whoever reads the program's to its end finds the share free."""
    try:
        os.setsid()
        for ending in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # a unit's stop signals all its processes
            signal.signal(ending, signal.SIG_IGN)
        for number in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
        with contextlib.suppress(OSError):
            os.dup2(2, 1)  # the driver prints the server's news there
        for name in os.listdir("/proc/self/fd"):
            if int(name) not in (0, 1, 2, program, pipe):
                with contextlib.suppress(OSError):
                    os.close(int(name))
        keeper = None
        try:
            told = (keeper := _Keeper(master, program)).borrow(spec)
        except (Refused, OSError) as error:
            told = {"error": str(error), "is_bad_input": getattr(error, "exit_code", 0) == BadInput.exit_code}
            if keeper:
                keeper.give_back()
        with contextlib.suppress(OSError), open(pipe, "w") as parent:
            json.dump(told, parent)
        if keeper and "loan" in told:
            keeper.keep(spec["name"])
            keeper.give_back()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def borrow(master: MasterClient, spec: Json) -> str:
    """For this process, until it ends. Sets the variables that show OpenCL only that device, and gives its node."""
    try:
        program = os.pidfd_open(os.getpid())
    except OSError as error:
        raise Refused(f"a remote device needs Linux 5.3 or later here (pidfd_open: {error.strerror}).") from None
    reading, writing = os.pipe()
    if not (child := os.fork()):
        if not os.fork():  # so that it is no child of the program's
            _be_the_keeper(master, spec, program, writing)
        os._exit(0)
    os.waitpid(child, 0)
    os.close(writing)
    os.close(program)
    with open(reading) as keeper:
        told = json.loads(keeper.read() or '{"error": "the process that holds the loan has died."}')
    if "error" in told:
        raise (BadInput if told.get("is_bad_input") else Refused)(told["error"])
    os.environ.pop("OCL_ICD_FILENAMES", None)
    os.environ.update(OCL_ICD_VENDORS=told["vendors"], QOS_LOAN=told["loan"])
    return str(told["node"])
