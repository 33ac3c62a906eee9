"""Serves requests one at a time; the levels are requests a second. Saves [arrival, latency] for each."""

import time

from common import arguments, arrivals, burn, report, save, sleep_until

options = arguments(cost=2.0, wait=0.0)  # milliseconds of CPU, and of waiting for something else
results = []
for arrival in arrivals(options):
    sleep_until(arrival)
    burn(options.cost)
    if options.wait:
        time.sleep(options.wait / 1000)
    latency = time.monotonic() - arrival
    results.append((arrival - options.start, latency))
    report(f"latency:{latency * 1000:.3f}|ms")
save(options, results)
