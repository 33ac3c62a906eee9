import pytest
from hypothesis import given
from hypothesis import strategies as st

from qosagent.model import quantities as q

PARSERS = [
    q.parse_cores,
    q.parse_seconds,
    q.parse_bits_per_s,
    q.parse_bytes,
    q.parse_share,
    q.parse_rate,
    q.parse_cpu_list,
]


@pytest.mark.parametrize(
    ("parse", "expected", "spellings"),
    [
        (q.parse_cores, 0.5, [0.5, "0.5", ".5", "500m", "500 M", "50%", " 50 % ", "0.5 cores"]),
        (q.parse_seconds, 0.02, ["20ms", "0.02s", "20 MS", "20000us", "2e-2 s", "20\u00a0ms"]),
        (q.parse_seconds, 0.0005, ["500us", "500µs", "500μs", "500 US"]),
        (q.parse_seconds, 120, ["2min", "2 Min", "120s"]),
        (q.parse_bits_per_s, 10**8, ["100mbit", "100Mbit/s", "100Mbps", "100 MBIT", "0.1gbit", "100Mb/s"]),
        (q.parse_bits_per_s, 10**8, ["12.5MB/s", "12.5 MB / s", "12.5MB/S", "12.5MBps", "12500kB/s"]),
        (q.parse_bits_per_s, 8 * 2**20, ["1MiB/s", "8mibit"]),
        (q.parse_bytes, 4 * 2**30, ["4Gi", "4GiB", "4 gib", "4096Mi", 4294967296]),
        (q.parse_bytes, 4 * 10**9, ["4GB", "4 gb"]),
        (q.parse_share, 0.3, ["30%", 0.3, "30 %"]),
        (q.parse_rate, 29.97, [29.97, "29.97fps", "29.97/s"]),
        (q.parse_cpu_list, {0, 1, 2, 8}, ["0-2,8", "0 - 2, 8", "0-2 8", ["0-2", 8]]),
    ],
)
def test_spellings_of_one_value_agree(parse, expected, spellings):
    assert [parse(spelling) for spelling in spellings] == [expected] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "text", "readings"),
    [
        (q.parse_seconds, 20, ["20ms", "20s"]),
        (q.parse_seconds, "20m", ["20ms", "20min"]),
        (q.parse_bits_per_s, 100, ["100mbit", "100MB/s"]),
        (q.parse_bits_per_s, "100mbps", ["100mbit", "100MB/s"]),
        (q.parse_bits_per_s, "100MBPS", ["100mbit", "100MB/s"]),
        (q.parse_bits_per_s, "100mb/s", ["100mbit", "100MB/s"]),
        (q.parse_bytes, "512m", ["512Mi", "512MB"]),
        (q.parse_bytes, "4G", ["4Gi", "4GB"]),
        (q.parse_share, 30, ["30%", "0.3"]),
        (q.parse_cores, "1,500", ["decimals", "thousands"]),
    ],
)
def test_an_ambiguous_value_is_refused_with_its_readings(parse, text, readings):
    with pytest.raises(ValueError) as refusal:
        parse(text)
    assert all(reading in str(refusal.value) for reading in readings)


@pytest.mark.parametrize("parse", PARSERS)
@pytest.mark.parametrize("text", ["", "nan", "inf", "-1", "-1ms", "1e999", "1e999s", True, None, "9" * 5000, "1 2 x"])
def test_nonsense_is_refused(parse, text):
    with pytest.raises(ValueError, match="Write"):
        parse(text)


@given(st.sampled_from(PARSERS), st.text("0123456789.e-+ ,%/mMkKgGiIbBpPsStµ", max_size=12))
def test_any_text_gives_a_value_or_a_remedy(parse, text):
    try:
        value = parse(text)
    except ValueError as refusal:
        assert "Write" in str(refusal)
    else:
        assert isinstance(value, frozenset) or 0 <= value < 2**63


@given(st.integers(8, 2**62), st.sampled_from([1, 1000, 1024, 10**6, 2**30]))
def test_whole_quantities_read_back_from_their_canonical_spelling(count, round_to):
    count = max(count // round_to % 10**8, 8) * round_to
    assert q.parse_bits_per_s(q.format_bits_per_s(count)) == count
    assert q.parse_bytes(q.format_bytes(count)) == count
    assert q.parse_bytes_per_s(q.format_bytes_per_s(count)) == count


@given(st.integers(1, 10**6), st.sampled_from(["ns", "us", "ms", "s"]), st.frozensets(st.integers(0, 40), min_size=1))
def test_other_quantities_read_back_from_their_canonical_spelling(count, unit, cpus):
    seconds, share = q.parse_seconds(f"{count}{unit}"), q.parse_share(f"{count / 10**4:f}%")
    assert q.parse_seconds(q.format_seconds(seconds)) == seconds
    assert q.parse_share(q.format_share(share)) == share
    assert q.parse_cpu_list(q.format_cpu_list(cpus)) == cpus
