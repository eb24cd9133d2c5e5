"""Every reasoning effort reaches a template as one that it knows."""

import pytest

from overspill.chat.reasoning_effort import DISABLED_EFFORTS, THINKING_EFFORTS, EffortTranslator
from tests.chat.chat_models import DEEPSEEK_V4, GPT_OSS, INKLING, QWEN3, parametrize_models

# The efforts that each model's template quotes.
QWEN4 = "reasoning_effort in ('xhigh', 'high', 'low', 'off')"
FLASH_NEXT = "reasoning_effort in ('xhigh', 'medium', 'low')"
GLM_5_3 = "reasoning_effort if reasoning_effort in ['low', 'high'] else 'max'"


def translate_all_efforts(template_source):
    """Return what none, off, minimal, low, medium, high, xhigh and max become."""
    translator = EffortTranslator(template_source)
    efforts = DISABLED_EFFORTS + THINKING_EFFORTS
    return " ".join(translator.build_variables(effort, {})["reasoning_effort"] for effort in efforts)


@pytest.mark.parametrize(
    ("template_source", "expected"),
    [
        (QWEN4, "off off low low high high xhigh xhigh"),
        (FLASH_NEXT, "low low low low medium xhigh xhigh xhigh"),
        (GLM_5_3, "low low low low high high max max"),
        ("reasoning_effort | default('medium')", "none none minimal low medium high xhigh max"),
    ],
)
def test_effort_becomes_the_nearest_quoted_one(template_source, expected):
    assert translate_all_efforts(template_source) == expected


@parametrize_models(GPT_OSS, DEEPSEEK_V4, INKLING, QWEN3)
def test_published_template_gets_its_own_efforts(model):
    expected = {
        GPT_OSS: "low low low low medium high high high",
        DEEPSEEK_V4: "low low low low medium high max max",
    }.get(model.name, "none none minimal low medium high xhigh max")
    assert translate_all_efforts(model.tokenizer.chat_template) == expected


@pytest.mark.parametrize(
    ("effort", "overrides", "expected_effort", "expected_switch"),
    [
        (None, {}, None, None),
        ("none", {}, "off", False),
        ("low", {}, "low", True),
        (None, {"enable_thinking": False}, "off", False),
        ("high", {"enable_thinking": False}, "off", False),
        ("none", {"enable_thinking": True}, None, True),
        ("high", {"reasoning_effort": "off"}, "off", False),
        ("none", {"reasoning_effort": "low"}, "low", True),
        (None, {"enable_thinking": "false"}, "off", False),
        ("high", {"thinking": "False"}, "off", False),
        ("none", {"enable_thinking": "true"}, None, True),
        (None, {"enable_thinking": 0}, "off", False),
        ("low", {"enable_thinking": None, "reasoning_effort": None}, "low", True),
        (None, {"reasoning_effort": "Medium"}, "high", True),
        (None, {"reasoning_effort": "none"}, "off", False),
        (None, {"reasoning_effort": "max", "enable_thinking": False}, "off", False),
        (None, {"reasoning_effort": 0.7}, 0.7, None),
    ],
)
def test_template_kwargs_take_priority_without_a_conflict(effort, overrides, expected_effort, expected_switch):
    variables = EffortTranslator(QWEN4).build_variables(effort, overrides)
    assert variables.get("reasoning_effort") == expected_effort
    assert variables.get("enable_thinking") == expected_switch


@pytest.mark.parametrize("name", ["thinking", "enable_thinking"])
@pytest.mark.parametrize("is_enabled", [False, True])
def test_either_switch_sets_both(name, is_enabled):
    variables = EffortTranslator(FLASH_NEXT).build_variables(None, {name: is_enabled})
    assert variables == {"thinking": is_enabled, "enable_thinking": is_enabled}


def test_only_the_strings_of_reasoning_switches_become_booleans():
    variables = EffortTranslator(QWEN4).build_variables(None, {"preserve_thinking": "false", "persona": "false"})
    assert variables == {"preserve_thinking": False, "persona": "false"}
