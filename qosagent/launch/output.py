"""The latest of a program's output, in two files at most. Each is named for the offset of its first byte."""

import contextlib
import os

SEGMENT_BYTES = 1 << 20
_PREFIX = "output."


def _starts(folder: str) -> list[int]:
    try:
        return sorted(int(name.removeprefix(_PREFIX)) for name in os.listdir(folder) if name.startswith(_PREFIX))
    except OSError:
        return []


def end(folder: str) -> int:
    """The offset after the last byte that is stored."""
    for start in reversed(_starts(folder)):
        with contextlib.suppress(OSError):
            if size := os.stat(f"{folder}/{_PREFIX}{start}").st_size:
                return start + size
    return 0


def read(folder: str, offset: int, most_bytes: int) -> tuple[int, bytes]:
    """The first stored bytes from `offset` on, with their own offset."""
    for start in _starts(folder):
        with contextlib.suppress(OSError), open(f"{folder}/{_PREFIX}{start}", "rb") as file:
            if data := os.pread(file.fileno(), most_bytes, max(0, offset - start)):
                return max(offset, start), data
    return offset, b""


def discard(folder: str, keep: int = 0) -> None:
    for start in _starts(folder)[: -keep or None]:
        os.unlink(f"{folder}/{_PREFIX}{start}")


class Writer:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._descriptor = -1
        self._start = self._offset = end(folder)

    def write(self, data: bytes) -> None:
        """What a full disk does not take is counted and dropped, so that the program never waits for it."""
        try:
            if self._descriptor < 0 or self._offset - self._start >= SEGMENT_BYTES:
                self._close()
                discard(self._folder, keep=1)
                self._start, flags = self._offset, os.O_WRONLY | os.O_CREAT
                self._descriptor = os.open(f"{self._folder}/{_PREFIX}{self._start}", flags, 0o600)
            if os.write(self._descriptor, data) < len(data):
                self._close()
        except OSError:
            self._close()
        self._offset += len(data)

    def _close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = -1
