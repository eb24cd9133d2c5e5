"""Ops that pass hidden states between a model and its multi-token prediction (MTP) head, through the host."""

from typing import Protocol


class HiddenStateOps[BufferT](Protocol):
    def read_hidden_states(self, width: int, /) -> BufferT:
        """Return the chunks' `input_hidden_states`, as [tokens, width]. Call it at most once."""

    def write_hidden_states(self, x: BufferT, /) -> None:
        """Output the rows that `SequenceChunk.hidden_state_count` requests, if any. `x` may be modified afterwards.

        Call it at most once, with the rows of `select_output_rows`. Then call `select_logit_rows` before the LM head.
        """

    def select_logit_rows(self, x: BufferT, /) -> BufferT:
        """Reduce the rows of `select_output_rows` to those that need logits. If all of them do, return `x` itself."""
