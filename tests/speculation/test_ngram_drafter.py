"""The n-gram drafter agrees with a plain search of the context."""

from array import array

from hypothesis import given
from hypothesis import strategies as st

from overspill.speculation.drafter import CONFIDENCE_LEVEL_COUNT, DraftSequence
from overspill.speculation.ngram_drafter import NgramDrafter


def draft(drafter, token_ids, count):
    tokens = []
    for _ in range(count):
        (token,) = drafter.draft_tokens([DraftSequence(0, token_ids, [token.token_id for token in tokens])])
        if token is None:
            break
        tokens.append(token)
    return tokens


def find_continuation(token_ids):
    """Return the token after the latest of the longest earlier occurrences of a suffix of at least two tokens."""
    for length in range(len(token_ids) - 1, 1, -1):
        for stop in range(len(token_ids) - 1, length - 1, -1):
            if token_ids[stop - length : stop] == token_ids[-length:]:
                return [token_ids[stop]]
    return []


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30))
def test_first_draft_follows_the_latest_longest_match_as_the_sequence_grows(all_ids):
    drafter = NgramDrafter()
    token_ids = array("i")
    for token_id in all_ids:
        token_ids.append(token_id)
        assert [token.token_id for token in draft(drafter, token_ids, 1)] == find_continuation(token_ids)


def test_drafts_continue_a_short_period_with_rising_confidence():
    tokens = draft(NgramDrafter(), array("i", [9, 1, 2, 3, 1, 2]), 7)
    assert [token.token_id for token in tokens] == [3, 1, 2, 3, 1, 2, 3]
    assert [token.confidence_level for token in tokens] == [0, 1, 2, 3, 3, 4, 4]


def test_copy_is_followed_to_an_edit_and_found_again_after_it():
    source = list(range(100, 200))
    token_ids = array("i", [*source, 7, *source[:40]])
    drafter = NgramDrafter()
    assert draft(drafter, token_ids, 1) == [(140, CONFIDENCE_LEVEL_COUNT - 1)]
    token_ids.extend(source[40:50])
    assert draft(drafter, token_ids, 1) == [(150, CONFIDENCE_LEVEL_COUNT - 1)]
    token_ids.append(8)
    assert draft(drafter, token_ids, 1) == []
    token_ids.extend(source[51:53])
    assert draft(drafter, token_ids, 1) == [(153, 0)]
