"""Times a small request of our own: an HTTP GET, a Redis PING or a TCP connect."""

import contextlib
import socket
import time
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from qosagent.signals.samples import Report, Unreadable
from qosagent.signals.web import Page

if TYPE_CHECKING:
    from qosagent.signals.own_socket import OwnSocket


class Probe:
    def __init__(self, url: str, timeout_s: float, own: "OwnSocket | None" = None) -> None:
        parts = urlsplit(url)
        self._url, self._timeout_s, self._own = url, timeout_s, own
        self._address = parts.hostname or "", parts.port or 6379
        self._page = Page(url, timeout_s, own.connect if own else None) if parts.scheme.startswith("http") else None
        self._is_redis = parts.scheme == "redis"
        self._socket: socket.socket | None = None

    def _clock(self) -> float:
        return time.perf_counter() - (self._own.checking_s if self._own else 0.0)

    def read(self) -> Report:
        started = self._clock()
        try:
            self._request()
        except OSError as error:
            self._hang_up()
            if not isinstance(error, TimeoutError):  # a time-out is a slow answer, and counts as one
                raise Unreadable(f"{self._url} cannot be reached ({error}); check the URL and the service") from None
        report = Report()
        report.sample(self._clock() - started)
        return report

    def _request(self) -> None:
        if self._page:
            if (status := self._page.get()[0]) >= 400:
                raise Unreadable(f"{self._url} answers {status}; name a page that works")
            return
        if not self._is_redis:
            with contextlib.suppress(ConnectionResetError):  # it was connected, which is all that is timed
                self._connect().close()
            return
        self._socket = self._socket or self._connect()
        self._socket.sendall(b"PING\r\n")
        # An error such as -NOAUTH went through the same event loop as a command, so it is timed as well.
        if self._socket.recv(4096)[:1] not in (b"+", b"-"):
            raise ConnectionError("it does not answer as Redis does")

    def _connect(self) -> socket.socket:
        if self._own:
            return self._own.connect(self._timeout_s)
        return socket.create_connection(self._address, self._timeout_s)

    def _hang_up(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None
