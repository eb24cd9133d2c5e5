import functools

import pytest

from tests.support import tiny
from tests.support.model_variants import VARIANTS, build_variant


@pytest.fixture(scope="session")
def convert_variant(convert_to_gguf, tmp_path_factory):
    """A function that returns the path of a variant's GGUF, which is converted once."""

    @functools.cache
    def get_gguf_path(name):
        variant = VARIANTS[name]
        directory = tiny.save_safetensors(build_variant(name), tmp_path_factory.mktemp("converted") / name)
        if variant.prepare_for_converter:
            variant.prepare_for_converter(directory)
        path = convert_to_gguf(directory, *variant.converter_flags)
        return variant.edit_converted(path) if variant.edit_converted else path

    return get_gguf_path
