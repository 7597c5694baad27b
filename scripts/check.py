"""Set up a virtual environment, then run the linters and the tests in it."""

import argparse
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

for program, *arguments in (
    ["python", "-m", "pip", "install", "--quiet", "--editable", ".[test]"],
    ["ruff", "check", "."],
    ["ruff", "format", "--check", "."],
    ["mypy"],
    ["lint-imports"],
    ["pytest", "--quiet", "--numprocesses=2", "--dist=worksteal"],
):
    print("==", program, *arguments, flush=True)
    if status := subprocess.call([programs / program, *arguments], cwd=ROOT):
        sys.exit(status)
