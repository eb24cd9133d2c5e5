"""Rewrites tool definitions for the templates of Gemma 4 and gpt-oss, which show only some keywords of a schema.

References are inlined, and simple unions become keywords that the template shows. The other keywords are appended to
the nearest description as JSON.
"""

import json
from collections.abc import Mapping
from typing import Any

from overspill.chat.json_schema import (
    DEFINITION_KEYWORDS,
    Schema,
    get_enum_values,
    get_type_name,
    map_subschemas,
    resolve_reference,
)
from overspill.chat.prompt_insertions import EMPTY_PLACEHOLDER
from overspill.chat.tool_call_formats import GEMMA, HARMONY, ToolCallFormat
from overspill.chat.tool_signature import build_signature

_UNINFORMATIVE_KEYWORDS = ("$schema", "$id", "$comment", "title", *DEFINITION_KEYWORDS)
_GEMMA_SKIPPED_NAMES = ("description", "type", "properties", "required", "nullable")  # It takes them for keywords.
_SCALAR_TYPES = ("string", "number", "integer", "boolean")
_NULL_SCHEMA = {"type": "null"}
_MAX_INLINE_DEPTH = 16  # In subschemas.
_MAX_INLINE_GROWTH = 8  # Inlined text is limited to this multiple of the schema's size.


def adapt_tool_definition(tool: Mapping[str, Any], call_format: ToolCallFormat) -> Mapping[str, Any]:
    """Return a definition, as from `validate_tools`, whose whole schema the template of `call_format` shows."""
    if call_format is not GEMMA and call_format is not HARMONY:
        return tool
    function = tool["function"]
    root = function["parameters"]
    parameters = _SchemaSimplifier(root).simplify_schema(root)
    signature = build_signature(parameters)
    required_keys = frozenset.intersection(*signature.required_sets)
    if call_format is GEMMA:
        properties = _convert_gemma_properties(signature.properties)
    else:
        properties = {key: _convert_harmony_schema(schema) for key, schema in signature.properties.items()}
    required_order = [*_get_list(parameters, "required"), *signature.properties]
    required = list(dict.fromkeys(str(key) for key in required_order if str(key) in required_keys))
    shown_parameters = {"type": "object", "properties": properties, "required": required}

    hidden_keywords = _select_hidden_keywords(parameters, set(shown_parameters))
    if '"$ref":' in json.dumps(parameters):  # A reference is recursive, or too large to inline.
        hidden_keywords |= {keyword: root[keyword] for keyword in DEFINITION_KEYWORDS if keyword in root}
    description = _extend_description(function["description"], hidden_keywords)
    return {**tool, "function": {**function, "description": description, "parameters": shown_parameters}}


class _SchemaSimplifier:
    """Inlines the references of one root schema, and writes a union with null as OpenAPI's `nullable`."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._remaining_chars = _MAX_INLINE_GROWTH * len(json.dumps(root))
        self._sizes_by_reference: dict[str, int] = {}

    def simplify_schema(self, schema: Schema, open_references: tuple[str, ...] = ("#",), depth: int = 0) -> Schema:
        """`open_references` are the references that are being inlined, which a recursive schema repeats."""
        keywords = {keyword: value for keyword, value in schema.items() if keyword not in _UNINFORMATIVE_KEYWORDS}
        simplified = map_subschemas(
            keywords, lambda subschema: self.simplify_schema(subschema, open_references, depth + 1)
        )
        reference = str(simplified.get("$ref"))
        target = resolve_reference(self._root, reference)
        can_inline = isinstance(target, Mapping) and reference not in open_references and depth < _MAX_INLINE_DEPTH
        if can_inline and self._try_reserve_chars(reference, target):
            del simplified["$ref"]
            inlined = self.simplify_schema(target, (*open_references, reference), depth + 1)
            simplified = _merge_schemas(simplified, inlined)
        return _normalize_enum_and_type(_collapse_unions(simplified))

    def _try_reserve_chars(self, reference: str, target: Schema) -> bool:
        if reference not in self._sizes_by_reference:
            self._sizes_by_reference[reference] = len(json.dumps(target))
        self._remaining_chars -= self._sizes_by_reference[reference]
        return self._remaining_chars >= 0


def _get_list(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _merge_schemas(outer: Schema, inner: Schema) -> dict[str, Any]:
    """Return one schema for a value that matches both. It has an `allOf` only if their keywords conflict."""
    conflicts = {key for key in outer.keys() & inner.keys() if outer[key] != inner[key]}
    if conflicts - {"description"}:
        return {**outer, "allOf": [*_get_list(outer, "allOf"), inner]}
    merged = {**inner, **outer}
    if conflicts:
        merged["description"] = f"{outer['description']} {inner['description']}"
    return merged


def _collapse_unions(schema: dict[str, Any]) -> dict[str, Any]:
    """Replace each combinator or type list that has one entry besides null by that entry."""
    type_names = _get_list(schema, "type")
    if len(non_null_names := [name for name in type_names if name != "null"]) == 1:
        schema["type"] = non_null_names[0]
        if "null" in type_names:
            schema["nullable"] = True
    for keyword in ("allOf", "anyOf", "oneOf"):
        branches = [branch for branch in _get_list(schema, keyword) if branch != _NULL_SCHEMA]
        if len(branches) == 1 and isinstance(branches[0], Mapping):
            if _NULL_SCHEMA in schema.pop(keyword):
                schema["nullable"] = True
            schema = _merge_schemas(schema, branches[0])
    return schema


def _normalize_enum_and_type(schema: dict[str, Any]) -> dict[str, Any]:
    """Write `const` as `enum`, and add the `type` that the templates need to show `enum` or `properties`."""
    values = get_enum_values(schema)
    if values and None in values:  # The templates would write null as "None".
        schema["nullable"] = True
        values = [value for value in values if value is not None] or values
    if values is not None:
        schema.pop("const", None)
        schema["enum"] = values
    type_names = set(map(get_type_name, values or ()))
    if len(type_names) == 1:
        schema.setdefault("type", type_names.pop())
    elif "properties" in schema:
        schema.setdefault("type", "object")
    return schema


def _select_hidden_keywords(schema: Schema, shown_keywords: set[str]) -> dict[str, Any]:
    hidden_keywords = {keyword: value for keyword, value in schema.items() if keyword not in shown_keywords}
    if hidden_keywords.get("additionalProperties") is False:  # A model assumes this.
        del hidden_keywords["additionalProperties"]
    return hidden_keywords


def _extend_description(description: Any, hidden_keywords: Schema) -> str:
    if not hidden_keywords:
        return str(description)
    return f"{description} Schema: {json.dumps(hidden_keywords, ensure_ascii=False)}".lstrip()


def _keep_keywords(schema: Schema, shown_keywords: set[str]) -> dict[str, Any]:
    """Return `schema` with only `shown_keywords`, and with the others in its description."""
    shown_keywords = shown_keywords | {"description"}
    if isinstance(schema.get("type"), str):
        shown_keywords.add("type")
    if schema.get("type") == "string" and _get_list(schema, "enum"):
        shown_keywords.add("enum")
    shown_schema = {keyword: value for keyword, value in schema.items() if keyword in shown_keywords}
    hidden_keywords = _select_hidden_keywords(schema, shown_keywords)
    if description := _extend_description(schema.get("description", ""), hidden_keywords):
        shown_schema["description"] = description
    return shown_schema


def _convert_gemma_properties(properties: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key + EMPTY_PLACEHOLDER if key in _GEMMA_SKIPPED_NAMES else key: _convert_gemma_schema(schema)
        for key, schema in properties.items()
    }


def _convert_gemma_schema(schema: Any) -> dict[str, Any]:
    """Gemma's template shows nested schemas with their descriptions."""
    if not isinstance(schema, Mapping):
        return {}
    if schema.get("type") == "array" and isinstance(schema.get("items"), Mapping):
        return _keep_keywords(schema, {"nullable", "items"}) | {"items": _convert_gemma_schema(schema["items"])}
    if schema.get("type") != "object":
        return _keep_keywords(schema, {"nullable"})
    converted = _keep_keywords(schema, {"nullable", "properties", "required"})
    properties = schema.get("properties")
    # Without `properties`, the template would list the object's keywords as its properties.
    converted["properties"] = _convert_gemma_properties(properties if isinstance(properties, Mapping) else {})
    converted["required"] = _get_list(schema, "required")
    return converted


def _convert_harmony_schema(schema: Schema) -> dict[str, Any]:
    """gpt-oss's template writes a TypeScript type, without nested descriptions, and `any[]` for a long item type."""
    shown_keywords = {"default"}
    if schema.get("type") == "array" and _is_scalar_schema(schema.get("items")):
        shown_keywords |= {"items", "nullable"}
    elif schema.get("type") == "string" and "enum" not in schema:
        shown_keywords.add("nullable")
    elif schema.get("type") == "object":
        properties = schema.get("properties")
        if isinstance(properties, Mapping) and all(map(_is_scalar_schema, properties.values())):
            shown_keywords |= {"properties", "required"}
    converted = _keep_keywords(schema, shown_keywords)
    if "required" in converted:
        converted["required"] = _get_list(schema, "required")
    if "enum" in converted and not isinstance(converted.get("default", ""), str):
        converted["default"] = json.dumps(converted["default"])  # The template concatenates it to a string.
    return converted


def _is_scalar_schema(schema: Any) -> bool:
    return any(schema == {"type": type_name} for type_name in _SCALAR_TYPES)
