"""JSON in and out."""

import json
from collections.abc import Sequence
from typing import Any

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from master.problem import Problem
from qosagent.model.cluster import MAX_BODY_BYTES
from qosagent.model.document import MAX_DEPTH
from qosagent.model.wire import Json, is_utf16

MAX_VALUES = 5000  # in any body but a node's report
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def reply(value: object, status: int = 200) -> Response:
    return Response(orjson.dumps(value), status, media_type="application/json")


def refusal(problem: Problem) -> Response:
    return Response(
        orjson.dumps(problem.document), problem.status, _HEADERS.get(problem.status), "application/problem+json"
    )


def page(items: Sequence[Json], limit: int, key: str = "name") -> Json:
    """From up to one more item than `limit`."""
    return {"items": items[:limit], "next": items[limit - 1][key] if len(items) > limit else None}


def _no_repeats(pairs: list[tuple[str, Any]]) -> None:
    seen: set[str] = set()
    for key, _ in pairs:
        if key in seen:
            raise Problem("invalid", f"{key[:80]}: the key is repeated. Keep one.")
        seen.add(key)


_REPEATS = json.JSONDecoder(object_pairs_hook=_no_repeats)


def _check_shape(value: Json, most_values: int) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        values = [inner for outer in level for inner in (outer.values() if type(outer) is dict else outer)]
        if (most_values := most_values - len(values)) < 0:
            raise Problem("too-large", "the body holds too many values. Shorten its lists and mappings.")
        if not (level := [inner for inner in values if type(inner) in (dict, list)]):
            return
    raise Problem("invalid", f"values are nested more than {MAX_DEPTH} deep. Check the brackets.")


async def read(request: Request, most_bytes: int = MAX_BODY_BYTES, most_values: int = MAX_VALUES) -> Json:
    """Whatever the Content-Type says, since `curl -d` says a form."""
    chunks, size = [], int(request.headers.get("content-length", 0))
    try:
        if size <= most_bytes:
            size = 0
            async for chunk in request.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > most_bytes:
                    break
    except ClientDisconnect:
        raise Problem("invalid", "the body was cut short. Send it again.", 400) from None
    if size > most_bytes:
        raise Problem("too-large", f"the body is larger than {most_bytes >> 10} KiB. Shorten it.")
    data = b"".join(chunks)
    try:
        text = data.decode("utf-16" if is_utf16(data) else "utf-8-sig")
        value = orjson.loads(text)
    except ValueError as error:
        raise Problem("invalid", f"the body is not JSON: {error}. For YAML, use qosctl submit -f FILE.") from None
    if not isinstance(value, dict):
        raise Problem("invalid", 'the body is not a JSON object. Send one, as in {"name": "api"}.')
    if data.count(b"{") + data.count(b"[") > MAX_DEPTH or size > 2 * most_values:
        _check_shape(value, most_values)
    _REPEATS.decode(text)
    return value
