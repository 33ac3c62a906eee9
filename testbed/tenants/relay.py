"""relay.py PORT HOST DELAY_MS [FILE]: passes connections on to the same port of HOST, late by so much each way.

It adds all that it has passed to FILE.
"""

import contextlib
import queue
import socket
import sys
import threading
import time

port, host, delay_s = int(sys.argv[1]), sys.argv[2], float(sys.argv[3]) / 1000
record = open(sys.argv[4], "ab", buffering=0) if sys.argv[4:] else None  # noqa: SIM115


def take(source, line):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            line.put((time.monotonic() + delay_s, data))
    line.put(None)


def give(line, target):
    with contextlib.suppress(OSError):
        for due, data in iter(line.get, None):
            if (wait_s := due - time.monotonic()) > 0:
                time.sleep(wait_s)
            target.sendall(data)
            if record:
                record.write(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


listener = socket.create_server(("", port))
while True:
    ends = listener.accept()[0], socket.create_connection((host, port))
    for one, other in (ends, ends[::-1]):
        one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        line = queue.Queue(256)
        threading.Thread(target=take, args=(one, line), daemon=True).start()
        threading.Thread(target=give, args=(line, other), daemon=True).start()
