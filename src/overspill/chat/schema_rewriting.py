"""Rewrites a JSON schema as clients send it into one that llguidance compiles."""

import re
from collections.abc import Mapping
from typing import Any

from overspill.chat.json_schema import Schema, get_enum_values, map_schemas, resolve_reference

# The formats of pydantic and OpenAPI that every string matches.
_UNCONSTRAINED_FORMATS = ("path", "password", "binary")
_VERSIONED_UUID_FORMAT_PATTERN = re.compile(r"uuid([1-8])")
_UUID_PATTERN_TEMPLATE = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_ANNOTATION_KEYWORDS = {"title", "description"}
# Group 1 is a look-around, a back-reference or a word boundary. Other escapes and character classes are skipped.
_UNSUPPORTED_REGEX_PATTERN = re.compile(r"(\(\?<?[=!]|\\[1-9bBk])|\\.|\[(?:\\.|[^\]\\])*+\]?", re.DOTALL)


def remove_null_keywords(schema: Schema) -> dict[str, Any]:
    """Return a copy without the keywords whose value is null, which is how Go serializes an empty map or slice."""
    return map_schemas(schema, _remove_own_null_keywords)


def rewrite_schema(schema: Schema, *, is_strict: bool) -> dict[str, Any]:
    """Return a copy in which keywords that llguidance lacks are replaced by ones that it has, where that is possible.

    If `is_strict`, every value that matches the copy matches `schema`. Otherwise unsupported patterns are removed.
    """
    discriminated_unions = []

    def rewrite_subschema(subschema: dict[str, Any]) -> dict[str, Any]:
        subschema.pop("deprecated", None)  # An annotation that llguidance rejects.
        if subschema.get("uniqueItems") is False:
            del subschema["uniqueItems"]
        _rewrite_format(subschema)
        _rewrite_property_names(subschema)
        if not is_strict and _has_unsupported_regex(subschema):
            _remove_own_patterns(subschema)
        if isinstance(subschema.get("discriminator"), Mapping) and isinstance(subschema.get("oneOf"), list):
            discriminated_unions.append(subschema)
        return subschema

    root = map_schemas(remove_null_keywords(schema), rewrite_subschema)
    for union in discriminated_unions:
        _require_discriminator(root, union)
    return root


def remove_patterns(schema: Schema) -> dict[str, Any]:
    """Return a copy without any `pattern` or `patternProperties`."""
    return map_schemas(schema, _remove_own_patterns)


def _remove_own_null_keywords(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if value is not None or key in ("const", "default")}


def _remove_own_patterns(schema: dict[str, Any]) -> dict[str, Any]:
    schema.pop("pattern", None)
    if schema.pop("patternProperties", None):
        schema.pop("additionalProperties", None)  # It would now apply to the keys that the patterns matched.
    return schema


def _has_unsupported_regex(schema: Schema) -> bool:
    key_patterns = schema.get("patternProperties")
    patterns = [schema.get("pattern", ""), *(key_patterns if isinstance(key_patterns, Mapping) else ())]
    return any(match[1] for pattern in patterns for match in _UNSUPPORTED_REGEX_PATTERN.finditer(str(pattern)))


def _rewrite_format(schema: dict[str, Any]) -> None:
    format_name = str(schema.get("format"))
    if format_name in _UNCONSTRAINED_FORMATS:
        del schema["format"]
    elif "pattern" not in schema and (match := _VERSIONED_UUID_FORMAT_PATTERN.fullmatch(format_name)):
        del schema["format"]
        schema["pattern"] = _UUID_PATTERN_TEMPLATE % match[1]


def _rewrite_property_names(schema: dict[str, Any]) -> None:
    """Express the `propertyNames` of a map, such as zod's `record`, through `properties` or `patternProperties`."""
    key_schema = schema.get("propertyNames")
    if not isinstance(key_schema, Mapping) or key_schema.get("type", "string") != "string":
        return
    constraints = key_schema.keys() - _ANNOTATION_KEYWORDS - {"type"}
    if constraints:
        if schema.get("properties") or schema.get("patternProperties"):
            return
        value_schema = schema.get("additionalProperties", {})
        if constraints == {"pattern"}:
            schema["patternProperties"] = {str(key_schema["pattern"]): value_schema}
        elif constraints == {"enum"} and (keys := get_enum_values(key_schema)):
            # `patternProperties` is used in place of `properties`, which would fix the order and copy `value_schema`.
            alternatives = "|".join(re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", str(key)) for key in keys)
            schema["patternProperties"] = {f"^(?:{alternatives})$": value_schema}
        else:
            return
        schema["additionalProperties"] = False
    del schema["propertyNames"]


def _require_discriminator(root: Schema, union: dict[str, Any]) -> None:
    """Turn a `oneOf` into an equivalent `anyOf`, by requiring the tag that distinguishes its branches.

    pydantic does not list a tag with a default as required, although it needs the tag to validate the union.
    """
    tag_name = str(union.pop("discriminator").get("propertyName"))  # llguidance rejects it beside a recursive `$ref`.
    branches = []
    tags: list[str] = []
    for branch in union.get("oneOf", ()):
        if isinstance(branch, dict) and "$ref" in branch:
            branch = resolve_reference(root, str(branch["$ref"]))
        if not isinstance(branch, dict) or not isinstance(branch.get("required", []), list):
            return
        properties = branch.get("properties")
        tag_schema = properties.get(tag_name) if isinstance(properties, Mapping) else None
        branch_tags = get_enum_values(tag_schema) if isinstance(tag_schema, Mapping) else None
        if not branch_tags or branch.get("type") != "object":
            return
        branches.append(branch)
        tags += map(repr, branch_tags)
    if "anyOf" in union or len(set(tags)) < len(tags):
        return
    for branch in branches:
        if tag_name not in branch.setdefault("required", []):
            branch["required"] = [*branch["required"], tag_name]
    union["anyOf"] = union.pop("oneOf")
