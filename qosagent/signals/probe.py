"""Times a small request of our own: an HTTP GET, a Redis PING or a TCP connect."""

import socket
import time
from urllib.parse import urlsplit

from qosagent.signals.samples import Report, Unreadable
from qosagent.signals.web import Page


class Probe:
    def __init__(self, url: str, timeout_s: float) -> None:
        parts = urlsplit(url)
        self._url, self._timeout_s = url, timeout_s
        self._address = parts.hostname or "", parts.port or 6379
        self._page = Page(url, timeout_s) if parts.scheme.startswith("http") else None
        self._is_redis = parts.scheme == "redis"
        self._socket: socket.socket | None = None

    def read(self) -> Report:
        started = time.perf_counter()
        try:
            self._request()
        except OSError as error:
            self._hang_up()
            if not isinstance(error, TimeoutError):  # a time-out is a slow answer, and counts as one
                raise Unreadable(f"{self._url} cannot be reached ({error}); check the URL and the service") from None
        report = Report()
        report.sample(time.perf_counter() - started)
        return report

    def _request(self) -> None:
        if self._page:
            if (status := self._page.get()[0]) >= 400:
                raise Unreadable(f"{self._url} answers {status}; name a page that works")
            return
        self._socket = self._socket or socket.create_connection(self._address, self._timeout_s)
        if not self._is_redis:
            self._hang_up()
            return
        self._socket.sendall(b"PING\r\n")
        # An error such as -NOAUTH went through the same event loop as a command, so it is timed as well.
        if self._socket.recv(4096)[:1] not in (b"+", b"-"):
            raise ConnectionError("it does not answer as Redis does")

    def _hang_up(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None
