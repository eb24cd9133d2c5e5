"""`LLM.perplexity`, compared with transformers."""

import pytest
import torch

from overspill import LLM
from overspill.errors import InputError
from tests.support import tiny

TEXT = "".join(chr(33 + token_id % 64) for token_id in tiny.make_prompt(700))  # One token per character.


def test_second_half_of_each_full_window_is_scored(granite, moe_directory):
    windows = torch.tensor([tiny.VOCAB.index(character) for character in TEXT[: 17 * 38]]).reshape(17, 38)
    with torch.no_grad():
        logprobs = granite(windows).logits.log_softmax(-1)  # [windows, tokens, vocab_size]
    losses = -logprobs[:, 19:-1].gather(-1, windows[:, 20:, None])
    with LLM(moe_directory) as llm:
        result = llm.perplexity(TEXT, window=38, max_tokens=680)
    assert result.windows == 17
    assert result.scored_tokens == losses.numel()
    assert result.perplexity == pytest.approx(losses.mean().exp().item(), rel=1e-3)
    expected_standard_error = result.perplexity * losses.std().item() / losses.numel() ** 0.5
    assert result.standard_error == pytest.approx(expected_standard_error, rel=1e-2)


@pytest.mark.usefixtures("small_slabs")
def test_perplexity_is_independent_of_the_memory_budget(moe_gguf, reference_llm):
    with tiny.load_with_min_memory(moe_gguf, context=128) as llm:
        assert llm.perplexity(TEXT) == reference_llm.perplexity(TEXT, window=128)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "0 tokens"),
        ("short", {}, "5 tokens.*window of 512"),
        (TEXT, {"window": 513}, "512"),
        (b"", {}, "string"),
    ],
)
def test_invalid_text_or_window_is_rejected(reference_llm, text, options, message):
    with pytest.raises(InputError, match=message):
        reference_llm.perplexity(text, **options)
