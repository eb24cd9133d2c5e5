"""Inserts text into a rendered prompt, at a position where the template has no field for it."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

_DELIMITER = str(secrets.randbits(128))  # A template's filters leave digits unchanged.
_MAX_ANCHOR_DISTANCE = 64  # In characters. An earlier anchor belongs to another message.
EMPTY_PLACEHOLDER = _DELIMITER * 2  # Changes a string for the template's comparisons, and is then removed.


class _Insertion(NamedTuple):
    text: str
    anchors: Sequence[str]

    def insert_text(self, preceding_text: str) -> str:
        """Return the text before the placeholder, with `text` before an anchor, or at its end if it has none."""
        search_start = max(len(preceding_text) - _MAX_ANCHOR_DISTANCE, 0)
        indices = (preceding_text.rfind(anchor, search_start) for anchor in self.anchors)
        index = next((index for index in indices if index >= 0), len(preceding_text))
        return preceding_text[:index] + self.text + preceding_text[index:]


class PromptInsertions:
    """The insertions for one prompt. Each has a placeholder, which must be in a string that the template writes."""

    def __init__(self) -> None:
        self._insertions: dict[str, _Insertion] = {}

    def add_insertion(self, text: str, anchors: Sequence[str]) -> str:
        """Return a placeholder. `text` goes before the first of `anchors` that closely precedes it in the prompt."""
        insertion_id = str(len(self._insertions))
        self._insertions[insertion_id] = _Insertion(text, anchors)
        return _DELIMITER + insertion_id + _DELIMITER

    def apply_insertions(self, prompt: str) -> str:
        """Return `prompt` with the inserted texts, and without placeholders."""
        pending_insertions = dict(self._insertions)
        pieces = prompt.split(_DELIMITER)
        texts = pieces[::2]
        for index, insertion_id in enumerate(pieces[1::2]):
            if insertion := pending_insertions.pop(insertion_id, None):
                texts[index] = insertion.insert_text(texts[index])
        return "".join(texts)
