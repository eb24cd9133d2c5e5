"""Copies a GGUF with changes to its metadata and tensors."""

import gguf

from tests.support import tiny


def copy_gguf(source_path, target_path, rename=lambda name: name, metadata=None, tensors=None):
    """Copy a GGUF, applying `rename` to the architecture, the keys and the tensor names.

    `metadata` replaces or adds values, and `tensors` maps a name to (values, format). In both, None removes the entry.
    """
    reader = gguf.GGUFReader(source_path)
    writer = gguf.GGUFWriter(target_path, rename(reader.fields["general.architecture"].contents()))
    for key, field in reader.fields.items():
        value = (metadata or {}).get(key, field.contents())
        if value is not None and not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(rename(key), value, *field.types)
    for key, value in (metadata or {}).items():
        if value is not None and key not in reader.fields:
            writer.add_key_value(rename(key), value, gguf.GGUFValueType.get_type(value))
    stored_tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, entry in (tensors or {}).items():
        if entry is None:
            stored_tensors.pop(name, None)
        else:
            values, format_name = entry
            ggml_type = gguf.GGMLQuantizationType[format_name]
            stored_tensors[name] = gguf.quantize(values, ggml_type), ggml_type
    for name, (data, ggml_type) in stored_tensors.items():
        writer.add_tensor(rename(name), data, raw_dtype=ggml_type)
    return tiny.write_gguf(writer, target_path)
