"""Asks the agent, over its control socket."""

import json
import socket

from qosagent.model.errors import BadInput, Refused
from qosagent.model.wire import MAX_REQUEST_BYTES, PROTOCOL, Json, encode

TIMEOUT_S = 180.0


class Client:
    def __init__(self, path: str) -> None:
        self.path = path

    def ask(self, op: str, **arguments: object) -> Json:
        request = encode({"protocol": PROTOCOL, "op": op, **arguments})
        if len(request) > MAX_REQUEST_BYTES:
            raise BadInput(f"the request is larger than {MAX_REQUEST_BYTES >> 20} MiB. Split it.")
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(10.0 if op in ("status", "about") else TIMEOUT_S)
                connection.connect(self.path)
                connection.sendall(request)
                line = connection.makefile("rb").readline()
        except (FileNotFoundError, ConnectionRefusedError):
            raise Refused(
                f"no agent is listening on {self.path}. "
                "Start it (systemctl start qosagent, or qosagent run), or give its socket in --socket or QOS_SOCKET."
            ) from None
        except PermissionError:
            raise Refused(f"you may not use {self.path}. Use sudo, or join the agent's socket_group.") from None
        except OSError as error:
            raise Refused(f"the agent on {self.path} did not answer ({error}). See its log.") from None
        if not line.endswith(b"\n"):
            raise Refused("the agent ended before it answered. Start it, and see qosctl status for what it has kept.")
        reply = json.loads(line)
        if "error" in reply:
            raise (BadInput if reply["exit_code"] == BadInput.exit_code else Refused)(reply["error"])
        result: Json = reply["result"]
        return result
