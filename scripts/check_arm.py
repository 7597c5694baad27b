"""Run the kernels' tests on an emulated Arm processor. It needs Debian's qemu-user and mmdebstrap, and root."""

import argparse
import os
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = "3.11"  # of Debian 12

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="for an Arm system with Python, which is made if it is not there")
parser.add_argument("pytest", nargs=argparse.REMAINDER, help="its arguments; by default, the op tests for NEON")
args = parser.parse_args()
system = args.folder.resolve()
if not (packages := system / "packages").exists():
    contents = "--variant=extract", "--arch=arm64", "--include=python3,libstdc++6"
    subprocess.check_call(["mmdebstrap", *contents, "bookworm", system])
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wheels = [f"--platform=manylinux{each}_aarch64" for each in ("2014", *(f"_2_{glibc}" for glibc in range(17, 37)))]
    options = "--quiet", "--only-binary=:all:", f"--python-version={PYTHON}", f"--target={packages}", *wheels
    subprocess.check_call([sys.executable, "-m", "pip", "install", *options, *needed, "pytest", "hypothesis"])

emulated = "qemu-aarch64", "-cpu", "neoverse-n1", "-L", system, system / f"usr/bin/python{PYTHON}"
environment = os.environ | {"PYTHONHOME": str(system / "usr"), "PYTHONPATH": f"{ROOT / 'src'}:{packages}"}
chosen = args.pytest or ["tests/backends", "-k", "neon"]
sys.exit(subprocess.call([*emulated, "-m", "pytest", "--quiet", *chosen], cwd=ROOT, env=environment))
