"""Tables that are read by row give the rows of a resident table, on both back ends."""

import os
from contextlib import ExitStack

import numpy as np
import pytest

from overspill.backends.interface import SequenceChunk
from overspill.backends.row_tables import table as table_module
from overspill.backends.specs.tables import NgramHash
from overspill.errors import CheckpointError, UnsupportedError
from overspill.memory.arena import view_host_memory
from overspill.platform.aio_batch import AioBatchQueue
from tests.support.op_runner import load_ops, make_random_matrix

EOS = 3
VOCAB_SIZE = 50
MULTIPLIERS = (23703573157769, 20109073645365, 8052911324071)
NGRAM_HASH = NgramHash(MULTIPLIERS, (0, 1009, 2022, 3041), (1009, 1013, 1019, 1021), EOS)
PART_ROWS = (1500, 1, 2561)


def compute_reference_rows(token_ids):
    """Return [token, head] row indices, with one token at a time."""
    row_indices = []
    history = [EOS, EOS]
    for token_id in token_ids:
        bigram = token_id * MULTIPLIERS[0] ^ history[-1] * MULTIPLIERS[1]
        trigram = bigram ^ history[-2] * MULTIPLIERS[2]
        heads = zip((bigram, bigram, trigram, trigram), *NGRAM_HASH[1:3], strict=True)
        row_indices.append([offset + value % size for value, offset, size in heads])
        history += [EOS, EOS] if token_id == EOS else [token_id]
    return np.array(row_indices)


def make_token_ids(count, seed=0):
    token_ids = np.random.default_rng(seed).integers(VOCAB_SIZE, size=count)
    token_ids[[4, 9, 10]] = EOS
    return token_ids.tolist()


def make_chunk(token_ids, start, stop):
    return SequenceChunk(token_ids[start:stop], start, np.zeros((1, 1), np.int64), 0, sequence_token_ids=token_ids)


class NgramModel:
    def __init__(self, run_ops, values):
        self.backend = run_ops.backend
        self.values = values

    def check_batch(self, *ranges):
        """Each of `ranges` is a sequence's token ids, and a chunk's start and stop."""
        actual = self.backend.run([make_chunk(*chunk_range) for chunk_range in ranges], None)
        row_indices = np.concatenate([compute_reference_rows(tokens)[start:stop] for tokens, start, stop in ranges])
        np.testing.assert_allclose(actual, self.values[row_indices].reshape(len(actual), -1), rtol=1e-5, atol=1e-7)


@pytest.fixture
def load_ngram_model(tmp_path, kernel_cache, gpu):
    with ExitStack() as cleanup:

        def load(device="cpu", format_names=("IQ4_NL",) * 3, width=64):
            rng = np.random.default_rng(0)
            parts = [
                (name, *make_random_matrix(name, row_count, width, rng))
                for name, row_count in zip(format_names, PART_ROWS, strict=True)
            ]

            def forward(ops, *tensors):
                with ops.scope():  # An earlier kernel, whose output shares the workspace with the rows.
                    ops.embed(tensors[0], 1.0)
                return ops.embed_ngrams(tensors, NGRAM_HASH)

            loader = load_ops(device, tmp_path, kernel_cache, forward, *parts)
            return NgramModel(cleanup.enter_context(loader), np.concatenate([values for *_, values in parts]))

        yield load


@pytest.mark.parametrize("format_name", ["IQ4_NL", "BF16"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_ngrams_span_chunks_but_not_eos_or_sequences(load_ngram_model, device, format_name):
    model = load_ngram_model(device, [format_name] * 3)
    first = make_token_ids(16)
    second = make_token_ids(16, seed=1)
    model.check_batch((first, 0, 1), (second, 0, 12))
    for position in (1, 2, 5, 6):  # The third run of one shape replays a graph.
        model.check_batch((first, position, position + 1), (second, position + 6, position + 7))


@pytest.mark.parametrize("uses_aio", [True, False])
@pytest.mark.parametrize("cached_tokens", [2, 100, 8192])
def test_rows_do_not_depend_on_cache_size_or_read_path(load_ngram_model, monkeypatch, cached_tokens, uses_aio):
    monkeypatch.setattr(table_module, "_CACHED_TOKENS", cached_tokens)
    if not uses_aio:
        monkeypatch.setattr(AioBatchQueue, "try_open", lambda: None)
    model = load_ngram_model()
    token_ids = make_token_ids(700)
    for start, stop in [(0, 300), (300, 600), (600, 601), (601, 640), (0, 700)]:
        model.check_batch((token_ids, start, stop))


def test_next_prefill_chunk_is_read_ahead_and_rows_are_read_once(load_ngram_model):
    model = load_ngram_model()
    token_ids = make_token_ids(400)
    row_indices = compute_reference_rows(token_ids)
    model.check_batch((token_ids, 0, 200))
    model.check_batch((token_ids, 200, 400))
    stats = model.backend.tables.get_stats()
    assert stats.requested_row_count == row_indices.size
    assert stats.requested_row_count - stats.hit_count == len(np.unique(row_indices[:200]))
    assert 4096 <= stats.bytes_read / len(np.unique(row_indices)) < 4200


def test_rows_are_read_after_the_main_thread_has_exited(load_ngram_model, monkeypatch):
    model = load_ngram_model()
    if not next(iter(model.backend.tables._tables.values()))._reader._batch_reader._aio_queue:
        pytest.skip("without AIO, every read needs a thread pool")
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # As while other threads are being joined.
    token_ids = make_token_ids(400)
    model.check_batch((token_ids, 0, 200))
    model.check_batch((token_ids, 200, 400))


def test_staging_and_row_indices_are_cleared_after_a_step(load_ngram_model):
    model = load_ngram_model()
    model.check_batch((make_token_ids(100), 0, 100))
    (table,) = model.backend.tables._tables.values()
    assert not np.frombuffer(view_host_memory(*table._reader._staging), np.uint8).any()
    assert not table._row_indices.any()


@pytest.mark.parametrize("token_count", [1, 100])
def test_truncated_file_fails_the_step(load_ngram_model, tmp_path, token_count):
    model = load_ngram_model()
    os.truncate(tmp_path / "weights-0", 100)
    for _ in range(2):
        with pytest.raises(CheckpointError, match="weights-0 changed while it was in use"):
            model.check_batch((make_token_ids(100), 0, token_count))


def test_step_succeeds_after_a_read_error(load_ngram_model, monkeypatch):
    def fail_read(file, target, offset):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(AioBatchQueue, "try_open", lambda: None)
    model = load_ngram_model()
    chunk_range = make_token_ids(20), 0, 20
    with monkeypatch.context() as patch:
        patch.setattr("overspill.platform.UncachedFile.read_into", fail_read)
        with pytest.raises(CheckpointError, match=r"cannot read .*weights-0 at byte \d+: Input/output error"):
            model.check_batch(chunk_range)
    model.check_batch(chunk_range)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format_names": ("F16", "F16", "BF16")}, "differs from 'F16' in its format"),
        ({"format_names": ("F16",) * 3, "width": 40}, "rows of 40 values"),
    ],
)
def test_invalid_table_is_refused(load_ngram_model, options, message):
    with pytest.raises(UnsupportedError, match=message):
        load_ngram_model(**options)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_embedding_from_disk_has_the_bits_of_a_resident_one(tmp_path, kernel_cache, gpu, device):
    table = "Q6_K", *make_random_matrix("Q6_K", VOCAB_SIZE, 256, np.random.default_rng(0))

    def compute_difference(ops, tensor):
        difference = ops.embed_from_disk(tensor, 2.0)
        ops.add(difference, ops.embed(tensor, 2.0), -1.0)
        return difference

    with load_ops(device, tmp_path, kernel_cache, compute_difference, table) as run_ops:
        assert not run_ops([VOCAB_SIZE - 1, 0, 7, 7]).any()
