import pytest

from qosagent.ctl import flags
from qosagent.model.errors import BadInput

OLD = {
    "name": "api",
    "attach": {"unit": "api.service"},
    "sla": {"latency": {"p99": "20ms"}},
    "signal": {"probe": {"url": "redis://h", "interval": "1s"}},
    "cpu": {"min": 1, "max": 2},
}


@pytest.mark.parametrize(
    ("values", "unset", "difference"),
    [
        ({"p50": ["5ms"]}, [], {"sla": {"latency": {"p99": "20ms", "p50": "5ms"}}}),
        ({"pid": ["7"]}, [], {"attach": {"pid": "7"}}),
        ({"probe": ["tcp://h:1"]}, [], {"signal": {"probe": {"url": "tcp://h:1", "interval": "1s"}}}),
        ({"prometheus": ["u"], "metric": ["m"]}, [], {"signal": {"prometheus": {"url": "u", "latency": "m"}}}),
        (
            {"prometheus": ["u"], "metric": ["m"], "rate": ["3"]},
            ["sla"],
            {"signal": {"prometheus": {"url": "u", "work": "m"}}, "sla": {"rate": "3"}},
        ),
        ({"observe": False}, [], {"mode": "enforce"}),
        ({}, ["cpu.max"], {"cpu": {"min": 1}}),
        ({}, ["cpu-max", "p99", "probe", "net.max"], {"cpu": {"min": 1}, "sla": {"latency": {}}, "signal": {}}),
    ],
)
def test_flags_change_only_what_is_given(values, unset, difference):
    assert flags.changed(OLD, flags.given(values), unset) == OLD | difference


@pytest.mark.parametrize("field", ["cpu.mx", "name", "cpu.max.more", ""])
def test_unsetting_what_is_no_field_is_refused(field):
    with pytest.raises(BadInput, match="there is no field"):
        flags.changed(OLD, {}, [field])
