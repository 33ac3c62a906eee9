"""The port of `gpu.serve`. It finds a loan's ticket in a connection's first bytes, and hands that to the loan's server.

The agent holds no session and decrypts nothing, so a restart of it ends no program's work.
"""

import contextlib
import logging
import re
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from qosagent.model.errors import Refused
from qosagent.model.wire import Json, split_address
from qosagent.peer import peer_of
from qosagent.pool import programs

MOST_WAITING, MOST_EARLY_BYTES, PATIENCE_S = 256, 4096, 5.0
MOST_BUSY = 0.05  # of a core, whoever knocks
RETRY_S = 2.0
_IDENTITY = re.compile(rb"qosagent-loan-([0-9a-f]{32})")  # of the key in TLS's first message, and the server's socket
_NO_SUCH_LOAN = b"\x15\x03\x03\x00\x02\x02\x73"  # TLS's fatal alert unknown_psk_identity

log = logging.getLogger(__name__)


@dataclass
class _Caller:
    until: float
    early: bytes = b""
    name: str = ""  # once it is handed over. The socket is then the one to the server, which closes it when it has.


class Door:
    def __init__(self, address: str, loan: Callable[[str], tuple[str, int] | None], handed: Callable[[str], None]):
        """`loan` gives the name and the uid of a ticket's workload. `handed` hears that one has a new socket."""
        self.address, self._loan, self._handed = address, loan, handed
        self.facts: Json = {"address": None, "problem": None}
        self._callers: dict[socket.socket, _Caller] = {}
        self._selector = selectors.DefaultSelector()
        self._bell, self._ringer = socket.socketpair()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._listener: socket.socket | None = None
        self._thread = threading.Thread(target=self._serve, name="door", daemon=True)

    def start(self) -> Self:
        self._listen()
        self._thread.start()
        return self

    def close(self) -> None:
        self._ringer.close()
        self._thread.join(PATIENCE_S)

    def _listen(self) -> None:
        host, port = split_address(self.address)
        try:
            programs.server()
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
        except (OSError, ValueError, Refused) as error:
            problem = (
                f"it cannot listen on {self.address}: {getattr(error, 'strerror', None) or error}. Change gpu.serve."
            )
            problem = str(error) if isinstance(error, Refused) else problem
            if problem != self.facts["problem"]:
                log.error("no device is lent: %s", problem)
            self.facts["problem"] = problem
            return
        listener.setblocking(False)
        self._listener = listener
        self._selector.register(listener, selectors.EVENT_READ)
        self.facts |= {"address": f"{self.address.rpartition(':')[0]}:{listener.getsockname()[1]}", "problem": None}

    def _serve(self) -> None:
        while True:
            started_s = time.thread_time()
            ready = [key.fileobj for key, _ in self._selector.select(None if self._is_at_rest else RETRY_S)]
            if self._bell in ready:
                break
            for one in ready:
                if one is self._listener:
                    self._accept()
                elif isinstance(one, socket.socket) and one in self._callers:
                    self._hear(one)
            for one in [one for one, caller in self._callers.items() if caller.until < time.monotonic()]:
                self._forget(one)
            if not self._listener:
                self._listen()
            time.sleep((time.thread_time() - started_s) * (1 / MOST_BUSY - 1))
        for held in (*self._callers, self._listener, self._bell, self._selector):
            if held:
                held.close()

    @property
    def _is_at_rest(self) -> bool:
        return bool(self._listener) and not self._callers

    def _watch(self, one: socket.socket, name: str = "") -> None:
        if len(self._callers) >= MOST_WAITING:
            self._forget(next(iter(self._callers)))
        self._callers[one] = _Caller(time.monotonic() + PATIENCE_S, name=name)
        self._selector.register(one, selectors.EVENT_READ)

    def _forget(self, one: socket.socket) -> None:
        caller = self._callers.pop(one)
        self._selector.unregister(one)
        one.close()
        if caller.name:
            self._handed(caller.name)

    def _accept(self) -> None:
        assert self._listener
        with contextlib.suppress(OSError):
            for _ in range(MOST_WAITING // 4):
                self._watch(self._listener.accept()[0])

    def _hear(self, one: socket.socket) -> None:
        caller, data = self._callers[one], b""
        with contextlib.suppress(OSError):
            data = one.recv(MOST_EARLY_BYTES - len(caller.early), socket.MSG_DONTWAIT)
        caller.early += data
        found = _IDENTITY.search(caller.early)
        if data and not found and len(caller.early) < MOST_EARLY_BYTES:
            return
        handed = self._hand_over(one, found, caller.early) if found else None
        if caller.early and not handed:
            with contextlib.suppress(OSError):
                one.send(_NO_SUCH_LOAN, socket.MSG_DONTWAIT)
        self._forget(one)
        if handed:
            self._watch(*handed)

    def _hand_over(self, one: socket.socket, found: re.Match[bytes], early: bytes) -> tuple[socket.socket, str] | None:
        if not (loan := self._loan(found[1].decode())):
            return None
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_handed:
            server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
            unless_handed.enter_context(server).connect(b"\0" + found[0])
            if peer_of(server).uid == loan[1]:
                socket.send_fds(server, [early], [one.fileno()])
                unless_handed.pop_all()
                return server, loan[0]
        return None
