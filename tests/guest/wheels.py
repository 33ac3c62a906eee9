"""Wheels for the guest, which has no network, and runs Python some twenty times slower than the host."""

import importlib.util
import py_compile
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

SEEDS = Path("/usr/share/python-wheels")  # what Debian's `python -m venv` installs
LIBRARIES = "/srv/libraries"  # the host's, mounted where a service that sees no home folder can read them


def build(source, folder):
    """The product alone. It finds what it depends on in LIBRARIES, since pip would take minutes to unpack that."""
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "--wheel-dir", folder]
    subprocess.run([*pip, source], check=True)
    [wheel] = folder.glob("*.whl")
    _repack(wheel, _with_byte_code)
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("libraries.pth", f"{LIBRARIES}\n")


def seed(folder):
    """Stand-ins for SEEDS, without sources: venv would compile each one, and cannot be told not to."""
    for wheel in list(shutil.copytree(SEEDS, folder).glob("*.whl")):
        _repack(wheel, _as_byte_code if wheel.name.startswith("pip-") else _hollow)


def _repack(wheel, change):
    """`change` gives the files that take the place of each one. They are stored uncompressed."""
    with zipfile.ZipFile(wheel) as old:
        members = [(member, old.read(member)) for member in old.infolist()]
    with zipfile.ZipFile(wheel, "w") as new:
        for member, content in members:
            for name, changed in change(member.filename, content).items():
                stored = zipfile.ZipInfo(name)
                stored.external_attr = member.external_attr
                new.writestr(stored, changed)


def _hollow(name, content):
    return {name: content} if name.partition("/")[0].endswith(".dist-info") else {}


def _with_byte_code(name, content):
    cached = {importlib.util.cache_from_source(name): _compile(name, content)} if name.endswith(".py") else {}
    return {name: content} | cached


def _as_byte_code(name, content):
    return {f"{name}c": _compile(name, content)} if name.endswith(".py") else {name: content}


def _compile(name, source):
    """Not tied to the source's time, which pip does not keep."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "source.py")).write_bytes(source)
        mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
        return Path(py_compile.compile(path, dfile=name, doraise=True, invalidation_mode=mode)).read_bytes()
