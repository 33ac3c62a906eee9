"""Runs the master until it is told to stop."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import socket
import ssl
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import uvicorn
import uvloop

from master.admission.accounts import new_secret
from master.admission.ledger import Ledger
from master.api import app
from master.api.context import Context
from master.api.gate import Gate
from master.api.protocol import Protocol, SocketProtocol
from master.shells.relay import Relay
from master.store.database import Database
from qosagent import __version__
from qosagent.cli import notify
from qosagent.master_client import read_token
from qosagent.model.errors import BadInput, Refused
from qosagent.model.shell import MAX_FRAME_BYTES
from qosagent.model.wire import join_address

MIN_TOKEN_LENGTH = 16
ACCEPTED_TOGETHER = 32  # libuv accepts one connection on a descriptor in each turn of its loop, however many wait
KEEP_ALIVE_S = 75  # longer than the time between a node's reports

log = logging.getLogger(__name__)


def admin_token(path: Path) -> str:
    if not path.exists():
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                print(new_secret(), file=file, flush=True)
                os.fsync(file.fileno())
            with contextlib.suppress(FileExistsError):  # another master was quicker
                os.link(draft, path)
                log.info("made the administrator's token in %s", path)
        except OSError as error:
            raise Refused(f"cannot make {path}: {error.strerror}. Name another with --token-file.") from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
    token = read_token(str(path))
    if len(token) < MIN_TOKEN_LENGTH:
        log.warning("the token in %s is short enough to guess. Remove the file, and a new one is made", path)
    return token


def listen(host: str, port: int, flag: str = "--listen") -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=8192)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise Refused(f"cannot listen on {host}:{port}: {why}. Choose another with {flag}.") from None


def check_tls(certificate: str, key: str | None) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password=b"")
    except OSError as error:
        raise BadInput(
            f"cannot use the certificate {certificate} with the key {key or 'in it'}: {error.strerror}. "
            "Give readable PEM files that belong together, with no passphrase."
        ) from None


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, context: Context, url: str, relay: Relay | None) -> None:
        super().__init__(config)
        self._context, self._url, self._relay = context, url, relay

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._relaying = self._relay and asyncio.create_task(self._relay.serve())
        await super().startup(sockets)
        gc.freeze()  # or each full collection walks every module, and shows in the latency
        gc.set_threshold(20_000)  # more objects than a batch of requests has, so that few are ever looked at
        log.info("qosmaster %s is ready on %s", __version__, self._url)
        notify("READY=1")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, this does not raise the signal again, so a stop exits with 0."""
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._context.bell.close()
        await super().shutdown(sockets)


def serve(
    database: Database,
    ledger: Ledger,
    listener: socket.socket,
    token: str,
    per_s: float,
    tls: tuple[str | None, str | None],
    beside: Callable[[Context], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each node keeps two or three connections open
    with database.explained(), database.writing() as connection:
        database.migrate(connection)
        ledger.lock(connection)
    context = Context(database, ledger)
    config = uvicorn.Config(
        Gate(app.build(context), context, token, per_s),
        http=Protocol,
        ws=SocketProtocol,
        ws_max_size=MAX_FRAME_BYTES,
        ws_per_message_deflate=False,
        lifespan="on",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        backlog=8192,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=5,
        ssl_certfile=tls[0],
        ssl_keyfile=tls[1],
    )
    host, port = listener.getsockname()[:2]
    if not tls[0] and not host.startswith("127.") and host != "::1":
        log.warning("tokens cross the network as plain text. Give --tls-cert and --tls-key")
    url = f"{'https' if tls[0] else 'http'}://{join_address(host, port)}"
    relay = None if database.is_sqlite else Relay(context.board, database, token, ledger.cluster_id)
    with beside(context), asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(_Server(config, context, url, relay).serve([listener.dup() for _ in range(ACCEPTED_TOGETHER)]))
    database.close()
