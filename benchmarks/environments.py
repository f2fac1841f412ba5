"""Each peer is installed once, in an environment of its own under `.cache/`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.support import ROOT

CACHE = ROOT / ".cache"
PYTHON_312_VARIABLE = "STALLWATCH_BENCH_PYTHON312"


class NoPythonError(Exception):
    """The Python version that a peer needs is not to be had. The message says why."""


def peer_python(name: str, *requirements: str, needs_python_312: bool = False) -> Path:
    """The Python of the environment `name`, which is made anew when its requirements have changed."""
    environment, wanted = CACHE / name, "\n".join(requirements)
    installed = environment / "installed"
    if not installed.exists() or installed.read_text() != wanted:
        python = _python_312() if needs_python_312 else sys.executable
        print(f"Installing {', '.join(requirements)} in {environment}", file=sys.stderr)
        subprocess.run([python, "-m", "venv", "--clear", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "--quiet", *requirements], check=True)
        installed.write_text(wanted)
    return environment / "bin/python"


def _python_312() -> str | Path:
    if named := os.environ.get(PYTHON_312_VARIABLE):
        if not _is_python_312(named):
            raise NoPythonError(f"{PYTHON_312_VARIABLE} names {named}, which is not a working Python 3.12")
        return named
    prefix = CACHE / "python3.12"
    for python in (sys.executable, "python3.12", prefix / "bin/python"):
        if _is_python_312(python):
            return python
    advice = f"it needs Python 3.12: put python3.12 on PATH or name it in {PYTHON_312_VARIABLE}"
    if not shutil.which("micromamba"):
        raise NoPythonError(f"{advice}, or install micromamba")
    command = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "-c", "conda-forge", "python=3.12"]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        raise NoPythonError(f"{advice} (micromamba failed to install it)")
    return prefix / "bin/python"


def _is_python_312(python: str | Path) -> bool:
    """Asks the program itself, since pyenv puts a python3.12 on PATH that fails unless that version is selected."""
    if not shutil.which(python):
        return False
    return subprocess.run([python, "--version"], capture_output=True, text=True).stdout.startswith("Python 3.12.")
