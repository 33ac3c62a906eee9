"""The control socket. Whoever can connect to it is as good as root."""

import contextlib
import grp
import json
import logging
import os
import socket
import socketserver
import struct
from collections.abc import Callable

from qosagent.model.errors import BadInput, Refused
from qosagent.model.wire import MAX_REQUEST_BYTES, PROTOCOL, Json, encode

REQUEST_TIMEOUT_S = 30.0

log = logging.getLogger(__name__)


def group_id(group: str) -> int:
    try:
        return int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise BadInput(f"socket_group: there is no group {group}. Create it, or name another.") from None


class _Handler(socketserver.StreamRequestHandler):
    timeout = REQUEST_TIMEOUT_S
    server: "Server"

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # the client has gone
            self.wfile.write(encode(self._answer(self.rfile.readline(MAX_REQUEST_BYTES))))

    def _answer(self, line: bytes) -> Json:
        try:
            try:
                request = json.loads(line)
                protocol = int(request.pop("protocol"))
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                raise BadInput(f"a request is one line of JSON, of {MAX_REQUEST_BYTES >> 20} MiB at most.") from None
            if protocol > PROTOCOL:
                raise Refused("this qosctl is newer than the running agent. Restart the agent.")
            pid = struct.unpack("iII", self.connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
            return {"result": self.server.answer(request, pid)}
        except Refused as error:
            return {"error": str(error), "exit_code": error.exit_code}
        except Exception as error:
            log.exception("a request failed")
            return {"error": f"the agent failed on this request ({error!r}). See its log.", "exit_code": 1}


class Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, path: str, group: str | None, answer: Callable[[Json, int], Json]) -> None:
        self.answer = answer
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        super().__init__(path, _Handler, bind_and_activate=False)
        self.server_bind()
        os.chown(path, -1, group_id(group) if group else -1)
        os.chmod(path, 0o660 if group else 0o600)
        self.server_activate()  # only now can anyone connect
