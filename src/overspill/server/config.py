"""The options of `overspill serve`, and the parsing of API keys."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, override

from overspill.config.validation import BaseOptions, declare_option
from overspill.errors import InputError

API_KEY_ENV_VAR = "OVERSPILL_API_KEY"
# The key consists of printable ASCII characters other than the space and the comma.
_API_KEY_PATTERN = re.compile(r"(?P<key>[!-+\--~]+)(?P<settings>(?:,(?:priority|highest)=-?[0-9]{1,9})*)")
_SETTING_PATTERN = re.compile(r",(\w+)=([^,]+)")

# The fields of `ChatParams` that `serve` takes as defaults for requests.
DEFAULT_SAMPLING_NAMES = (
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "suppress_tokens",
    "seed",
    "stop",
    "stop_token_ids",
    "reasoning_effort",
    "chat_template_kwargs",
)


class ApiKeyConfig(NamedTuple):
    """The settings of one API key. The defaults apply to all clients of a server that has no keys.

    A lower priority value is more urgent.
    """

    tenant: str = ""  # Only requests of the same tenant share cached prefixes.
    default_priority: int = 0
    min_priority: int | None = None  # The `highest=` setting.


@dataclass(frozen=True)
class ServeOptions(BaseOptions):
    """Each field is a flag of `overspill serve`."""

    host: str = declare_option("127.0.0.1", str, "The address to listen on. A non-loopback address needs an API key.")
    port: int = declare_option(8000, int, "The port to listen on, or 0 for any free port.", 0, 65535)
    api_key: Sequence[str] = declare_option(
        (), list[str], f"KEY, or KEY,priority=N,highest=N. May be repeated. Default: ${API_KEY_ENV_VAR}."
    )
    allowed_host: Sequence[str] = declare_option(
        (), list[str], "An additional name to accept in the Host header, or * for any. May be repeated."
    )
    allowed_origin: Sequence[str] = declare_option(
        (), list[str], "A web origin that may call the API (CORS), or * for any. May be repeated."
    )
    name: str | None = declare_option(None, str, "The model's id in the API. Default: its Hub id, or its file name.")
    max_queue: int = declare_option(
        128, int, "Maximum number of queued requests, in addition to --max-running.", 0, 65536
    )
    drain: int = declare_option(60, int, "Seconds that running requests get to finish after SIGTERM.", 0, 86400)
    log_requests: bool = declare_option(
        True, bool, "Log each request's status, token counts and timings to standard error. Text is never logged."
    )
    prefill_workers: int = declare_option(
        0, int, "Number of Ray workers that prefill long prompts and stream the KV to decode workers.", 0, 1024
    )
    decode_workers: int | None = declare_option(
        None, int, "Number of Ray workers that generate tokens. Default: 1, if Ray is used.", 1, 1024
    )
    ray_address: str | None = declare_option(
        None, str, "The address of a Ray cluster to join. Default: start one on this machine."
    )
    patience: float = declare_option(
        30.0, float, "Timeout in seconds after which a worker without progress counts as failed.", 1, 3600
    )

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        self.parse_api_keys()  # Reject a malformed key before the model loads.
        if self.ray_address == "local":  # Ray would start a new cluster without the settings in `ray_init`.
            raise InputError("--ray-address must name a running cluster, not 'local': omit it to start one here")

    @property
    def uses_ray(self) -> bool:
        return bool(self.prefill_workers or self.decode_workers or self.ray_address)

    def parse_api_keys(self) -> dict[str, ApiKeyConfig]:
        """Return each key's settings, by `hash_api_key` of the key."""
        configs = (_parse_api_key(text, key_number) for key_number, text in enumerate(self.api_key, 1))
        return {config.tenant: config for config in configs}


def hash_api_key(api_key: str) -> str:
    """Keys are looked up by their hash, so that the time of a lookup reveals nothing about a valid key."""
    return hashlib.sha256(api_key.encode()).hexdigest()


def _parse_api_key(text: str, key_number: int) -> ApiKeyConfig:
    """Parse `KEY[,priority=N][,highest=N]`. Errors identify the key by `key_number`, because `text` is secret."""
    key_match = _API_KEY_PATTERN.fullmatch(text)
    if not key_match:
        raise InputError(
            f"API key {key_number} must be ASCII without spaces, optionally followed by ,priority=N and ,highest=N"
        )
    settings = {name: int(value) for name, value in _SETTING_PATTERN.findall(key_match["settings"])}
    min_priority = settings.get("highest")
    default_priority = settings.get("priority", max(min_priority or 0, 0))
    if min_priority is not None and default_priority < min_priority:
        raise InputError(
            f"API key {key_number} has priority={default_priority}, which is more urgent (lower) than "
            f"highest={min_priority}: increase priority or decrease highest"
        )
    return ApiKeyConfig(hash_api_key(key_match["key"]), default_priority, min_priority)
