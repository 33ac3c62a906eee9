"""Makes frames as fast as it can; the levels are milliseconds of CPU for each. Saves when each was done."""

import time

from common import arguments, burn, report, save, sleep_until

options = arguments()
sleep_until(options.start)
results = []
while (phase := int((time.monotonic() - options.start) / options.phase)) < len(options.levels):
    burn(options.levels[phase])
    results.append(time.monotonic() - options.start)
    report("work:1|c")
save(options, results)
