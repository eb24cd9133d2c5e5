"""The request to which every API converts its body."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from overspill.chat.reasoning_effort import make_thinking_variables
from overspill.config.sampling import SamplingParams

MAX_CHOICE_COUNT = 128  # Per HTTP request.
_REASONING_VARIABLES = frozenset({"reasoning_effort", *make_thinking_variables(is_enabled=True)})


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """One API call, independent of its protocol. Each of its choices becomes one request in the engine."""

    prompts: Sequence[Any]  # Lists of messages if `is_chat`. Otherwise strings or lists of token ids.
    is_chat: bool
    sampling_params: Mapping[str, Any]  # The fields of `ChatParams` that the client set. None means the model's.
    fallback_params: Mapping[str, Any] = field(default_factory=dict)  # The API's defaults for those fields.
    choices_per_prompt: int = 1
    is_streaming: bool = False
    discards_output: bool = False  # Only the prompt runs. Every reply is empty, as at a token limit of 0.
    cache_salt: str | None = None  # Partitions the prefix cache within one API key.

    @property
    def choice_count(self) -> int:
        return len(self.prompts) * self.choices_per_prompt

    def merge_params(self, server_params: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options for the engine. The request's precede the server's defaults, which precede the API's."""
        if not self.is_chat:
            names = SamplingParams.__dataclass_fields__
            server_params = {name: value for name, value in server_params.items() if name in names}
        merged = {**self.fallback_params, **server_params, **self.sampling_params}
        if self.discards_output:
            merged["max_tokens"] = 1
        if server_variables := server_params.get("chat_template_kwargs"):
            variables = self.sampling_params.get("chat_template_kwargs", {})
            if "reasoning_effort" in self.sampling_params or variables.keys() & _REASONING_VARIABLES:
                server_variables = {
                    name: value for name, value in server_variables.items() if name not in _REASONING_VARIABLES
                }
            merged["chat_template_kwargs"] = {**server_variables, **variables}
        return merged
