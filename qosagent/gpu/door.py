"""The socket on which shims ask for a seat. Anyone may connect; the kernel says which process it is.

A request is one packet of lines: the shim's version, then `join`, the API, the device's id and its model; or then
`cards`, and the tokens of those that its container was given.
"""

import contextlib
import os
import selectors
import socket
import struct
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from qosagent.gpu.region import VERSION
from qosagent.peer import peer_of

MOST_CLIENTS, MOST_FOR_A_USER = 8192, 2048
MOST_REQUEST_BYTES = 1024


@dataclass(eq=False, slots=True)
class Client:
    connection: socket.socket
    pid: int
    uid: int
    has_spoken: bool = False
    is_known: bool = True  # whether its shim is of this version
    device: str | None = None  # None if it asks for its cards
    model: str = ""
    given: tuple[str, ...] = ()
    came_at: float = field(default_factory=time.monotonic)

    def send(self, packet: bytes, fd: int | None = None) -> None:
        with contextlib.suppress(OSError):  # it has gone, which the next look at its socket shows
            socket.send_fds(self.connection, [packet], [] if fd is None else [fd])

    def send_seat(self, seat: int = 0, fd: int | None = None) -> None:
        """Without a region it runs free, and goes on listening."""
        self.send(struct.pack("I", seat), fd)


def _read(client: Client, packet: bytes) -> bool:
    version, *words = "".join(chr(b) if 32 <= b < 127 or b == 10 else "?" for b in packet).split("\n")
    client.has_spoken, client.is_known = True, version == str(VERSION)
    if client.is_known and len(words) == 4 and words[0] == "join" and words[2]:
        client.device, client.model = words[2:]
    if asks_for_cards := words[:1] == ["cards"]:
        client.given = tuple(words[1:])
    return bool(client.device) or asks_for_cards or (version.isdecimal() and not client.is_known)


class Door:
    def __init__(self, path: str) -> None:
        self.clients: set[Client] = set()
        self._by_user: Counter[int] = Counter()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        self._listener.bind(path)
        os.chmod(path, 0o666)
        self._listener.listen(1024)
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._selector = selectors.DefaultSelector()
        for source in (self._listener, self._bell):
            self._selector.register(source, selectors.EVENT_READ)

    def ring(self) -> None:
        """Ends a wait, from any thread."""
        os.eventfd_write(self._bell, 1)

    def hang_up(self, client: Client) -> None:
        if client in self.clients:
            self.clients.remove(client)
            self._by_user -= Counter([client.uid])
            self._selector.unregister(client.connection)
            client.connection.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._listener.accept()
            pid, uid, _ = peer_of(connection)
            if len(self.clients) >= MOST_CLIENTS or (uid and self._by_user[uid] >= MOST_FOR_A_USER):
                connection.close()
                return
            connection.setblocking(False)
            self.clients.add(client := Client(connection, pid, uid))
            self._by_user[uid] += 1
            self._selector.register(connection, selectors.EVENT_READ, client)

    def wait(self) -> Iterator[Client | None]:
        """Each client that has made its request or has gone, and None for a ring."""
        for key, _ in self._selector.select():
            if key.fileobj is self._listener:
                self._accept()
            elif key.data is None:
                os.eventfd_read(self._bell)
                yield None
            elif (client := key.data) in self.clients:
                packet = b""
                with contextlib.suppress(OSError):
                    packet = client.connection.recv(MOST_REQUEST_BYTES)
                if client.has_spoken or not _read(client, packet):
                    self.hang_up(client)
                yield client
