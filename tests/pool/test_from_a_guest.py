"""An emulated machine with no device borrows one, over a tap in the test's own namespace."""

import os
import shlex
import subprocess

import pytest

from testbed.agent import BIN
from testbed.gpu import ONE_THREAD
from testbed.pool import Pool
from tests.guest.test_guest import boot


@pytest.mark.guest
@pytest.mark.timeout(600)
def test_a_program_in_a_guest_gets_the_local_results(box, calls, tmp_path):
    pool = Pool(box)
    pool.serving("n")
    router = pool.network.router
    router.sh("ip tuntap add tap0 mode tap")
    router.address("tap0", 3, 1)
    machine = "GUEST_MACHINE=-smp 1 -nic tap,ifname=tap0,script=no,downscript=no,model=virtio-net-pci"
    commands = [
        "modprobe virtio_net && ip addr add 10.3.0.2/24 dev eth0 && ip link set eth0 up",
        "ip route add default via 10.3.0.1",
        "rm -r /etc/OpenCL/vendors/*",
        f"if {calls}; then exit 1; fi",
        shlex.join(["export", *(f"{name}={value}" for name, value in pool.master.env.items())]),
        f"{shlex.quote(str(BIN))}/qosctl run in-a-guest --gpu-remote --gpu-min 30% -- {calls} > /job/found",
    ]
    assert boot(tmp_path, commands, [*router.enter, "env", machine]).returncode == 0
    assert (tmp_path / "found").read_bytes() == subprocess.check_output([calls], env=os.environ | ONE_THREAD)
    assert "Traceback" not in pool.logs()
