"""`witness.py FOLDER NAME KIND SECONDS COST_MS` logs each second as it goes, to a file for each copy of itself.

A `rate` makes frames as fast as it can, a `latency` serves 50 requests a second, and a `job` only waits.
"""

import json
import os
import random
import sys
import time

from common import burn, report, sleep_until

folder, name, kind, seconds, cost_ms = *sys.argv[1:4], *map(float, sys.argv[4:])
started = arrival = time.monotonic()
chance = random.Random(name)

with open(f"{folder}/{name}.{os.getpid()}.{int(started)}.log", "w", buffering=1) as log:
    print(json.dumps({"name": name, "pid": os.getpid(), "at": started, "statsd": os.environ["QOS_STATSD"]}), file=log)
    second, latencies = int(started), []
    while time.monotonic() < started + seconds:
        arrival = arrival + chance.expovariate(50) if kind == "latency" else time.monotonic()
        sleep_until(arrival + 0.2 * (kind == "job"))
        burn(cost_ms)
        if int(now := time.monotonic()) > second:
            print(json.dumps([second, len(latencies), max(latencies, default=0)]), file=log)
            second, latencies = int(now), []
        latencies.append(now - arrival)
        report(f"latency:{latencies[-1] * 1000:.3f}|ms" if kind == "latency" else "work:1|c")
