"""Sends batches of StatsD samples without ever blocking; the levels are samples a second. Saves how many it made."""

import contextlib
import os
import random
import socket

from common import arguments, save, sleep_until

options = arguments(batch=25)
sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
chance = random.Random(options.seed)
batches = int(options.levels[0] * options.phase / options.batch)
for number in range(batches):
    sleep_until(options.start + number * options.batch / options.levels[0])
    lines = (f"latency:{chance.lognormvariate(1, 0.5):.3f}|ms" for _ in range(options.batch))
    with contextlib.suppress(BlockingIOError):
        sender.sendto("\n".join(lines).encode(), os.environ["QOS_STATSD"])
save(options, batches * options.batch)
