"""The folder through which the agent and the supervisor of one generation of a workload talk.

A supervisor outlives the agent that started it, so both pass over fields that they do not know.
"""

import fcntl
import json
import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

FORMAT = 1
FIRST_OPENED = 100  # above all that a supervisor holds
NEW, RUNNING, RESTING, STOPPED, ENDED = "new", "running", "resting", "stopped", "ended"
_STATUS_BYTES = 4096
_MESSAGE_CHARACTERS = 300  # JSON spends up to 12 bytes on each
_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid


class Engine(TypedDict):
    kind: str  # docker or podman
    client: str
    flags: list[str]  # for its `run`


class Container(TypedDict):
    name: str
    image: str
    arguments: list[str]
    may_pull: bool
    engines: list[Engine]  # in the order to try them
    client_environment: dict[str, str]


class Orders(NamedTuple):
    """Written by the agent."""

    assignment: dict[str, Any]  # as the master last sent it; the supervisor does not look inside
    command: list[str]
    environment: dict[str, str]
    shim: dict[str, str]
    statsd: str
    ffmpeg: bool
    restart: str
    uid: int
    gid: int
    groups: list[int]
    workdir: str
    cpus: list[int]
    memory_bytes: int | None
    notice_s: float
    site: str  # the work's scope or slice, or the path of its cgroup
    service: str | None  # the supervisor's own unit, where there is systemd
    cgroups: list[str]  # the work's folder in each hierarchy
    container: Container | None = None  # for Docker or Podman, in place of `command`
    image: str | None = None  # the file or folder that `command` has Apptainer run
    opened: Sequence[str] = ()  # paths that root opens for it, as the descriptors from FIRST_OPENED up


class Status(NamedTuple):
    """Written by the supervisor, and by the agent while there is none."""

    state: str = NEW  # STOPPED was ended from outside, as at a shutdown; ENDED is final
    boot: str = ""
    exit_code: int | None = None
    restarts: int = 0
    message: str = ""
    is_clean: bool = False  # its cgroups and its working folder are gone


def _known(fields: tuple[str, ...], text: bytes) -> dict[str, Any]:
    return {name: value for name, value in json.loads(text).items() if name in fields}


def encode_orders(orders: Orders) -> str:
    return json.dumps({"format": FORMAT} | orders._asdict())


def read_orders(folder: str) -> Orders | None:
    try:
        with open(f"{folder}/orders.json", "rb") as file:
            return Orders(**_known(Orders._fields, file.read()))
    except (OSError, ValueError, TypeError, AttributeError):
        return None


def encode_status(status: Status) -> str:
    """Of a fixed size, so that it can be overwritten in place on a full disk."""
    short = status._replace(message=status.message[:_MESSAGE_CHARACTERS])
    return json.dumps({"format": FORMAT} | short._asdict()).ljust(_STATUS_BYTES)


class StatusFile:
    """The supervisor holds a POSIX lock on it for life, which tells the agent that it lives, and its pid."""

    def __init__(self, folder: str) -> None:
        self._descriptor = os.open(f"{folder}/status.json", os.O_RDWR)

    def lock(self) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)

    def holder(self) -> int | None:
        kind, *_, pid = _FLOCK.unpack(
            fcntl.fcntl(self._descriptor, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        )
        return None if kind == fcntl.F_UNLCK else int(pid)

    def read(self) -> Status | None:
        """None if it is damaged, or is being written."""
        try:
            return Status(**_known(Status._fields, os.pread(self._descriptor, _STATUS_BYTES, 0)))
        except (ValueError, AttributeError):
            return None

    def write(self, status: Status) -> None:
        os.pwrite(self._descriptor, encode_status(status).encode(), 0)
        if status.state == ENDED and not status.is_clean:  # or a power cut would have it run again
            os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)
