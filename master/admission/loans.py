"""Lending a share of a device. A loan is a workload whose node runs a server for it while its borrower lives."""

import secrets

import orjson
import sqlalchemy as sa

from master.admission import finding, placing, progress, tenancy, workloads
from master.admission.accounts import ADMIN, NODE
from master.admission.books import Books
from master.admission.ledger import Identity
from master.problem import Problem
from master.store import schema
from master.store.rows import Row, dump
from qosagent.model.wire import Json, join_address, split_address
from qosagent.model.workload import Workload

_ANYWHERE, _LOOPBACK = ("0.0.0.0", "::"), ("127.", "::1")


def prepare(document: object, who: Identity) -> tuple[Workload, str]:
    workload, spec = workloads.prepare(document, who, is_loan=True)
    if who.role == NODE and (workload.tenant or workload.priority > tenancy.DEFAULT_MAX_PRIORITY):
        raise Problem(
            "forbidden",
            f"a node's token borrows for no tenant, at a priority of {tenancy.DEFAULT_MAX_PRIORITY} or less. "
            "Name another token in --token-file.",
        )
    if who.role == NODE and (kept := workload.canonical().keys() & {"cpu", "memory"}):
        raise Problem("forbidden", f"{min(kept)}: a node's token reserves only a device and its link. Leave this out.")
    return workload, spec


def _view(row: Row, offer: str | None, node_address: str | None, master_host: str | None) -> Json:
    """A node that is heard over loopback is on the master's host, so it is where the borrower has found the master."""
    address = offer and orjson.loads(offer).get("serve")
    host = master_host if node_address and node_address.startswith(_LOOPBACK) else node_address
    if address and (parts := split_address(address))[0] in _ANYWHERE and host:
        address = join_address(host, parts[1])
    return {"name": row.name, "state": row.state, "node": row.node, "message": row.message, "address": address}


def lend(books: Books, workload: Workload, spec: str, who: Identity, master_host: str | None) -> Json:
    """Even the same document is refused while its name is in use, since it comes from another program."""
    if old := books.get(workload.name):
        if not (old.is_loan and old.has_ended and old.tenant == workload.tenant):
            raise Problem("name-taken", f"there is already a workload {old.name}. Choose another name, or delete that.")
        books.delete(old)
    workloads.submit(books, workload, spec, who, may_queue=False, dry=False)
    row, credentials = books.get(workload.name), {"ticket": secrets.token_hex(16), "key": secrets.token_hex(32)}
    assert row and row.node
    books.change(row, meeting=dump(credentials))
    node = books.ledger.nodes[row.node]
    return _view(row, node.offer, node.address, master_host) | credentials


def _own(row: Row | None, ticket: str, who: Identity) -> Row:
    """The ticket tells it from a later loan of the same name."""
    is_theirs = row and (who.role == ADMIN or who.tenant == row.tenant)
    if not (row and is_theirs and row.is_loan and row.credentials["ticket"] == ticket):
        raise Problem("not-found", "there is no loan with this name and ticket. It may have ended.")
    return row


def show(connection: sa.Connection, name: str, ticket: str, who: Identity, master_host: str | None) -> Json:
    row, nodes = _own(finding.stored(connection, name), ticket, who), schema.nodes.c
    node = connection.execute(sa.select(nodes.offer, nodes.address).where(nodes.name == row.node)).first()
    offer, address = node or (None, None)
    return _view(row, offer, address, master_host)


def decline(books: Books, name: str, ticket: str, who: Identity) -> None:
    if (row := _own(books.get(name), ticket, who)).node and row.is_booked:
        progress.refuse(books, row, row.node, "the borrower cannot reach its gpu.serve")


def give_back(books: Books, name: str, ticket: str, who: Identity) -> None:
    placing.forget(books, _own(books.get(name), ticket, who), "its program has ended")
