"""An agent's requests reuse their long common prefix, in every type of KV cache."""

import json

import pytest

from overspill import LLM
from tests.support import model_variants, tiny

# The tools precede the system prompt within one message, as in Qwen3.5's template.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>"
    "{% endfor %}assistant:"
)
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Reads a file. " * 90}}]
SYSTEM_PROMPT = "Follow the rules. " * 90


@pytest.mark.parametrize("variant", ["granitemoe", "gpt_oss", "qwen3_5_moe", "qwen4_moe", "glm_moe_dsa", "deepseek_v4"])
def test_turns_conversations_subagents_and_restarts_reuse_the_prefix(variant, tmp_path, cache_dir):
    directory = tiny.save_safetensors(model_variants.build_variant(variant), tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))
    (tmp_path / "template").write_text(TEMPLATE)
    options = {"chat_template": tmp_path / "template", "persist": True, "key_file": tmp_path / "key", "device": "cpu"}
    options["cache_dir"] = cache_dir  # Pages in the shared directory would fill other tests' `disk`.

    def run_turn(llm, system_prompt, *texts, **sampling):
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        return llm.chat(
            [{"role": "system", "content": system_prompt}, *messages], tools=TOOLS, max_tokens=3, **sampling
        )

    def count_uncached(reply):
        return reply.prompt_tokens - reply.cached_tokens

    with LLM(directory, **options) as llm:
        assert run_turn(llm, SYSTEM_PROMPT + "Monday", "First task.").prompt_tokens > 2800
        assert count_uncached(run_turn(llm, SYSTEM_PROMPT + "Monday", "First task.", "Done.", "Next.")) < 110
        assert count_uncached(run_turn(llm, SYSTEM_PROMPT + "Monday", "Second task.")) < 110
        assert count_uncached(run_turn(llm, SYSTEM_PROMPT + "Tuesday", "Third task.")) < 300
        subagent_reply = run_turn(llm, "Search.", "Find it.")
        assert count_uncached(subagent_reply) < 110
        assert subagent_reply.logprobs == run_turn(llm, "Search.", "Find it.", cache=False).logprobs
    with LLM(directory, **options) as llm:
        assert count_uncached(run_turn(llm, SYSTEM_PROMPT + "Monday", "Fourth task.")) < 110
