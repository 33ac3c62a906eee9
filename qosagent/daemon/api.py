"""The agent's two sockets. Whoever can connect to the control socket is as good as root; the other is for anyone."""

import contextlib
import grp
import json
import logging
import math
import os
import socket
import socketserver
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from qosagent.daemon.users.gate import Busy, Gate
from qosagent.model.errors import BadInput, Refused
from qosagent.model.wire import MAX_REQUEST_BYTES, MAX_USER_REQUEST_BYTES, PROTOCOL, USERS_SOCKET_NAME, Json, encode
from qosagent.peer import peer_of

REQUEST_TIMEOUT_S, USER_TIMEOUT_S = 30.0, 2.0
TURN_AWAY_S = 0.002  # after each refused connection, so that a flood of them cannot keep a thread busy
USER_FAILURES_LOGGED_EVERY_S = 60.0
_READS = ("status", "about", "spec", "report")

log = logging.getLogger(__name__)


class Caller(NamedTuple):
    """As the kernel saw it when it connected."""

    pid: int
    uid: int
    gid: int
    is_administrator: bool


Answer = Callable[[Json, Caller], Json]


def group_id(group: str) -> int:
    try:
        return int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise BadInput(f"socket_group: there is no group {group}. Create it, or name another.") from None


def _caller(connection: socket.socket, is_administrator: bool) -> Caller:
    return Caller(*peer_of(connection), is_administrator)


def _request(line: bytes, most: str) -> Json:
    try:
        request: Json = json.loads(line)
        protocol = int(request.pop("protocol"))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
        raise BadInput(f"a request is one line of JSON, of {most} at most.") from None
    if protocol > PROTOCOL:
        raise Refused("this qosctl is newer than the running agent. Restart the agent.")
    return request


def _refusal(error: Refused) -> Json:
    return {"error": str(error), "exit_code": error.exit_code} | ({"busy": True} if isinstance(error, Busy) else {})


class _Listener(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, path: str, gid: int, mode: int, answer: Answer) -> None:
        self._answer = answer
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        super().__init__(path, socketserver.BaseRequestHandler, bind_and_activate=False)
        self.server_bind()
        os.chown(path, -1, gid)
        os.chmod(path, mode)
        self.server_activate()  # only now can anyone connect


class _UsersServer(_Listener):
    def __init__(self, path: str, answer: Answer) -> None:
        super().__init__(path, -1, 0o666, answer)
        self._gate = Gate()
        self._logged_at = -math.inf

    def process_request(self, request: Any, client_address: Any) -> None:
        uid = _caller(request, False).uid
        try:
            self._gate.enter(uid)
        except Busy as error:
            with contextlib.suppress(OSError):
                request.send(encode(_refusal(error)), socket.MSG_DONTWAIT)
            self.shutdown_request(request)
            time.sleep(TURN_AWAY_S)
            return
        try:
            super().process_request(request, client_address)
        except RuntimeError:  # there is no thread to be had
            self._gate.leave(uid, 0.0)
            self.shutdown_request(request)

    def finish_request(self, request: Any, client_address: Any) -> None:
        caller = _caller(request, False)
        try:
            with contextlib.suppress(OSError):  # the client has gone, or is too slow
                reply = self._reply(self._line(request), caller)
                request.settimeout(USER_TIMEOUT_S)
                request.sendall(encode(reply))
        finally:
            self._gate.leave(caller.uid, time.thread_time())

    def _line(self, connection: socket.socket) -> bytes:
        """The time-out is for the whole line, however it trickles in."""
        line, deadline = b"", time.monotonic() + USER_TIMEOUT_S
        while (room := MAX_USER_REQUEST_BYTES - len(line)) and (left_s := deadline - time.monotonic()) > 0:
            connection.settimeout(left_s)
            line += (chunk := connection.recv(room))
            if not chunk or b"\n" in chunk:
                break
        return line

    def _reply(self, line: bytes, caller: Caller) -> Json:
        try:
            request = _request(line, f"{MAX_USER_REQUEST_BYTES >> 10} KiB")
            if request.get("op") not in _READS:
                self._gate.count_change(caller.uid)
            return {"result": self._answer(request, caller)}
        except Refused as error:
            return _refusal(error)
        except Exception:
            if time.monotonic() > self._logged_at + USER_FAILURES_LOGGED_EVERY_S:
                self._logged_at = time.monotonic()
                log.exception("a request of user %d failed", caller.uid)
            return {"error": "the agent failed on this request. Ask an administrator to see its log.", "exit_code": 1}


class Server(_Listener):
    """The control socket at `path`, and the users' socket beside it."""

    def __init__(self, path: str, group: str | None, answer: Answer) -> None:
        super().__init__(path, group_id(group) if group else -1, 0o660 if group else 0o600, answer)
        self.users = _UsersServer(os.path.join(os.path.dirname(path), USERS_SOCKET_NAME), answer)

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(REQUEST_TIMEOUT_S)
        with contextlib.suppress(OSError), request.makefile("rb") as lines:  # the client has gone
            request.sendall(encode(self._reply(lines.readline(MAX_REQUEST_BYTES), _caller(request, True))))

    def _reply(self, line: bytes, caller: Caller) -> Json:
        try:
            return {"result": self._answer(_request(line, f"{MAX_REQUEST_BYTES >> 20} MiB"), caller)}
        except Refused as error:
            return _refusal(error)
        except Exception as error:
            log.exception("a request failed")
            return {"error": f"the agent failed on this request ({error!r}). See its log.", "exit_code": 1}
