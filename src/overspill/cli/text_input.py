"""Reads a command's input text from a file or from standard input."""

import os
import stat
import sys
from pathlib import Path

from overspill.cli.output import print_status
from overspill.errors import InputError
from overspill.platform.pipes import has_pipeline_writer, wait_until_readable
from overspill.platform.text_file import read_text_file

_STDIN_TIMEOUT_S = 3
_PIPELINE_TIMEOUT_S = 120


def detect_piped_input(prompt_file: Path | None) -> bool:
    """Return whether stdin should be read in addition to a prompt argument or `prompt_file`.

    A parent process may leave a pipe open and never write to it, so the wait for the first byte has a timeout.
    """
    if not sys.stdin:
        return False
    descriptor = sys.stdin.fileno()
    stdin_status = os.fstat(descriptor)
    if stat.S_ISCHR(stdin_status.st_mode):  # A terminal, or the null device, which nohup opens write-only.
        return False
    if prompt_file and prompt_file.exists() and os.path.samestat(prompt_file.stat(), stdin_status):
        return False
    if wait_until_readable(descriptor, _STDIN_TIMEOUT_S):
        return True
    if has_pipeline_writer(descriptor):
        print_status(f"Waiting up to {_PIPELINE_TIMEOUT_S} s for the command that is piped to standard input")
        remaining_timeout_s = _PIPELINE_TIMEOUT_S
    else:
        remaining_timeout_s = 0  # Check once more: a writer may have finished during the search for it.
    if wait_until_readable(descriptor, remaining_timeout_s):
        return True
    print_status(
        "Ignoring standard input, which is open but has no data: --stdin waits for it, and --no-stdin skips it"
    )
    return False


def read_text(path: Path | None) -> str:
    """Return the UTF-8 text of `path`, or of standard input if it is None, without a byte-order mark."""
    if not path and (not sys.stdin or sys.stdin.isatty()):
        raise InputError("there is no prompt on stdin: pipe one in, or give PROMPT or --prompt-file without --stdin")
    return read_text_file(path or sys.stdin.fileno(), str(path or "standard input"))
