"""Asks one engine. Whatever goes wrong, and whatever it sends, only EngineError is raised."""

import contextlib
import http.client
import json
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

from qosagent.attach import systemd
from qosagent.attach.engines.places import DOCKER_SOCKET
from qosagent.model.errors import Refused
from qosagent.peer import peer_of

TIMEOUT_S = 5.0
MAX_REPLY_BYTES, MAX_EVENT_BYTES = 16 << 20, 1 << 20
_EVENTS = "/events?filters=%7B%22type%22%3A%5B%22container%22%5D%7D"  # {"type":["container"]}


class EngineError(Exception):
    """Worded "cause; remedy"."""


class Api:
    """For one thread, but for the iterator of `events`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.uid = 0  # of whoever listens on the socket
        self.is_podman = False
        self._systemd: systemd.Systemd | None = None

    def _is_asleep(self) -> bool:
        """A connection to docker.socket would start the daemon that the operator has stopped, and its containers."""
        if os.path.realpath(self.path) != DOCKER_SOCKET or not systemd.is_running():
            return False
        self._systemd = self._systemd or systemd.Systemd()
        with contextlib.suppress(Refused):
            return self._systemd.would_be_woken("docker")
        return False

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise EngineError(f"{self.path} did not answer in {TIMEOUT_S:g} s; see the engine's log") from None
        except OSError as error:
            raise EngineError(
                f"{self.path} does not answer: {error.strerror or 'it hung up'}; see that the engine runs"
            ) from None
        except (http.client.HTTPException, ValueError, RecursionError):
            raise self.junk() from None

    def junk(self) -> EngineError:
        return EngineError(f"what {self.path} sends is not the Engine API, or is too large; check that address")

    def connect(self) -> socket.socket:
        if self._is_asleep():
            raise EngineError("docker.service is stopped, and the agent does not wake it; start it when you want it")
        with self._failures(), contextlib.ExitStack() as stack:
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(TIMEOUT_S)
            connection.connect(self.path)
            self.uid = peer_of(connection).uid
            stack.pop_all()
        return connection

    def _request(self, connection: socket.socket, target: str) -> http.client.HTTPResponse:
        connection.sendall(f"GET {target} HTTP/1.1\r\nHost: engine\r\nConnection: close\r\n\r\n".encode())
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response

    def get(self, target: str) -> Any:
        """None if there is no such thing."""
        deadline, body = time.monotonic() + TIMEOUT_S, bytearray()
        with self.connect() as connection, self._failures(), self._request(connection, target) as response:
            self.is_podman = "Libpod-Api-Version" in response.headers
            if response.status == 404:
                return None
            if response.status != 200:
                raise EngineError(f"{self.path} answers with the status {response.status}; see the engine's log")
            while chunk := response.read1(1 << 16):
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise self.junk()
                if time.monotonic() > deadline:
                    raise TimeoutError
            return json.loads(body)

    def events(self, connection: socket.socket) -> Iterator[Any]:
        """None once the engine has taken the request, and then each event, until the connection is shut down."""
        connection.settimeout(None)
        with self._failures(), self._request(connection, _EVENTS) as response:
            if response.status == 200:
                yield None
                while line := response.readline(MAX_EVENT_BYTES):
                    yield json.loads(line)
