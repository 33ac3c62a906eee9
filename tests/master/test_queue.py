"""Who gets room that is short: the queue, preemption, quotas, and nodes that leave."""

from testbed.master import Master
from testbed.waiting import until


def queue(master, name, cpu, status=202, **document):
    return master.submit(name, status, "queue=true", cpu={"min": cpu}, **document)


def delete(master, name):
    master.call("DELETE", f"/v1/workloads/{name}", status=204)


def states(master):
    return {item["name"]: item["state"] for item in master.all("/v1/workloads")}


def test_freed_room_goes_to_the_highest_priority_and_then_the_oldest(master):
    master.put_node("n1", cpu=1)
    master.submit("running", cpu={"min": 1})
    for name, priority in (("low", 99), ("older", 100), ("newer", 100), ("high", 101)):
        assert queue(master, name, 1, priority=priority)["reasons"][0]["cause"] == "cpu"
    order = ["running"]
    for _ in range(4):
        delete(master, order[-1])
        order += [name for name, state in states(master).items() if state == "placed"]
    assert order == ["running", "high", "older", "newer", "low"]


def test_a_large_request_does_not_starve_behind_small_ones(master):
    master.put_node("n1", cpu=4)
    for n in range(4):
        master.submit(f"small{n}", cpu={"min": 1})
    queue(master, "large", 4)
    for n in range(3):
        delete(master, f"small{n}")
        assert [r["cause"] for r in master.submit("direct", 409, cpu={"min": 1})["reasons"]] == ["held"]
        queue(master, f"later{n}", 1)
    delete(master, "small3")
    assert states(master) == {"large": "placed", "later0": "queued", "later1": "queued", "later2": "queued"}


def test_a_waiting_request_holds_one_node_and_only_against_those_it_outranks(master):
    for name in ("n1", "n2"):
        master.put_node(name, cpu=4)
    master.submit("a", cpu={"min": 2}, node_selector={"node": "n1"})
    master.submit("b", cpu={"min": 3}, node_selector={"node": "n2"})
    queue(master, "large", 4)
    assert master.submit("small", cpu={"min": 1})["node"] == "n2"
    assert master.submit("filler", cpu={"min": 1}, best_effort=True, priority=0)["node"] == "n1"
    assert master.submit("urgent", cpu={"min": 1}, priority=500)["node"] == "n1"
    delete(master, "a"), delete(master, "urgent")
    assert (states(master)["large"], states(master)["filler"]) == ("placed", "queued")


def test_one_that_is_larger_than_any_node_says_so_blocks_nobody_and_takes_a_node_that_joins(master):
    master.put_node("n1", cpu=4)
    assert "larger than any node" in queue(master, "huge", 64)["reasons"][-1]["message"]
    master.submit("small", cpu={"min": 4})
    master.put_node("n2", cpu=64)
    assert master.workload("huge")["node"] == "n2"


def test_a_request_behind_many_that_cannot_fit_is_still_placed(master):
    master.put_node("n1", cpu=1)
    master.submit("running", cpu={"min": 1})
    for n in range(120):
        queue(master, f"huge{n}", 2 + n)
    queue(master, "small", 1)
    delete(master, "running")
    assert master.workload("small")["state"] == "placed"


def test_preemption_takes_the_fewest_and_only_what_allows_it_at_a_lower_priority(master):
    layout = {
        "n1": [(1, 0, True)] * 4,
        "n2": [(1, 10, True), (2, 20, True), (1, 0, False)],
        "n3": [(4, 200, True)],
        "n4": [(4, 0, False)],
    }
    for node, workloads in layout.items():
        master.put_node(node, cpu=4)
        for n, (cpu, priority, preemptible) in enumerate(workloads):
            pinned = {"node_selector": {"node": node}, "priority": priority, "preemptible": preemptible}
            master.submit(f"{node}-{n}", cpu={"min": cpu}, **pinned)
    assert master.submit("urgent", cpu={"min": 2}, priority=200)["node"] == "n2"
    assert [name for name, state in states(master).items() if state == "queued"] == ["n2-1"]
    notice = master.call("GET", "/v1/events?workload=n2-1")["items"][-1]
    assert (notice["kind"], notice["message"]) == ("preempted", "preempted on n2 by urgent, of priority 200")
    master.submit("too-much", 409, cpu={"min": 4}, priority=200, node_selector={"node": "n2"})
    delete(master, "urgent")
    assert master.workload("n2-1")["node"] == "n2"


def test_an_attached_workload_that_is_preempted_or_refused_is_not_given_to_another_node(master):
    master.put_node("n1", cpu=1)
    master.submit("attached", attach={"pid": 4242}, cpu={"min": 1}, preemptible=True, priority=0)
    master.submit("urgent", cpu={"min": 1})
    master.put_node("n2")
    assert master.workload("attached")["state"] == "queued"
    delete(master, "urgent")
    item = master.workload("attached")
    assert (item["state"], item["node"]) == ("placed", "n1")
    refusal = {"name": "attached", "generation": item["generation"], "phase": "refused", "message": "no such process"}
    master.put_node("n1", cpu=1, report={"workloads": [refusal]})
    assert "no such process" in master.await_state("attached", "failed")["message"]


def test_a_victim_holds_no_room_against_those_who_could_preempt_it(master):
    master.put_node("n1", cpu=4)
    master.submit("victim", cpu={"min": 4}, preemptible=True, priority=99)
    master.submit("first", cpu={"min": 1})
    master.submit("second", cpu={"min": 1})
    master.submit("behind", 409, cpu={"min": 1}, priority=50)


def test_of_equally_few_victims_those_of_the_lowest_priorities_go(master):
    master.put_node("n1", cpu=10)
    for priority, cpu in ((0, 1), (1, 2.5), (2, 2.5), (90, 4)):
        master.submit(f"p{priority}", cpu={"min": cpu}, priority=priority, preemptible=True)
    master.submit("urgent", cpu={"min": 5})
    assert [name for name, state in states(master).items() if state == "queued"] == ["p1", "p2"]


def test_a_change_cannot_turn_borrowed_or_unsafe_room_into_a_promise(master):
    master.put_node("n1", cpu=4)
    master.submit("a", cpu={"min": 2})
    queue(master, "large", 4)
    master.submit("filler", cpu={"min": 1}, best_effort=True, priority=0)
    for change in ({"best_effort": None}, {"priority": 100}):
        assert master.call("PATCH", "/v1/workloads/filler", change, 409)["reasons"][0]["cause"] == "held"
    delete(master, "large")
    master.put_node("n1", cpu=4, report={"at_risk": ["a"]})
    assert master.call("PATCH", "/v1/workloads/filler", {"best_effort": None}, 409)["reasons"][0]["cause"] == "at-risk"
    master.call("PATCH", "/v1/workloads/a", {"cpu": {"min": 3}})


def test_a_tenant_holds_no_more_room_than_its_quota(master):
    for n in range(3):
        master.put_node(f"n{n}", cpu=4)
        master.submit(f"small{n}", cpu={"min": 1}, node_selector={"node": f"n{n}"})
    master.call("PUT", "/v1/tenants/greedy", {"quota": {"cpu": 4}})
    for n in range(3):
        queue(master, f"large{n}", 4, tenant="greedy")
    master.submit("a", cpu={"min": 3}), master.submit("b", cpu={"min": 3})
    master.submit("c", 409, cpu={"min": 3})


def test_a_quota_covers_cards_that_are_asked_for_without_a_share(master):
    master.put_node("n1", gpus=[{"memory": "24Gi"}])
    for quota in ({"gpu": 0}, {"gpu_memory": "8Gi"}):
        master.call("PUT", "/v1/tenants/render", {"quota": quota})
        assert master.submit("a", 409, tenant="render", gpu={"memory": "24Gi"})["reasons"][0]["cause"] == "quota"


def test_a_quota_counts_only_what_is_held(master):
    master.put_node("n1", cpu=8)
    master.call("PUT", "/v1/tenants/lab", {"quota": {"cpu": 2}})
    master.submit("a", tenant="lab", cpu={"min": 1.5})
    master.submit("a", 200, tenant="lab", cpu={"min": 1.5})
    master.submit("a", 409, tenant="lab", cpu={"min": 0.5})
    master.submit("nowhere", 409, tenant="lab", cpu={"min": 0.5}, memory="1Ti")
    assert master.submit("b", 409, tenant="lab", cpu={"min": 1})["reasons"] == [
        {"cause": "quota", "nodes": 0, "message": "needs 1 core of lab's cpu quota; 0.5 cores of 2 cores is left"}
    ]
    master.call("PATCH", "/v1/workloads/a", {"cpu": {"min": 2.5}}, 409)
    queue(master, "b", 2, tenant="lab")
    master.submit("stranger", cpu={"min": 6})
    assert master.call("GET", "/v1/tenants/lab")["reserved"]["cpu"] == 1.5
    delete(master, "a")
    assert master.workload("b")["state"] == "placed"


def test_a_cordon_keeps_work_and_a_drain_moves_each_only_once_it_has_a_place(master):
    master.put_node("n1")
    first = master.submit("job", cpu={"min": 2})
    master.submit("attached", attach={"unit": "db.service"})
    master.call("POST", "/v1/nodes/n1/cordon")
    assert master.put_node("n1")["cordoned"]
    assert master.submit("new", 409)["reasons"][0]["cause"] == "cordoned"
    master.call("POST", "/v1/nodes/n1/drain")
    assert master.workload("job")["node"] == "n1"
    master.call("DELETE", "/v1/nodes/n1", status=409)
    master.put_node("n2")
    moved = master.workload("job")
    assert (moved["node"], master.workload("attached")["node"]) == ("n2", "n1")
    assert moved["generation"] > first["generation"]
    assert master.call("POST", "/v1/nodes/n1/uncordon")["reserved"]["cpu"] == 0
    assert master.submit("new", cpu={"min": 4})["node"] == "n1"


def test_a_lost_nodes_work_is_placed_again_or_given_back_and_the_node_is_used_again(box):
    master = Master(box, "--lost-after", "2s").start()
    master.put_node("n1")
    small, large = master.submit("small", cpu={"min": 1}), master.submit("large", cpu={"min": 3})
    until(lambda: master.put_node("n2", cpu=2) and master.workload("small")["node"] == "n2", every_s=0.2)
    assert (master.workload("large")["state"], master.call("GET", "/v1/nodes/n1")["state"]) == ("lost", "lost")
    assert master.workload("small")["generation"] > small["generation"]

    assert master.put_node("n1")["reserved"]["cpu"] == 3
    assigned = master.call("GET", "/v1/nodes/n1/assignments")["items"]
    assert [(item["name"], item["generation"]) for item in assigned] == [("large", large["generation"])]
    assert master.submit("new", cpu={"min": 1}, node_selector={"node": "n1"})["node"] == "n1"
