"""Running the `ferrule` command."""

import subprocess
import sys

from typer.testing import CliRunner

from ferrule.cli.main import app

PROGRAM = [sys.executable, "-m", "ferrule"]


def invoke(*arguments):
    """Run a command in this process, which is quick. A ferrule.Error is raised as it is."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def spawn(*arguments, **options):
    """Run a command as a user does, in a process of its own."""
    return subprocess.run([*PROGRAM, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)
