"""Tokens, and tenants' limits."""

import hashlib
import secrets
from typing import Literal, Self

from pydantic import model_validator

from master.admission import views
from master.admission.books import Books
from master.admission.ledger import Identity
from master.admission.tenancy import Limits
from master.problem import Problem
from master.store import schema
from qosagent.model.fields import FieldError, Name, Section
from qosagent.model.wire import Json

ADMIN, TENANT, READ_ONLY, NODE = "admin", "tenant", "read-only", "node"


class NewToken(Section):
    name: Name
    role: Literal["admin", "tenant", "read-only", "node"]
    tenant: Name | None = None
    node: Name | None = None

    @model_validator(mode="after")
    def _names_its_subject(self) -> Self:
        for role in (TENANT, NODE):
            if self.role == role and not getattr(self, role):
                raise FieldError(role, f"a {role}'s token is for one {role}. Name it.")
            if self.role != role and getattr(self, role):
                raise FieldError(role, f"only a {role}'s token has one. Leave it out, or change the role.")
        return self


def new_secret() -> str:
    return f"qos_{secrets.token_urlsafe(32)}"


def digest(secret: bytes) -> str:
    """A token is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret).hexdigest()


def create_token(books: Books, wanted: NewToken, by: str) -> Json:
    tokens, secret = schema.tokens, new_secret()
    if books.execute(tokens.select().where(tokens.c.name == wanted.name)).first():
        raise Problem("name-taken", f"there is a token called {wanted.name}. Revoke it, or choose another name.")
    item = wanted.model_dump() | {"created_at": books.now}
    books.touched.tokens.add(wanted.name)
    books.put(tokens, wanted.name, item | {"digest": digest(secret.encode())})
    books.ledger.tokens[digest(secret.encode())] = Identity(wanted.name, wanted.role, wanted.tenant, wanted.node)
    books.event("token", f"the {wanted.role} token {wanted.name} was made by {by}")
    return item | {"token": secret}


def revoke_token(books: Books, name: str, by: str) -> None:
    tokens = schema.tokens
    if not (found := books.execute(tokens.select().where(tokens.c.name == name)).first()):
        raise Problem("not-found", f"there is no token {name[:80]}. See qosctl token list for the names.")
    books.touched.tokens.add(name)
    books.execute(tokens.delete().where(tokens.c.name == name))
    del books.ledger.tokens[found.digest]
    books.event("token", f"the token {name} was revoked by {by}")


def set_limits(books: Books, name: str, limits: Limits, by: str) -> Json:
    """A lower quota takes nothing back."""
    books.tenant(name).limits = limits.stored()
    books.event("limits", f"the limits of {name} were set by {by}")
    books.ledger.stirred = True
    return views.tenant(books.ledger, name)
