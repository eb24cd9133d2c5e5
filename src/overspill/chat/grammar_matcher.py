"""Tracks one request's position in its grammar, and says which tokens may come next."""

import sys
from array import array
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from overspill.chat.unicode_escapes import UnicodeEscapeMatcher
from overspill.errors import InputError
from overspill.sizes import KIB, MIB

if TYPE_CHECKING:
    from llguidance import LLMatcher

type LlguidanceMatcher = LLMatcher | UnicodeEscapeMatcher

MATCHER_BYTES_PER_TEXT_BYTE = 384  # Measured: 140 for Earley rows in JSON, and 340 or more under maxLength.
_MAX_MASK_BYTES = 32 * MIB  # Above this, the matcher is rebuilt, which discards the lexer states of earlier masks.
_MIN_MASK_BYTES = 2 * KIB  # The lexer growth charged for computing one mask, if less is measured.
_MAX_ERROR_CHARS = 300


class GrammarMatcher:
    """Constrains one request's tokens with llguidance. `GrammarCompiler.create_matcher` makes it.

    EOS tokens never reach llguidance: one is allowed exactly when the text so far is a complete match. The llguidance
    matcher is built on first use, and can be freed under memory pressure and rebuilt from the accepted tokens.
    """

    def __init__(
        self, build_matcher: Callable[[], LlguidanceMatcher], eos_token_ids: list[int], vocab_size: int
    ) -> None:
        self._build_matcher = build_matcher
        self._eos_token_ids = eos_token_ids
        self._vocab_size = vocab_size
        self._accepted_token_ids = array("i")
        self._mask_bytes = 0  # The lexer states that computing masks has added.
        self._token_bytes = 0  # The measured growth from checking and accepting tokens.

    def is_token_allowed(self, token_id: int) -> bool:
        """Check one token. This is much faster than `compute_token_mask`."""
        if token_id in self._eos_token_ids:
            return self._matcher.is_accepting()
        matcher = self._matcher
        initial_bytes = _get_page_fault_bytes()
        is_allowed = bool(matcher.validate_tokens([token_id]))
        self._token_bytes += _get_page_fault_bytes() - initial_bytes
        return is_allowed

    def compute_token_mask(self) -> NDArray[np.bool_]:
        """Return whether each token is allowed next, as [vocab_size]."""
        if self._mask_bytes > _MAX_MASK_BYTES:
            self.release_matcher()
        matcher = self._matcher
        initial_bytes = _get_page_fault_bytes()
        bitmask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        self._mask_bytes += max(_get_page_fault_bytes() - initial_bytes, _MIN_MASK_BYTES)
        self._check_matcher_error()
        mask = np.unpackbits(bitmask, count=self._vocab_size, bitorder="little").view(np.bool_)
        mask[self._eos_token_ids] = self._matcher.is_accepting()
        return mask

    def accept_token(self, token_id: int) -> None:
        """Advance past an allowed token. Raise `InputError` if llguidance fails, as at one of its limits."""
        if token_id not in self._eos_token_ids:
            matcher = self._matcher
            initial_bytes = _get_page_fault_bytes()
            matcher.consume_token(token_id)
            self._token_bytes += _get_page_fault_bytes() - initial_bytes
            self._accepted_token_ids.append(token_id)
            self._check_matcher_error()

    def is_complete(self) -> bool:
        """Return whether the grammar allows no more text."""
        return self._matcher.is_stopped()

    def copy(self) -> "GrammarMatcher":
        """Return an independent matcher at the same position."""
        clone = GrammarMatcher(self._build_matcher, self._eos_token_ids, self._vocab_size)
        clone._accepted_token_ids = self._accepted_token_ids[:]
        clone._matcher = self._matcher.deep_copy()
        return clone

    def release_matcher(self) -> None:
        """Free the llguidance matcher. The next call that needs it rebuilds it."""
        self.__dict__.pop("_matcher", None)
        self._mask_bytes = 0

    def estimate_growth_bytes(self, text_bytes: int) -> int:
        """Return what the matcher has allocated beyond its initial size, after an output of `text_bytes`."""
        return max(text_bytes * MATCHER_BYTES_PER_TEXT_BYTE, self._token_bytes) + self._mask_bytes

    @cached_property
    def _matcher(self) -> LlguidanceMatcher:
        matcher = self._build_matcher()
        for token_id in self._accepted_token_ids:
            matcher.consume_token(token_id)
        return matcher

    def _check_matcher_error(self) -> None:
        if self._matcher.is_error():
            cause = summarize_llguidance_error(self._matcher.get_error())
            raise InputError(f"the output cannot be constrained to its schema: {cause}")


def summarize_llguidance_error(error: str) -> str:
    """Return the first line of `error`, without its position in the generated grammar, which users never see."""
    first_line = error.partition("\n")[0]
    return first_line.rpartition("): ")[2][:_MAX_ERROR_CHARS]


def _get_page_fault_bytes() -> int:
    """Return the bytes that this thread has faulted in, or 0 except on Linux. llguidance reports no sizes itself."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt * resource.getpagesize()
