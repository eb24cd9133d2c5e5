"""Helpers that write tiny checkpoints with the formats' reference libraries, and open them."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from overspill.checkpoint import open_checkpoint
from overspill.errors import CheckpointError

CONFIG = {"model_type": "llama"}
ARRAYS = {
    name: np.arange(64 * row_count, dtype=np.float32).reshape(row_count, 64) + row_count
    for name, row_count in {"a": 1, "b": 2, "c": 3}.items()
}
INDEX_FILE = "model.safetensors.index.json"
SHARD_NAMES = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def load_checkpoint(model, check_config=lambda config: None, notify=lambda line: None, preview=None):
    return open_checkpoint(model, check_config=check_config, notify=notify, preview=preview)


def get_load_error(model, error_type=CheckpointError, **callbacks):
    """Return the message with which `model` fails to open, which must be one printable line."""
    with pytest.raises(error_type) as exception_info:
        load_checkpoint(model, **callbacks)
    message = str(exception_info.value)
    assert message.isprintable()
    return message


def read_tensor_bytes(tensor):
    return tensor.file.path.read_bytes()[tensor.offset : tensor.offset + tensor.size_bytes]


def assert_has_sample_arrays(checkpoint):
    tensors = checkpoint.tensors
    actual = {name: (tensor.format, tensor.shape, read_tensor_bytes(tensor)) for name, tensor in tensors.items()}
    expected = {name: ("F32", array.shape, array.tobytes()) for name, array in ARRAYS.items()}
    assert actual == expected


def write_safetensors(directory, is_sharded=False):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(CONFIG))
    if is_sharded:
        weight_map = {"a": SHARD_NAMES[0], "b": SHARD_NAMES[0], "c": SHARD_NAMES[1]}
        (directory / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    else:
        weight_map = dict.fromkeys(ARRAYS, "model.safetensors")
    for file_name in set(weight_map.values()):
        arrays = {name: array for name, array in ARRAYS.items() if weight_map[name] == file_name}
        save_file(arrays, directory / file_name, {"format": "pt"})
    return directory


def write_gguf(path, add_contents=lambda writer: None, arrays=ARRAYS, **writer_options):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **writer_options)
    writer.add_token_list(["a", "é", "🙂"])
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    add_contents(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_gguf_shards(directory, split_max_tensors=1, **options):
    """Return the paths of the shards, in order."""
    write_gguf(directory / "m.gguf", split_max_tensors=split_max_tensors, **options)
    return sorted(directory.glob("*.gguf"))
