"""qosmaster's command line."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NoReturn, TypeVar

import click

from master.replay import commands
from qosagent import __version__, cli
from qosagent.model.errors import BadInput
from qosagent.model.quantities import parse_seconds

T = TypeVar("T")
EXTENDER_LISTEN = "127.0.0.1:9468"
_database = click.option(
    "--db",
    envvar="QOS_DB",
    metavar="URL",
    help="sqlite:///PATH or postgresql://... [default: master.db in the state folder]",
)


def _state_folder() -> Path:
    if given := os.environ.get("STATE_DIRECTORY"):
        return Path(given.split(":")[0])
    if os.geteuid() == 0:
        return Path("/var/lib/qosmaster")
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "qosmaster")


def _url(given: str | None) -> str:
    return given or f"sqlite:///{_state_folder()}/master.db"


def _parsed(flag: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise BadInput(f"{flag}: {error}") from None


def _check_extender(kubeconfig: Path | None, in_cluster: bool, listen: str | None, tls: Path | None) -> None:
    if kubeconfig and in_cluster:
        raise BadInput("--kubeconfig and --in-cluster each name a cluster. Keep one.")
    if (kubeconfig or in_cluster) and not tls:
        raise BadInput("the extender binds pods, so it must know its callers by certificate. Add --extender-tls.")
    if (listen or tls) and not (kubeconfig or in_cluster):
        raise BadInput("the extender needs a cluster. Add --kubeconfig or --in-cluster.")


@click.group(context_settings=cli.SETTINGS)
@click.version_option(__version__, message="%(prog)s %(version)s")
def program() -> None:
    """Admits workloads over REST, and places them on nodes where their SLAs can hold."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or numpy starts a thread for each core


@program.command()
@click.option("--listen", metavar="HOST:PORT", help="[default: 127.0.0.1:9467]")
@_database
@click.option(
    "--token-file",
    type=Path,
    metavar="FILE",
    help="The administrator's token; made if it is missing. [default: admin-token in the state folder]",
)
@click.option("--policy", default="default", show_default=True, metavar="NAME", help=f"{commands.POLICY_NAMES}.")
@click.option("--tls-cert", metavar="FILE", help="Serve HTTPS with this PEM certificate chain.")
@click.option("--tls-key", metavar="FILE", help="Its key, unless that is in the same file.")
@click.option(
    "--lost-after",
    default="45s",
    show_default=True,
    metavar="TIME",
    help="Of silence, before a node's work is placed again.",
)
@click.option(
    "--rate-limit",
    type=click.IntRange(1, 10**6),
    default=200,
    show_default=True,
    metavar="N",
    help="Requests a second for each token; an administrator's may send 100 times that.",
)
@click.option("--kubeconfig", type=Path, metavar="FILE", help="Also be the scheduler extender of that cluster.")
@click.option("--in-cluster", is_flag=True, help="The same, for the cluster that this is a pod of.")
@click.option("--extender-listen", metavar="HOST:PORT", help=f"For kube-scheduler. [default: {EXTENDER_LISTEN}]")
@click.option(
    "--extender-tls",
    type=Path,
    metavar="FOLDER",
    help="Holds the extender's tls.crt and tls.key. Callers need a certificate from ca.crt there, or tls.crt itself.",
)
def serve(
    listen: str | None,
    db: str | None,
    token_file: Path | None,
    policy: str,
    tls_cert: str | None,
    tls_key: str | None,
    lost_after: str,
    rate_limit: int,
    kubeconfig: Path | None,
    in_cluster: bool,
    extender_listen: str | None,
    extender_tls: Path | None,
) -> None:
    """Serve the API. The state folder is /var/lib/qosmaster for root, and ~/.local/state/qosmaster for others."""
    from qosagent.model.cluster import DEFAULT_LISTEN  # these import pydantic, which a replay of CSV does without
    from qosagent.model.wire import split_address

    address, lost_after_s = (
        _parsed("--listen", split_address, DEFAULT_LISTEN if listen is None else listen),
        _parsed("--lost-after", parse_seconds, lost_after),
    )
    if lost_after_s < 2:
        raise BadInput("--lost-after: that is too short for nodes to report in. Write 2s or more.")
    if tls_key and not tls_cert:
        raise BadInput("--tls-key: a key needs its certificate. Add --tls-cert.")
    extender_address = _parsed("--extender-listen", split_address, extender_listen or EXTENDER_LISTEN)
    _check_extender(kubeconfig, in_cluster, extender_listen, extender_tls)

    from master import server
    from master.admission.ledger import Ledger
    from master.api.context import Context
    from master.placement.placer import Placer
    from master.placement.policies import POLICIES
    from master.store.database import Database

    policy = commands.policy_named(policy)
    if tls_cert:
        server.check_tls(tls_cert, tls_key)
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s" if "JOURNAL_STREAM" not in os.environ else "%(message)s"
    )
    for package in ("master", "qosagent"):
        logging.getLogger(package).setLevel(logging.INFO)
    beside: Callable[[Context], AbstractContextManager[object]] = nullcontext
    if extender_tls:
        from master.kubernetes.service import Service, tls_files
        from qosagent.kube_client import load_access

        access, files = load_access(kubeconfig), tls_files(extender_tls)
        beside = Service(
            access, POLICIES[policy](), server.listen(*extender_address, "--extender-listen"), files
        ).running
    listener, database = server.listen(*address), Database(_url(db))
    token = server.admin_token(token_file or _state_folder() / "admin-token")
    ledger = Ledger(Placer(POLICIES[policy]()), lost_after_s)
    server.serve(database, ledger, listener, token, rate_limit, (tls_cert, tls_key), beside)


@program.command()
@_database
@click.argument("file", type=Path)
def backup(db: str | None, file: Path) -> None:
    """Copy the database to a new FILE. Masters may be running."""
    from master.store import backup

    click.echo(f"{file} holds the cluster, with {backup.backup(_url(db), file)} workloads.")


@program.command()
@_database
@click.argument("file", type=Path)
def restore(db: str | None, file: Path) -> None:
    """Copy a backup into a new or empty database, of either kind."""
    from master.store import backup

    click.echo(f"The cluster is restored, with {backup.restore(file, _url(db))} workloads.")


program.add_command(commands.replay)
program.add_command(commands.generate)


def main() -> NoReturn:
    cli.run(program, "qosmaster", "Check the disk, and where the output goes.")
