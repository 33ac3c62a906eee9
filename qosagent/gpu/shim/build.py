"""`python build.py [OUTPUT [FLAG...]]` builds the shim with the compiler in CC. It needs only the standard library."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
OLDEST_GLIBC = (2, 28)
COMPILE = ["-std=gnu11", "-O2", "-D_GNU_SOURCE", "-fvisibility=hidden", "-Wall", "-Wextra", "-fPIC", "-pthread"]
LINK = ["-shared", "-Wl,-z,nodelete", "-Wl,-Bsymbolic-functions"]
FORMER_HOMES = {"libdl.so.2": ("dl",), "libpthread.so.0": ("pthread_", "__pthread_", "sem_")}


def build(output: Path = SOURCES.parent / "libqosgpu.so", flags: Sequence[str] = ()) -> None:
    compile_to(output, sorted(SOURCES.glob("*.c")), [*LINK, *flags])


def compile_to(output: Path, sources: Sequence[Path], flags: Sequence[str]) -> None:
    """Programs that have the old file mapped keep it. Raises OSError or CalledProcessError."""
    cc = shlex.split(os.environ.get("CC", "")) or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".") as folder:
        new = Path(folder, output.name)
        inputs = [*sources, *_stubs(cc, Path(folder))]
        subprocess.run([*cc, *COMPILE, "-Wl,--as-needed", "-o", new, *inputs, "-ldl", *flags], check=True)
        new.chmod(0o755)  # whatever the umask: programs of every user load it
        new.replace(output)


def _stubs(cc: list[str], folder: Path) -> list[Path]:
    """Libraries to link against, so that the shim loads in images that are older than this host.

    glibc 2.34 took libdl and libpthread into libc, and gave their functions new versions. It still serves the old
    versions under the old file names, whereas an old glibc serves nothing else.
    """
    old_versions = _superseded(cc)
    if "dlopen" not in old_versions:
        return []
    for library, prefixes in FORMER_HOMES.items():
        names = [name for name in old_versions if name.startswith(prefixes)]
        source, script = folder / "stub.c", folder / "stub.map"
        source.write_text("".join(f"void {name}(void) {{}}\n" for name in names))
        nodes: dict[str, str] = {}
        for name in names:
            nodes[old_versions[name]] = f"{nodes.get(old_versions[name], '')} {name};"
        script.write_text("".join(f"{version} {{{members} }};\n" for version, members in nodes.items()))
        options = ["-shared", "-fPIC", "-nostdlib", "-w", f"-Wl,-soname,{library}", "-Wl,--version-script,stub.map"]
        subprocess.run([*cc, *options, "-o", library, source.name], check=True, cwd=folder)
    return [folder / library for library in FORMER_HOMES]


def _superseded(cc: list[str]) -> dict[str, str]:
    """The functions of libc that have a version too new for the oldest glibc, each with the last one that is not."""
    libc = subprocess.run([*cc, "-print-file-name=libc.so.6"], check=True, stdout=subprocess.PIPE, text=True).stdout
    if not os.path.isabs(libc) or not shutil.which("readelf"):  # not glibc, or no binutils
        return {}
    table = subprocess.run(["readelf", "-W", "--dyn-syms", libc.strip()], stdout=subprocess.PIPE, text=True).stdout
    found = re.findall(r" (\w+)@@?GLIBC_([\d.]+)", table)
    symbols = sorted((tuple(map(int, version.split("."))), version, name) for name, version in found)
    too_new = {name for number, _, name in symbols if number > OLDEST_GLIBC}
    return {name: f"GLIBC_{version}" for number, version, name in symbols if number <= OLDEST_GLIBC and name in too_new}


if __name__ == "__main__":
    try:
        build(Path(sys.argv[1]), sys.argv[2:]) if sys.argv[1:] else build()
    except subprocess.CalledProcessError:
        sys.exit("error: the GPU shim did not compile; it needs a C compiler and the C library's headers")
    except OSError as error:
        sys.exit(f"error: the GPU shim cannot be built: {error}")
