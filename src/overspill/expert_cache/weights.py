"""The object that `LLM.update_expert` yields."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from overspill.backends.specs.matmul import MlpWeights
from overspill.errors import InputError, UnsupportedError


class ExpertWeights:
    """One expert's float32 matrices, which compute `down @ (activation(gate @ x) * (up @ x))`.

    Modify `gate`, `up` and `down` in place, or assign arrays of the same shape. `version` is the expert's version
    when it was read, which starts at 1.
    """

    __slots__ = ("_buffers", "down", "gate", "up", "version")

    def __init__(self, expert: MlpWeights, buffers: Sequence[NDArray[np.float32]], version: int) -> None:
        """`buffers` holds the stored matrices, which are written back when the update ends."""
        if any(matrix.is_scaled for matrix in expert):
            raise UnsupportedError("this expert has separate scales, and only plain floats can be updated")
        if expert.gate is expert.up:  # One fused matrix, whose rows alternate between gate and up.
            gate_up, down = buffers
            buffers = [gate_up[::2], gate_up[1::2], down]
        self.gate, self.up, self.down = buffers
        self.version = version
        self._buffers = {"gate": self.gate, "up": self.up, "down": self.down}

    def copy_replaced_arrays(self) -> None:
        """Copy each array that the user assigned into its buffer. If any has the wrong shape, nothing is copied."""
        replacements = []
        for name, buffer in self._buffers.items():
            array = getattr(self, name)
            if array is buffer:
                continue
            if np.shape(array) != buffer.shape:
                raise InputError(f"{name} has the shape {buffer.shape}, not {np.shape(array)}: nothing was written")
            if any(np.may_share_memory(array, other) for other in self._buffers.values()):
                array = np.array(array)  # As when gate and up are swapped: another copy could overwrite its source.
            replacements.append((buffer, array))
        for buffer, array in replacements:
            buffer[...] = array
