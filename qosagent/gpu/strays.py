"""Finds processes that use a GPU without the shim, since their limits would otherwise go unenforced in silence."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from qosagent.gpu.devices import Device
from qosagent.model.wire import DEFAULT_RUNTIME_DIR

NO_SHIM = "runs without the shim"
NOT_CONNECTED = "has the shim, but no QOS_GPU_SOCKET that reaches the agent"
NO_LAYER = "lacks the shim in OPENCL_LAYERS"
OTHER_VERSION = "has the shim of another version, and needs a restart"
NO_WORKLOAD = "is in no workload, or in a paused one"
NO_ROOM = "found every seat at its device taken"

_DRIVERS = re.compile(rb"/lib(?:OpenCL|cuda|GLX|EGL)[-.][^/\n]*so")
_SHIM = b"/libqosgpu"
_DEFAULT_SOCKET = f"{DEFAULT_RUNTIME_DIR}/public/gpu.sock".encode()


@dataclass(frozen=True, slots=True)
class Stray:
    pid: int
    why: str
    device: str | None = None
    workload: str | None = None
    command: str | None = None  # None for a process of another PID namespace


def command_of(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    return None


def _read(pid: int, name: str) -> bytes:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes()
    return b""


def _reaches(pid: int, its_path: bytes, socket_path: str) -> bool:
    """A container has the socket at the default path, wherever it is on the host. No other path is looked up."""
    if its_path not in (_DEFAULT_SOCKET, os.fsencode(socket_path)):
        return False
    try:
        return os.path.samefile(b"/proc/%d/root%b" % (pid, its_path), socket_path)
    except OSError:
        return False


def by_driver(devices: Iterable[Device], connected: Collection[int]) -> Iterator[Stray]:
    """One that has the shim and has launched nothing yet has had no reason to connect."""
    for device in devices:
        for use in device.processes:
            if use.pid not in connected and (not (has_shim := _SHIM in _read(use.pid, "maps")) or use.share):
                yield Stray(use.pid, NOT_CONNECTED if has_shim else NO_SHIM, device.id)


def by_libraries(pids: Iterable[int], socket_path: str) -> Iterator[Stray]:
    """Of processes that are not connected, for drivers that do not list theirs."""
    for pid in pids:
        if not _DRIVERS.search(maps := _read(pid, "maps")):
            continue
        variables = dict(pair.partition(b"=")[::2] for pair in _read(pid, "environ").split(b"\0"))
        if b"QOS_LOAN" in variables:  # a borrower needs no shim, and its server has the socket by a descriptor
            continue
        elif _SHIM not in maps:
            yield Stray(pid, NO_SHIM)
        elif b"PATH" not in variables:  # it has written its title over them
            continue
        elif not _reaches(pid, variables.get(b"QOS_GPU_SOCKET", _DEFAULT_SOCKET), socket_path):
            yield Stray(pid, NOT_CONNECTED)
        elif b"/libOpenCL" in maps and _SHIM not in variables.get(b"OPENCL_LAYERS", b""):
            yield Stray(pid, NO_LAYER)
