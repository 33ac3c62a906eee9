"""The product as a user gets it: installed outside the checkout, and through the demo."""

import os
import re
import shutil
import stat
import subprocess
import sys
import zipfile

import pytest

from qosagent.gpu import library
from qosagent.model.errors import Refused
from testbed.agent import Agent
from testbed.checkout import REPO, copy_source
from testbed.sandbox import MOUNTS
from tests.system.checks import p90_of_service, spinning


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def pip(*arguments, **options):
    run(sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments, **options)


def new_python(folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder / "bin/python"


def ask_for_shim(python):
    """What the installed copy answers: a path, or a traceback that ends with the refusal."""
    code = "from qosagent.gpu import library; print(library.path(), end='')"
    return subprocess.run([python, "-Ic", code], text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


def loads(shim):
    env = os.environ | {"LD_PRELOAD": shim, "LD_BIND_NOW": "1"}
    return shim.endswith(".so") and os.path.realpath(shim) in run("cat", "/proc/self/maps", env=env)


@pytest.mark.timeout(600)
def test_a_copy_installed_from_a_git_url_has_its_shim_and_keeps_an_sla(box, tmp_path):
    copy = copy_source(tmp_path / "copy")
    for step in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-qm."],
    ):
        run("git", "-C", copy, *step)
    python = new_python(tmp_path / "env")
    pip("--python", python, "install", "--no-compile", f"git+file://{copy}")
    shutil.rmtree(copy)
    assert loads(ask_for_shim(python))
    run(python, "-Ic", "import qosagent.gpu.drivers.nvml")

    agent, service = Agent(box, tmp_path / "env/bin").start(), box.group("api")
    agent.manage(spinning(box, "hog", 4), "--best-effort")
    agent.manage(service, "--p90", "50ms")
    assert p90_of_service(service, agent) < 0.05
    agent.await_state("api", "met")
    agent.ctl("set-sla", "api", "--probe", f"http://{agent.ask('about')['metrics']}/metrics")
    agent.await_state("api", "met", "is within")  # through the helper process

    serve = [tmp_path / "env/bin/qosmaster", "serve", "--listen", "127.0.0.1:0"]
    master = box.start(serve, env=os.environ | {"STATE_DIRECTORY": str(tmp_path)}, stderr=subprocess.PIPE)
    assert any(b"is ready on" in line for line in master.stderr)  # so it has its libraries and its migrations


def test_a_wheel_from_the_sdist_suits_any_python_and_glibc_2_28(tmp_path):
    code = f"from setuptools import build_meta; build_meta.build_sdist({str(tmp_path)!r})"
    run(sys.executable, "-c", code, cwd=copy_source(tmp_path / "copy"))
    pip("wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir", "-w", tmp_path, *tmp_path.glob("*.tar.gz"))
    [wheel] = tmp_path.glob(f"*-py3-none-linux_{os.uname().machine}.whl")
    with zipfile.ZipFile(wheel) as archive:
        shim = archive.extract("qosagent/gpu/libqosgpu.so", tmp_path)
    assert loads(shim)

    # An old glibc looks for a symbol's version in the file that the library names for it.
    needs = re.findall(r"File: (\S+)|Name: (\S+) .*Version: (\d+)", run("readelf", "-W", "--version-info", shim))
    files, current = {}, None
    for file, version, index in needs:
        current = files[index] = file or current
        assert file or tuple(map(int, version.removeprefix("GLIBC_").split("."))) <= (2, 28), version
    imports = dict(re.findall(r"UND (\w+)@\S+ \((\d+)\)", run("readelf", "-W", "--dyn-syms", shim)))
    assert (files[imports["pthread_create"]], files[imports["dlopen"]]) == ("libpthread.so.0", "libdl.so.2")


def test_without_a_compiler_it_installs_and_says_how_to_build_the_shim_later(tmp_path):
    options = ["--no-deps", "--no-build-isolation", "--no-compile", "--ignore-installed", "--no-warn-script-location"]
    python, no_compiler = new_python(tmp_path / "env"), os.environ | {"CC": str(tmp_path / "missing")}
    pip("install", *options, "--prefix", tmp_path / "env", copy_source(tmp_path / "copy"), env=no_compiler)
    refusal = ask_for_shim(python)
    assert "Refused: the GPU shim was not built; install a C compiler" in refusal
    run("sh", "-c", refusal.rpartition(" and run ")[2].strip(), umask=0o077)
    assert loads(shim := ask_for_shim(python)) and os.stat(shim).st_mode & stat.S_IROTH


def test_the_shims_path_is_the_stable_link_only_if_that_leads_to_this_copy(tmp_path, monkeypatch):
    ours, other, link = tmp_path / "our copy.so", tmp_path / "other.so", tmp_path / "link.so"
    monkeypatch.setattr(library, "BUILT", str(ours))
    monkeypatch.setattr(library, "STABLE", str(link))
    ours.touch()
    other.touch()
    link.symlink_to(other)
    with pytest.raises(Refused, match=r"cannot carry the space or colon .*our copy"):
        library.path()
    link.unlink()
    link.symlink_to(ours)
    assert library.path() == str(link)


def test_the_demo_prints_both_runs_and_cleans_up():
    before = {path for mount in MOUNTS for path in mount.glob("qostest-*")}
    shown = run(REPO / "scripts/demo", "--seconds", "1")
    p99s = {
        label: float(ms) for label, ms in re.findall(r"\| (unmanaged|with an SLA) +\| ([\d.]+) ms .* \d+% of", shown)
    }
    assert p99s.keys() == {"unmanaged", "with an SLA"} and min(p99s.values()) > 0
    flows = re.findall(r"\| (\d+) Mbit/s +\| (\d+) Mbit/s", shown)
    assert len(flows) == 2 and int(flows[1][0]) > 2 * int(flows[0][0])
    assert {path for mount in MOUNTS for path in mount.glob("qostest-*")} == before
