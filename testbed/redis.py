"""An unmodified Redis on a free loopback port."""

import socket

from testbed.waiting import until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start_redis(group, *options):
    port = free_port()
    group.start(["redis-server", "--port", str(port), "--bind", "127.0.0.1", "--save", "", *options])
    until(lambda: listening(port), "Redis")
    return port
