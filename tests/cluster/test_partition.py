"""A node that is cut off from the master, and comes back."""

import time

from testbed.audit import audit, audit_emptied
from testbed.partition import SplitCluster
from testbed.sandbox import CONTENDED_CPU, SPIN
from testbed.waiting import until

FPS = 20


def test_a_cut_off_node_keeps_its_sla_its_work_is_placed_again_and_the_old_copy_stops_on_healing(box):
    cluster = SplitCluster(box, "--lost-after", "5s")
    master, here = cluster.master, {"node_selector": {"node": "n1"}}
    first, _ = cluster.node("n1", cpu={"cpus": str(CONTENDED_CPU)}), cluster.node("n2")
    master.put_node("n1")  # before its agent can report how busy this machine is
    run = {"command": cluster.witness("frames", "rate", 120, 2)}
    kept = master.submit("frames", sla={"rate": FPS}, cpu={"min": 0.05}, run=run, **here)
    master.submit("hog", best_effort=True, run={"command": ["timeout", "120", *SPIN]}, **here)
    master.submit("mover", memory="64Mi", run={"command": cluster.witness("mover", "job", 120)})
    cluster.start()
    for name in ("frames", "hog", "mover"):
        master.await_state(name, "running")
    first.await_state("frames", "met")
    assert cluster.running_on("mover") == ["n1"], cluster.logs()

    cluster.cut("n1")
    cut_at = time.monotonic()
    until(lambda: cluster.running_on("mover") == ["n1", "n2"], cluster.logs, 30)
    assert cluster.reported("n1")["state"] == master.workload("frames")["state"] == "lost"
    first.await_state("frames", "met")
    (frames,) = cluster.copies("frames")
    counts = [frames.seconds().get(second, [0])[0] for second in range(int(cut_at), int(time.monotonic()) - 1)]
    assert sum(counts) >= 0.8 * FPS * len(counts) > 0, counts
    audit(master)

    cluster.heal("n1")
    until(lambda: cluster.running_on("mover") == ["n2"], cluster.logs, 40)
    assert master.await_state("frames", "running")["generation"] == kept["generation"]
    assert cluster.copies("frames") == [frames] and frames.is_alive()
    assert audit(master)["mover"]["node"] == "n2"
    assert [cluster.reported(name)["reserved"]["memory"] for name in ("n1", "n2")] == [0, 64 << 20]
    assert cluster.leftovers()
    audit_emptied(master)
    until(lambda: not cluster.leftovers(), cluster.leftovers)
    assert "Traceback" not in cluster.logs(), cluster.logs()
