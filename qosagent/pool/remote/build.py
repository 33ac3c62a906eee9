"""`python build.py` builds both ends of a loan, as the shim is built. It needs only the standard library."""

import runpy
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
CLIENT, SERVER = "libqosremote.so", "qos-lender"
PROGRAM = ["-pie", "-fstack-protector-strong", "-Wl,-z,relro,-z,now", "-Wl,--wrap=__libc_start_main"]


def build(output: Path, flags: Sequence[str] = ()) -> None:
    """The one that `output` is named after."""
    shim = runpy.run_path(str(SOURCES.parent.parent / "gpu/shim/build.py"))
    part, linking = ("client", shim["LINK"]) if output.name == CLIENT else ("server", PROGRAM)
    shim["compile_to"](output, [SOURCES / "link.c", *sorted(SOURCES.glob(f"{part}/*.c"))], [*linking, *flags])


if __name__ == "__main__":
    try:
        for name in (CLIENT, SERVER):
            build(SOURCES.parent / name)
    except subprocess.CalledProcessError:
        sys.exit("error: the pool's programs did not compile; they need a 64-bit host, a C compiler and its headers")
    except OSError as error:
        sys.exit(f"error: the pool's programs cannot be built: {error}")
