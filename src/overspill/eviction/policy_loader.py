"""Instantiates the policy that a user names in `--expert-policy`, `--prefix-policy` or `--kv-policy`."""

import contextlib
import math
import pkgutil
from collections.abc import Callable, Mapping
from typing import cast

from overspill.errors import InputError


def load_policy[PolicyT](
    choice: str | Callable[..., PolicyT], built_ins: Mapping[str, type[PolicyT]], base_class: type, argument: object
) -> PolicyT:
    """Return an instance of `base_class`, constructed with `argument` and any settings.

    `choice` is a class or factory, a key of `built_ins`, or `module:Class`. A string may end in numeric settings, as
    in `weighted:alpha=2,window=64`.
    """
    settings: dict[str, float] = {}
    if isinstance(choice, str):
        factory, settings_text = _resolve_class(choice, built_ins, base_class)
        settings = _parse_settings(settings_text, choice)
    else:
        factory = choice
    try:
        policy = factory(argument, **settings)
    except TypeError as error:
        raise InputError(f"cannot create the policy {choice!r}: {error}") from error
    if not isinstance(policy, base_class):
        raise InputError(f"{choice!r} is not a subclass of overspill.{base_class.__name__}")
    return policy


def _resolve_class[PolicyT](
    choice: str, built_ins: Mapping[str, type[PolicyT]], base_class: type
) -> tuple[Callable[..., PolicyT], str]:
    """Return the class that `choice` names, and the settings text after the name."""
    name, _, remainder = choice.strip().partition(":")
    if name.lower() in built_ins:
        return built_ins[name.lower()], remainder
    class_name, _, settings_text = remainder.partition(":")
    if not class_name or "=" in class_name:
        raise InputError(f"there is no policy {name!r}: use {', '.join(built_ins)} or module:Class")
    qualified_name = f"{name}:{class_name}"
    try:
        policy_class = pkgutil.resolve_name(qualified_name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import the policy {qualified_name} ({error}): check PYTHONPATH") from error
    if not (isinstance(policy_class, type) and issubclass(policy_class, base_class)):
        raise InputError(f"{qualified_name} is not a subclass of overspill.{base_class.__name__}")
    return cast("type[PolicyT]", policy_class), settings_text


def _parse_settings(settings_text: str, choice: str) -> dict[str, float]:
    settings: dict[str, float] = {}
    for setting_text in settings_text.split(","):
        if not setting_text.strip():
            continue
        name, value = _parse_setting(setting_text)
        if name in settings:
            raise InputError(f"the policy setting {name!r} is given twice in {choice!r}: remove one")
        settings[name] = value
    return settings


def _parse_setting(setting_text: str) -> tuple[str, float]:
    name, _, value_text = setting_text.partition("=")
    with contextlib.suppress(ValueError):
        value = float(value_text)
        if math.isfinite(value):
            return name.strip(), value
    raise InputError(f"the policy setting {setting_text.strip()!r} must be NAME=NUMBER")
