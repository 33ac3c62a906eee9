"""One assignment, from its arrival until nothing of it is left on the node."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from qosagent.launch import accounts, images
from qosagent.launch.folder import ENDED, NEW, RUNNING, Orders
from qosagent.launch.starter import PATH, Starter
from qosagent.model.cluster import NOTICE_S, Assignment, Phase, Progress
from qosagent.model.config import Config
from qosagent.model.errors import Refused
from qosagent.model.validation import validate
from qosagent.model.wire import Json
from qosagent.model.workload import Workload
from qosagent.state.journal import boot_id
from qosagent.state.store import MASTER, Record
from qosagent.uplink import crew_loan, crew_rules
from qosagent.uplink.crew_run import Run

RETRY_S = 2.0

log = logging.getLogger(__name__)
Key = tuple[str, int]  # the name and the generation


class NotYet(Refused):
    """It is tried again, and is no reason to give the work to another node."""


class Node(Protocol):
    """The daemon's registry."""

    def assigned(self) -> Mapping[str, Record]: ...
    def hold(self, record: Record, gpus: Sequence[int]) -> None: ...
    def release(self, names: Sequence[str]) -> None: ...
    def refresh(self, urgent: frozenset[str]) -> None: ...
    def shim_environment(self, workload: Workload) -> dict[str, str]: ...
    def cpus(self) -> frozenset[int]: ...


@dataclass(frozen=True)
class Means:
    node: Node
    starter: Starter
    config: Callable[[], Config]
    statsd: str
    dry_run: bool
    outfit: Callable[[Workload, str, Mapping[str, bool]], tuple[list[str], Mapping[str, str]]]  # see images.Outfit

    @property
    def runs(self) -> Path:
        return Path(self.config().state_dir, "runs")


class Job:
    def __init__(self, key: Key, means: Means) -> None:
        self.name, self.generation = key
        self._means = means
        folder = means.runs / f"{self.name}@{self.generation}"
        self.run = Run(Path("/nonexistent") if means.dry_run else folder, means.starter)
        self.item: Json | None = self.run.orders.assignment if self.run.orders else None
        self.is_confirmed = False  # the master has listed it since the agent started
        self.left_at: float | None = None  # when it was superseded
        self.awaited: list[Job] = []  # superseded work that has to end before this starts
        self.holds = False  # the registry's workload of this name is this one
        self._applied: Json | None = None
        self._refusal = self._problem = ""
        self._retry_at = 0.0
        if self.run.orders and (record := means.node.assigned().get(self.name)):
            self.holds = record.site == self.run.orders.site

    @property
    def is_gone(self) -> bool:
        return self.left_at is not None and self.run.is_over and not self.holds

    @property
    def is_settled(self) -> bool:
        """Whether nothing is expected to happen in the next moments."""
        is_new = self.run.is_supervised and self.run.status.state in (NEW, ENDED)
        return self.left_at is None and not self.awaited and not is_new

    def step(self) -> None:
        before, now = self.run.status, time.monotonic()
        if not self.run.is_over:
            self.run.look()
        if self.holds and self.run.status.state == RUNNING and self.run.status != before:
            self._means.node.refresh(frozenset([self.name]))
        if now < self._retry_at:
            return
        try:
            if self.left_at is not None:
                self.run.dismiss()
            else:
                self.run.tend()
                self._follow()
            self._problem = ""
        except (Refused, OSError) as error:
            self._fail(error, now)
        if self.holds and self.run.is_over and (self.left_at is not None or self.run.status.state == ENDED):
            self._release()

    def _release(self) -> None:
        self._means.node.release([self.name])
        self.holds = False

    def _fail(self, error: Exception, now: float) -> None:
        if str(error) != self._problem:
            log.warning("%s, from the master: %s", self.name, error)
        is_under_way = self.run.has_begun or self.left_at is not None or (self.holds and not self.run.orders)
        if is_under_way or isinstance(error, NotYet) or not self.is_confirmed:
            self._problem, self._retry_at = str(error), now + RETRY_S
        elif self.run.orders:
            self.run.end(str(error))
        else:
            self._refusal = str(error)

    def _follow(self) -> None:
        run = self.run
        if self.item is None or self.item == self._applied or self._refusal or run.status.state == ENDED:
            return
        if not run.has_begun and (self.awaited or not self.is_confirmed):
            return
        assignment = validate(Assignment, self.item)
        workload = crew_rules.workload_of(assignment)
        if run.orders and crew_rules.workload_of(validate(Assignment, run.orders.assignment)).run != workload.run:
            raise Refused("run: it cannot change within a generation. Delete the workload, and submit it again.")
        if not workload.run:
            self._means.node.hold(Record(workload, MASTER, confined=assignment.confined), assignment.gpus)
            self.holds = True
        elif run.has_begun and run.orders:
            self._hold(workload, assignment, run.orders)
            run.order(run.orders._replace(assignment=self.item, memory_bytes=workload.memory))
        else:
            self._launch(workload, assignment, self.item)
        self._applied = self.item

    def _hold(self, workload: Workload, assignment: Assignment, orders: Orders) -> None:
        record = Record(
            workload,
            MASTER,
            launched=boot_id(),
            confined=assignment.confined,
            account=(orders.uid, orders.gid),
            workdir=orders.workdir,
            site=orders.site,
        )
        self._means.node.hold(record, assignment.gpus)
        self.holds = True

    def _launch(self, workload: Workload, assignment: Assignment, item: Json) -> None:
        assert workload.run
        means, config = self._means, self._means.config()
        crew_rules.check_launch(config, means.dry_run, bool(loan := assignment.loan))
        account = (
            crew_loan.account(workload, config) if loan else accounts.choose(workload, assignment.confined, config)
        )
        workdir = f"{config.work_dir}/{self.run.folder.name}"
        usual = {"PATH": PATH, "HOME": workdir, "USER": account.name, "LOGNAME": account.name, "LANG": "C.UTF-8"}
        assert config.master
        runtimes = images.runtimes(workload.run, config.master) if workload.run.image else {}
        has_engine = bool(runtimes) and images.APPTAINER not in runtimes
        site, service, cgroups = means.starter.site(self.name, self.generation, config.cgroup_root, has_engine)
        orders = Orders(
            assignment=item,
            command=list(workload.run.command),
            environment=usual | workload.run.env,
            shim={},
            statsd=means.statsd,
            ffmpeg=workload.signal.ffmpeg is not None,
            restart=workload.run.restart or "no",
            uid=account.uid,
            gid=account.gid,
            groups=list(account.groups),
            workdir=workdir,
            cpus=sorted(means.node.cpus()),
            memory_bytes=workload.memory,
            notice_s=NOTICE_S,
            site=site,
            service=service,
            cgroups=cgroups,
        )
        self._hold(workload, assignment, orders)
        try:
            if runtimes:
                outfit = partial(means.outfit, workload)
                orders = images.contained(orders, workload, account, runtimes, config.master, outfit)
            elif loan:
                [device] = means.node.assigned()[self.name].cards
                orders = crew_loan.serving(orders, loan, device, means.node.shim_environment(workload))
            else:
                shim = means.node.shim_environment(workload)
                cards = {name: value for name, value in shim.items() if name.startswith("CUDA_")}  # the master's choice
                orders = orders._replace(shim=shim, environment=orders.environment | cards)
            self.run.order(orders)
            self.run.start()
        except (Refused, OSError):
            self._release()
            raise
        log.info("%s: starting generation %d as %s", self.name, self.generation, account.name)

    def progress(self) -> Progress:
        status = self.run.status
        message = self._refusal or self._problem or status.message
        if self._refusal:
            phase = Phase.REFUSED
        elif status.state == ENDED and self.run.is_over:
            failure = Phase.REFUSED if status.exit_code is None and not status.restarts else Phase.FAILED
            phase = Phase.SUCCEEDED if status.exit_code == 0 else failure
        elif self.run.has_begun:
            has_run = status.state == RUNNING or (status.state == ENDED and status.exit_code is not None)
            phase = Phase.RUNNING if has_run else Phase.STARTING
        elif self.holds and not self.run.orders:
            phase = Phase.RUNNING
        else:
            phase = Phase.STARTING
            if self.awaited:
                message = f"waiting for {len(self.awaited)} superseded workload(s) to end"
            elif not self.is_confirmed:
                message = "the node has restarted, and waits for the master's word"
        return Progress(
            name=self.name,
            generation=self.generation,
            phase=phase,
            message=message[:2000].encode(errors="replace").decode(),
            exit_code=status.exit_code,
            restarts=status.restarts,
        )
