"""The supervisor's child, from the fork to the program: it leaves behind all that it had from root."""

import contextlib
import os
import resource
import signal
import subprocess
from typing import NoReturn

from qosagent.cgroups import fs
from qosagent.launch import engine, program
from qosagent.launch.folder import FIRST_OPENED, Container, Orders
from qosagent.launch.site import Site
from qosagent.model.errors import Refused

CANNOT_RUN = 127  # as in a shell
READY = b"\0"  # on the pipe of complaints: the node has done its part
PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_OPEN_FILES = 1024  # the usual soft limit; select(2) fails above it


def prctl(option: int, value: int, what: str) -> None:
    import ctypes  # here, so that the supervisor does not hold it for life

    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"{what} cannot be set")


def _leave_the_supervisor(output: int) -> None:
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    os.setsid()
    with contextlib.suppress(PermissionError):  # in a container, it may not go below the container's own
        fs.write("/proc/self/oom_score_adj", "0")
    os.dup2(output, 1)
    os.dup2(output, 2)


def prepare(orders: Orders, site: Site) -> None:
    site.join()
    os.sched_setaffinity(0, orders.cpus)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(_OPEN_FILES, most), most))
    os.chdir(orders.workdir)
    prctl(_PR_SET_NO_NEW_PRIVS, 1, "no_new_privs")
    os.setgroups(orders.groups)
    os.setresgid(orders.gid, orders.gid, orders.gid)


def reachable(socket_path: str, public: int) -> str:
    """Where a folder above runtime_dir is closed to its account, it gets the public one as a descriptor."""
    folder, name = os.path.split(socket_path)
    if os.access(folder, os.X_OK):
        return socket_path
    os.set_inheritable(public, True)
    return f"/proc/self/fd/{public}/{name}"


def _ready_apptainer(path: str, scratch: str) -> None:
    """As the account, so that it learns nothing of files that are closed to it. A killed run leaves its scratch."""
    subprocess.run(["rm", "-rf", "--", scratch], stderr=subprocess.DEVNULL)
    os.makedirs(scratch, 0o700, exist_ok=True)
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        raise Refused(f"the image {path} cannot be read: {error.strerror}. Put it there for its account.") from None


def _become_client(orders: Orders, container: Container, complaints: int) -> NoReturn:
    """It stays root, and outside the work's cgroup. It must not start a container that nobody looks after."""
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL, "the signal for its parent's death")
    chosen = engine.choose(orders, container)
    os.write(complaints, READY)
    engine.become(orders, container, *chosen)


def become(orders: Orders, site: Site, output: int, complaints: int) -> NoReturn:
    try:
        _leave_the_supervisor(output)
        if orders.container:
            _become_client(orders, orders.container, complaints)
        prepare(orders, site)
        for number, path in enumerate(orders.opened, FIRST_OPENED):
            os.dup2(os.open(path, os.O_PATH), number)
        os.write(complaints, READY)  # from the next line on, its account could stop it while the supervisor waits
        public = os.open(os.path.dirname(orders.statsd), os.O_PATH)
        os.setresuid(orders.uid, orders.uid, orders.uid)
        if orders.image:
            _ready_apptainer(orders.image, orders.environment["APPTAINER_TMPDIR"])
        os.environ.clear()
        os.environ.update(orders.environment)
        program.become(orders.command, reachable(orders.statsd, public), orders.ffmpeg, orders.shim)
    except Exception as error:
        os.write(complaints, str(error).encode(errors="replace")[-1000:])
    finally:
        os._exit(CANNOT_RUN)
