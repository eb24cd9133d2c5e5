"""Builds the grammar for a tool call's arguments, in JSON, XML-like tags, or Gemma's syntax."""

import json
import re
from collections.abc import Collection, Set

from overspill.chat.grammar_rules import SELF_REFERENCE, RuleSet, join_alternatives, join_literals, quote_literal
from overspill.chat.json_schema import (
    DEFINITION_KEYWORDS,
    PYTHON_CONSTANTS,
    Schema,
    allows_type,
    get_enum_values,
    get_type_name,
    is_type_name,
    list_alternatives,
    remove_nullable,
)
from overspill.chat.output_format import OutputFormat
from overspill.chat.tool_call_formats import GEMMA, ArgumentDelimiters
from overspill.chat.tool_signature import ToolSignature, build_signature
from overspill.chat.tools import ToolSpec
from overspill.errors import InputError
from overspill.tokenizer.special_tokens import GEMMA_QUOTE

# Any value in Gemma's syntax. A grammar for that format must include these rules. The template writes keys without
# quotes and null as `None`, but the model quotes a key that is not an identifier.
GEMMA_VALUE_RULES = rf"""
gemma_value: gemma_text | gemma_list | gemma_object | "true" | "false" | "null" | "None" | NUMBER
gemma_list: "[" WS? (gemma_value WS? ("," WS? gemma_value WS?)*)? "]"
gemma_object: "{{" WS? (gemma_pair WS? ("," WS? gemma_pair WS?)*)? "}}"
gemma_pair: (GEMMA_KEY | gemma_text) ":" WS? gemma_value
gemma_text: {quote_literal(GEMMA_QUOTE)} gemma_rest
gemma_rest[lazy]: ANY {quote_literal(GEMMA_QUOTE)}
GEMMA_KEY: /[^\s:,{{}}\[\]<"'][^\n:,{{}}\[\]<"]{{0,127}}|"[^"\\<\x00-\x1f]{{1,128}}"|'[^'<\n]{{1,128}}'/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
"""
# The keys that each of Gemma's quotes can enclose, without making the key's end ambiguous.
_GEMMA_KEY_PATTERNS = {
    "": re.compile(r"""[^\s:,{}\[\]"'][^:,{}\[\]"]*"""),
    '"': re.compile(r'[^"\\\x00-\x1f]*'),
    "'": re.compile("[^']*"),
    GEMMA_QUOTE: re.compile(".*", re.DOTALL),
}
_STRING_CONSTRAINT_KEYWORDS = {"pattern", "format", "minLength", "maxLength"}
_CONDITIONAL_KEYWORDS = ("if", "dependencies", "dependentSchemas")  # llguidance would ignore their properties.
_PARAMETER_BITS = 64  # The width of a parametric rule's parameter.
_COMPOSITION_PATTERN = re.compile(r'"(allOf|\$ref|unevaluatedProperties)":')
_NESTED_SCHEMA_PATTERN = re.compile(r'"(properties|\$ref)":')


class ArgumentGrammarBuilder:
    """Builds the expression for one tool's arguments, and adds the rules that it needs to `rules`.

    llguidance's JSON rule fixes the order of an object's keys. A model that wrote an optional key too early could then
    no longer write the keys before it. So arguments are matched one by one, in any order. A value with nested objects
    is checked only for its type, unless the tool is strict or the call is required.
    """

    def __init__(self, rules: RuleSet, output_format: OutputFormat, tool: ToolSpec) -> None:
        self._rules = rules
        self._tool = tool
        self._call_format = output_format.tool_call_format
        self._enforces_full_schema = tool.is_strict or (output_format.requires_tool_call and not tool.is_relaxed)

    def build_arguments(self) -> str:
        is_json = self._call_format.has_json_arguments
        signature = build_signature(self._tool.parameters)
        if is_json and self._enforces_full_schema and self._requires_whole_schema(signature):
            return self._add_json_rule(remove_nullable(self._tool.parameters) | {"type": "object"})
        if self._tool.is_strict and signature.unenforced_keywords:
            keywords = ", ".join(sorted(signature.unenforced_keywords))
            raise InputError(
                f"this model does not write tool arguments as JSON, so a strict tool cannot have {keywords} at its root"
            )
        pairs_by_key = {
            key: self._rules.add_rule(self._build_pair(self._build_key(key), schema))
            for key, schema in signature.properties.items()
        }
        extra_pairs = []
        if signature.allows_extra_keys:
            extra_pairs.append(self._rules.add_rule(self._build_pair(self._build_extra_key(pairs_by_key), {})))
        pair_list = join_alternatives(
            self._join_pairs(pairs_by_key, required_keys, extra_pairs) for required_keys in signature.required_sets
        )
        if not is_json:
            return self._rules.add_rule(pair_list)
        closing_brace = self._rules.add_terminal('WS? "}"')
        return self._rules.add_rule(f'"{{" {pair_list} {closing_brace}')

    def _requires_whole_schema(self, signature: ToolSignature) -> bool:
        """Return whether llguidance's JSON rule enforces more of the schema than matching each argument does."""
        parameters = self._tool.parameters
        if not self._tool.is_strict and signature.unenforced_keywords.intersection(_CONDITIONAL_KEYWORDS):
            return False
        return bool(
            signature.allows_extra_keys
            or signature.unenforced_keywords
            or signature.properties != parameters.get("properties", {})
            or _COMPOSITION_PATTERN.search(json.dumps(parameters))
        )

    def _build_key(self, key: str) -> str:
        if self._call_format.has_json_arguments:  # With literal non-ASCII characters, or with Unicode escapes.
            return join_literals(sorted({json.dumps(key, ensure_ascii=False), json.dumps(key)}))
        if self._call_format is GEMMA:
            quotes = [quote for quote, pattern in _GEMMA_KEY_PATTERNS.items() if pattern.fullmatch(key)]
            return join_literals(quote + key + quote for quote in quotes)
        return quote_literal(key)

    def _build_extra_key(self, declared_keys: Collection[str]) -> str:
        """Match any key but `declared_keys`, whose values have schemas of their own."""
        any_key = "JSON_KEY" if self._call_format.has_json_arguments else "KEY"
        if self._call_format is GEMMA:
            any_key = f"(GEMMA_KEY | {quote_literal(GEMMA_QUOTE)} KEY {quote_literal(GEMMA_QUOTE)})"
        if not declared_keys:
            return any_key
        return f"({any_key} & ~{join_alternatives(map(self._build_key, declared_keys))})"

    def _join_pairs(self, pairs_by_key: dict[str, str], required_keys: Set[str], extra_pairs: list[str]) -> str:
        """Match pairs in any order, including all those of `required_keys`.

        A rule's parameter has a bit for each key, required ones first, which is set once the key is written. A key may
        be repeated only in a tagged format, or if it has no bit. Required keys without a bit come last, in order.
        """
        required_pairs = [pair for key, pair in pairs_by_key.items() if key in required_keys]
        optional_pairs = [pair for key, pair in pairs_by_key.items() if key not in required_keys]
        unordered_pairs = required_pairs[:_PARAMETER_BITS] + optional_pairs
        tracked_pairs = unordered_pairs[:_PARAMETER_BITS]
        untracked_pairs = unordered_pairs[_PARAMETER_BITS:] + extra_pairs
        if not tracked_pairs and not untracked_pairs:
            return '""'

        separator = self._build_separator()
        allows_repeats = self._call_format.argument_delimiters is not None
        required_bit_count = min(len(required_pairs), _PARAMETER_BITS)
        alternatives = [f'"" %if is_ones([0:{required_bit_count}])' if required_pairs else '""']
        for index, pair in enumerate(tracked_pairs):
            condition = "" if allows_repeats else f" %if bit_clear({index})"
            alternatives.append(f"{separator} {pair} {SELF_REFERENCE}::set_bit({index}){condition}")
        alternatives += [f"{separator} {pair} {SELF_REFERENCE}::_" for pair in untracked_pairs]
        further_pairs = self._rules.add_parametric_rule(" | ".join(alternatives))

        first_pairs = [f"{pair} {further_pairs}::{1 << index:#x}" for index, pair in enumerate(tracked_pairs)]
        first_pairs += [f"{pair} {further_pairs}::0x0" for pair in untracked_pairs]
        final_pairs = "".join(f" {separator} {pair}" for pair in required_pairs[_PARAMETER_BITS:])
        return join_alternatives(first_pairs) + (final_pairs if required_pairs else "?")

    def _build_separator(self) -> str:
        if self._call_format.has_json_arguments:
            return self._rules.add_terminal('WS? ","')
        return '","' if self._call_format is GEMMA else ""

    def _build_pair(self, key_expression: str, schema: Schema) -> str:
        """Match one argument: its key, and a value of `schema`."""
        delimiters = self._call_format.argument_delimiters
        if delimiters and delimiters.before_json_value:
            return self._build_typed_pair(delimiters, delimiters.before_json_value, key_expression, schema)
        if delimiters:
            return self._build_tagged_pair(delimiters, key_expression, schema)
        if self._call_format is GEMMA:
            return self._build_gemma_pair(key_expression, schema)
        key_terminal = self._rules.add_terminal(f'WS? {key_expression} ":" " "?')
        return f"{key_terminal} {self._build_json_value([schema])}"

    def _build_tagged_pair(self, delimiters: ArgumentDelimiters, key_expression: str, schema: Schema) -> str:
        key_tag = (
            f"WS? {quote_literal(delimiters.before_key)} {key_expression} {quote_literal(delimiters.before_value)}"
        )
        string_schemas, other_schemas = self._partition_alternatives(schema)
        if _allows_any_string(string_schemas):  # Any text is then valid, including the JSON of the other types.
            return f"{self._rules.add_terminal(key_tag)} {self._build_tagged_string(delimiters)}"
        newline = '"\\n"?' if delimiters.has_optional_newlines else ""
        end_tag = self._rules.add_terminal(f"{newline} {quote_literal(delimiters.after_value)}")
        texts = _format_enum_values(string_schemas, quote="") + _list_python_constants(string_schemas + other_schemas)
        values = [self._rules.add_terminal(f"{join_literals(texts)} {end_tag}")] if texts else []
        if other_schemas:
            values.append(f"{self._build_json_value(other_schemas)} {end_tag}")
        return f"{self._rules.add_terminal(f'{key_tag} {newline}')} {join_alternatives(values)}"

    def _build_tagged_string(self, delimiters: ArgumentDelimiters) -> str:
        """Match any text and its end tag.

        If newlines are optional, an end tag without one before it is text, as in an XML file, unless one of
        `tags_after_argument` follows it.
        """
        rules = self._rules
        text_to_tag = f"(ANY {quote_literal(delimiters.after_value)})"
        if not delimiters.has_optional_newlines:
            return rules.add_lazy_rule(text_to_tag)
        text_to_line_tag = f"(ANY {quote_literal('\n' + delimiters.after_value)})"
        text_to_inline_tag = f"{text_to_tag} & ~({text_to_line_tag} ANY)"
        no_next_tag = f"~(WS? {join_literals(self._call_format.tags_after_argument)} ANY)"
        first_inline_part = rules.add_lazy_rule(text_to_inline_tag)
        next_inline_part = rules.add_lazy_rule(f"{text_to_inline_tag} & {no_next_tag}")
        last_part = rules.add_lazy_rule(f"{text_to_line_tag} & {no_next_tag}")
        return rules.add_rule(
            f"{rules.add_lazy_rule(text_to_line_tag)} | {first_inline_part} {next_inline_part}* {last_part}?"
        )

    def _build_typed_pair(
        self, delimiters: ArgumentDelimiters, before_json_value: str, key_expression: str, schema: Schema
    ) -> str:
        """Match a tagged argument whose opening tag says whether its value is a string or JSON."""
        before_key = f"WS? {quote_literal(delimiters.before_key)} {key_expression}"
        end_tag = quote_literal(delimiters.after_value)
        string_schemas, other_schemas = self._partition_alternatives(schema)
        if _allows_any_string(string_schemas):
            string_values = [self._rules.add_lazy_rule(f"ANY {end_tag}")]
        else:
            enum_values = [value for alternative in string_schemas for value in get_enum_values(alternative) or ()]
            string_values = [
                quote_literal(value + delimiters.after_value) for value in enum_values if isinstance(value, str)
            ]
        json_schemas = other_schemas + [
            alternative for alternative in string_schemas if alternative.get("type") != "string"
        ]

        pairs = []
        if string_values:
            key_terminal = self._rules.add_terminal(f"{before_key} {quote_literal(delimiters.before_value)}")
            pairs.append(f"{key_terminal} {join_alternatives(string_values)}")
        if json_schemas:
            key_terminal = self._rules.add_terminal(f"{before_key} {quote_literal(before_json_value)}")
            pairs.append(f"{key_terminal} {self._build_json_value(json_schemas)} {end_tag}")
        return join_alternatives(pairs)

    def _build_gemma_pair(self, key_expression: str, schema: Schema) -> str:
        key_terminal = self._rules.add_terminal(f'WS? {key_expression} ":" WS?')
        if not self._tool.is_strict:
            return f"{key_terminal} gemma_value"
        string_schemas, other_schemas = self._partition_alternatives(schema)
        values = ["gemma_text"] if _allows_any_string(string_schemas) else []
        values += map(quote_literal, _format_enum_values(string_schemas, quote=GEMMA_QUOTE))
        if other_schemas:
            values.append(self._build_json_value(other_schemas))
        return f"{key_terminal} {join_alternatives(values)}"

    def _partition_alternatives(self, schema: Schema) -> tuple[list[Schema], list[Schema]]:
        """Return the alternatives of `schema` that allow a string, which has no JSON syntax here, and the others."""
        string_schemas = []
        other_schemas = []
        for alternative in list_alternatives(self._tool.parameters, schema):
            if not allows_type(alternative, "string"):
                other_schemas.append(alternative)
                continue
            string_schemas.append(alternative)
            constraints = _STRING_CONSTRAINT_KEYWORDS.intersection(alternative)
            if self._tool.is_strict and constraints:
                raise InputError(
                    "this model does not write string arguments as JSON, "
                    f"so a strict tool cannot give one a {min(constraints)}"
                )
        return string_schemas, other_schemas

    def _build_json_value(self, schemas: list[Schema]) -> str:
        """Match a JSON value of any of `schemas`, as far as this tool's schema is enforced."""
        parameters = self._tool.parameters
        if self._enforces_full_schema:
            definitions = {keyword: parameters[keyword] for keyword in DEFINITION_KEYWORDS if keyword in parameters}
            has_reference = '"$ref":' in json.dumps(schemas)
            return self._add_json_rule({"anyOf": schemas, **(definitions if has_reference else {})})
        alternatives = [alternative for schema in schemas for alternative in list_alternatives(parameters, schema)]
        has_nested_schema = _NESTED_SCHEMA_PATTERN.search(json.dumps(alternatives))
        if not has_nested_schema and not self._tool.is_relaxed:
            return self._add_json_rule({"anyOf": alternatives})
        type_names = [alternative.get("type") for alternative in alternatives]
        if type_names and all(map(is_type_name, type_names)):
            return self._add_json_rule({"anyOf": [{"type": type_name} for type_name in type_names]})
        return self._add_json_rule({})

    def _add_json_rule(self, schema: Schema) -> str:
        if self._call_format.sorts_arguments:
            schema = json.loads(json.dumps(schema, sort_keys=True))
        return self._rules.add_json_rule(schema, is_strict=self._tool.is_strict)


def _allows_any_string(string_schemas: list[Schema]) -> bool:
    return any(get_enum_values(schema) is None for schema in string_schemas)


def _format_enum_values(schemas: list[Schema], quote: str) -> list[str]:
    """Return the text of each `enum` or `const` value: a string unescaped between two `quote`s, anything else JSON."""
    values = [value for schema in schemas for value in get_enum_values(schema) or ()]
    return [quote + value + quote if isinstance(value, str) else json.dumps(value) for value in values]


def _list_python_constants(schemas: list[Schema]) -> list[str]:
    """Return those of `True`, `False` and `None` that `schemas` allow. Qwen's templates write these, not JSON's."""

    def allows_value(schema: Schema, value: bool | None) -> bool:
        values = get_enum_values(schema)
        return allows_type(schema, get_type_name(value)) if values is None else any(item is value for item in values)

    constants = {text: json.loads(json_text) for text, json_text in PYTHON_CONSTANTS.items()}
    return [text for text, value in constants.items() if any(allows_value(schema, value) for schema in schemas)]
