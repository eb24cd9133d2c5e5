"""Compares sparse attention with transformers when the last selected row nearly ties with the next one.

A difference in the last bit can change how a KV value rounds to float16, which moves later layers' index scores by
about 1e-5. Both selections are then correct, but their log-probabilities differ by more than a test's tolerance.
"""

import itertools
import sys
from unittest import mock

from tests.support import tiny

_MAX_SCORE_MARGIN = 1e-4


def measure_error_with_near_ties(llm, reference, token_ids):
    """Like `tiny.measure_max_logprob_error`, but `reference` may select either row of each near tie."""
    swapped_ties = frozenset()
    error, near_ties = _measure_with_swapped_ties(llm, reference, token_ids, swapped_ties)
    while untried_ties := sorted(near_ties - swapped_ties):
        for tie in untried_ties:
            new_error, new_near_ties = _measure_with_swapped_ties(llm, reference, token_ids, swapped_ties | {tie})
            if new_error < error:
                swapped_ties |= {tie}
                error = new_error
                near_ties = new_near_ties
                break
        else:
            break
    return error


def _measure_with_swapped_ties(llm, reference, token_ids, swapped_ties):
    """Return the error and the near ties, each (indexer index, position). `swapped_ties` select the lower score."""
    modeling_module = sys.modules[type(reference).__module__]
    original_select = modeling_module.select_topk_indices
    indexer_indices = itertools.count()
    near_ties = set()

    def select_with_swapped_ties(scores, budget):
        """`scores` is [1, position, row]."""
        indexer_index = next(indexer_indices)
        top_scores, top_rows = scores[0].topk(budget + 1)
        margins = top_scores[:, -2] - top_scores[:, -1]  # Infinite or NaN if a position has at most `budget` rows.
        selected_rows = original_select(scores, budget)
        for position in (margins < _MAX_SCORE_MARGIN).nonzero().flatten().tolist():
            near_ties.add((indexer_index, position))
            if (indexer_index, position) in swapped_ties:
                selected_rows[0, position, -1] = top_rows[position, -1]
        return selected_rows

    with mock.patch.object(modeling_module, "select_topk_indices", select_with_swapped_ties):
        return tiny.measure_max_logprob_error(llm, reference, token_ids), near_ties
