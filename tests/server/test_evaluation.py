"""What evaluation and benchmark tools use: prompt log-probabilities, the tokenizer's endpoints, ids and timings."""

import pytest

from tests.support import tiny
from tests.support.server import HELLO


@pytest.mark.parametrize("is_streaming", [False, True])
@pytest.mark.parametrize("logit_bias", [{}, {"0": 100}], ids=["text", "end token"])
def test_echo_gives_lm_eval_the_prompts_scores_as_all_but_the_last(client, reference_llm, logit_bias, is_streaming):
    prompts = [tiny.make_prompt(70), [0, 5, 0]]
    request_kwargs = {"echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": logit_bias, "stream": is_streaming}
    response = client.completions.create(model="", prompt=prompts, **request_kwargs)
    (completion,) = response if is_streaming else [response]
    for prompt, choice in zip(prompts, completion.choices, strict=True):
        expected = reference_llm.generate(prompt, max_tokens=1, scored_tokens=100, top_logprobs=1)
        assert choice.logprobs.token_logprobs[:-1] == [None, *expected.prompt_logprobs]
        best_logprobs = [max(top.values()) for top in choice.logprobs.top_logprobs[1:-1]]
        assert best_logprobs == [max(top.values()) for top in expected.prompt_top_logprobs]
        assert choice.text.startswith(reference_llm.detokenize(prompt))


def test_echo_without_generation_has_offsets_into_the_text(client):
    completion = client.completions.create(model="", prompt="ab<end>é!", echo=True, logprobs=0, max_tokens=0)
    (choice,) = completion.choices
    assert choice.text == "ab<end>é!"
    assert choice.logprobs.tokens == ["ab", "<end>", "\\xc3", "\\xa9", "!"]
    assert choice.logprobs.text_offset == [0, 2, 7, 7, 8]
    assert completion.usage.completion_tokens == 0


def test_tokenize_and_detokenize_in_both_dialects(server, reference_llm):
    def post(path, **body):
        return server.http.post(path, json=body).json()

    text = "ab<end>é" * 3000  # Longer than the context, and than one chunk of the response.
    token_ids = reference_llm.tokenize(text)
    assert post("/tokenize", prompt=text) == {"tokens": token_ids, "count": 12000, "max_model_len": 512}
    assert post("/detokenize", tokens=token_ids) == {"prompt": text, "content": text}
    pieces = [token["piece"] for token in post("/tokenize", content="ab<end>é", with_pieces=True)["tokens"]]
    assert pieces == ["ab", "<end>", [0xC3], [0xA9]]
    assert post("/tokenize", messages=HELLO)["tokens"] == reference_llm.tokenize("user: hello<end>assistant:")
    assert "exactly one" in post("/tokenize")["error"]["message"]
    assert "token ids are 0 to" in post("/detokenize", tokens=[10**30])["error"]["message"]
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("<end>", tiny.CHAT_TEMPLATE)


def test_min_tokens_token_ids_and_timings(client, reference_llm):
    extra_body = {"min_tokens": 5, "return_token_ids": True, "cache_prompt": False}
    request_kwargs = {"model": "", "messages": HELLO, "logit_bias": {"0": 100}, "extra_body": extra_body}
    completion = client.chat.completions.create(**request_kwargs)
    token_ids = completion.choices[0].token_ids
    assert token_ids.index(0) == 5
    assert completion.prompt_token_ids == reference_llm.tokenize(HELLO)
    chunks = list(client.chat.completions.create(stream=True, **request_kwargs))
    assert chunks[0].prompt_token_ids == completion.prompt_token_ids
    assert [token_id for chunk in chunks for token_id in getattr(chunk.choices[0], "token_ids", ())] == token_ids
    for timings in (completion.timings, chunks[-1].timings):
        assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (0, 22, 6)
        assert timings["prompt_per_second"] == pytest.approx(22_000 / timings["prompt_ms"])
        assert timings["predicted_per_second"] == pytest.approx(5000 / timings["predicted_ms"])
