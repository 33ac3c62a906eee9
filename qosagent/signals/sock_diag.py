"""Asks the kernel about this host's TCP sockets, as `ss` does. It needs no privilege, and sends them nothing.

The layouts are those of sock_diag(7) and linux/inet_diag.h.
"""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address

Address = IPv4Address | IPv6Address

ESTABLISHED, SYN_RECV, LISTEN = 1, 3, 10

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 4, 20
_REQUEST, _DUMP = 0x1, 0x300
_ERROR, _DONE = 2, 3
_SKV6ONLY, _CGROUP_ID = 11, 21
_HEADER = struct.Struct("=IHHII")
_MESSAGE = struct.Struct("=BB6x16s44xI")  # family, state, local address, inode
_ATTRIBUTE = struct.Struct("=HH")
_ANY_DEVICE_AND_COOKIE = bytes(4) + b"\xff" * 8


@dataclass(frozen=True, slots=True)
class Entry:
    state: int
    address: Address
    is_v6_only: bool
    inode: int  # 0 before it is accepted, and after it is closed
    cgroup_id: int | None  # on v2, since Linux 5.9


def plain(address: Address) -> Address:
    """::ffff:127.0.0.1 is 127.0.0.1."""
    return (address.ipv4_mapped if isinstance(address, IPv6Address) else None) or address


def family_of(address: Address) -> socket.AddressFamily:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


def _entry(message: bytes) -> Entry:
    family, state, packed, inode = _MESSAGE.unpack_from(message)
    attributes, at = {}, _MESSAGE.size
    while at < len(message):
        size, kind = _ATTRIBUTE.unpack_from(message, at)
        attributes[kind] = message[at + _ATTRIBUTE.size : at + size]
        at += (size + 3) & ~3
    address = IPv4Address(packed[:4]) if family == socket.AF_INET else plain(IPv6Address(packed))
    cgroup_id = struct.unpack("=Q", attributes[_CGROUP_ID])[0] if _CGROUP_ID in attributes else None
    return Entry(state, address, attributes.get(_SKV6ONLY) == b"\1", inode, cgroup_id)


def _ask(family: int, flags: int, states: int, ends: bytes) -> Iterator[Entry]:
    body = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, states) + ends + _ANY_DEVICE_AND_COOKIE
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(body), _SOCK_DIAG_BY_FAMILY, _REQUEST | flags, 0, 0) + body)
        while True:
            data, at = kernel.recv(1 << 16), 0
            while at < len(data):
                size, kind, *_ = _HEADER.unpack_from(data, at)
                message, at = data[at + _HEADER.size : at + size], at + ((size + 3) & ~3)
                if kind in (_ERROR, _DONE):
                    code = -struct.unpack_from("=i", message)[0]
                    if code and (flags or code != errno.ENOENT):  # a list cut short must not pass for the whole
                        raise OSError(code, os.strerror(code))
                    return
                yield _entry(message)
            if not flags:
                return


def listeners(address: Address, port: int) -> list[Entry]:
    """Every socket that might be given a connection to there."""

    def takes(entry: Entry) -> bool:
        if not entry.address.is_unspecified:
            return entry.address == address
        return entry.address.version == address.version or (entry.address.version == 6 and not entry.is_v6_only)

    ends = struct.pack("!H34x", port)
    families = socket.AF_INET, socket.AF_INET6
    return [entry for family in families for entry in _ask(family, _DUMP, 1 << LISTEN, ends) if takes(entry)]


def far_end(address: Address, port: int, near_address: Address, near_port: int) -> Entry | None:
    """Of a connection within this host."""
    ends = struct.pack("!HH16s16s", port, near_port, address.packed, near_address.packed)
    # Where there is no such connection, the kernel answers with the listener that would take one.
    return next((e for e in list(_ask(family_of(address), 0, 0xFFFFFFFF, ends)) if e.state != LISTEN), None)
