"""StatsD on a Unix datagram socket. The kernel says who sent each datagram, so a workload speaks only for itself."""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from qosagent.signals.inbox import Inbox
from qosagent.signals.samples import Report

MAX_DATAGRAM_BYTES = 65_536
OWNER_TTL_S = 0.5
BUDGET_S, BUDGET_PERIOD_S = 0.015, 0.05  # the CPU time that a flood may take, and in how long
_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True, slots=True)
class Route:
    latency: bytes
    work: bytes
    inbox: Inbox


def parse(datagram: bytes, latency: bytes, work: bytes) -> tuple[Report, int, int]:
    """The report, the lines used, and the lines passed over. Takes DogStatsD's tags, rates and packed values."""
    report, used, ignored = Report(), 0, 0
    for line in datagram.splitlines():
        name, _, rest = line.partition(b":")
        try:
            values, kind, *extras = rest.split(b"|")
            weight = 1.0
            for extra in extras:
                if extra[:1] == b"@":
                    weight = 1 / float(extra[1:])
            if not 1 <= weight <= 1e6:
                raise ValueError
            if name == latency and kind in (b"ms", b"h", b"d"):
                for value in values.split(b":"):
                    report.sample(float(value) / 1000, weight)
            elif name == work and kind == b"c":
                for value in values.split(b":"):
                    report.count_work(float(value) * weight)
            else:
                raise ValueError
            used += 1
        except (ValueError, ZeroDivisionError):
            ignored += bool(line)
    return report, used, ignored


class Listener:
    def __init__(self, path: str, owner_of: Callable[[int], str | None]) -> None:
        self.routes: Mapping[str, Route] = {}  # by workload; replaced whole
        self.lines = self.ignored_lines = self.stray_datagrams = 0
        self._owner_of = owner_of
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        self._socket.bind(path)
        os.chmod(path, 0o666)

    def serve(self) -> None:
        """Reads as datagrams come: the socket may queue as few as ten."""
        owners: dict[int, str | None] = {}
        owners_at = period_at = period_cpu_s = 0.0
        # Room for the credentials alone, so that the kernel closes any descriptors sent along.
        room = socket.CMSG_SPACE(_CREDENTIALS.size)
        while True:
            datagram, ancillary, flags, _ = self._socket.recvmsg(MAX_DATAGRAM_BYTES, room)
            now = time.monotonic()
            if now - owners_at > OWNER_TTL_S:
                owners, owners_at = {}, now
            pid = _CREDENTIALS.unpack(ancillary[0][2])[0] if ancillary else 0
            if pid not in owners:
                owners[pid] = self._owner_of(pid)
            if route := self.routes.get(owners[pid] or ""):
                if flags & socket.MSG_TRUNC:
                    datagram = datagram.rpartition(b"\n")[0]
                report, used, ignored = parse(datagram, route.latency, route.work)
                self.lines += used
                self.ignored_lines += ignored
                if report.counts or report.work is not None:
                    route.inbox.put(report)
            else:
                self.stray_datagrams += 1
            if now - period_at > BUDGET_PERIOD_S:
                period_at, period_cpu_s = now, time.thread_time()
            elif time.thread_time() - period_cpu_s > BUDGET_S:
                time.sleep(max(0.0, period_at + BUDGET_PERIOD_S - time.monotonic()))
