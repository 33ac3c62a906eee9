"""Where the two ends of a loan are: the OpenCL driver that a borrower loads, and the server that a node runs."""

import os
import shlex
import sys

from qosagent.model.errors import Refused

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _built(name: str) -> str:
    if not os.path.isfile(path := os.path.join(_FOLDER, name)):
        command = shlex.join([sys.executable, os.path.join(_FOLDER, "remote/build.py")])
        raise Refused(f"{name} was not built. Install a C compiler (gcc and libc6-dev), and run {command}")
    return path


def client() -> str:
    return _built("libqosremote.so")


def server() -> str:
    return _built("qos-lender")
