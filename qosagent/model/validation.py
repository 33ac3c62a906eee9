"""Checks plain values against a section, and words what is wrong: the place, the field, the remedy."""

import difflib
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from qosagent.model.document import Node, parse_documents
from qosagent.model.errors import BadInput
from qosagent.model.fields import FieldError, Section
from qosagent.model.workload import Workload

MAX_WORKLOADS = 5000
_MAX_SHOWN = 10
_EXPECTED = {
    "missing": "it is missing. Add it.",
    "model_type": "a mapping is needed here. Write it as {key: value}, with a space after each colon.",
    "dict_type": "a mapping is needed here. Write it as {key: value}, with a space after each colon.",
    "tuple_type": "a list is needed here. Write it as [first, second].",
    "string_type": 'text is needed here. Write one value, in "quotes" if it has brackets.',
    "int": "a whole number is needed here. Write it in digits.",
    "bool": "it is either true or false. Write one of those.",
}

S = TypeVar("S", bound=Section)
FieldPath = tuple[str | int, ...]


def _sections_in(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for inner in get_args(annotation):
        yield from _sections_in(inner)


def keys_at(section: type[Section], path: FieldPath) -> list[str]:
    """The keys that the section at `path` accepts."""
    for step in path:
        if field := section.model_fields.get(str(step)):  # otherwise a user's own key, such as a tenant's name
            section = next(_sections_in(field.annotation), Section)
    return list(section.model_fields)


def _describe(section: type[Section], detail: ErrorDetails) -> tuple[FieldPath, str]:
    path = tuple(step for step in detail["loc"] if "[" not in str(step) or detail["type"] == "extra_forbidden")
    kind, context = detail["type"], detail.get("ctx", {})
    if kind == "value_error":
        error = context["error"]
        return path + (error.path if isinstance(error, FieldError) else ()), str(error)
    if kind == "extra_forbidden":
        known = keys_at(section, path[:-1])
        close = difflib.get_close_matches(str(path[-1]).lower(), known, 1, 0.7)
        remedy = f"Did you mean {close[0]}?" if close else f"The keys here are: {', '.join(known) or 'none'}."
        return path, f"there is no such key. {remedy}"
    if kind == "literal_error":
        return path, f"{str(detail['input'])[:80]!r} is not known. Write {context['expected']}."
    return path, _EXPECTED.get(kind) or _EXPECTED.get(kind.partition("_")[0]) or f"{detail['msg']}."


def validate(section: type[S], data: object, node: Node | None = None, source: str = "") -> S:
    try:
        return section.model_validate(data)
    except ValidationError as error:
        lines = []
        for detail in error.errors()[:_MAX_SHOWN]:
            path, message = _describe(section, detail)
            place = f"{source}:{node.line_of(path)}" if node else source
            lines.append(": ".join(filter(None, (place, ".".join(str(step)[:80] for step in path), message))))
        raise BadInput("\n".join(lines)) from None


def parse_workloads(data: bytes, source: str) -> Iterator[tuple[Workload, str]]:
    """The workloads of a file, each with its place, as `file:line`."""
    for document in parse_documents(data, source):
        for node in document.value if isinstance(document.value, list) else [document]:
            yield validate(Workload, node.plain(), node, source), f"{source}:{node.line_of(('name',))}"
