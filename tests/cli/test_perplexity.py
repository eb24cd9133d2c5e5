"""`overspill perplexity`."""

import json

import pytest

from tests.support.cli import get_cli_error, run_cli

TEXT = "Ein Satz über nichts.\n" * 9


@pytest.fixture
def windows_text_path(tmp_path):
    """A file with a byte-order mark and CRLF line endings."""
    path = tmp_path / "text"
    path.write_text(TEXT, "utf-8-sig", newline="\r\n")
    return path


def test_windows_text_file_has_the_same_perplexity(moe_gguf, reference_llm, windows_text_path):
    flags = ["--context", 32, "--max-tokens", 100, "--json"]
    result = json.loads(run_cli("perplexity", moe_gguf, windows_text_path, *flags).stdout)
    assert result["perplexity"] == reference_llm.perplexity(TEXT, window=32, max_tokens=100).perplexity
    assert result["windows"] == 3


def test_text_shorter_than_one_window_is_rejected(moe_gguf, windows_text_path):
    assert "less than a window of 512" in get_cli_error("perplexity", moe_gguf, windows_text_path)


def test_missing_file_is_reported(moe_gguf, tmp_path):
    assert "cannot read" in get_cli_error("perplexity", moe_gguf, tmp_path / "missing")
