"""Reads a user's text file."""

from pathlib import Path

from overspill.errors import InputError
from overspill.sizes import MIB, format_size

_MAX_TEXT_LENGTH = 8 * MIB  # In characters.


def read_text_file(source: Path | int, source_name: str) -> str:
    """Return the UTF-8 text of a path or of a descriptor, which stays open, without a byte-order mark."""
    try:
        with open(source, encoding="utf-8-sig", closefd=isinstance(source, Path)) as file:
            text = file.read(_MAX_TEXT_LENGTH + 1)
    except OSError as error:
        raise InputError(f"cannot read {source_name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{source_name} is not UTF-8 text: save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{source_name} has NUL characters, so it is not UTF-8 text: save it as UTF-8")
    if len(text) > _MAX_TEXT_LENGTH:
        raise InputError(f"{source_name} is longer than the limit of {format_size(_MAX_TEXT_LENGTH)}")
    return text
