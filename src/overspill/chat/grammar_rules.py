"""Helpers for writing a grammar in llguidance's dialect of Lark. Expressions are strings in that dialect.

The lexer is greedy and never backtracks, so a run of fixed text must be a single terminal. A lazy rule ends at its
first match, and takes priority over any terminal that could continue.
"""

import json
from collections.abc import Iterable
from typing import Literal

from overspill.chat.json_schema import Schema, expand_nullable
from overspill.chat.schema_rewriting import rewrite_schema
from overspill.chat.tool_call_formats import WHITESPACE_PATTERN, split_whitespace_runs
from overspill.errors import InputError
from overspill.tokenizer.surrogates import replace_surrogates

SELF_REFERENCE = "\0"  # No expression contains it, because `quote_literal` escapes control characters.
_JSON_OPTIONS = {
    "whitespace_pattern": WHITESPACE_PATTERN,
    "json_allow_general_unicode_escapes": True,  # By default llguidance allows \uXXXX only for control characters.
}
_MAX_OBJECTS_PER_SCHEMA = 2000  # llguidance recurses along references, and twice this many overflow its stack.
_MAX_TOTAL_OBJECTS = 4000
_MAX_TOTAL_CHARS = 500_000
# Every grammar defines these: any text, whitespace, an unquoted argument name, and an argument name in JSON.
_COMMON_TERMINALS = rf"""
ANY: /(?s:.*)/
WS: /{WHITESPACE_PATTERN}/
KEY: /[A-Za-z0-9_$@.-]{{1,128}}/
JSON_KEY: /"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{{4}}){{0,128}}"/
"""

type _DefinitionType = Literal["rule", "lazy", "parametric", "terminal"]


class RuleSet:
    """The rules and terminals of one grammar. Each `add_` method returns a generated name, and reuses an equal body."""

    def __init__(self) -> None:
        self._names: dict[tuple[_DefinitionType, str], str] = {}
        self._schema_object_count = 0
        self._schema_char_count = 0

    def add_rule(self, body: str) -> str:
        return self._names.setdefault(("rule", body), f"rule{len(self._names)}")

    def add_lazy_rule(self, body: str) -> str:
        return self._names.setdefault(("lazy", body), f"rule{len(self._names)}")

    def add_parametric_rule(self, body: str) -> str:
        """Add a rule with a 64-bit parameter. In `body`, `SELF_REFERENCE` stands for the rule's own name."""
        return self._names.setdefault(("parametric", body), f"rule{len(self._names)}")

    def add_terminal(self, body: str) -> str:
        return self._names.setdefault(("terminal", body), f"TEXT{len(self._names)}")

    def add_json_rule(self, schema: Schema, *, is_strict: bool) -> str:
        """Add a rule for JSON that matches `schema`, or raise `InputError` if the schemas exceed the size limits.

        Unless `is_strict`, the keywords that llguidance cannot enforce are ignored.
        """
        rewritten_schema = expand_nullable(rewrite_schema(schema, is_strict=is_strict))
        rewritten_schema["x-guidance"] = _JSON_OPTIONS | {"lenient": not is_strict}
        schema_text = replace_surrogates(json.dumps(rewritten_schema, ensure_ascii=False))
        body = f"%json {schema_text}"
        object_count = schema_text.count("{")
        if ("rule", body) not in self._names:
            self._schema_object_count += object_count
            self._schema_char_count += len(schema_text)
        if (
            object_count > _MAX_OBJECTS_PER_SCHEMA
            or self._schema_object_count > _MAX_TOTAL_OBJECTS
            or self._schema_char_count > _MAX_TOTAL_CHARS
        ):
            raise InputError(
                f"JSON schemas are limited to {_MAX_OBJECTS_PER_SCHEMA} objects each, "
                f"and {_MAX_TOTAL_OBJECTS} objects and {_MAX_TOTAL_CHARS} characters in all"
            )
        return self.add_rule(body)

    def format_grammar(self, start_expression: str) -> str:
        lines = [f"start: {start_expression}"]
        for (definition_type, body), name in self._names.items():
            if definition_type == "parametric":
                lines.append(f"{name}::_ : {body.replace(SELF_REFERENCE, name)}")
            else:
                lines.append(f"{name}[lazy]: {body}" if definition_type == "lazy" else f"{name}: {body}")
        return "\n".join([*lines, _COMMON_TERMINALS])


def quote_literal(text: str) -> str:
    """Return the expression that matches exactly `text`."""
    return json.dumps(text)


def quote_with_optional_whitespace(text: str) -> str:
    """Return the expression that matches `text` with any whitespace, or none, in place of each run of whitespace."""
    return " ".join("WS?" if run.isspace() else quote_literal(run) for run in split_whitespace_runs(text))


def join_alternatives(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def join_literals(texts: Iterable[str]) -> str:
    """Return the expression that matches any one of `texts`."""
    return join_alternatives(map(quote_literal, texts))
