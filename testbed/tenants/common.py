"""What the tenants share. They time themselves, so that no result comes from the agent."""

import argparse
import contextlib
import json
import os
import random
import socket
import time

_sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
_STATSD = os.environ.get("QOS_STATSD")


def arguments(**extra):
    parser = argparse.ArgumentParser()
    parser.add_argument("levels", type=lambda text: [float(level) for level in text.split(",")], help="one a phase")
    parser.add_argument("--phase", type=float, default=120, help="seconds")
    parser.add_argument("--start", type=float, default=time.monotonic(), help="on the monotonic clock")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", help="where to write the results, as JSON")
    for name, default in extra.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    return parser.parse_args()


def arrivals(options):
    """Poisson, and open-loop: a late answer does not put off the next request."""
    chance, at = random.Random(options.seed), 0.0
    while (phase := int(at / options.phase)) < len(options.levels):
        at += chance.expovariate(options.levels[phase])
        yield options.start + at


def sleep_until(moment):
    if (wait := moment - time.monotonic()) > 0:
        time.sleep(wait)


def burn(milliseconds):
    end = time.thread_time() + milliseconds / 1000
    while time.thread_time() < end:
        pass


def report(line):
    if _STATSD:
        with contextlib.suppress(OSError):
            _sender.sendto(line.encode(), _STATSD)


def save(options, results):
    if options.out:
        with open(options.out, "w") as file:
            json.dump(results, file)
