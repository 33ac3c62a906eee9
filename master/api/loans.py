"""The routes for loans, which `qosctl run --gpu-remote` uses."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from master.admission import loans
from master.admission.accounts import NODE, TENANT
from master.api import bodies, shapes
from master.api.context import allow
from master.api.shapes import NamePath, gives

Ticket = Annotated[str, Query(pattern=r"^[0-9a-f]{32}$")]

router = APIRouter(tags=["loans"])


@router.post("/v1/loans", **gives(409, takes="Workload", s201=shapes.NewLoan))
async def lend(request: Request) -> Response:
    """Reserves a share of one device on a node with `gpu.serve`. Only this reply has the key."""
    context, who = allow(request, TENANT, NODE)
    metered = context.limiter.metered
    workload, spec = metered(who, loans.prepare, await bodies.read(request), who)
    given = workload, spec, who, request.url.hostname
    item = await context.writer.do(lambda books: metered(who, loans.lend, books, *given), (workload.name,))
    return bodies.reply(item, 201)


@router.get("/v1/loans/{name}", **gives(404, s200=shapes.Loan))
async def get_loan(request: Request, name: NamePath, ticket: Ticket) -> Response:
    """Its node and its address change if a node refuses it."""
    context, who = allow(request, TENANT, NODE)
    host = request.url.hostname
    return bodies.reply(await context.read(lambda connection: loans.show(connection, name, ticket, who, host)))


@router.post("/v1/loans/{name}/decline", **gives(404, s204=None))
async def decline(request: Request, name: NamePath, ticket: Ticket) -> Response:
    """The borrower cannot reach its node. It is queued for another."""
    context, who = allow(request, TENANT, NODE)
    await context.writer.do(lambda books: loans.decline(books, name, ticket, who), (name,))
    return Response(status_code=204)


@router.delete("/v1/loans/{name}", **gives(404, s204=None))
async def give_back(request: Request, name: NamePath, ticket: Ticket) -> Response:
    context, who = allow(request, TENANT, NODE)
    await context.writer.do(lambda books: loans.give_back(books, name, ticket, who), (name,))
    return Response(status_code=204)
