"""Flattens a tool's `parameters` schema into one set of named arguments.

Formats that write arguments one by one need a schema per argument, but a root schema may declare its properties
through `$ref`, `allOf`, `anyOf`, `oneOf`, `if` or `dependentSchemas`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from overspill.chat.json_schema import Schema, resolve_reference

# Keywords that relate several properties, which a flat signature cannot enforce exactly.
_CROSS_PROPERTY_KEYWORDS = {
    *("anyOf", "oneOf", "not", "if", "dependencies", "dependentRequired", "dependentSchemas"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "const", "enum"),
}
_MAX_REQUIRED_SETS = 16
_MAX_SUBSCHEMA_VISITS = 1024
_MAX_SUBSCHEMA_DEPTH = 32


@dataclass
class ToolSignature:
    """A tool's arguments, as one flat set of properties."""

    properties: dict[str, Schema] = field(default_factory=dict)
    # A valid call has all the keys of at least one of these sets.
    required_sets: list[frozenset[str]] = field(default_factory=lambda: [frozenset()])
    allows_extra_keys: bool | None = None  # None if the schema does not say. `build_signature` never returns None.
    unenforced_keywords: set[str] = field(default_factory=set)  # The keywords that the signature only approximates.


def build_signature(parameters: Schema) -> ToolSignature:
    """Flatten `parameters` and the subschemas that apply to the same object, such as the branches of a root `oneOf`."""
    visit_count = 0

    def flatten_schema(schema: Any, depth: int) -> ToolSignature:
        nonlocal visit_count
        visit_count += 1
        if visit_count > _MAX_SUBSCHEMA_VISITS or depth > _MAX_SUBSCHEMA_DEPTH:
            return ToolSignature(allows_extra_keys=True, unenforced_keywords={"$ref"})
        if not isinstance(schema, Mapping):
            return ToolSignature()
        conjuncts = [_read_direct_signature(schema)]
        if "$ref" in schema:
            conjuncts.append(flatten_schema(resolve_reference(parameters, str(schema["$ref"])), depth + 1))
        conjuncts += [flatten_schema(subschema, depth + 1) for subschema in _get_keyword(schema, "allOf", list)]
        for branches in _list_unions(schema):
            conjuncts.append(_unite_signatures([flatten_schema(branch, depth + 1) for branch in branches]))
        return _intersect_signatures(conjuncts)

    signature = flatten_schema(parameters, depth=0)
    if signature.allows_extra_keys is None:
        signature.allows_extra_keys = not signature.properties
    for required_keys in signature.required_sets:
        undeclared_keys = sorted(required_keys - signature.properties.keys())
        signature.properties |= {key: {} for key in undeclared_keys}
    return signature


def _get_keyword(schema: Schema, keyword: str, expected_type: type) -> Any:
    """Return the keyword's value, or an empty `expected_type` if it is absent or has another type."""
    value = schema.get(keyword)
    return value if isinstance(value, expected_type) else expected_type()


def _list_unions(schema: Schema) -> list[list[Any]]:
    """Return the branches of each keyword of `schema` under which only some subschemas apply."""
    unions = [_get_keyword(schema, "anyOf", list), _get_keyword(schema, "oneOf", list)]
    if "if" in schema:
        unions.append([schema.get("then"), schema.get("else")])
    for keyword in ("dependentSchemas", "dependencies"):
        unions += [[dependent_schema, {}] for dependent_schema in _get_keyword(schema, keyword, dict).values()]
    return [branches for branches in unions if branches]


def _read_direct_signature(schema: Schema) -> ToolSignature:
    """Return the signature of the keywords of `schema` itself, without its subschemas."""
    declared_properties = _get_keyword(schema, "properties", dict)
    properties = {key: value if isinstance(value, Mapping) else {} for key, value in declared_properties.items()}
    required_keys = frozenset(map(str, _get_keyword(schema, "required", list)))
    allows_extra_keys = None
    if schema.get("patternProperties"):
        allows_extra_keys = True
    elif schema.get("additionalProperties") is not None:
        allows_extra_keys = schema["additionalProperties"] is not False
    return ToolSignature(properties, [required_keys], allows_extra_keys, _CROSS_PROPERTY_KEYWORDS.intersection(schema))


def _intersect_signatures(signatures: list[ToolSignature]) -> ToolSignature:
    """Return the signature of an object that matches all of `signatures`."""
    merged = ToolSignature(allows_extra_keys=_merge_extra_keys(signatures))
    for signature in signatures:
        merged.unenforced_keywords |= signature.unenforced_keywords
        for key, schema in signature.properties.items():
            # The first declaration wins: a later one may come from a union's branch, which does not always apply.
            merged.properties[key] = merged.properties.get(key) or schema
            if schema and schema != merged.properties[key]:
                merged.unenforced_keywords.add("allOf")
        combined_sets = [left | right for left in merged.required_sets for right in signature.required_sets]
        merged.required_sets = _limit_required_sets(combined_sets)
    return merged


def _unite_signatures(signatures: list[ToolSignature]) -> ToolSignature:
    """Return the signature of an object that matches any of `signatures`."""
    schemas_by_key: dict[str, list[Schema]] = {}
    for signature in signatures:
        for key, schema in signature.properties.items():
            schemas_by_key.setdefault(key, []).append(schema)
    properties: dict[str, Schema] = {key: {"anyOf": schemas} for key, schemas in schemas_by_key.items()}
    required_sets = [keys for signature in signatures for keys in signature.required_sets]
    return ToolSignature(properties, _limit_required_sets(required_sets), _merge_extra_keys(signatures))


def _merge_extra_keys(signatures: list[ToolSignature]) -> bool | None:
    declared = [signature.allows_extra_keys for signature in signatures if signature.allows_extra_keys is not None]
    return any(declared) if declared else None


def _limit_required_sets(required_sets: list[frozenset[str]]) -> list[frozenset[str]]:
    """Each set becomes a grammar alternative. Above `_MAX_REQUIRED_SETS`, require only the keys that all share."""
    distinct_sets = list(dict.fromkeys(required_sets))
    if len(distinct_sets) > _MAX_REQUIRED_SETS:
        return [distinct_sets[0].intersection(*distinct_sets)]
    return distinct_sets
