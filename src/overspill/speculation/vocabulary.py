"""Checks that a separate draft model has the same tokenizer as the model, so that they can exchange token ids."""

import numpy as np

from overspill.array_types import Int64Array
from overspill.checkpoint import Checkpoint
from overspill.errors import InputError
from overspill.tokenizer import Tokenizer

_MAX_DIFFERENT_FRACTION = 0.02  # Models of one family differ in their added tokens.
_NO_TOKEN = hash(b"")  # Of a padding row, or of a control token that is hidden in the output.


def check_vocabularies(checkpoint: Checkpoint, draft_checkpoint: Checkpoint) -> None:
    """Raise `InputError` unless almost every token id stands for the same bytes in both checkpoints.

    Nothing is checked while the tokenizer of either one has not been downloaded.
    """
    if any(item.download_directory and item.format != "gguf" for item in (checkpoint, draft_checkpoint)):
        return
    shorter, longer = sorted(map(_hash_tokens, (checkpoint, draft_checkpoint)), key=len)
    shorter = np.pad(shorter, (0, len(longer) - len(shorter)), constant_values=_NO_TOKEN)
    different_count = np.count_nonzero(shorter != longer)
    if different_count > _MAX_DIFFERENT_FRACTION * len(longer):
        raise InputError(
            f"the draft model {draft_checkpoint.path} has another tokenizer than {checkpoint.path}: "
            f"{different_count} of {len(longer)} token ids differ; give --draft-model a model of the same family"
        )


def _hash_tokens(checkpoint: Checkpoint) -> Int64Array:
    """Only one tokenizer is in memory at a time."""
    tokenizer = Tokenizer.from_checkpoint(checkpoint)
    return np.fromiter(map(hash, map(tokenizer.get_token_bytes, range(tokenizer.vocab_size))), np.int64)
