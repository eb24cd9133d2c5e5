"""Inspects and rewrites JSON schemas: OpenAPI's `nullable`, local references, unions, and value types."""

from collections.abc import Callable, Mapping
from typing import Any

type Schema = Mapping[str, Any]

DEFINITION_KEYWORDS = ("$defs", "definitions")
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # With the JSON of each.
_NULLABLE_KEYWORDS = ("nullable", "x-nullable")  # OpenAPI 3.0 and Swagger 2.
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", *DEFINITION_KEYWORDS)  # Name -> schema.
_DATA_KEYWORDS = ("const", "enum", "default", "examples")  # Their values are instances, not schemas.
_NULL_REJECTING_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "not", "const")  # These apply whatever `type` is.
_ROOT_KEYWORDS = ("$schema", "$id", *DEFINITION_KEYWORDS)
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_ALTERNATIVE_VISITS = 256


def is_nullable(schema: Schema) -> bool:
    return any(schema.get(keyword) is True for keyword in _NULLABLE_KEYWORDS)


def remove_nullable(schema: Schema) -> dict[str, Any]:
    """Return a shallow copy of `schema` without its own `nullable`."""
    return {keyword: value for keyword, value in schema.items() if keyword not in _NULLABLE_KEYWORDS}


def map_subschemas(schema: Schema, transform: Callable[[Schema], Any]) -> dict[str, Any]:
    """Return a copy of `schema` with `transform` applied to each direct subschema that is not a boolean."""

    def map_value(value: Any) -> Any:
        if isinstance(value, list):
            return [map_value(item) for item in value]
        return transform(value) if isinstance(value, Mapping) else value

    mapped = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, Mapping):
            mapped[keyword] = {name: {} if item is None else map_value(item) for name, item in value.items()}
        elif keyword not in _DATA_KEYWORDS:  # A `$ref` may point into any keyword, such as OpenAPI's `components`.
            mapped[keyword] = map_value(value)
    return mapped


def map_schemas(schema: Schema, transform: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
    """Apply `transform` to a copy of every schema in `schema`, innermost first. It may modify that copy."""
    return transform(map_subschemas(schema, lambda subschema: map_schemas(subschema, transform)))


def expand_nullable(schema: Schema) -> dict[str, Any]:
    """Return a copy in which standard keywords allow null wherever `nullable` is true."""
    return map_schemas(schema, lambda copy: _allow_null(remove_nullable(copy)) if is_nullable(copy) else copy)


def resolve_reference(root: Schema, reference: str) -> Any:
    """Return the subschema of `root` at a JSON pointer such as `#/$defs/name`, or None.

    Anchors, URIs and pointers through an array are not resolved.
    """
    document, *path = reference.split("/")
    if document != "#":
        return None
    schema: Any = root
    for escaped_key in path:
        key = escaped_key.replace("~1", "/").replace("~0", "~")
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema


def list_alternatives(root: Schema, schema: Schema) -> list[Schema]:
    """Expand `nullable`, unions, type lists and references into schemas of which a value must match at least one.

    References are resolved in `root`. What cannot be expanded, such as a reference cycle, becomes `{}`: any value.
    """
    alternatives: list[Schema] = []
    stack: list[Any] = [schema]
    for _ in range(_MAX_ALTERNATIVE_VISITS):
        if not stack:
            return alternatives
        subschema = stack.pop()
        if not isinstance(subschema, Mapping):
            alternatives.append({})
            continue
        union = subschema.get("anyOf", subschema.get("oneOf"))
        if is_nullable(subschema):
            stack += [{"type": "null"}, remove_nullable(subschema)]
        elif isinstance(union, list):
            stack += union
        elif isinstance(subschema.get("type"), list):
            stack += [{**subschema, "type": type_name} for type_name in subschema["type"]]
        elif "$ref" in subschema:
            stack.append(resolve_reference(root, str(subschema["$ref"])))
        else:
            alternatives.append(subschema)
    return [{}]


def get_enum_values(schema: Schema) -> list[Any] | None:
    """Return the values that `const` or `enum` allows, or None if the schema has neither."""
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else None


def is_type_name(name: Any) -> bool:
    return name in _TYPE_NAMES.values()


def get_type_name(value: Any) -> str:
    """Return the JSON Schema type of a parsed JSON value."""
    return _TYPE_NAMES.get(type(value), "null")


def allows_type(schema: Schema, type_name: str) -> bool:
    """Return whether `schema`, an item from `list_alternatives`, allows any value of the type `type_name`."""
    values = get_enum_values(schema)
    if values is not None:
        return type_name in map(get_type_name, values)
    declared_type = schema.get("type")
    if not is_type_name(declared_type):
        return True
    return declared_type == type_name or (declared_type == "number" and type_name == "integer")


def _allow_null(schema: dict[str, Any]) -> dict[str, Any]:
    """Extend `type` and `enum` in place where that suffices, so that `$ref` pointers into `schema` stay valid."""
    if any(keyword in schema for keyword in _NULL_REJECTING_KEYWORDS):
        root = {keyword: schema.pop(keyword) for keyword in _ROOT_KEYWORDS if keyword in schema}
        return root | {"anyOf": [schema, {"type": "null"}]}
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    for keyword, null_entry in (("type", "null"), ("enum", None)):
        if isinstance(schema.get(keyword), list) and null_entry not in schema[keyword]:
            schema[keyword] = [*schema[keyword], null_entry]
    return schema
