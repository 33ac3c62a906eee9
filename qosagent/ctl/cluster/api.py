"""The master as a command meets it: where it is, its pages, and waiting while it is busy."""

import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlencode

import click

from qosagent.ctl import render
from qosagent.ctl.options import DEFAULT_MASTER, DEFAULT_TOKEN_FILE, json_option, master_options
from qosagent.master_client import MasterClient, MasterError
from qosagent.model.errors import BadInput, Refused
from qosagent.model.wire import Json

PAGE = 1000
POLL_S = 0.5
RATE_LIMITED_S, UNAVAILABLE_S = 60.0, 4.0  # how long one request is tried again


def route(collection: str, name: str, *rest: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,62}", name, re.ASCII):
        raise BadInput(f"{name!r} is not a name. Write it as the list of {collection} shows it.")
    return "/".join((collection, name, *rest))


class Api:
    def __init__(self, client: MasterClient) -> None:
        self._client, self._has_answered = client, False

    @property
    def client(self) -> MasterClient:
        if self._client.token_file == DEFAULT_TOKEN_FILE and not os.access(DEFAULT_TOKEN_FILE, os.R_OK):
            raise Refused(
                "the master needs a token. Name its file in --token-file or QOS_TOKEN_FILE; on its host, use sudo."
            )
        return self._client

    def ask(self, method: str, path: str, body: Json | None = None, **query: object) -> Json:
        given = urlencode({key: os.fsencode(str(value)) for key, value in query.items() if value})
        start, may_be_done = time.monotonic(), False
        while True:
            try:
                reply = self.client.call(method, f"/v1/{path}{'?' * bool(given)}{given}", body)
            except MasterError as error:
                if may_be_done and method == "DELETE" and error.status == 404:
                    return {}
                may_be_done |= error.status == 503
                patience_s = {429: RATE_LIMITED_S, 503: UNAVAILABLE_S}.get(error.status, 0)
                wait_s = error.retry_after_s or POLL_S
                if error.type == "queue-full" or time.monotonic() + wait_s > start + patience_s:
                    raise
                time.sleep(wait_s)
            else:
                self._has_answered = True
                return reply or {}

    def poll(self, path: str, **query: object) -> Json:
        """A GET that outlasts a restart of the master, once that has been reached."""
        warned = False
        while True:
            try:
                return self.ask("GET", path, None, **query)
            except MasterError as error:
                if not self._has_answered or error.status not in (0, 502, 503, 504):
                    raise
                if not warned:
                    click.echo(render.plain(f"warning: {error} Trying again."), err=True)
                warned = True
                time.sleep(2 * POLL_S)

    def all(self, path: str, is_patient: bool = False, **query: object) -> list[Json]:
        return list(self.each(path, is_patient, **query))

    def each(self, path: str, is_patient: bool = False, **query: object) -> Iterator[Json]:
        """The items of every page."""
        get: Callable[..., Json] = self.poll if is_patient else functools.partial(self.ask, "GET")
        page = get(path, limit=PAGE, **query)
        if "items" not in page:
            raise Refused(f"{self._client.url} does not answer as a master does. Check the URL.")
        yield from page["items"]
        while page["next"]:
            page = get(path, limit=PAGE, cursor=page["next"], **query)
            yield from page["items"]


def _setting(name: str) -> str | None:
    context: click.Context | None = click.get_current_context()
    while context and not context.params.get(name):
        context = context.parent
    return context.params[name] if context else os.environ.get(f"QOS_{name.upper()}") or None


def connect(uplink: Json | None = None) -> Api:
    """An agent's `uplink` fills in what is not given, unless another master is named."""
    url = _setting("master")
    usual = uplink if uplink and (url or uplink["url"]).rstrip("/") == uplink["url"] else {}
    path = _setting("token_file") or usual.get("token_file") or DEFAULT_TOKEN_FILE
    return Api(
        MasterClient(url or usual.get("url") or DEFAULT_MASTER, path, _setting("ca_file") or usual.get("ca_file"))
    )


def with_master(command: Callable[..., None]) -> Callable[..., None]:
    """Takes --json, and the master's options after the command as well as before it. Passes an Api."""

    @json_option
    @master_options
    @functools.wraps(command)
    def wrapper(master: object, token_file: object, ca_file: object, **values: Any) -> None:
        command(connect(), **values)

    return wrapper
