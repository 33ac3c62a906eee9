"""Both ends, built with sanitizers and with warnings as errors, go through every call. A door stands for the agent."""

import contextlib
import os
import secrets
import subprocess
import sys

import pytest

from qosagent.pool import programs
from qosagent.pool.door import Door
from qosagent.pool.remote import build
from testbed.gpu import ONE_THREAD

KEEPS = """
import ctypes, sys, time
library = ctypes.CDLL(sys.argv[1])
while library.qos_keeper_dial(sys.argv[2].encode()):
    time.sleep(0.05)
print(library.qos_keeper_greet(), flush=True)
while not library.qos_keeper_beat():
    time.sleep(0.25)
"""
OPTIONS = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1"}


@pytest.mark.parametrize("kind", ["address,undefined", pytest.param("thread", marks=pytest.mark.slow)])
def test_nothing_is_reported(box, calls, kind):
    for name in (build.CLIENT, build.SERVER):
        build.build(box.folder / name, ["-g", "-O0", "-Werror", f"-fsanitize={kind}", "-fno-sanitize-recover=all"])
    runtime = subprocess.check_output(["gcc", f"-print-file-name=lib{kind[0]}san.so"], text=True).strip()
    device = subprocess.check_output(["clinfo", "--list"], text=True).partition("Device #0: ")[2].strip()
    with contextlib.closing(Door("127.0.0.1:0", lambda _: ("loan", 0), lambda _: None).start()) as door:
        loan = f"{secrets.token_hex(16)} {secrets.token_hex(32)} {door.facts['address'].replace(':', ' ')}"
        env = os.environ | ONE_THREAD | OPTIONS | {"QOS_LOAN": loan, "QOS_LOAN_DEVICE": device}
        server = box.start(["setarch", "-R", box.folder / build.SERVER], env=env, stderr=subprocess.PIPE, text=True)
        keeper = box.start([sys.executable, "-c", KEEPS, programs.client(), loan], stdout=subprocess.PIPE)
        assert keeper.stdout.readline() == b"0\n"
        env |= {"OCL_ICD_VENDORS": str(box.folder / build.CLIENT)}
        command = ["setarch", "-R", "env", f"LD_PRELOAD={runtime}", calls]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        keeper.kill()
        said = server.communicate(timeout=30)[1]
    assert done.returncode == 0 and done.stdout.endswith("done\n"), done.stderr + said
    assert server.returncode == 0 and "Sanitizer" not in said and "runtime error" not in said, said
