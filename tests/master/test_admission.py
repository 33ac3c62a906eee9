"""Against a real master. Its nodes are plain PUTs, so that each test decides what they measure."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.master import Master

A10, T4 = {"model": "NVIDIA A10", "memory": "24Gi"}, {"model": "Tesla T4", "memory": "16Gi"}
JOB = {"run": {"command": ["render"]}, "sla": {"rate": 30}}


def refusal(master, name="refused", **document):
    problem = master.submit(name, 409, **document)
    assert problem["type"] == "no-capacity"
    return {reason["cause"]: (reason["nodes"], reason["message"]) for reason in problem["reasons"]}


def tell(master, item, cpu=4, phase="running", **progress):
    said = {"name": item["name"], "generation": item["generation"], "phase": phase, **progress}
    return master.put_node(item["node"], cpu, report={"workloads": [said]})


def assignments(master, node):
    return {item["name"]: item for item in master.call("GET", f"/v1/nodes/{node}/assignments")["items"]}


def test_the_same_document_again_is_answered_with_the_first_and_another_is_refused(master):
    master.put_node("n1")
    placed = master.submit("api", cpu={"min": 0.5}, memory="1Gi")
    assert (placed["state"], placed["node"], placed["gpus"]) == ("placed", "n1", [])
    assert master.submit("api", 200, memory="1024Mi", cpu={"min": "500m"}) == placed == master.workload("api")
    assert master.all("/v1/workloads") == [placed]
    assert master.submit("api", 409, cpu={"min": 1})["type"] == "name-taken"
    assert master.call("GET", "/v1/nodes/n1")["reserved"]["cpu"] == 0.5


def test_ten_tenths_fill_a_core_and_a_card_exactly(master):
    master.put_node("n1", cpu=1, gpus=[A10])
    for n in range(10):
        master.submit(f"w{n}", cpu={"min": 0.1}, gpu={"min": 0.1})
    assert "cpu" in refusal(master, cpu={"min": "1m"})
    assert "gpu" in refusal(master, gpu={"min": "0.1%"})
    master.call("DELETE", "/v1/workloads/w3", status=204)
    master.submit("w3", cpu={"min": 0.1}, gpu={"min": 0.1})


@pytest.mark.parametrize(
    ("capacity", "wanted", "cause"),
    [
        ({"memory": "4Gi"}, {"memory": "2Gi"}, "memory"),
        ({"disk": "20GB"}, {"disk": "10GB"}, "disk"),
        ({"net": "1gbit"}, {"net": {"min": "500mbit"}}, "net"),
        ({"workloads": 2}, {}, "workloads"),
        ({"gpus": [A10]}, {"gpu": {"memory": "12Gi"}}, "gpu"),
        ({"gpus": [A10] * 5}, {"gpu": {"min": "60%", "count": 2}}, "gpu"),
    ],
)
def test_each_resource_is_reserved(master, capacity, wanted, cause):
    master.put_node("n1", **capacity)
    master.submit("a", **wanted), master.submit("b", **wanted)
    assert list(refusal(master, **wanted)) == [cause]


def test_cards_are_chosen_by_model_and_health(master):
    master.put_node("n1", gpus=[T4, A10 | {"healthy": False}, A10, {"model": "A100"}])
    assert master.submit("a", gpu={"min": "100%", "models": ["a10"]})["gpus"] == [2]
    assert refusal(master, gpu={"min": "10%", "models": ["A10"]})["gpu"] == (
        1,
        "needs 10% of a card of model A10; most free is 0% and 24Gi, on card 2 of n1",
    )


def test_a_refusal_counts_the_nodes_for_each_cause_and_names_the_nearest_miss(master):
    for n in range(20):
        master.put_node(f"n{n}", cpu=3 if n == 17 else 2, report={"labels": {"zone": "a"}})
    master.put_node("small", cpu=8, memory="1Gi", report={"labels": {"zone": "a"}})
    master.put_node("elsewhere", cpu=8, report={"labels": {"zone": "b"}})
    found = refusal(master, cpu={"min": 5}, memory="2Gi", node_selector={"zone": "a"})
    assert found["cpu"] == (20, "needs 5 cores; most free is 3, on n17")
    assert found["memory"] == (1, "needs 2Gi of memory; most free is 1Gi, on small")
    assert (found["selector"][0], found["too-large"][0]) == (1, 0)
    assert master.submit("pinned", node_selector={"node": "n4"})["node"] == "n4"


def test_a_dry_run_answers_the_same_and_changes_nothing(master):
    master.put_node("n1", cpu=1)
    master.submit("cheap", cpu={"min": 1}, preemptible=True, priority=0)
    assert master.submit("dry", query="dry_run=true", cpu={"min": 1})["node"] == "n1"
    master.submit("dry", 202, query="dry_run=true&queue=true", cpu={"min": 2})
    assert [(item["name"], item["state"]) for item in master.all("/v1/workloads")] == [("cheap", "placed")]


def test_racing_clients_get_one_card_once_and_one_name_once(master):
    master.put_node("n1", gpus=[A10])
    documents = [{"name": f"w{n}", "gpu": {"min": "60%"}} for n in range(24)] + [{"name": "same"}] * 24
    with ThreadPoolExecutor(48) as pool:
        statuses = list(pool.map(lambda body: master.request("POST", "/v1/workloads", body).status, documents))
    assert sorted(statuses[:24]) == [201] + [409] * 23
    assert sorted(statuses[24:]) == [200] * 23 + [201]


def test_unmanaged_use_counts_until_it_ends(master):
    master.put_node("n1", report={"unmanaged": {"cpu": 3.5}})
    assert refusal(master, cpu={"min": 1})["cpu"][1].endswith(
        "most free is 0.5, on n1, where other work takes 3.5 cores"
    )
    master.put_node("n1")
    master.submit("a", cpu={"min": 4})


def test_a_node_with_an_sla_at_risk_takes_only_best_effort_work(master):
    master.put_node("n1", report={"at_risk": ["db"]})
    assert list(refusal(master, cpu={"min": 0.1})) == ["at-risk"]
    master.submit("batch", best_effort=True)


def test_only_a_node_that_allows_launches_gets_one(master):
    master.put_node("n1", report={"allow_launch": False})
    assert list(refusal(master, **JOB)) == ["launch"]


def test_a_measured_need_becomes_a_floor_and_is_kept_from_later_requests(master):
    master.put_node("n1")
    job = master.submit("job", **JOB)
    assert job["reserved"]["cpu"] == 0.5
    tell(master, job, need={"cpu": 3.0})
    assert assignments(master, "n1")["job"]["floors"]["cpu"] == 3.0
    assert "cpu" in refusal(master, cpu={"min": 1.5})
    tell(master, job, need={"cpu": 0.2})
    master.submit("later", cpu={"min": 3.8})


def test_a_need_that_grows_takes_nothing_that_was_promised_but_closes_the_node(master):
    master.put_node("n1")
    job = master.submit("job", **JOB)
    master.submit("other", cpu={"min": 3})
    assert tell(master, job, need={"cpu": 2.5})["reserved"]["cpu"] == 4
    master.call("DELETE", "/v1/workloads/other", status=204)
    assert refusal(master, cpu={"min": 2})["cpu"][1] == "needs 2 cores; most free is 1.5, on n1"
    assert tell(master, job, need={"cpu": 2.5})["reserved"]["cpu"] == 2.5


def test_a_change_to_a_measured_workload_needs_room_only_for_a_higher_rate_or_floor(master):
    def change(status=200, **patch):
        return master.call("PATCH", "/v1/workloads/job", patch, status).get("reserved", {}).get("cpu")

    master.put_node("n1")
    job = master.submit("job", cpu={"min": 1}, **JOB)
    master.submit("other", cpu={"min": 3})
    tell(master, job, need={"cpu": 0.2})
    assert (change(sla={"rate": 90}), change(cpu={"min": None})) == (1, 0.6)
    tell(master, job, need={"cpu": 4.4})
    assert change(sla={"rate": 60}) == 1
    change(409, sla={"rate": 90})
    master.put_node("n2", cpu=1)
    master.call("POST", "/v1/nodes/n1/drain")
    assert master.workload("job")["node"] == "n2"


def test_what_is_attached_to_may_be_the_unmanaged_use_but_gets_nothing_that_is_promised(master):
    master.put_node("n1", report={"unmanaged": {"cpu": 3}})
    master.submit("promised", cpu={"min": 1})
    assert "cpu" in refusal(master, attach={"unit": "db"}, cpu={"min": 3.5})
    master.submit("db", attach={"unit": "db"}, cpu={"min": 3})


def test_a_second_agent_of_one_name_and_a_node_of_another_cluster_are_turned_away(master):
    def report(status, **said):
        return master.call("PUT", "/v1/nodes/n1", {"capacity": {"cpu": 1, "memory": "1Gi"}, **said}, status)

    report(200, instance="first")
    assert report(409, instance="second")["type"] == "name-taken"
    assert report(409, instance="first", cluster="elsewhere")["type"] == "other-cluster"
    report(200, instance="first", cluster=master.call("GET", "/v1/nodes/n1/assignments")["cluster"])


def test_a_profile_sizes_later_workloads_by_their_rates_and_stays_its_tenants(master):
    master.put_node("n1")
    tell(master, master.submit("first", profile="hd", tenant="video", **JOB), need={"cpu": 0.3})
    faster = JOB | {"profile": "hd", "sla": {"rate": 60}}
    assert master.submit("second", tenant="video", **faster)["reserved"]["cpu"] == 0.6
    assert master.submit("stranger", tenant="games", **faster)["reserved"]["cpu"] == 0.5


def test_a_calibration_sizes_a_profile_and_a_senseless_one_does_not(master):
    samples = [
        {"profile": name, "model": {"rate": {"per_core": per_core, "most": 400}, "latencies": {}}}
        for name, per_core in (("calibrated", 100), ("senseless", 0))
    ]
    master.put_node("n1", report={"profiles": samples})
    assert master.submit("a", profile="calibrated", **JOB)["reserved"]["cpu"] == 0.315  # 30 / 100, and 5%
    assert master.submit("b", profile="senseless", **JOB)["reserved"]["cpu"] == 0.5


def test_a_change_is_admitted_again_and_a_refused_one_leaves_the_promise(master):
    master.put_node("n1", gpus=[A10])
    first = master.submit("a", cpu={"min": 1, "max": 4}, gpu={"min": "50%"})
    master.submit("b", cpu={"min": 1}, gpu={"min": "30%"})
    for growth in ({"cpu": {"min": 3.001}}, {"gpu": {"min": "71%"}}, {"gpu": {"memory": "25Gi"}}):
        assert master.call("PATCH", "/v1/workloads/a", growth, 409)["type"] == "no-capacity"
    for wrong in ({"name": "c"}, {"gpu": {"count": 2}}, {"cpu": {"min": 5}}, {"colour": 1}):
        master.call("PATCH", "/v1/workloads/a", wrong, 422)
    assert master.workload("a") == first
    changed = master.call("PATCH", "/v1/workloads/a", {"cpu": {"min": 3, "max": None}})
    assert (changed["spec"]["cpu"], changed["generation"]) == ({"min": 3}, first["generation"])
    assert master.call("GET", "/v1/nodes/n1")["free"]["cpu"] == 0


def test_a_finished_workload_frees_its_room_and_is_not_run_again(master):
    master.put_node("n1")
    job = master.submit("job", cpu={"min": 4}, **JOB)
    tell(master, job, phase="failed", exit_code=3)
    again = master.submit("job", 200, cpu={"min": 4}, **JOB)
    assert (again["state"], again["exit_code"], assignments(master, "n1")) == ("failed", 3, {})
    tell(master, job)
    assert master.workload("job")["state"] == "failed"
    master.submit("next", cpu={"min": 4})


def test_a_report_on_an_earlier_run_or_from_another_node_is_ignored(master):
    master.put_node("n1")
    old = master.submit("job", **JOB)
    master.call("DELETE", "/v1/workloads/job", status=204)
    new = master.submit("job", **JOB)
    tell(master, old, phase="succeeded")
    tell(master, new | {"node": "n2"}, phase="succeeded")
    assert master.workload("job")["state"] == "placed"


def test_a_refused_assignment_tries_the_other_nodes_and_then_fails_with_their_reasons(master):
    master.put_node("n1"), master.put_node("n2")
    job = master.submit("job", **JOB)
    assert tell(master, job, phase="refused", message="no such user")["reserved"]["workloads"] == 0
    moved = master.workload("job")
    assert {job["node"], moved["node"]} == {"n1", "n2"}
    tell(master, moved, phase="refused", message="not here either")
    assert "no such user" in master.await_state("job", "failed")["message"]


def test_logs_are_joined_without_repeats_and_bounded(master):
    def write(offset, data):
        tell(master, job, log={"offset": offset, "data": base64.b64encode(data).decode()})

    def read(after):
        return master.call("GET", f"/v1/workloads/job/logs?after={after}")

    master.put_node("n1")
    job = master.submit("job", **JOB)
    write(0, b"one\n"), write(0, b"one\ntwo \xc3")
    assert read(0) == {"text": "one\ntwo ", "next": 8, "skipped": 0, "ended": False}
    write(9, b"\xa9\0")
    assert read(8)["text"] == "é\0"
    for n in range(20):
        write(11 + n * 65536, b"x" * 65536)
    assert (len(read(0)["text"]), read(0)["skipped"]) == (1 << 20, 11 + 4 * 65536)


def test_a_waiting_node_is_answered_when_its_assignments_change(master):
    master.put_node("n1")
    poll = f"/v1/nodes/n1/assignments?known={master.call('GET', '/v1/nodes/n1/assignments')['revision']}&wait="
    master.call("GET", poll + "0.1", status=204)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(master.call, "GET", poll + "30")
        master.submit("job", **JOB)
        assert [item["name"] for item in waiting.result(10)["items"]] == ["job"]


def test_a_node_that_shrinks_keeps_its_promises_and_moves_what_was_on_a_lost_card(master):
    master.put_node("n1", gpus=[A10, A10])
    items = [master.submit(name, cpu={"min": 2}, gpu={"min": "100%"}) for name in "ab"]
    master.put_node("n1", cpu=2, gpus=[A10])
    master.put_node("n2", gpus=[A10])
    assert [master.workload(item["name"])["node"] for item in items] == ["n1", "n2"]


def test_a_report_on_a_lost_card_is_taken_after_a_restart(box):
    master = Master(box).start()
    master.put_node("n1", gpus=[A10])
    job = master.submit("job", gpu={"min": "50%"}, **JOB)
    master.put_node("n1")
    master.stop()
    tell(master.start(), job, need={"cpu": 1, "gpu": 0.7})
    master.call("PATCH", "/v1/workloads/job", {"priority": 200})
