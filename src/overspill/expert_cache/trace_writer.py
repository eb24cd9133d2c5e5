"""Records a routing trace for `--trace`, in the format that `expert_cache.trace` defines."""

import contextlib
import json
import logging
import os
import stat
import sys
from pathlib import Path
from typing import Any

from overspill.errors import InputError
from overspill.eviction.access_stats import AccessStats
from overspill.expert_cache.trace import LayerAccess
from overspill.platform.atomic_file import PRIVATE_MODE, open_private

_LOGGER = logging.getLogger("overspill")
_TRACE_PREFIX = b'{"layers":'


class TraceWriter:
    """A write error ends the trace at its last complete line and logs a warning. It never fails a request."""

    def __init__(self, path: Path, access_stats: AccessStats) -> None:
        """Raise `InputError` if `path` is not writable, or is a file that is not a trace."""
        self._path = path
        self._access_stats = access_stats
        self._step_count = 0
        try:
            if path.is_file() and path.stat().st_size and not _has_trace_prefix(path):
                raise InputError(f"{path} exists and is not a trace, so it is not overwritten: choose another file")
            # Append mode leaves an older trace intact until there is a step to write.
            self._file = open(path, "ab", buffering=0, opener=open_private)  # noqa: SIM115
        except OSError as error:
            raise InputError(f"cannot write the trace {path}: {error.strerror}") from error
        self._is_regular_file = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)

    def write_step(self, accesses: list[LayerAccess]) -> None:
        if self._file.closed:
            return
        step = self._format_step(accesses)
        if self._step_count == 0:
            step |= self._get_layer_dimensions()
        line = json.dumps(step, separators=(",", ":")).encode() + b"\n"
        try:
            if self._is_regular_file and self._step_count == 0:
                self._lock_and_truncate()
            self._append_line(line)
        except OSError as error:
            _LOGGER.warning("The trace %s stops after %d steps: %s", self._path, self._step_count, error.strerror)
            self.close()
        self._step_count += 1

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _format_step(self, accesses: list[LayerAccess]) -> dict[str, Any]:
        access_stats = self._access_stats
        expert_ids: list[list[int]] = [[] for _ in access_stats.layer_order]
        fractions: list[list[float]] = [[] for _ in access_stats.layer_order]
        tick = -1
        for expert_indices, token_fractions in accesses:
            tick = access_stats.find_next_tick(expert_indices, tick) % access_stats.ticks_per_step
            first_expert_index = access_stats.layer_offsets[access_stats.layer_order[tick]]
            expert_ids[tick] = (expert_indices - first_expert_index).tolist()
            fractions[tick] = [] if token_fractions is None else token_fractions.round(4).tolist()
        if any(fractions):
            return {"layers": expert_ids, "phase": "prefill", "shares": fractions}
        return {"layers": expert_ids, "phase": "decode"}

    def _get_layer_dimensions(self) -> dict[str, list[int]]:
        access_stats = self._access_stats
        experts_by_run = list(map(access_stats.get_layer_keys, access_stats.layer_order))
        dimensions = {
            "sizes": [access_stats.size_bytes.item(experts[0]) if experts else 0 for experts in experts_by_run],
            "experts": list(map(len, experts_by_run)),
        }
        if access_stats.layer_order != list(range(access_stats.layer_count)):
            dimensions["order"] = access_stats.layer_order
        return dimensions

    def _lock_and_truncate(self) -> None:
        """Replace an older trace, unless another writer holds its lock."""
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise OSError(error.errno, "another model is writing to it") from error
            except OSError:
                pass  # The filesystem has no locks.
            with contextlib.suppress(PermissionError):  # The filesystem has no modes, or another user owns the file.
                os.fchmod(self._file.fileno(), PRIVATE_MODE)
        self._file.truncate(0)

    def _append_line(self, line: bytes) -> None:
        """Write all of `line`. After an error, remove the part that was written."""
        written_bytes = 0
        try:
            while written_bytes < len(line):
                written_bytes += self._file.write(line[written_bytes:])
        except OSError:
            if self._is_regular_file and written_bytes:
                self._file.truncate(self._file.tell() - written_bytes)
            raise


def _has_trace_prefix(path: Path) -> bool:
    """A file that was truncated within the prefix counts as a trace too."""
    with path.open("rb") as file:
        return _TRACE_PREFIX.startswith(file.read(len(_TRACE_PREFIX)))
