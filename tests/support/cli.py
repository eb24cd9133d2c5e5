"""Runs the `overspill` command in a subprocess."""

import subprocess
import sys


def build_cli_command(*arguments):
    return [sys.executable, "-m", "overspill", *map(str, arguments)]


def run_cli(*arguments, stdin_text=""):
    """Return the `CompletedProcess`, with its output decoded as UTF-8 and its newlines unchanged."""
    command = build_cli_command(*arguments)
    result = subprocess.run(command, input=stdin_text.encode(), capture_output=True, timeout=600, check=False)
    result.stdout = result.stdout.decode()
    result.stderr = result.stderr.decode()
    return result


def get_cli_error(*arguments):
    """Run a command that must fail with exactly one line on stderr, and return that line."""
    result = run_cli(*arguments)
    assert result.returncode == 1
    assert result.stdout == ""
    (error_line,) = [line for line in result.stderr.splitlines() if not line.startswith("Compiling")]
    return error_line
