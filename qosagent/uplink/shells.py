"""Waits for the master's calls for shells, on a thread of its own, and starts an attendant for each.

The attendant dials the master itself, so no byte of a shell passes through the agent. It ends the shell once its socket
to the agent is closed.
"""

import asyncio
import contextlib
import json
import logging
import os
import random
import shlex
import shutil
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn, Self

import websockets

from qosagent.launch import starter
from qosagent.master_client import MasterClient, MasterError
from qosagent.master_socket import MasterSocket, dial
from qosagent.model.config import Config
from qosagent.model.errors import Refused
from qosagent.model.shell import MOST_FOR_A_TENANT, MOST_ON_A_NODE, START_S, one_line
from qosagent.model.shell_messages import Call
from qosagent.model.validation import validate
from qosagent.model.wire import Json
from qosagent.racing import first_of
from qosagent.uplink import shell_rules
from qosagent.uplink.crew import Crew

LOOK_S = 0.25
BACK_OFF_BOUNDS_S = (0.2, 3.0)
OLDER_MASTER_S = 30.0  # between tries with one that takes no WebSocket, and logs each
LAST_WORD_S = 5.0  # for an attendant to tell its client why the shell is closed
REMEMBERED = 256  # calls, since the master repeats one until it is answered

log = logging.getLogger(__name__)


class Busy(Refused):
    pass


class NotRunning(Refused):
    pass


_KINDS: dict[type, str] = {Busy: "rate-limited", NotRunning: "wrong-state"}


@contextlib.contextmanager
def _listening(path: Path) -> Iterator[socket.socket]:
    """Through its folder's descriptor, since an address holds only 107 bytes."""
    path.parent.mkdir(0o700, exist_ok=True)
    folder = os.open(path.parent, os.O_PATH)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as listener:
            listener.setblocking(False)
            listener.bind(f"/proc/self/fd/{folder}/{path.name}")
            listener.listen(1)
            yield listener
    finally:
        os.close(folder)
        path.unlink(missing_ok=True)


class Shells:
    def __init__(self, config: Config, crew: Crew, cgroups_of: Callable[[str], list[str]], facts: Json) -> None:
        assert config.master
        self._node, self._folder = config.node or os.uname().nodename, Path(config.state_dir, "shells")
        self._master = config.master.url, config.master.token_path, config.master.ca_file
        self._crew, self._cgroups_of, self._facts = crew, cgroups_of, facts
        self._loop = asyncio.new_event_loop()
        self._closed = asyncio.Event()
        self._open: dict[asyncio.Task[None], Call] = {}
        self._seen: dict[str, None] = {}

    def start(self) -> Self:
        threading.Thread(target=self._run, name="shells", daemon=True).start()
        return self

    def close(self) -> None:
        """Ends every shell, and does not wait."""
        self._loop.call_soon_threadsafe(self._closed.set)

    def _run(self) -> None:
        async def serve() -> None:
            await first_of(self._closed.wait(), self._stay_linked())
            await asyncio.gather(*self._open)

        shutil.rmtree(self._folder, ignore_errors=True)
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())

    async def _stay_linked(self) -> NoReturn:
        failures = 0
        while True:
            # Not before the master has taken this agent for the node, or a second one of its name would get the calls.
            while not (self._facts["master"] or {}).get("connected"):
                await asyncio.sleep(LOOK_S)
            try:
                async with dial(MasterClient(*self._master), f"/v1/nodes/{self._node}/shells", {}) as link:
                    await link.receive()
                    log.info("the master may open shells here")
                    failures = 0
                    while True:
                        await self._take(link, await link.receive())
            except Exception as error:  # SLAs matter more than shells
                if (failures := failures + 1) == 3:
                    log.warning("no shell can be opened here: %s", error, exc_info=not isinstance(error, Refused))
                if failures >= 3 and isinstance(error, MasterError) and 400 <= error.status < 500 and not error.type:
                    await asyncio.sleep(OLDER_MASTER_S)
            longest_s = min(BACK_OFF_BOUNDS_S[0] * 2 ** min(failures, 10), BACK_OFF_BOUNDS_S[1])
            await asyncio.sleep(longest_s * random.uniform(0.5, 1))

    async def _take(self, link: MasterSocket, message: Json | bytes) -> None:
        if not isinstance(message, dict) or message["type"] != "call":
            return
        call = validate(Call, message.get("call"))
        if call.id in self._seen or call in self._open.values():
            return
        self._seen = dict.fromkeys([*self._seen, call.id][-REMEMBERED:])
        if len(self._open) >= MOST_ON_A_NODE:
            await self._refuse(link, call, Busy(f"{self._node} has {MOST_ON_A_NODE} shells open. Close one."))
        elif call.tenant and sum(one.tenant == call.tenant for one in self._open.values()) >= MOST_FOR_A_TENANT:
            why = f"{call.tenant} has {MOST_FOR_A_TENANT} shells open on {self._node}. Close one."
            await self._refuse(link, call, Busy(why))
        else:
            task = asyncio.create_task(self._follow(link, call))
            self._open[task] = call
            task.add_done_callback(self._open.pop)

    async def _refuse(self, link: MasterSocket, call: Call, error: Exception) -> None:
        log.info("%s: shell %s for %s is refused: %s", call.name, call.id[:8], one_line(call.by), error)
        await link.say({"id": call.id, "kind": _KINDS.get(type(error), "forbidden"), "detail": str(error)[:2000]})

    def _place(self, call: Call) -> Json:
        job = self._crew.job((call.name, call.generation))
        if not (job and job.holds):
            raise NotRunning(f"{call.name} is no longer running on {self._node}.")
        return shell_rules.place(call, job, self._crew.means.config(), self._cgroups_of)

    async def _follow(self, link: MasterSocket, call: Call) -> None:
        try:
            orders = {"call": call.model_dump(), "place": self._place(call), "master": self._master, "node": self._node}
            reader, writer = await asyncio.open_unix_connection(sock=await self._summon(call))
            with contextlib.closing(writer):
                writer.write(json.dumps(orders).encode() + b"\n")
                await first_of(self._hear(call, reader), self._dismiss_in_time(call, writer))
        except Refused as error:
            await self._refuse(link, call, error)
        except OSError as error:
            cause = error.strerror or "its attendant did not start"
            await self._refuse(link, call, Refused(f"{self._node} could not open it: {cause}. See its system log."))

    async def _summon(self, call: Call) -> socket.socket:
        means, path = self._crew.means, self._folder / call.id
        library = os.path.dirname(os.path.dirname(websockets.__file__))
        command = [*starter.python("qosagent.launch.shell.attendant", library), str(path)]
        with _listening(path) as listener:
            service = f"qos-{call.name}:shell-{call.id[:8]}.service"
            means.starter.start_beside(command, service, means.config().cgroup_root)
            async with asyncio.timeout(START_S):
                return (await self._loop.sock_accept(listener))[0]

    async def _hear(self, call: Call, reader: asyncio.StreamReader) -> None:
        """Until the attendant has gone."""
        about, has_begun = f"{call.name}: shell {call.id[:8]} for {one_line(call.by)}", False
        how = "its attendant was killed"
        with contextlib.suppress(ConnectionError):
            async for line in reader:
                kind, text = json.loads(line)
                if kind == "begun":
                    has_begun, what = True, one_line(shlex.join(call.command)) or "a shell"
                    log.info("%s runs as %s: %s", about, text, what)
                else:
                    how = text
        if not has_begun:
            raise Refused(how)
        log.info("%s has ended: %s", about, one_line(how))

    async def _dismiss_in_time(self, call: Call, writer: asyncio.StreamWriter) -> None:
        """The rules are gone through again only when the configuration has changed."""
        config = None
        try:
            while not self._closed.is_set():
                job, now = self._crew.job((call.name, call.generation)), self._crew.means.config()
                if now is not config or not (job and job.holds):
                    config = now
                    self._place(call)
                await asyncio.sleep(LOOK_S)
            why = f"{self._node} has stopped taking shells."
        except NotRunning:
            why = f"{call.name} has ended, so its shell is closed."
        except Refused as error:
            why = str(error)
        writer.write(json.dumps(why).encode() + b"\n")
        await asyncio.sleep(LAST_WORD_S)
