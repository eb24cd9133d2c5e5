"""The protocol by which a GPU's kernels have the CPU compute experts within a step, through pinned host memory.

Each run of an MoE layer posts one request, numbered from 1. The GPU waits for the reply only if the request names an
expert, so it can be many requests ahead of the CPU, and each request has its own memory. All words have 64 bits.

A request has these words, in order:

    1                 the number of experts that the CPU must compute
    expert count      their expert indices, followed by unused words
    tokens * top_k    the expert index of each assignment
    the rest          for each token and rank, an expert that the next layer will probably request, or `NO_PREDICTION`
"""

from enum import IntEnum

# Indices of the mailbox's words.
REQUEST_COUNT = 0  # The GPU writes it.
REPLY_COUNT = 1  # The CPU writes it.
STOP_REASON = 2  # Unless it is `StopReason.NONE`, neither side waits.
MAILBOX_WORDS = 3

NO_PREDICTION = -1


class StopReason(IntEnum):
    NONE = 0
    STEP_ENDED = 1
    TIMEOUT = 2


def count_request_words(expert_count: int, assignment_count: int, prediction_count: int) -> int:
    return 1 + expert_count + assignment_count + prediction_count
