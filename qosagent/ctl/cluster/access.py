"""Who may use the master, and how much: tokens, tenants' quotas, and what their workloads are known to need."""

from collections.abc import Callable
from typing import Any

import click

from qosagent.ctl import render
from qosagent.ctl.cluster import show
from qosagent.ctl.cluster.api import Api, route, with_master
from qosagent.ctl.options import F, master_options
from qosagent.model.errors import BadInput
from qosagent.model.wire import Json

ROLES = ("admin", "tenant", "read-only", "node")
QUOTAS = {
    "cpu": "CORES",
    "memory": "SIZE",
    "disk": "SIZE",
    "net": "BANDWIDTH",
    "gpu": "CARDS",
    "gpu_memory": "SIZE",
    "workloads": "N",
}


@click.group()
@master_options
def token(**_: str | None) -> None:
    """Create, list and revoke the master's tokens.

    \b
    Example:
      qosctl token list
    """


@token.command()
@click.argument("name")
@click.option("--role", type=click.Choice(ROLES, case_sensitive=False), required=True, help="What it may do.")
@click.option("--tenant", metavar="NAME", help="For the role tenant: whose workloads it is for.")
@click.option("--node", metavar="NAME", help="For the role node: the node that it speaks for.")
@with_master
def create(api: Api, name: str, role: str, as_json: bool, **subjects: str | None) -> None:
    """Print a new token, and nothing else. It is shown only this once.

    \b
    Examples:
      (umask 077; qosctl token create gpu-07 --role node --node gpu-07 > gpu-07.token)
      qosctl token create ana --role tenant --tenant search
    """
    for kind, subject in subjects.items():
        if (role == kind) != bool(subject):
            raise BadInput(f"--role {kind} and --{kind} NAME go together. Give both, or neither.")
    made = api.ask("POST", "tokens", {"name": name, "role": role} | {k: v for k, v in subjects.items() if v})
    show.result(made, made["token"], as_json)


@token.command("list")
@with_master
def list_tokens(api: Api, as_json: bool) -> None:
    """List the tokens' names and roles.

    \b
    Example:
      qosctl token list
    """
    columns: show.Columns = {
        "NAME": lambda item: item["name"],
        "ROLE": lambda item: item["role"],
        "FOR": lambda item: item["tenant"] or item["node"],
        "CREATED": lambda item: show.when(item["created_at"]),
    }
    show.listing(api.all("tokens"), columns, "No tokens, but for that in the master's own token file.", as_json)


@token.command()
@click.argument("name")
@with_master
def revoke(api: Api, name: str, as_json: bool) -> None:
    """End a token at once.

    \b
    Example:
      qosctl token revoke ana
    """
    api.ask("DELETE", route("tokens", name))
    show.result({"revoked": name}, f"{name} revoked", as_json)


def _use(resource: str) -> Callable[[Json], str]:
    def cell(tenant: Json) -> str:
        most = tenant["quota"].get(resource)
        reserved = show.amount(resource, tenant["reserved"].get(resource, 0))
        return reserved if most is None else f"{reserved}/{show.amount(resource, most)}"

    return cell


_TENANT_COLUMNS: show.Columns = {
    "NAME": lambda tenant: tenant["name"],
    **{resource.upper(): _use(resource) for resource in QUOTAS},
    "MAX-PRIORITY": lambda tenant: tenant["max_priority"],
}


@click.command()
@with_master
def tenants(api: Api, as_json: bool) -> None:
    """List the tenants, each resource as reserved/quota.

    \b
    Example:
      qosctl tenants
    """
    show.listing(api.all("tenants"), _TENANT_COLUMNS, "No tenants.", as_json)


def _quota_options(command: F) -> F:
    for resource, kind in reversed(QUOTAS.items()):
        flag = f"--{resource.replace('_', '-')}"
        command = click.option(flag, metavar=kind, help="The most that it may reserve, or none.")(command)
    return command


@click.command()
@click.argument("name", metavar="TENANT")
@_quota_options
@click.option("--max-priority", metavar="N", type=click.IntRange(0, 1000), help="The highest that it may ask for.")
@with_master
def quota(api: Api, name: str, max_priority: int | None, as_json: bool, **limits: Any) -> None:
    """Change what is given of a tenant's quota, and show it.

    \b
    Examples:
      qosctl quota search --cpu 64 --memory 256Gi --gpu 4 --max-priority 500
      qosctl quota search --gpu none
    """
    path, given = route("tenants", name), {key: value for key, value in limits.items() if value is not None}
    tenant = api.ask("GET", path)
    if given or max_priority is not None:
        kept = {key: most for key, most in (tenant["quota"] | given).items() if str(most).strip().lower() != "none"}
        priority = tenant["max_priority"] if max_priority is None else max_priority
        tenant = api.ask("PUT", path, {"quota": kept, "max_priority": priority})
    if as_json:
        render.print_json(tenant)
    else:
        show.listing([tenant], _TENANT_COLUMNS, "", False)


@click.command()
@with_master
def profiles(api: Api, as_json: bool) -> None:
    """List what each kind of workload is known to need.

    \b
    Example:
      qosctl profiles
    """
    columns: show.Columns = {
        "NAME": lambda profile: profile["name"],
        "TENANT": lambda profile: profile["tenant"],
        "RATE": lambda profile: profile["rate"] and show.number(profile["rate"]),
        "CALIBRATED": lambda profile: "yes" if profile["calibrated"] else "no",
        "NEEDS": lambda profile: show.amounts(profile["need"]),
    }
    if_empty = "No profiles. One is learnt when a workload with profile: NAME and a target has run."
    show.listing(api.all("profiles"), columns, if_empty, as_json)


COMMANDS = (token, tenants, quota, profiles)
