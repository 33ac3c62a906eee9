"""From reports and CPU readings, through the meter, to a state."""

import pytest

from qosagent.model.validation import validate
from qosagent.model.workload import Sla
from qosagent.signals.inbox import Inbox
from qosagent.signals.meter import Meter
from qosagent.signals.samples import Report
from qosagent.signals.verdict import judge

P99, RATE = {"latency": {"p99": "20ms"}}, {"rate": 30}


def phase(seconds, latencies_ms=(), rate=None, used=0.5, wanted=None, every=1, **fields):
    """Ticks of 0.1 s, with the same latencies in each."""
    for tick in range(1, round(seconds * 10) + 1):
        report = Report(**fields)
        for milliseconds in latencies_ms:
            report.sample(milliseconds / 1000)
        if rate is not None:
            report.count_work(rate * every / 10)
        has_news = report != Report() and tick % every == 0
        yield report if has_news else None, used, wanted or used


def verdict(sla, *phases):
    sla, now = validate(Sla, sla), 100.0
    meter = Meter(sla, Inbox())
    for ticks in phases:
        for report, used, wanted in ticks:
            now += 0.1
            if report:
                meter.inbox.put(report)
            meter.advance(now, 0.1, used, wanted, wanted - used)
    return ": ".join(judge(sla, meter.measured(now), "the source"))


CASES = {
    "within": (P99, [phase(5, [12] * 9)], "met: p99 12 ms is within 20 ms"),
    "close": (P99, [phase(5, [19] * 9)], "at-risk"),
    "over": (P99, [phase(5, [1] * 30 + [34])], "violated: p99 34 ms, target 20 ms"),
    "one in a thousand": (P99, [phase(5, [1] * 999 + [500])], "met"),
    "the window moves on": (P99, [phase(5, [90]), phase(11, [5])], "met"),
    "too few samples": (P99, [phase(1, [1]), phase(0.1, [50])], "at-risk: one request took over 20 ms, but 11 samples"),
    "few samples, all slow": (P99, [phase(0.5, [50])], "violated"),
    "never heard": (P99, [phase(5)], "no-signal: nothing has come from the source yet"),
    "no requests": (P99, [phase(2, [90]), phase(12, used=0)], "met: it has had no requests"),
    "signal stopped": (P99, [phase(2, [1]), phase(12)], "no-signal: it is busy"),
    "source failed": (P99, [phase(2, [1]), phase(1, problem="refused")], "no-signal: refused"),
    "between buckets": (P99, [phase(5, [24], edges=[0.01, 0.025])], "at-risk: p99 24 ms is a guess"),
    "a bucket below": (P99, [phase(5, [9], edges=[0.01, 0.025])], "met"),
    "a bucket above": (P99, [phase(5, [40], edges=[0.01, 0.025])], "violated"),
    "a summary": (P99, [phase(5, rate=10, quantiles={0.5: 0.001, 0.999: 0.03})], "violated: p99 30 ms"),
    "29.97 meets 30": (RATE, [phase(12, rate=29.97, wanted=1)], "met"),
    "29 does not": (RATE, [phase(12, rate=29, wanted=1)], "violated: rate 29/s, target 30/s"),
    "rare reports": (RATE, [phase(29.9, rate=30, wanted=1, every=30)], "met: rate 30/s"),
    "starting up": (RATE, [phase(5, used=1), phase(1, rate=5, used=1)], "met: it is starting up"),
    "short of input": (RATE, [phase(12, rate=10, used=0.1)], "met: rate 10/s is below 30/s because"),
    "after a rest": (
        RATE,
        [phase(9, rate=30, wanted=1), phase(6, used=0), phase(9, rate=30, wanted=1)],
        "met: rate 30",
    ),
    "starved": (RATE, [phase(9, rate=30, wanted=1), phase(12, used=0, wanted=1)], "violated"),
    "requests count as work": (RATE, [phase(5, [1] * 4, wanted=1)], "met: rate 40/s"),
    "stalled": ({"stall": "5%"}, [phase(3, used=0.2, wanted=0.4)], "violated: stall 20.0%, target 5%"),
    "the worst target decides": (P99 | RATE, [phase(5, [1], wanted=1)], "violated: rate 10/s"),
}


@pytest.mark.parametrize("case", CASES)
def test_state(case):
    sla, phases, expected = CASES[case]
    assert verdict(sla, *phases).startswith(expected)
