"""Builds the GPU shim, the two ends of a loan, and the console. Everything else is in pyproject.toml."""

import os
import runpy
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError, OptionError

BUILDERS = {
    "qosagent.gpu.libqosgpu": "qosagent/gpu/shim/build.py",
    "qosagent.pool.libqosremote": "qosagent/pool/remote/build.py",
    "qosagent.pool.qos-lender": "qosagent/pool/remote/build.py",
}


class BuildC(build_ext):
    def get_ext_filename(self, fullname):
        return fullname.replace(".", "/") + ".so" * fullname.rpartition(".")[2].startswith("lib")

    def build_extension(self, extension):
        output = Path(self.get_ext_fullpath(extension.name))
        output.unlink(missing_ok=True)  # a failure must not ship an earlier build
        try:
            runpy.run_path(BUILDERS[extension.name])["build"](output)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(error) from error  # which is only a warning, for an optional extension


class BuildWithConsole(build_py):
    def finalize_options(self):
        super().finalize_options()
        # Any folder counts as a package, and some in node_modules hold Python.
        self.packages = [
            name for name in self.packages if not name.startswith(("master.console.web", "master.console.static"))
        ]

    def run(self):
        super().run()
        wish = os.environ.get("QOS_CONSOLE") or "try"
        if wish not in ("try", "require", "skip"):
            raise OptionError(f"QOS_CONSOLE is {wish!r}. Write try, require or skip.")
        bundle, package = runpy.run_path("master/console/bundle.py"), Path(self.build_lib, "master/console")
        shutil.rmtree(package / "static", ignore_errors=True)  # build/ outlasts a build
        (package / "missing.txt").unlink(missing_ok=True)
        try:
            if wish == "skip":
                raise bundle["NotBuilt"]("it was built with QOS_CONSOLE=skip. Build it again without that.")
            if self.editable_mode:
                bundle["refresh"]()
            else:
                bundle["build"](package / "static")
        except bundle["NotBuilt"] as error:
            if wish == "require":
                raise SystemExit(f"error: the console is not built: {error}") from None
            self.warn(f"the console is not built: {error}")
            package.mkdir(parents=True, exist_ok=True)
            (package / "missing.txt").write_text(f"{error}\n")  # for scripts/install, since pip hides the warning


class AnyPythonWheel(bdist_wheel):
    def get_tag(self):
        return "py3", "none", super().get_tag()[2]  # none of it links to Python


setup(
    ext_modules=[Extension(name, sources=[], optional=True) for name in BUILDERS],
    include_package_data=False,  # MANIFEST.in is for the sdist alone
    cmdclass={"build_ext": BuildC, "build_py": BuildWithConsole, "bdist_wheel": AnyPythonWheel},
)
