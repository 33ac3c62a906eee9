"""StatsD on a Unix datagram socket. The kernel says who sent each datagram, so a workload speaks only for itself."""

import contextlib
import ctypes
import os
import re
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from qosagent.signals.allowance import Allowance
from qosagent.signals.inbox import Inbox
from qosagent.signals.samples import Report, count_milliseconds

MAX_DATAGRAM_BYTES = 65_536
OWNER_TTL_S = 0.5
BUDGET_S, BUDGET_PERIOD_S = 0.015, 0.05  # the CPU time that a flood may take, and in how long
TENANT_CORES, TENANT_BURST_S = 0.1, 0.1  # of that, for parsing one tenant's; the rest is dropped unread
ROUND_DATAGRAMS = 100
LONG_QUEUE = 512  # datagrams; what systemd sets for the whole host
NAP_S = 0.01  # lets datagrams gather: waking this thread for each would cost the sender more than the send itself

_CREDENTIALS = struct.Struct("iII")
_ANCILLARY_BYTES = socket.CMSG_SPACE(_CREDENTIALS.size)  # no more, so that the kernel closes descriptors sent along
_TRUNCATED = int(socket.MSG_TRUNC)
_QUEUE_SYSCTL = Path("/proc/sys/net/unix/max_dgram_qlen")
_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True, slots=True)
class Route:
    latency: bytes
    work: bytes
    inbox: Inbox
    tenant: str | None = None  # of a confined workload


@lru_cache(maxsize=256)
def _plain_latency(name: bytes) -> re.Pattern[bytes]:
    return re.compile(rb"\n%s:([0-9]{1,9}(?:\.[0-9]*)?)\|(?:ms|h|d)(?:\|#[^|\r\n]*)?(?=\n)" % re.escape(name))


def parse(datagram: bytes, latency: bytes, work: bytes) -> tuple[Report, int, int]:
    """The report, the lines used, and the lines passed over. Takes DogStatsD's tags, rates and packed values."""
    # Nearly every line is one plain latency. Those are picked out and counted with no Python step for each.
    parts = _plain_latency(latency).split(b"\n%s\n" % datagram)
    report, used, ignored = Report(count_milliseconds(map(float, parts[1::2]))), len(parts) // 2, 0
    for line in filter(None, b"".join(parts[::2]).splitlines()):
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
            ignored += 1
    return report, used, ignored


def _open_socket() -> tuple[socket.socket, bool]:
    """The socket, and whether its queue is long.

    A socket's queue takes its length, 10 by the kernel's default, from the network namespace that made it. So
    where that is short, a thread makes the socket in a private namespace, and the host's setting stays as it is.
    """

    def make() -> tuple[socket.socket, bool]:
        with contextlib.suppress(OSError):
            if int(_QUEUE_SYSCTL.read_text()) < LONG_QUEUE and ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0:
                _QUEUE_SYSCTL.write_text(str(LONG_QUEUE))
        is_long = _QUEUE_SYSCTL.exists() and int(_QUEUE_SYSCTL.read_text()) >= LONG_QUEUE
        return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), is_long

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(make).result()


class Listener:
    def __init__(self, path: str, owner_of: Callable[[int], str | None]) -> None:
        self.routes: Mapping[str, Route] = {}  # by workload; replaced whole
        self.lines = self.ignored_lines = self.stray_datagrams = 0
        self._owner_of = owner_of
        self._owners: dict[int, str | None] = {}
        self._allowances: dict[str, Allowance] = defaultdict(lambda: Allowance(TENANT_CORES, TENANT_BURST_S))
        self._socket, self._may_nap = _open_socket()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        self._socket.bind(path)
        os.chmod(path, 0o666)

    def serve(self) -> None:
        owners_at = period_at = period_cpu_s = 0.0
        while True:
            received = self._receive()
            now = time.monotonic()
            if now - owners_at > OWNER_TTL_S:
                self._owners, owners_at = {}, now
            if now - period_at > BUDGET_PERIOD_S:
                period_at, period_cpu_s = now, time.thread_time()
            for pid, datagrams in received.items():
                self._deliver(pid, datagrams)
            if time.thread_time() - period_cpu_s > BUDGET_S:
                time.sleep(max(0.0, period_at + BUDGET_PERIOD_S - time.monotonic()))
            elif self._may_nap and sum(map(len, received.values())) < ROUND_DATAGRAMS // 2:
                time.sleep(NAP_S)

    def _receive(self) -> dict[int, list[bytes]]:
        """Waits for a datagram, then takes those behind it too. By sender."""
        received: dict[int, list[bytes]] = defaultdict(list)
        size = 0
        with contextlib.suppress(BlockingIOError):
            for count in range(ROUND_DATAGRAMS):
                flags = socket.MSG_DONTWAIT if count else 0
                datagram, ancillary, flags, _ = self._socket.recvmsg(MAX_DATAGRAM_BYTES, _ANCILLARY_BYTES, flags)
                pid = _CREDENTIALS.unpack(ancillary[0][2])[0] if ancillary else 0
                received[pid].append(datagram.rpartition(b"\n")[0] if flags & _TRUNCATED else datagram)
                if (size := size + len(datagram)) > MAX_DATAGRAM_BYTES:
                    break
        return received

    def _deliver(self, pid: int, datagrams: list[bytes]) -> None:
        if pid not in self._owners:
            self._owners[pid] = self._owner_of(pid)
        route = self.routes.get(self._owners[pid] or "")
        if route is None:
            self.stray_datagrams += len(datagrams)
            return
        allowance = None if route.tenant is None else self._allowances[route.tenant]
        if allowance and allowance.wait_s():
            self.ignored_lines += len(datagrams)  # at least
            return
        cpu_s = time.thread_time() if allowance else 0.0
        report, used, ignored = parse(b"\n".join(datagrams), route.latency, route.work)
        if allowance:
            allowance.spend(time.thread_time() - cpu_s)
        self.lines += used
        self.ignored_lines += ignored
        if report.counts or report.work is not None:
            route.inbox.put(report)
