"""HTTP GETs over one kept connection, with no proxy and no redirects."""

import http.client
import socket
import ssl
from collections.abc import Callable
from urllib.parse import urlsplit

from qosagent import __version__
from qosagent.signals.samples import Unreadable

MAX_BODY_BYTES = 16 << 20
_HEADERS = {"User-Agent": f"qosagent/{__version__}", "Accept": "text/plain;version=0.0.4, */*;q=0.1"}

Connect = Callable[[float], socket.socket]  # takes the time-out


class Page:
    def __init__(self, url: str, timeout_s: float, connect: Connect | None = None) -> None:
        parts = urlsplit(url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self.url = url
        self._connection = kind(parts.netloc, timeout=timeout_s)
        self._target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self._connect, self._timeout_s = connect, timeout_s
        self._tls = ssl.create_default_context() if connect and parts.scheme == "https" else None
        self._connection.auto_open = connect is None  # or it would connect by itself, to anywhere

    def get(self) -> tuple[int, bytes]:
        """Raises TimeoutError as it is, and Unreadable for every other failure."""
        reused = self._connection.sock is not None
        try:
            if self._connect and not reused:
                self._connection.sock = self._connect(self._timeout_s)
                if self._tls:
                    host = self._connection.host
                    self._connection.sock = self._tls.wrap_socket(self._connection.sock, server_hostname=host)
            self._connection.request("GET", self._target, headers=_HEADERS)
            response = self._connection.getresponse()
            body = response.read(MAX_BODY_BYTES + 1)
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            if isinstance(error, TimeoutError):
                raise
            if reused:  # the server may have closed an idle connection
                return self.get()
            raise Unreadable(f"{self.url} cannot be read ({error}); check the URL and the service") from None
        if len(body) > MAX_BODY_BYTES:
            self._connection.close()
            raise Unreadable(f"{self.url} is larger than {MAX_BODY_BYTES >> 20} MiB; name a smaller page")
        return response.status, body
