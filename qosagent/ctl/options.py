"""Options that the commands for the agent and those for the master share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from qosagent.model.errors import BadInput
from qosagent.model.quantities import parse_seconds

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_MASTER = "http://127.0.0.1:9467"
DEFAULT_TOKEN_FILE = "/var/lib/qosmaster/admin-token"
_FOR_THE_MASTER = (
    ("--master", "URL", f"The master. [default: $QOS_MASTER, or {DEFAULT_MASTER}]"),
    ("--token-file", "FILE", f"Holds your token for it. [default: $QOS_TOKEN_FILE, or {DEFAULT_TOKEN_FILE}]"),
    ("--ca-file", "FILE", "The CA that signed its certificate. [default: $QOS_CA_FILE, or the system's]"),
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
file_option = click.option(
    "-f", "--file", "paths", type=click.Path(), multiple=True, required=True, help="YAML or JSON; - for stdin."
)
unset_option = click.option("--unset", metavar="FIELD", multiple=True, help="Remove a field, such as cpu.max or sla.")


def master_options(command: F) -> F:
    for name, metavar, text in reversed(_FOR_THE_MASTER):
        command = click.option(name, metavar=metavar, help=text)(command)
    return command


def as_seconds(_: click.Context, option: click.Parameter, text: str | None) -> float | None:
    try:
        seconds = None if text is None else parse_seconds(text)
    except ValueError as error:
        raise BadInput(f"{option.opts[0]}: {error}") from None
    if seconds == 0:
        raise BadInput(f"{option.opts[0]}: it cannot be zero. Write a longer time.")
    return seconds
