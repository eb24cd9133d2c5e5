"""Access to a loaded model's neural drafter, and a way to make every step verify its drafts."""

from overspill.speculation.drafter import DraftSequence
from overspill.speculation.model_drafter import ModelDrafter
from overspill.speculation.speculator import Speculator


def get_drafter(llm):
    """Return the `ModelDrafter` of `llm`, or None."""
    draft_scheduler = llm._engine.core._draft_scheduler
    drafter = draft_scheduler and draft_scheduler.speculator._sources[-1].drafter
    return drafter if isinstance(drafter, ModelDrafter) else None


def draft_chains(drafter, token_ids_by_id, max_counts):
    """Return up to `max_counts[i]` draft token ids for each sequence, as one step of the speculator obtains them."""
    sequences = [DraftSequence(sequence_id, token_ids, []) for sequence_id, token_ids in token_ids_by_id.items()]
    open_items = [item for item in zip(sequences, max_counts, strict=True) if item[1]]
    while open_items:
        tokens = drafter.draft_tokens([sequence for sequence, _ in open_items])
        remaining_items = []
        for (sequence, max_count), token in zip(open_items, tokens, strict=True):
            if token:
                sequence.draft_token_ids.append(token.token_id)
                if len(sequence.draft_token_ids) < max_count:
                    remaining_items.append((sequence, max_count))
        open_items = remaining_items
    return [sequence.draft_token_ids for sequence in sequences]


def force_drafts(monkeypatch, draft_count=3):
    """Make every decode step verify up to `draft_count` tokens of the neural drafter, whatever they cost.

    Return a list that receives each sequence's token ids and drafts, in every step.
    """
    log = []

    def select_drafts(speculator, sequences, max_total_count):
        max_count = min(draft_count, max_total_count // len(sequences))
        chains = draft_chains(
            speculator._sources[-1].drafter,
            {sequence.sequence_id: sequence.token_ids for sequence in sequences},
            [min(sequence.max_draft_count, max_count) for sequence in sequences],
        )
        log.extend((list(sequence.token_ids), chain) for sequence, chain in zip(sequences, chains, strict=True))
        return chains

    monkeypatch.setattr(Speculator, "select_drafts", select_drafts)
    return log
