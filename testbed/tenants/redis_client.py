"""Has Redis sort a list; the levels are requests a second. Saves [arrival, latency] for each."""

import socket
import time

from common import arguments, arrivals, save, sleep_until

options = arguments(port=6379, items=10_000)
connection = socket.create_connection(("127.0.0.1", options.port))
connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
replies = connection.makefile("rb")


def ask(command):
    connection.sendall(command.encode() + b"\r\n")
    reply = replies.readline()
    assert reply.startswith(b":"), reply


for first in range(0, options.items, 1000):
    ask("RPUSH numbers " + " ".join(str(n * 7919 % 10_007) for n in range(first, first + 1000)))
results = []
for arrival in arrivals(options):
    sleep_until(arrival)
    ask("SORT numbers STORE sorted")
    results.append((arrival - options.start, time.monotonic() - arrival))
save(options, results)
