"""Set up a virtual environment, then run the linters and the tests in it."""

import argparse
import platform
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--venv", type=Path, default=ROOT / ".venv", help="made if it is not there")
folder = parser.parse_args().venv.resolve()
programs = folder / ("Scripts" if sys.platform == "win32" else "bin")
if not programs.exists():
    venv.create(folder, with_pip=True)

# Qualcomm's emulator has wheels only for these systems, which a marker in pyproject.toml cannot tell apart.
libc, version = platform.libc_ver()
new_enough = libc == "glibc" and tuple(map(int, version.split(".")[:2])) >= (2, 35) and sys.version_info < (3, 15)
extras = "test,qnn" if new_enough and platform.machine() == "x86_64" else "test"

for program, *arguments in (
    ["python", "-m", "pip", "install", "--quiet", "--editable", f".[{extras}]"],
    ["ruff", "check", "."],
    ["ruff", "format", "--check", "."],
    ["mypy"],
    ["lint-imports"],
    ["pytest", "--quiet", "--numprocesses=2", "--dist=worksteal"],
):
    print("==", program, *arguments, flush=True)
    if status := subprocess.call([programs / program, *arguments], cwd=ROOT):
        sys.exit(status)
