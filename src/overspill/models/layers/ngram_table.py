"""Qwen4's n-gram table, and the constants with which n-grams of token ids are hashed to its rows."""

import itertools
import math
import struct
from collections.abc import Iterator

from overspill.backends.ops import Ops
from overspill.backends.specs.tables import NgramHash
from overspill.checkpoint import Tensor
from overspill.checkpoint.validation import open_source_file
from overspill.models.config_reader import NO_LAYER, ConfigReader
from overspill.models.errors import make_invalid_model_error, make_unsupported_variant_error
from overspill.models.weight_index import WeightIndex

_SAFETENSORS_MODULE = "ple.ple_embedding"
_MAX_NGRAM_SIZE = 8
_MAX_HEAD_COUNT = 64
_MAX_INT64 = (1 << 63) - 1
_MAX_ROW_INDEX = (1 << 31) - 1
_UINT64_MASK = (1 << 64) - 1
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
_SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # A shift and a multiplier.


class NgramTable:
    """Looks up one row for each head. The table stays on disk.

    Attributes:
        width: The number of values that a token gets from all heads.
    """

    def __init__(self, config: ConfigReader, weights: WeightIndex) -> None:
        token_embedding = weights.for_layer(NO_LAYER).get_tensor("token_embd", None, config.get_int("hidden_size"))
        self._hash = read_ngram_hash(config, vocab_size=token_embedding.shape[0])
        if not config.is_gguf:
            _check_stored_constants(config, weights, self._hash)
        self._parts = _find_table_parts(config, weights)
        _check_head_ranges(config, self._hash, row_count=sum(part.shape[0] for part in self._parts))
        self.width = len(self._hash.head_offsets) * self._parts[0].shape[1]

    def __call__[BufferT](self, ops: Ops[BufferT]) -> BufferT:
        """Return the embeddings of the n-grams that end at each of the batch's tokens, as [tokens, width]."""
        return ops.embed_ngrams(self._parts, self._hash)


def read_ngram_hash(config: ConfigReader, vocab_size: int) -> NgramHash:
    """A GGUF lists the constants. For safetensors, they are derived from config.json as transformers derives them."""
    ngram_size = config.get_int("ngram_size", minimum=2, maximum=_MAX_NGRAM_SIZE)
    head_count = (ngram_size - 1) * config.get_int("heads_per_ngram", maximum=_MAX_HEAD_COUNT // (ngram_size - 1))
    max_multiplier = _MAX_INT64 // vocab_size  # No product with a token id overflows.
    if config.is_gguf:
        return NgramHash(
            _read_constants(config, "ple.layer_multipliers", ngram_size, 0, max_multiplier),
            _read_constants(config, "ple.head_offsets", head_count, 0, _MAX_ROW_INDEX),
            _read_constants(config, "ple.head_vocab_sizes", head_count, 1, _MAX_ROW_INDEX),
            config.get_int("ple.eos_token_id", minimum=0, maximum=vocab_size - 1),
        )

    generator = _generate_splitmix64(config.get_int("seed", minimum=0))
    random_numbers = itertools.islice(generator, 1, 1 + ngram_size)  # The first output is skipped.
    multipliers = tuple(2 * (number % (max_multiplier // 2)) + 1 for number in random_numbers)
    primes = filter(_is_prime, itertools.count(config.get_int("ngram_vocab_size_base", minimum=2)))
    head_vocab_sizes = tuple(itertools.islice(primes, head_count))
    head_offsets = tuple(itertools.accumulate(head_vocab_sizes[:-1], initial=0))
    # Of a list of EOS ids, transformers uses the first, which is layer 0's item in a layer's view.
    eos_token_id = config.for_layer(0).get_int("eos_token_id", minimum=0, maximum=vocab_size - 1)
    return NgramHash(multipliers, head_offsets, head_vocab_sizes, eos_token_id)


def _find_table_parts(config: ConfigReader, weights: WeightIndex) -> tuple[Tensor, ...]:
    """Return the [rows, row width] tensors whose concatenation is the table."""
    if config.is_gguf:
        row_width = config.get_int("hidden_size_per_layer_input")
        return (weights.for_layer(NO_LAYER).get_tensor("per_layer_token_embd", None, row_width),)

    table_name = f"{_SAFETENSORS_MODULE}.ngram_embedding"
    if weights.has_tensor(table_name):
        return (weights.get_tensor(table_name, None, None),)
    row_width = weights.get_tensor(f"{table_name}.shard_0", None, None).shape[1]
    part_count = config.get_int("split_ngram_parts")
    return tuple(weights.get_tensor(f"{table_name}.shard_{index}", None, row_width) for index in range(part_count))


def _check_stored_constants(config: ConfigReader, weights: WeightIndex, ngram_hash: NgramHash) -> None:
    """Safetensors also hold the constants, and transformers prefers those. Refuse any that differ from `ngram_hash`.

    They cannot be the source: a model is also built from a Hub preview or a packed store, whose data is not at hand.
    """
    constants_by_name = {
        "layer_multipliers": ngram_hash.multipliers,
        "ngram_heads_offsets": ngram_hash.head_offsets,
        "ngram_heads_vocab_sizes": ngram_hash.head_vocab_sizes,
    }
    for name, constants in constants_by_name.items():
        tensor = weights.find_tensor(f"{_SAFETENSORS_MODULE}.{name}", len(constants))
        if tensor is None or tensor.format != "I64" or not tensor.file.modified_ns:  # Only a local file has an mtime.
            continue
        with open_source_file(tensor.file.path) as (stream, _):
            stream.seek(tensor.offset)
            stored_bytes = stream.read(tensor.size_bytes)
        if stored_bytes != struct.pack(f"<{len(constants)}q", *constants):
            feature = f"n-gram hash constants in {name} other than those that its config.json implies"
            raise make_unsupported_variant_error(config.path, feature)


def _check_head_ranges(config: ConfigReader, ngram_hash: NgramHash, row_count: int) -> None:
    """Each head needs its own rows. They overlap in files whose converter rounded the constants to floats."""
    stop_row = 0
    for offset, size in sorted(zip(ngram_hash.head_offsets, ngram_hash.head_vocab_sizes, strict=True)):
        if offset < stop_row:
            raise make_invalid_model_error(config.path, f"two heads of its n-gram table overlap at row {offset}")
        stop_row = offset + size
    if stop_row > row_count:
        cause = f"its n-gram table has {row_count} rows, but the table's heads need {stop_row}"
        raise make_invalid_model_error(config.path, cause)


def _read_constants(config: ConfigReader, key: str, count: int, minimum: int, maximum: int) -> tuple[int, ...]:
    values = config.get_int_list(key, minimum=minimum, maximum=maximum)
    if len(values) < count:
        raise make_invalid_model_error(config.path, f"{key} has {len(values)} items, but {count} are required")
    return tuple(values[:count])


def _generate_splitmix64(seed: int) -> Iterator[int]:
    """Yield the outputs of the SplitMix64 generator (Steele et al., 2014)."""
    for state in itertools.count(seed + _SPLITMIX_INCREMENT, _SPLITMIX_INCREMENT):
        value = state & _UINT64_MASK
        for shift, multiplier in _SPLITMIX_ROUNDS:
            value = ((value ^ (value >> shift)) * multiplier) & _UINT64_MASK
        yield value


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
