"""A script that updates a store's first experts until it is killed. Arguments: STORE KEY_FILE (may be empty)."""

import itertools
import sys

from overspill.packed_store import open_model
from overspill.packed_store.editor import StoreEditor

UPDATED_EXPERT_COUNT = 5


def open_editor(store, key_file):
    """Return an editor of a tiny Granite store, and the tensors of each of its experts."""
    checkpoint, packed_store = open_model(store, key_file, lambda config: None, print)
    experts = []
    for layer_index in range(checkpoint.config["num_hidden_layers"]):
        stacked_tensors = [
            tensor
            for name, tensor in checkpoint.tensors.items()
            if name.startswith(f"model.layers.{layer_index}.") and len(tensor.shape) == 3
        ]
        experts += zip(*(tensor.unstack() for tensor in stacked_tensors), strict=True)
    return StoreEditor(packed_store), experts


def main():
    """Fill each expert with the number of its new version, and print its index and that number after the commit."""
    editor, experts = open_editor(*sys.argv[1:])
    for expert_index in itertools.cycle(range(UPDATED_EXPERT_COUNT)):
        with editor.begin_update(experts[expert_index]) as transaction, transaction.edit_weights() as arrays:
            new_version = transaction.version + 1
            for array in arrays:
                array.fill(new_version)
        print(expert_index, new_version, flush=True)


if __name__ == "__main__":
    main()
