"""Writes a sparse GGUF with a published model's metadata and tensor shapes. Its weights are zeros."""

import gguf
import numpy as np


def write_header_model(path, architecture, metadata, tensors):
    """The keys of `metadata` lack the architecture prefix. `tensors` maps a name to (format, *shape), rows first."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        value_type = gguf.GGUFValueType.get_type(value)
        item_type = gguf.GGUFValueType.UINT64 if isinstance(value, list) and type(value[0]) is int else None
        writer.add_key_value(f"{architecture}.{key}", value, value_type, item_type)
    data_bytes = 0
    for name, (format_name, *shape) in tensors.items():
        ggml_type = gguf.GGMLQuantizationType[format_name]
        size_bytes = int(np.prod(gguf.quant_shape_to_byte_shape(shape, ggml_type)))
        writer.add_tensor_info(name, shape, np.float32, size_bytes, ggml_type)
        data_bytes += writer.ggml_pad(size_bytes, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(writer.ggml_pad(path.stat().st_size, writer.data_alignment) + data_bytes)
    return path
