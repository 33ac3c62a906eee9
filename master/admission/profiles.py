"""What workloads of a profile have been found to need. Each tenant has profiles of its own."""

import contextlib
import math
from functools import cache

import orjson
import sqlalchemy as sa
from pydantic import TypeAdapter

from controllers.cpu import open_loop
from master.admission.books import Books
from master.store import schema
from master.store.rows import dump
from qosagent.model.cluster import MAX_AMOUNT, Need, ProfileSample
from qosagent.model.quantities import MAX_CORES
from qosagent.model.wire import Json
from qosagent.model.workload import Workload

FALLS_BY = 0.5  # of the way to a lower measurement; a higher one counts in full
MATERIAL = 0.02
_BY_KEY = sa.select(schema.profiles.c.knowledge).where(schema.profiles.c.key == sa.bindparam("key"))


@cache
def _models() -> TypeAdapter[open_loop.Model]:
    return TypeAdapter(open_loop.Model)


def key_of(tenant: str | None, profile: str) -> str:
    return f"{tenant or ''}/{profile}"


def _known(books: Books, key: str) -> Json | None:
    if key not in books.profiles:
        text = books.connection.scalar(_BY_KEY, {"key": key})
        books.profiles[key] = orjson.loads(text) if text else None
    return books.profiles[key]


def scaled(need: Need, old_rate: float | None, rate: float | None) -> Need:
    factor = min(rate / old_rate, 1e12) if rate and old_rate else 1.0
    cpu, net, gpu = need.cpu * factor, need.net * factor, need.gpu * factor
    return Need(cpu=min(cpu, MAX_CORES), net=round(min(net, MAX_AMOUNT)), gpu=min(gpu, 1.0))


def estimate(books: Books, workload: Workload) -> Need | None:
    """The greater of the measured need and the calibration. An administrator's profile serves every tenant."""
    profile, sla = workload.profile or "", workload.sla
    known = _known(books, key_of(workload.tenant, profile)) or _known(books, key_of(None, profile)) or {}
    need = scaled(Need(**known["need"]), known["rate"], sla.rate) if known.get("need") else None
    if known.get("model"):
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):  # a node sent it, so it may be nonsense
            cores = open_loop.allocation(_models().validate_python(known["model"]), sla.rate, sla.latencies, 0.0)
            if cores > (need.cpu if need else 0):
                need = (need or Need()).model_copy(update={"cpu": min(cores, MAX_CORES)})
    return need


def learn(books: Books, sample: ProfileSample) -> None:
    key = key_of(sample.tenant, sample.profile)
    known = _known(books, key) or {"rate": None, "need": None, "model": None}
    learnt = dict(known)
    if sample.model:
        with contextlib.suppress(ValueError):
            learnt["model"] = _models().dump_python(_models().validate_python(sample.model), mode="json")
    if sample.need:
        need = sample.need.model_dump()
        old = scaled(Need(**known["need"]), known["rate"], sample.rate).model_dump() if known["need"] else None
        if old:
            need = {name: max(amount, old[name] + FALLS_BY * (amount - old[name])) for name, amount in need.items()}
        if not (old and all(math.isclose(need[name], old[name], rel_tol=MATERIAL, abs_tol=1e-3) for name in need)):
            learnt |= {"rate": sample.rate, "need": need | {"net": round(need["net"])}}
    if learnt != known:
        books.profiles[key] = learnt
        books.put(schema.profiles, key, {"key": key, "knowledge": dump(learnt), "updated_at": books.now})
