"""A cluster with one of everything, all that the API shows of one, and qosmaster's other commands."""

import base64
import subprocess

from testbed.agent import BIN
from testbed.waiting import PATIENCE

OUTPUT = "caf\u00e9 'quoted' \0 \\ \x1b[0m\n"
RUN = {"command": ["sleep", "60"], "env": {"GREETING": "it's \u00fc"}}
CAPACITY = {"disk": "1Ti", "net": "10gbit", "gpus": [{"model": "A10", "memory": "24Gi"}] * 2}


def qosmaster(*arguments, code=0, enter=()):
    """Gives what it wrote."""
    command = [*enter, BIN / "qosmaster", *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=60 * PATIENCE)
    assert done.returncode == code and "Traceback" not in done.stdout, done.stdout
    return done.stdout


def furnish(master):
    """Gives the secret of the tenant's token."""
    master.put_node("n1", 8, **CAPACITY)
    master.put_node("n2", 2)
    master.call("PUT", "/v1/tenants/search", {"quota": {"cpu": 20, "memory": "64Gi", "gpu": 2}, "max_priority": 500})
    token = master.new_token("search", "tenant", tenant="search")
    master.new_token("n1", "node", node="n1")
    here = {"node_selector": {"node": "n1"}}
    target = {"sla": {"rate": 30}, "profile": "render", "gpu": {"min": 0.25, "memory": "5Gi", "count": 2}}
    phases = {
        "running": (
            master.submit("running", token=token, run=RUN, memory="5Gi", **target),
            {"sla": "met", "reason": "31 a second", "observed": {"rate": 31}, "need": {"cpu": 0.75, "gpu": 0.3}},
        ),
        "succeeded": (master.submit("succeeded", run=RUN, **here), {"exit_code": 0}),
        "failed": (master.submit("failed", run=RUN, **here), {"exit_code": 3, "restarts": 2, "message": "it's over"}),
        "refused": (master.submit("refused", run=RUN, **here), {"message": "no such user"}),
    }
    log = {"offset": 0, "data": base64.b64encode(OUTPUT.encode()).decode()}
    progress = [
        {"name": phase, "generation": item["generation"], "phase": phase, "log": log, **more}
        for phase, (item, more) in phases.items()
    ]
    report = {"workloads": progress, "labels": {"zone": "a"}, "used": {"cpu": 1.5}, "unmanaged": {"cpu": 0.25}}
    master.put_node("n1", 8, report=report, **CAPACITY)
    master.submit("placed", disk="100Gi", net={"min": "5gbit"}, cpu={"min": 3}, **here)
    master.submit("queued", 202, "queue=true", cpu={"min": 6})
    master.submit("draining", attach={"unit": "api.service"}, best_effort=True, node_selector={"node": "n2"})
    master.call("POST", "/v1/nodes/n2/drain")
    return token


def visible(master):
    """But for what the passing of time changes."""
    shown = {}
    for kind in ("workloads", "nodes", "tenants", "tokens", "profiles"):
        passing = {"workloads": ("reasons",), "nodes": ("state", "heartbeat_seconds")}.get(kind, ())
        items = master.all(f"/v1/{kind}")
        shown[kind] = {item["name"]: {key: item[key] for key in item.keys() - passing} for item in items}
    shown["logs"] = {name: master.request("GET", f"/v1/workloads/{name}/logs").body for name in shown["workloads"]}
    return shown | {"events": master.call("GET", "/v1/events?limit=1000")["items"]}
