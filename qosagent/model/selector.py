"""Prometheus instant-vector selectors, such as `request_seconds{route="/",code=~"2.."}`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

_SELECTOR = re.compile(r"\s*([a-zA-Z_:][a-zA-Z0-9_:]*)\s*(?:\{(.*)\})?\s*", re.DOTALL)
_MATCHER = re.compile(r"""\s*([a-zA-Z_]\w*)\s*(=~|!~|!=|=)\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)')\s*(?:,|$)""")


@dataclass(frozen=True)
class Selector:
    metric: str
    matchers: tuple[tuple[str, re.Pattern[str], bool], ...]  # label, value, whether it has to match

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(bool(value.fullmatch(labels.get(label, ""))) == wanted for label, value, wanted in self.matchers)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}. Write it in Python's syntax.") from None


def parse_selector(text: str) -> Selector:
    wrong = ValueError(f'{text!r} is not a metric selector. Write it like request_seconds{{route="/"}}.')
    whole = _SELECTOR.fullmatch(text)
    if whole is None:
        raise wrong
    matchers = []
    rest = (whole[2] or "").strip()
    while rest:
        found = _MATCHER.match(rest)
        if found is None:
            raise wrong
        label, operator = found[1], found[2]
        value = re.sub(r"""\\([\\"'n])""", lambda m: m[1].replace("n", "\n"), found[3] or found[4] or "")
        matchers.append((label, compile_pattern(value if "~" in operator else re.escape(value)), "!" not in operator))
        rest = rest[found.end() :]
    return Selector(whole[1], tuple(matchers))
