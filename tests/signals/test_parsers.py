import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Counter, Histogram, Summary, generate_latest
from pytest import approx

from qosagent.model.wire import FRAME_PATTERN
from qosagent.signals import statsd
from qosagent.signals.log import LogReader
from qosagent.signals.prometheus import Scraper
from qosagent.signals.samples import Unreadable, quantile


def parse(datagram):
    return statsd.parse(datagram, b"latency", b"work")


@given(st.lists(st.integers(1, 10**7), min_size=1), st.sampled_from([0.5, 0.9, 0.99, 0.999]))
def test_quantiles_are_within_one_percent_by_either_path_of_the_parser(micros, fraction):
    plain, _, _ = parse(b"\n".join(b"latency:%.3f|ms" % (us / 1000) for us in micros))
    packed, _, _ = parse(b"latency:%s|d|@1" % b":".join(b"%.3f" % (us / 1000) for us in micros))
    exact = sorted(micros)[math.ceil(round(len(micros) * fraction, 6)) - 1] / 1e6
    assert [quantile(report.counts, fraction) for report in (plain, packed)] == approx([exact] * 2, rel=0.01)


def test_statsd_takes_tags_and_rates_and_passes_over_the_rest():
    lines = [
        b"latency:5|ms|#a:b",
        b"work:2|c|@0.5|#a:b\r",
        b"latency:0|h|#a|@0.25",
        b"other:1|c",
        b"work:1|g",
        b"_e{1,1}:a|b",
    ]
    report, _, ignored = parse(b"\n".join([*lines, b"latency:nan|ms", b"latency:-1|ms", b"work:inf|c", b"work:1|c|@0"]))
    assert (sum(report.counts.values()), report.work, ignored) == (5, 4, 4)


@given(
    st.lists(
        st.sampled_from(
            [b"latency", b"work", b":", b"|", b"ms", b"c", b"@", b"1e308", b"nan", b"0", b"\n", b"\xff", b"."]
        )
    )
)
def test_junk_never_gives_a_value_that_is_not_finite(pieces):
    report, _, _ = parse(b"".join(pieces))
    assert all(math.isfinite(count) and count > 0 for count in report.counts.values())
    assert report.work is None or 0 <= report.work < math.inf


class Service:
    """Pages as the real client library writes them."""

    def __init__(self):
        self.registry = CollectorRegistry()
        self.seconds = Histogram("request_seconds", "", ["route"], buckets=[0.01, 0.02, 0.1], registry=self.registry)
        self.requests = Counter("requests", "", ["route"], registry=self.registry)
        self.summary = Summary("plain_seconds", "", registry=self.registry)

    def serve(self, route, seconds, times):
        for _ in range(times):
            self.seconds.labels(route).observe(seconds)
            self.requests.labels(route).inc()
            self.summary.observe(seconds)
        return generate_latest(self.registry).decode()


@pytest.mark.parametrize("labels", ['{route="/a\\"b"}', '{route!="/slow"}', "{route=~'/a.*'}", '{route!~"/s.+",}'])
def test_a_histogram_gives_what_is_new_in_the_selected_series(labels):
    service, scraper = Service(), Scraper("http://unused", f"request_seconds{labels}", f"requests_total{labels}")
    assert not scraper.digest(service.serve('/a"b', 5, 1000)).counts
    service.serve("/slow", 5, 50)
    report = scraper.digest(service.serve('/a"b', 0.015, 40))
    assert (sum(report.counts.values()), report.work, report.edges) == (approx(40), 40, [0.01, 0.02, 0.1])
    assert 0.01 < quantile(report.counts, 0.99) <= 0.02


def test_a_restarted_service_counts_from_zero():
    scraper = Scraper("http://unused", "request_seconds", "requests")
    scraper.digest(Service().serve("/", 0.001, 100))
    report = scraper.digest(Service().serve("/", 0.05, 7))
    assert (sum(report.counts.values()), report.work) == (approx(7), 7)
    assert quantile(report.counts, 0.5) > 0.02


def test_a_summary_gives_its_worst_quantile_and_ignores_nan():
    page = 'rpc_ms{{quantile="0.99",s="a"}} 12\nrpc_ms{{quantile="0.99",s="b"}} 7\nrpc_ms{{quantile="0.5"}} NaN\n'
    page += "rpc_ms_count {}\n"
    scraper = Scraper("http://unused", "rpc_ms", None)
    scraper.digest(page.format(5))
    report = scraper.digest(page.format(9).replace("\n", "\r\n"))
    assert (report.quantiles, report.work) == ({0.99: 0.012}, 4)


@pytest.mark.parametrize(("metric", "said"), [("plain_seconds", "has no quantiles"), ("nothing", "check the selector")])
def test_a_metric_that_cannot_give_a_latency_says_so(metric, said):
    service, scraper = Service(), Scraper("http://unused", metric, None)
    with pytest.raises(Unreadable, match=said):
        for _ in range(2):
            scraper.digest(service.serve("/", 0.01, 1))


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "job.log"
    path.write_text("step 1 took 999ms\n")

    def follow(pattern, for_latency=False):
        reader = LogReader(lambda: str(path), pattern, for_latency)
        reader.read()

        def write(text):
            with path.open("a", newline="") as file:
                file.write(text)
            return reader.read()

        return write

    follow.path = path
    return follow


def test_a_log_counter_is_followed_through_part_lines_restarts_truncation_and_rotation(log):
    write = log(r"step ([\d,]+)")
    assert write("step 990\nstep 1,000\nstep 10").work == 10
    assert write("05\r\n").work == 5
    log.path.write_text("")
    assert write("step 2\n").work == 2
    with log.path.open("a") as old:
        log.path.rename(log.path.with_suffix(".1"))
        old.write("step 3\n")
    assert write("step 7\n").work == 5


def test_ffmpegs_padded_updates_end_in_carriage_returns(log):
    assert log(FRAME_PATTERN)("frame=    5 fps=0.0 q=28.0\rframe=   17 fps= 16\r").work == 12


def test_without_a_group_each_match_is_a_unit(log):
    assert log("done")("done\nbusy\ndone\n").work == 2


@pytest.mark.parametrize("pattern", [r"took ([\d.]+)", r"took (\S+ ms)", r"took (?P<latency_ms>[\d.]+)"])
def test_a_logged_latency_takes_its_unit_from_the_line_or_the_groups_name(log, pattern):
    assert quantile(log(pattern, True)("took 12.5 ms\n").counts, 0.5) == approx(0.0125, rel=0.01)


def test_a_logged_latency_without_a_unit_is_not_guessed(log):
    report = log(r"took (\d+)", True)("took 12\n")
    assert not report.counts
    assert "latency_ms" in report.problem
