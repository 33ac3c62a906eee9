"""Which cards each workload has, and what a program needs in its environment to use them under the shim."""

import glob
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from controllers.gpu.cards import Card, Request, pick
from qosagent.gpu import library
from qosagent.gpu.collector import Collector
from qosagent.model.config import GpuConfig
from qosagent.model.errors import Refused
from qosagent.model.ruled import standing_of
from qosagent.model.wire import Json
from qosagent.model.workload import Workload


def _requests(workloads: Mapping[str, Workload]) -> dict[str, Request]:
    sections = {name: workload.gpu for name, workload in workloads.items() if workload.gpu}
    return {name: Request(gpu.count, gpu.models, gpu.min or 0.0, gpu.memory) for name, gpu in sections.items()}


def _library_problem() -> str | None:
    try:
        library.path()
    except Refused as error:
        return str(error)
    return None


class Dealer:
    """Nothing is stored: after a restart of the agent, a workload keeps the cards that its programs are using."""

    def __init__(self, socket_path: str, collector: Collector) -> None:
        self.config = GpuConfig()
        self.askers: Mapping[str, Workload] = {}  # those whose documents need the shim
        self.pinned: Mapping[str, tuple[str, ...]] = {}  # the cards that the master chose
        self._socket_path = socket_path
        self._collector = collector
        self._picks: Mapping[str, tuple[str, ...] | str] = {}
        self._observed: frozenset[str] = frozenset()
        self._users: Mapping[str, str | None] = {}  # users' workloads, each with the one around it
        self._loads: Mapping[str, float] = {}
        self._inputs: object = None
        self._used: Mapping[str, Sequence[str]] = {}

    def _pick(
        self, workloads: Mapping[str, Workload], used: Mapping[str, Sequence[str]], pinned: Mapping[str, Sequence[str]]
    ) -> dict[str, tuple[str, ...] | str]:
        cards = {
            device.id: Card(device.model, device.memory_bytes, self._loads.get(device.id, 0.0), not device.problem)
            for device in self._collector.survey.devices
        }
        requests = _requests(workloads) if cards else {}
        kept = {name: pinned.get(name) or (*used.get(name, ()), *self.cards_of(name)) for name in requests}
        theirs = {name: requests.pop(name) for name in self._users if name in requests}  # these come last
        picks = pick(requests, cards, kept)
        if not theirs:
            return picks
        kept |= {name: ids for name, ids in picks.items() if not isinstance(ids, str)}
        theirs = {name: replace(request, among=self._around(name, picks)) for name, request in theirs.items()}
        return pick(requests | theirs, cards, kept) | picks

    def _around(self, name: str, picks: Mapping[str, tuple[str, ...] | str]) -> tuple[str, ...]:
        """The cards of the innermost workload around a user's that has any."""
        if (host := self._users.get(name)) is None:
            return ()
        cards = picks.get(host, "")
        return self._around(host, picks) if isinstance(cards, str) else cards

    def deal(
        self, workloads: Mapping[str, Workload], used: Mapping[str, Sequence[str]], devices: list[Json]
    ) -> set[str]:
        """Returns those whose cards or problem may have changed."""
        self._loads = {device["id"]: device["used_share"] for device in devices}
        self._observed = frozenset(name for name, workload in workloads.items() if workload.mode == "observe")
        self._users = {name: one.host for name, w in workloads.items() if (one := standing_of(w)).is_users}
        askers, survey = {n: w for n, w in workloads.items() if w.needs_the_shim}, self._collector.survey
        cards = [(device.id, device.problem, device.memory_bytes) for device in survey.devices]
        inputs = askers, cards, survey.problem, self.config, _library_problem(), self.pinned, self._users
        has_moved = any(set(used[name]) - set(self.cards_of(name)) for name in used.keys() & self._picks.keys())
        if inputs == self._inputs and not (has_moved and used != self._used):
            return set()
        before, self.askers, self._inputs, self._used = self.askers, askers, inputs, used
        self._picks = self._pick(workloads, used, self.pinned)
        return before.keys() | askers.keys()

    def check(
        self, after: Mapping[str, Workload], before: Mapping[str, Workload], pinned: Mapping[str, Sequence[str]]
    ) -> None:
        """Refuses only what a change adds, so that a card that has failed does not block every other change."""
        old, new = _requests(before), _requests(after)
        if new != old:
            may_lack = {name for name, cards in self._pick(before, {}, self.pinned).items() if isinstance(cards, str)}
            changed = {name for name, request in new.items() if request != old.get(name)}
            # A user's job that reserves nothing has no claim on its cards, so it blocks nobody's change.
            may_lack |= {
                name for name in self._users if name in new and not (new[name].floor or new[name].memory_bytes)
            }
            changed_last = dict(sorted(after.items(), key=lambda item: item[0] in changed))
            for name, cards in self._pick(changed_last, {}, pinned).items():
                if isinstance(cards, str) and (name in changed or name not in may_lack):
                    cause, _, remedy = cards.rpartition("; ")
                    raise Refused(f"{name}: gpu: {cause}. {remedy[:1].upper()}{remedy[1:]}.")

    def cards_of(self, name: str | None) -> tuple[str, ...]:
        cards = self._picks.get(name or "", "")
        return self._around(name or "", self._picks) if isinstance(cards, str) else cards

    def _shown(self, name: str | None) -> tuple[str, ...]:
        return self._around(name, self._picks) if name in self._observed else self.cards_of(name)

    def lines(self, name: str | None, tokens: Container[str] = ()) -> str:
        """The answer to a shim that asks for its cards. In a container that was given some, it can use no others."""
        shown, devices = self._shown(name), self._collector.survey.devices
        if 0 < len(given := tuple(device.id for device in devices if device.token in tokens)) < len(devices):
            shown = tuple(id for id in shown if id in given) or given
        hidden = [device.id for device in devices if shown and device.id not in shown]
        return "".join([*(f"+{id}\n" for id in shown), *(f"-{id}\n" for id in hidden)])

    def problem(self, name: str, is_seated: bool) -> str | None:
        workload, cards = self.askers.get(name), self._picks.get(name)
        if workload is None:
            return None
        if self.config.backend == "none":
            return "gpu.backend is none, so nothing on a GPU is controlled; change it in the agent's configuration"
        if workload.gpu and workload.gpu.remote:
            return "only a program that qosctl run --gpu-remote starts can borrow a device; this one has a local GPU"
        if isinstance(cards, str):
            return cards
        if is_seated:
            return None
        lack = self._collector.survey.problem or "no GPU was found; see qosctl doctor"
        return lack if workload.gpu and not cards else _library_problem()

    def environment(self, workload: Workload | None = None) -> dict[str, str]:
        """Empty where the shim would be of no use. Without a workload, what any program needs."""
        devices = self._collector.survey.devices
        try:
            path = library.path()
        except Refused:
            return {}
        may_draw = not workload or workload.needs_the_shim or (workload.sla.rate and workload.signal.takes_frames)
        has_card = any(not device.is_cpu or self.config.backend != "auto" for device in devices)
        variables = {"LD_PRELOAD": path} if may_draw or has_card or glob.glob("/dev/dri/renderD*") else {}
        if self.config.backend == "none" or not (variables or devices):
            return {}
        variables |= {"OPENCL_LAYERS": path, "QOS_GPU_SOCKET": self._socket_path}
        shown = self._shown(workload.name if workload else None)
        indices = [str(device.index) for device in devices if device.backend == "nvml" and device.id in shown]
        if 0 < len(indices) < len(devices):  # for libraries that count the cards by it; vLLM takes no UUIDs there
            variables |= {"CUDA_VISIBLE_DEVICES": ",".join(indices), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        return variables
