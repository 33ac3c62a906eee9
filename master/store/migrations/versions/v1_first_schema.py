"""The first schema."""

import uuid
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TEXT, WHOLE, REAL, FLAG = sa.Text(), sa.BigInteger(), sa.Double[float](), sa.Boolean()

# A column that ends in ! is part of the key, and one that ends in ? may be null.
TABLES: dict[str, list[tuple[Any, str]]] = {
    "head": [(SERIAL, "id!"), (TEXT, "cluster"), (WHOLE, "version stamp last_event")],
    "changes": [(SERIAL, "version!"), (WHOLE, "stamp"), (TEXT, "touched")],
    "workloads": [
        (NAME, "name! tenant? node? held?"),
        (TEXT, "spec state message cards? sla? reasons? refused_by?"),
        (FLAG, "confined evictable"),
        (WHOLE, "priority generation restarts log_size log_offset cpu memory disk net card_count share card_memory"),
        (WHOLE, "need_cpu? need_net? need_share? exit_code?"),
        (REAL, "submitted_at rank? finished_at?"),
    ],
    "nodes": [(NAME, "name!"), (TEXT, "offer"), (FLAG, "cordoned draining lost")],
    "reports": [(NAME, "node!"), (REAL, "heard_at"), (TEXT, "load workloads")],
    "tenants": [(NAME, "name!"), (TEXT, "limits tally")],
    "profiles": [(NAME, "key!"), (TEXT, "knowledge"), (REAL, "updated_at")],
    "logs": [(NAME, "workload!"), (WHOLE, "position!"), (sa.LargeBinary(), "data")],
    "tokens": [(NAME, "name!"), (TEXT, "digest role tenant? node?"), (REAL, "created_at")],
    "events": [(SERIAL, "id!"), (REAL, "at"), (TEXT, "kind message workload? tenant? node?")],
}


def upgrade() -> None:
    for table, groups in TABLES.items():
        columns = [
            sa.Column(name.rstrip("!?"), kind, primary_key="!" in name, nullable="?" in name, autoincrement=False)
            for kind, names in groups
            for name in names.split()
        ]
        op.create_table(table, *columns)
    for keys in (["node", "name"], ["tenant", "name"], ["rank", "name"], ["held"], ["finished_at"]):
        where = sa.text(f"{keys[0]} IS NOT NULL")
        op.create_index(f"workloads_by_{keys[0]}", "workloads", keys, sqlite_where=where, postgresql_where=where)
    op.execute(f"INSERT INTO head VALUES (1, '{uuid.uuid4()}', 0, 0, 0)")
