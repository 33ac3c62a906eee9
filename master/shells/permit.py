"""Who may have a shell in which workload, and the events that say who had."""

import shlex
from collections.abc import Sequence

import sqlalchemy as sa

from master.admission import finding
from master.admission.accounts import ADMIN, TENANT
from master.admission.ledger import Identity
from master.problem import Problem
from master.store.rows import Row, State
from qosagent.model.shell import one_line


def target(connection: sa.Connection, name: str, rank: int, who: Identity) -> Row:
    """The workload, or that rank of it."""
    if who.role not in (ADMIN, TENANT):
        raise Problem("forbidden", f"this is a {who.role} token, which may not open a shell. Ask an administrator.")
    whole = finding.workload(connection, name, who)
    row = finding.rank_of(connection, whole, rank)
    if not whole.document.keys() & {"run", "attach"}:
        why = "a loan, whose program runs elsewhere" if row.is_loan else "a reservation alone, so nothing runs in it"
        raise Problem("wrong-state", f"{name} is {why}. Name another workload.")
    if who.tenant and not row.confined:
        raise Problem(
            "forbidden", f"an administrator submitted {name}, so its account is not this tenant's. Ask them to look."
        )
    if row.state != State.RUNNING or not row.node:
        raise Problem("wrong-state", f"{name} is {row.state}. Open a shell while it is running.")
    return row


def check_still(connection: sa.Connection, row: Row) -> None:
    now, name = finding.stored(connection, row.name), row.gang or row.name
    if now is None or now.submitted_at != row.submitted_at:
        raise Problem("not-found", f"{name} was deleted, so its shell is closed.")
    if (now.generation, now.node, now.state) != (row.generation, row.node, row.state):
        what = "was started again" if now.state in (State.PLACED, State.RUNNING) else f"is now {now.state}"
        raise Problem("wrong-state", f"{name} {what}, so its shell is closed.")


def opening(shell: str, who: Identity, command: Sequence[str]) -> str:
    what = f", to run: {one_line(shlex.join(command))}" if command else ""
    return f"shell {shell[:8]} was opened by {who.name}{what}"


def ending(shell: str, who: Identity, how: str) -> str:
    return f"shell {shell[:8]} of {who.name} ended: {one_line(how)}"
