"""Loans on a real master, with nodes that are plain requests."""

import json
from collections import Counter

import pytest

from testbed.audit import audit, audit_emptied

CARD = {"model": "A10", "memory": "24Gi"}


def lender(master, name, cards=1, serve="10.0.0.7:9470", **report):
    master.put_node(name, gpus=[CARD] * cards, report={"serve": serve, **report})


def borrow(master, name, status=201, token=None, gpu=(), **document):
    return master.call(
        "POST", "/v1/loans", {"name": name, "gpu": {"remote": True, **dict(gpu)}, **document}, status, token
    )


def path_of(loan):
    return f"/v1/loans/{loan['name']}?ticket={loan['ticket']}"


def tell(master, name, phase, **more):
    item = master.workload(name)
    lender(master, item["node"], workloads=[{"name": name, "generation": item["generation"], "phase": phase, **more}])


def test_it_reserves_a_share_on_a_node_that_lends_until_it_is_given_back(master):
    master.put_node("keeps", gpus=[CARD])
    assert [reason["cause"] for reason in borrow(master, "solve", 409)["reasons"]] == ["pool"]
    lender(master, "lends", allow_launch=False)
    loan = borrow(master, "solve", gpu={"min": "70%", "memory": "8Gi"})
    assert (loan["node"], loan["address"]) == ("lends", "10.0.0.7:9470")
    assert audit(master)["solve"]["reserved"]["gpu"] == pytest.approx(0.7)
    assert borrow(master, "more", 409, gpu={"min": "40%"})["type"] == "no-capacity"
    assert borrow(master, "solve", 409, gpu={"min": "70%", "memory": "8Gi"})["type"] == "name-taken"
    master.call("DELETE", path_of(loan), status=204)
    later = borrow(master, "solve", gpu={"min": "100%"})
    assert later["key"] != loan["key"]
    master.call("DELETE", path_of(loan), status=404)
    assert master.call("GET", path_of(later))["state"] == "placed"
    audit_emptied(master)


def test_loans_spread_over_nodes_and_cards(master):
    lender(master, "a", 2)
    lender(master, "b", 2)
    for number in range(8):
        borrow(master, f"loan{number}")
    places = Counter((item["node"], *item["gpus"]) for item in master.all("/v1/workloads"))
    assert places == {(node, card): 2 for node in "ab" for card in (0, 1)}


def test_a_node_that_listens_everywhere_is_given_by_its_address(master):
    lender(master, "n", serve="0.0.0.0:9470")
    assert borrow(master, "solve")["address"] == "127.0.0.1:9470"
    master.call(
        "PUT", "/v1/nodes/n?address=fd00::7", {"capacity": {"cpu": 1, "memory": 0, "gpus": [CARD]}, "serve": ":1"}
    )
    assert borrow(master, "other")["address"] == "[fd00::7]:1"


def test_only_the_borrower_and_the_node_see_the_key(master):
    lender(master, "n")
    loan = borrow(master, "solve")
    (assigned,) = master.call("GET", "/v1/nodes/n/assignments")["items"]
    assert assigned["loan"] == {"ticket": loan["ticket"], "key": loan["key"]}
    for path in (path_of(loan), "/v1/workloads", "/v1/workloads/solve", "/v1/events", "/v1/nodes/n"):
        assert loan["key"] not in json.dumps(master.call("GET", path))
    assert loan["key"] not in master.log()


def test_who_may_borrow_and_within_what(master):
    lender(master, "n")
    lab, other = (master.new_token(name, "tenant", tenant=name) for name in ("loans-lab", "loans-other"))
    node, reader = master.new_token("node", "node", node="elsewhere"), master.new_token("reader", "read-only")
    master.call("PUT", "/v1/tenants/loans-lab", {"quota": {"gpu": 0.5}})
    loan = borrow(master, "lab", token=lab, gpu={"min": "40%"})
    assert "quota" in borrow(master, "over", 409, lab, {"min": "20%"})["detail"]
    for stranger in (other, node):
        master.call("DELETE", path_of(loan), status=404, token=stranger)
    borrow(master, "no", 403, node, memory="1Gi")
    borrow(master, "no", 401, "")
    borrow(master, "no", 403, reader)
    borrow(master, "no", 403, node, priority=101)
    borrow(master, "no", 403, node, tenant="loans-lab")
    master.call("DELETE", path_of(borrow(master, "yes", token=node)), status=204, token=node)


@pytest.mark.parametrize(
    ("document", "field"),
    [
        ({"run": {"command": ["sh"]}}, "run"),
        ({"attach": {"pid": 5}}, "attach"),
        ({"net": {"device": "tap0"}}, "net.device"),
        ({"gpu": {"count": 2}}, "gpu.count"),
        ({"gpu": {"remote": False}}, "gpu.remote"),
    ],
)
def test_a_loan_is_nothing_else(master, document, field):
    lender(master, "n", 2)
    assert borrow(master, "odd", 422, **document)["detail"].startswith(field)
    borrow(master, "odd")
    master.call("PATCH", "/v1/workloads/odd", document, 422)


def test_it_never_runs_again_or_elsewhere(master):
    lender(master, "a")
    cheap = borrow(master, "cheap", gpu={"memory": "20Gi"}, best_effort=True, priority=1)
    master.submit("dear", gpu={"memory": "20Gi"})
    borrow(master, "steady")
    lender(master, "b")
    master.call("POST", "/v1/nodes/a/drain")
    master.await_state("dear", "placed")
    ended = master.call("GET", path_of(cheap))
    assert ended["state"] == "failed" and "dear" in ended["message"]
    for name, action in (("cheap", "start"), ("steady", "restart")):
        assert master.call("POST", f"/v1/workloads/{name}/{action}", status=409)["type"] == "wrong-state"
    assert master.workload("steady")["node"] == "a"
    assert borrow(master, "cheap")["node"] == "b"  # an ended loan does not keep its name


def test_one_that_a_node_refuses_goes_to_another_and_one_that_has_ended_well_is_forgotten(master):
    lender(master, "a")
    loan = borrow(master, "solve")
    lender(master, "b", serve="10.0.0.8:9470")
    tell(master, "solve", "refused", message="its shim is missing")
    master.await_state("solve", "placed")
    assert master.call("GET", path_of(loan))["address"] == "10.0.0.8:9470"
    tell(master, "solve", "succeeded", exit_code=0)
    master.call("GET", path_of(loan), status=404)
    audit_emptied(master)
