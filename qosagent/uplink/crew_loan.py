"""How the server of a loan is started."""

import glob
import os

from qosagent.launch import accounts
from qosagent.launch.folder import FIRST_OPENED, Orders
from qosagent.model.config import Config
from qosagent.model.errors import Refused
from qosagent.model.loan import Credentials
from qosagent.model.workload import Workload
from qosagent.pool import programs

DEVICE_FILES = ("/dev/dri/renderD*", "/dev/kfd", "/dev/nvidia[0-9c]*")


def account(workload: Workload, config: Config) -> accounts.Account:
    """One for each tenant's loans, which owns nothing else. It has the groups that open the node's GPUs."""
    private = accounts.private(f"loans of {workload.tenant or 'no tenant'}", config.state_dir)
    groups = {os.stat(path).st_gid for pattern in DEVICE_FILES for path in glob.glob(pattern)} - {0}
    return accounts.Account("qos-lender", private.uid, private.gid, tuple(sorted(groups)))


def serving(orders: Orders, loan: Credentials, device: str, shim: dict[str, str]) -> Orders:
    """Root opens what the server needs, so that it runs under its limits wherever qosagent is installed."""
    if "OPENCL_LAYERS" not in shim:
        raise Refused("this node's GPU shim is missing or off, so no share could be held. See qosctl doctor there.")
    public, socket_name = os.path.split(shim["QOS_GPU_SOCKET"])
    opened = [programs.server(), shim["OPENCL_LAYERS"], public]
    server, layer, folder = (f"/proc/self/fd/{FIRST_OPENED + n}" for n in range(len(opened)))
    environment = orders.environment | {name: value for name, value in shim.items() if name.startswith("CUDA_")}
    environment |= {name: value for name, value in os.environ.items() if name.startswith(("OCL_ICD_", "POCL_"))}
    environment |= {"OPENCL_LAYERS": layer, "QOS_GPU_SOCKET": f"{folder}/{socket_name}", "HOME": "/proc/self/cwd"}
    environment |= {"QOS_LOAN": f"{loan.ticket} {loan.key}", "QOS_LOAN_DEVICE": device}
    return orders._replace(command=[server], environment=environment, opened=opened)
