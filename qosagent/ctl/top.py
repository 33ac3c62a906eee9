"""The live view."""

import contextlib
import os
import select
import shutil
import sys
import termios
import time
import tty
from collections.abc import Iterator

import click

from qosagent.ctl import render
from qosagent.ctl.client import Client


@contextlib.contextmanager
def _full_screen() -> Iterator[None]:
    modes = termios.tcgetattr(0)
    tty.setcbreak(0)
    click.echo("\x1b[?1049h\x1b[?25l", nl=False)
    try:
        yield
    finally:
        click.echo("\x1b[?25h\x1b[?1049l", nl=False)
        termios.tcsetattr(0, termios.TCSADRAIN, modes)


def watch(client: Client, interval_s: float, count: int | None, as_json: bool) -> None:
    if as_json or count or not (sys.stdout.isatty() and os.isatty(0)):
        for shown in range(count or 1):
            time.sleep(interval_s if shown else 0)
            status = client.ask("status")
            render.print_json(status) if as_json else click.echo(render.top_screen(status, 1000, sys.maxsize))
        return
    with _full_screen(), contextlib.suppress(KeyboardInterrupt):
        while True:
            screen = render.top_screen(client.ask("status"), *shutil.get_terminal_size())
            click.echo("\x1b[H" + screen.replace("\n", "\x1b[K\n") + "\x1b[J", nl=False)
            if select.select([0], [], [], interval_s)[0] and os.read(0, 1) in (b"q", b""):
                return
