"""What qosctl and the agent say to each other: one line of JSON each way, on a Unix socket."""

import codecs
import json
import re
from enum import StrEnum
from typing import Any

PROTOCOL = 1
DEFAULT_CONFIG = "/etc/qosagent/agent.yaml"
DEFAULT_RUNTIME_DIR = "/run/qosagent"
SOCKET_NAME = "agent.sock"
USERS_SOCKET_NAME = "users.sock"  # beside it, for those who may not use it
MAX_REQUEST_BYTES = 8 << 20
MAX_USER_REQUEST_BYTES = 32 << 10
FRAME_PATTERN = r"\bframe=\s*(\d+)"  # in ffmpeg's progress

Json = dict[str, Any]


class State(StrEnum):
    MET = "met"
    AT_RISK = "at-risk"
    VIOLATED = "violated"
    NO_SIGNAL = "no-signal"
    NO_TARGET = "no-target"
    WAITING = "waiting"
    UNENFORCED = "unenforced"
    PAUSED = "paused"


FAILING = (State.VIOLATED, State.NO_SIGNAL, State.UNENFORCED)


def split_address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([A-Za-z0-9.-]*)):([0-9]{1,5})", text)
    if found is None or int(found[3]) > 65535:
        raise ValueError(f'"{text}" is not an address. Write HOST:PORT, such as 127.0.0.1:9466.')
    return found[1] or found[2] or "0.0.0.0", int(found[3])


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def encode(message: Json) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def is_utf16(data: bytes) -> bool:
    """By its byte-order mark. All other text is taken as UTF-8."""
    return data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
