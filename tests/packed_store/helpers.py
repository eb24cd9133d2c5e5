"""Helpers that run a packed store and locate its records."""

from overspill import LLM
from overspill.packed_store.loader import find_store
from tests.support import tiny

PROMPT = tiny.make_prompt(40)


def load_and_generate(model, **options):
    """Return the tokens and log-probabilities of `PROMPT`."""
    with LLM(model, **options) as llm:
        return tiny.generate_uncached(llm, PROMPT)


def list_expert_extents(store, key_file):
    """Return the offset and size of each expert in the records file. Only an expert's record has several ranges."""
    manifest = find_store(store, key_file).manifest
    table, _ = manifest.read_table()
    return [
        (int(table[record_index]["offset"]), manifest.get_stored_bytes(record_index))
        for record_index, ranges in enumerate(manifest.record_ranges)
        if len(ranges) > 1
    ]
