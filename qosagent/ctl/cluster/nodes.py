"""Listing the master's nodes, and taking them out of service."""

import math
import time
from collections.abc import Callable

import click

from qosagent.ctl import render
from qosagent.ctl.cluster import show
from qosagent.ctl.cluster.api import POLL_S, Api, route, with_master
from qosagent.ctl.options import as_seconds
from qosagent.model.errors import BadInput, Refused
from qosagent.model.quantities import parse_bytes
from qosagent.model.wire import Json

MOST_NAMED = 5
node_argument = click.argument("name", metavar="NODE")


def _state(node: Json) -> str:
    return str(node["state"]) + (",draining" if node["draining"] else ",cordoned" if node["cordoned"] else "")


def _free(resource: str) -> Callable[[Json], str]:
    def cell(node: Json) -> str:
        total = node["capacity"].get(resource)
        total = parse_bytes(total) if total and resource in ("memory", "disk") else total
        return f"{show.amount(resource, node['free'][resource])}/{show.amount(resource, total)}" if total else ""

    return cell


def _free_cards(node: Json) -> str:
    cards = node["free"]["gpus"]
    return f"{show.number(sum(card['share'] for card in cards))}/{len(cards)}" if cards else ""


_COLUMNS: show.Columns = {
    "NAME": lambda node: node["name"],
    "STATE": _state,
    "WORKLOADS": lambda node: node["reserved"]["workloads"],
    **{f"FREE-{resource.upper()}": _free(resource) for resource in ("cpu", "memory", "disk", "net")},
    "FREE-GPUS": _free_cards,
    "AT-RISK": lambda node: len(node["at_risk"]) or None,
}


def _describe(node: Json) -> None:
    def card_line(index: int, card: Json) -> str:
        kind = " ".join(filter(None, (card.get("model", "unknown"), show.amounts({"memory": card.get("memory")}))))
        health = "" if card.get("healthy", True) else ", unhealthy"
        return f"{kind}, {node['free']['gpus'][index]['share']:.0%} free{health}"

    show.details(
        [
            ("name", node["name"]),
            ("state", _state(node)),
            ("address", node.get("address")),
            ("last heard", show.when(node["heard_at"])),
            ("labels", ", ".join(f"{key}={value}" for key, value in node["labels"].items())),
            ("launches", "yes" if node["allow_launch"] else "no (master.allow_launch is off)"),
            ("lends at", node.get("serve")),
            ("at risk", ", ".join(node["at_risk"])),
            *((key, show.amounts(node[key])) for key in ("capacity", "reserved", "unmanaged", "free", "used")),
            *((f"gpu {index}", card_line(index, card)) for index, card in enumerate(node["capacity"].get("gpus", ()))),
        ]
    )


@click.command()
@click.argument("name", required=False)
@with_master
def nodes(api: Api, name: str | None, as_json: bool) -> None:
    """List the master's nodes with what is free on each, or show one.

    \b
    Examples:
      qosctl nodes
      qosctl nodes gpu-07
    """
    if name is None:
        if_empty = "No nodes. To join one, make its token: qosctl token create NAME --role node --node NAME"
        show.listing(api.all("nodes"), _COLUMNS, if_empty, as_json)
    else:
        (render.print_json if as_json else _describe)(api.ask("GET", route("nodes", name)))


@click.command()
@node_argument
@with_master
def cordon(api: Api, name: str, as_json: bool) -> None:
    """Place no more work on a node. What it has stays.

    \b
    Example:
      qosctl cordon gpu-07
    """
    show.result(api.ask("POST", route("nodes", name, "cordon")), f"{name} cordoned", as_json)


@click.command()
@node_argument
@with_master
def uncordon(api: Api, name: str, as_json: bool) -> None:
    """Let a node take work again, after cordon or drain.

    \b
    Example:
      qosctl uncordon gpu-07
    """
    show.result(api.ask("POST", route("nodes", name, "uncordon")), f"{name} uncordoned", as_json)


def _await_empty(api: Api, name: str, timeout_s: float) -> Json:
    deadline, said = time.monotonic() + timeout_s, ""
    while (node := api.poll(route("nodes", name)))["reserved"]["workloads"]:
        staying = [w for w in api.all("workloads", is_patient=True, node=name) if show.is_active(w)]
        left = [w["name"] for w in staying]
        listed = ", ".join(left[:MOST_NAMED]) + f" and {len(left) - MOST_NAMED} more" * (len(left) > MOST_NAMED)
        if left and not node["cordoned"]:
            raise Refused(f"{name} was uncordoned while it still had {listed}. Drain it again.")
        if left and all("attach" in w["spec"] for w in staying):
            raise Refused(f"{name} has only attached workloads left, which cannot move: {listed}. Delete those.")
        if left and time.monotonic() > deadline:
            raise Refused(f"{name} still has {listed}. It goes on draining; make room elsewhere, or delete those.")
        if left and listed != said:
            click.echo(render.plain(f"waiting for {listed}"), err=True)
        said = listed
        time.sleep(POLL_S)
    return node


@click.command()
@node_argument
@click.option("--wait", is_flag=True, help="Return when it has no workload left.")
@click.option("--timeout", metavar="TIME", callback=as_seconds, help="With --wait: exit with 1 after this long.")
@with_master
def drain(api: Api, name: str, wait: bool, timeout: float | None, as_json: bool) -> None:
    """Cordon a node, and move its workloads to others.

    \b
    Example:
      qosctl drain gpu-07 --wait --timeout 10min
    """
    if timeout and not wait:
        raise BadInput("--timeout limits the wait. Add --wait.")
    node = api.ask("POST", route("nodes", name, "drain"))
    if wait:
        node = _await_empty(api, name, timeout or math.inf)
    left = node["reserved"]["workloads"]
    show.result(node, f"{name} is draining; workloads left: {left}" if left else f"{name} drained", as_json)


@click.command()
@node_argument
@with_master
def forget(api: Api, name: str, as_json: bool) -> None:
    """Remove a node from the master. It comes back if its agent runs on with a valid token.

    \b
    Example:
      qosctl drain gpu-07 --wait && qosctl token revoke gpu-07 && qosctl forget gpu-07
    """
    api.ask("DELETE", route("nodes", name))
    show.result({"forgotten": name}, f"{name} forgotten", as_json)


COMMANDS = (nodes, cordon, uncordon, drain, forget)
