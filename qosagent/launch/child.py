"""The supervisor's child, from the fork to the program: it leaves behind all that it had from root."""

import contextlib
import os
import resource
import signal
from typing import NoReturn

from qosagent.cgroups import fs
from qosagent.launch import program
from qosagent.launch.folder import Orders
from qosagent.launch.site import Site

CANNOT_RUN = 127  # as in a shell
READY = b"\0"  # on the pipe of complaints: the node has done its part
_PR_SET_NO_NEW_PRIVS = 38
_OPEN_FILES = 1024  # the usual soft limit; select(2) fails above it


def _prepare(orders: Orders, site: Site, output: int) -> None:
    import ctypes  # here, so that the supervisor does not hold it for life

    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    os.setsid()
    with contextlib.suppress(PermissionError):  # in a container, it may not go below the container's own
        fs.write("/proc/self/oom_score_adj", "0")
    site.join()
    os.sched_setaffinity(0, orders.cpus)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(_OPEN_FILES, most), most))
    os.chdir(orders.workdir)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "no_new_privs cannot be set")
    os.setgroups(orders.groups)
    os.setresgid(orders.gid, orders.gid, orders.gid)


def _reachable(socket_path: str, public: int) -> str:
    """Where a folder above runtime_dir is closed to its account, it gets the public one as a descriptor."""
    folder, name = os.path.split(socket_path)
    if os.access(folder, os.X_OK):
        return socket_path
    os.set_inheritable(public, True)
    return f"/proc/self/fd/{public}/{name}"


def become(orders: Orders, site: Site, output: int, complaints: int) -> NoReturn:
    try:
        _prepare(orders, site, output)
        os.write(complaints, READY)  # from the next line on, its account could stop it while the supervisor waits
        public = os.open(os.path.dirname(orders.statsd), os.O_PATH)
        os.setresuid(orders.uid, orders.uid, orders.uid)
        os.environ.clear()
        os.environ.update(orders.environment)
        program.become(orders.command, _reachable(orders.statsd, public), orders.ffmpeg, orders.shim)
    except Exception as error:
        os.write(complaints, str(error).encode(errors="replace")[-1000:])
    finally:
        os._exit(CANNOT_RUN)
