"""What the node makes of an assignment. It does not rely on the master's checks."""

from qosagent.launch.images import FFMPEG_REPORT
from qosagent.launch.program import with_default_signal
from qosagent.model import loan
from qosagent.model.cluster import Assignment, Need
from qosagent.model.config import Config
from qosagent.model.errors import Refused
from qosagent.model.validation import validate
from qosagent.model.workload import Run, Workload

LENDER = Run(command=("qos-lender",))


def _with_floors(workload: Workload, floors: Need) -> Workload:
    spec = workload.canonical()
    for key, floor in (("cpu", round(floors.cpu, 3)), ("net", floors.net), ("gpu", round(floors.gpu, 3))):
        section = getattr(workload, key)
        if section is not None and (floor := min(floor, section.max or floor)) > (section.min or 0):
            spec[key] = spec.get(key, {}) | {"min": f"{floor}bit" if key == "net" else floor}
    run = workload.run
    if run and run.command and not workload.sla.latencies:  # ffmpeg reports none, and the master has accepted it
        spec = with_default_signal(spec, list(run.command))
    if run and run.image and spec.get("signal") == {"ffmpeg": {}}:
        spec["signal"] = {"ffmpeg": {"path": FFMPEG_REPORT}}
    return validate(Workload, spec)


def workload_of(assignment: Assignment) -> Workload:
    """The document to enforce."""
    workload = validate(Workload, assignment.spec)
    if workload.name != assignment.name:
        raise Refused(f"name: the document is for {workload.name}, and the assignment for {assignment.name}.")
    if assignment.loan:
        loan.check(workload)
        assert workload.gpu
        workload = workload.model_copy(update={"gpu": workload.gpu.model_copy(update={"remote": False}), "run": LENDER})
    if assignment.confined and workload.attach:
        raise Refused("attach: a tenant may not attach to what is on a node. Use run.")
    if assignment.confined and workload.net.names_a_guest:
        key = workload.net.given("device", "address")[0]
        raise Refused(f"net.{key}: a tenant may not shape traffic that is not its own. Leave it out.")
    if workload.run and workload.run.runtime and not workload.run.image:
        raise Refused("run.runtime: it has no image to run. Add run.image, or leave this out.")
    return _with_floors(workload, assignment.floors)


def check_launch(config: Config, dry_run: bool, is_loan: bool = False) -> None:
    if dry_run:
        raise Refused("the node's agent is on a dry run, so it starts nothing. Start it without --dry-run.")
    if is_loan and not (config.master and config.gpu.serve):
        raise Refused("this node lends no device. Set gpu.serve in its agent's configuration.")
    if not (is_loan or (config.master and config.master.allow_launch)):
        raise Refused("this node does not start work. Set master.allow_launch in its agent's configuration.")
