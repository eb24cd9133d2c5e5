"""Compiles and renders a model's Jinja chat template, with the variables and functions that transformers provides."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn, override

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from overspill.chat.bounded_jinja import BoundedEnvironment, render_bounded
from overspill.chat.bounded_operations import check_specifier
from overspill.chat.render_budget import RenderLimitError, RenderTimeoutError
from overspill.errors import CheckpointError, InputError, UnsupportedError
from overspill.tokenizer.tokenizer import summarize_error

type Clock = Callable[[], datetime]

_MAX_ERROR_CHARS = 4096  # A template controls the length of its errors, and summarizing one splits it into words.
_RAW_PROMPT_REMEDY = "--raw, or generate() in Python, works without one"


class ChatTemplate:
    """A checkpoint's chat template. It is compiled on first use, so raw prompts work even if it is malformed."""

    def __init__(self, source: str | None, special_tokens_map: Mapping[str, str], clock: Clock) -> None:
        """`clock` supplies the time for the template's `strftime_now`."""
        self._source = source
        self._clock = clock
        self._default_variables = {
            **special_tokens_map,
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
        }

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """Render `messages`, or raise `InputError` if the template rejects them."""
        template = self._compiled_template
        try:
            return render_bounded(template, {**self._default_variables, **variables, "messages": messages})
        except (RenderLimitError, RenderTimeoutError):
            raise
        except Exception as error:  # A template is a program, and can raise any exception.
            cause = summarize_error(ValueError(str(error)[:_MAX_ERROR_CHARS] or type(error).__name__))
            raise InputError(f"the model's chat template cannot render these messages: {cause}") from error

    def render_unfinished(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """Render `messages` up to the end of the last one's content, including its trailing whitespace."""
        sentinel = str(secrets.randbits(128))  # A template's filters leave digits unchanged.
        final_message = {**messages[-1], "content": messages[-1]["content"] + sentinel}
        rendered = self.render([*messages[:-1], final_message], {**variables, "add_generation_prompt": False})
        if sentinel not in rendered:
            raise InputError("the model's chat template omits the final message; set continue_final_message to false")
        return rendered[: rendered.index(sentinel)]

    @cached_property
    def _compiled_template(self) -> Template:
        if not self._source:
            raise UnsupportedError(
                f"this model has no chat template, like most base models and Ollama's files; {_RAW_PROMPT_REMEDY}"
            )
        environment = BoundedEnvironment(
            {"raise_exception": _raise_template_error, "strftime_now": self._format_current_time},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _GenerationExtension],
        )
        try:
            return environment.compile_template(self._source.removeprefix("\ufeff"))  # Converters copy a file's BOM.
        except Exception as error:
            cause = summarize_error(error)
            raise CheckpointError(f"the model's chat template is malformed ({cause}); {_RAW_PROMPT_REMEDY}") from error

    def _format_current_time(self, time_format: str) -> str:
        check_specifier(time_format)
        return self._clock().strftime(time_format)


class _GenerationExtension(Extension):
    """`{% generation %}` marks the assistant's text for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    @override
    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)  # The tag's name.
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_template_error(message: str) -> NoReturn:
    raise ValueError(message)
