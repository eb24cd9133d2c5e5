"""Translates a request's reasoning effort into the variables that a model's chat template understands."""

import re
from collections.abc import Mapping
from typing import Any

from overspill.tokenizer.special_tokens import DSML

THINKING_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")  # In ascending order.
DISABLED_EFFORTS = ("none", "off")  # Synonyms. OpenAI's API has the first, and Qwen4's template the second.
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Templates use either name.
_SWITCH_VALUES = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_QUOTED_EFFORT_PATTERN = re.compile(f"""['"]({"|".join(THINKING_EFFORTS + DISABLED_EFFORTS)})['"]""")
# The templates of gpt-oss and DeepSeek-V4, which have one of these substrings, accept efforts that they do not quote.
_UNQUOTED_EFFORT_SUBSTRINGS = ("<|channel|>", DSML)
_UNQUOTED_EFFORTS = ("low", "medium", "high")


class EffortTranslator:
    """Each model has its own efforts, and its template rejects or misreads the others. They get the nearest one."""

    def __init__(self, template_source: str) -> None:
        known_efforts: set[str] = set()
        if "reasoning_effort" in template_source:
            known_efforts.update(_QUOTED_EFFORT_PATTERN.findall(template_source))
            if any(substring in template_source for substring in _UNQUOTED_EFFORT_SUBSTRINGS):
                known_efforts.update(_UNQUOTED_EFFORTS)
        thinking_efforts = [effort for effort in THINKING_EFFORTS if effort in known_efforts]
        if len(known_efforts) < 2 or not thinking_efforts:  # A single quoted effort is only the template's default.
            self._thinking_efforts = list(THINKING_EFFORTS)
            self._disabled_effort = DISABLED_EFFORTS[0]
        else:
            self._thinking_efforts = thinking_efforts
            disabled_efforts = [effort for effort in DISABLED_EFFORTS if effort in known_efforts]
            self._disabled_effort = (disabled_efforts + thinking_efforts)[0]
        self._can_disable_by_effort = self._disabled_effort in known_efforts.intersection(DISABLED_EFFORTS)

    def build_variables(self, effort: str | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return the template's variables for `effort`, with the request's `chat_template_kwargs` as `overrides`.

        A switch in `overrides` takes priority over any effort. Qwen4's template rejects a pair that disagrees.
        """
        variables = {
            name: _parse_switch(value) if name.endswith("thinking") else value for name, value in overrides.items()
        }
        switches = [variables[name] for name in _THINKING_SWITCHES if isinstance(variables.get(name), bool)]
        switch = switches[0] if switches else None
        effort_override = variables.get("reasoning_effort")
        if isinstance(effort_override, str) and effort_override.lower() in THINKING_EFFORTS + DISABLED_EFFORTS:
            effort = variables.pop("reasoning_effort").lower()  # Any other value is the template's own, and is kept.

        if switch is False and (effort or self._can_disable_by_effort):
            effort = DISABLED_EFFORTS[0]
        elif switch is True and effort in DISABLED_EFFORTS:
            effort = None
        defaults = {}
        if effort:
            defaults = make_thinking_variables(is_enabled=effort not in DISABLED_EFFORTS)
            defaults["reasoning_effort"] = self._select_nearest_effort(effort)
        elif switch is not None:
            defaults = make_thinking_variables(is_enabled=switch)
        null_names = {name for name in (*_THINKING_SWITCHES, "reasoning_effort") if variables.get(name) is None}
        return defaults | {name: value for name, value in variables.items() if name not in null_names}

    def _select_nearest_effort(self, effort: str) -> str:
        """Return the template's nearest effort, and the higher one of two that are equally near."""
        if effort in DISABLED_EFFORTS:
            return self._disabled_effort
        rank = THINKING_EFFORTS.index(effort)
        return min(reversed(self._thinking_efforts), key=lambda known: abs(THINKING_EFFORTS.index(known) - rank))


def make_thinking_variables(*, is_enabled: bool) -> dict[str, Any]:
    return dict.fromkeys(_THINKING_SWITCHES, is_enabled)


def _parse_switch(value: Any) -> Any:
    """Return the boolean that a string or an integer spells, or else `value`. To a template, "false" is true."""
    return _SWITCH_VALUES.get(str(value).lower(), value) if isinstance(value, str | int) else value
