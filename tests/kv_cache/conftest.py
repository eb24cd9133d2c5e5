import pytest

from overspill import LLM
from tests.support import tiny

LONG_CONTEXT_TOKENS = 4096


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """The directory of a tiny Granite with three layers and a context of 4096 tokens, which is 512 KiB a layer."""
    model = tiny.build_random_model("granitemoe", max_position_embeddings=LONG_CONTEXT_TOKENS)
    return tiny.save_safetensors(model, tmp_path_factory.mktemp("long"))


@pytest.fixture(scope="module")
def long_reference_llm(long_model):
    """`long_model` with all of its KV in memory."""
    with LLM(long_model, threads=1) as llm:
        yield llm


@pytest.fixture
def cache_dir(tmp_path, kernel_cache):
    """An empty cache directory that shares the session's compiled kernels."""
    directory = tmp_path / "cache"
    directory.mkdir()
    (directory / "kernels").symlink_to(kernel_cache / "kernels")
    return directory
