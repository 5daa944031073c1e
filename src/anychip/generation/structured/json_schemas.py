"""Check that a JSON schema can be enforced. llguidance refuses much of what it cannot do, and passes over the rest."""

import json
from collections.abc import Iterator
from typing import Any

from anychip.errors import InputError
from anychip.generation.structured import schema_rewrites

MAX_DEPTH, MAX_SUBSCHEMAS = 48, 10_000
MAX_KEYS, MAX_PATTERNS, MAX_ALL_KEYS = 1000, 50, 5000  # the first two are for one object
AMBIGUOUS = "a value could match several branches of a oneOf. Use anyOf"
_OPTIONS = "x-guidance"
_LAYOUT = {"whitespace_flexible", "whitespace_pattern", "item_separator", "key_separator"}  # among those options
_WHITESPACE = r" |\n[ \t]{0,40}"  # without a bound, a model that has lost its way writes nothing else

_NAMED = {"properties", "patternProperties", "$defs", "definitions"}  # their values are schemas
_NESTED = {"anyOf", "oneOf", "allOf", "items", "prefixItems", "additionalItems", "additionalProperties"}
_KEYED = {"properties": MAX_KEYS, "required": MAX_KEYS, "patternProperties": MAX_PATTERNS}
_NUMBERS = {"const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ENFORCED = _NAMED | _NESTED | _NUMBERS | {"type", "required", "$ref", "$anchor", "pattern", "format"}
_ENFORCED |= {bound + what for bound in ("min", "max") for what in ("Length", "Items", "Properties")}
# These rule out no value. The second line has those of OpenAPI and of editors.
_ANNOTATIONS = {"$comment", "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_ANNOTATIONS |= {"discriminator", "example", "externalDocs", "nullable", "xml", "enumNames", "markdownDescription"}
_ANNOTATIONS |= {"$schema", "$id", "id", "contentMediaType", "contentEncoding", "contentSchema"}
_ANNOTATIONS |= {"propertyOrdering", "strict"}
_IDLE: dict[str, tuple[Any, ...]] = {  # the values with which these rule out none either
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
}


def enforceable(schema: Any) -> dict[str, Any]:
    """As `SchemaReader.enforceable`, for a schema on its own."""
    return SchemaReader().enforceable(schema)


class SchemaReader:
    """The reader of one grammar's schemas, which share the limits."""

    def __init__(self) -> None:
        self._root: dict[str, Any] = {}
        self._count = self._keys = 0
        self._unions: list[dict[str, Any]] = []  # that have oneOf
        self._is_narrowed = False  # it allows fewer values than the user's

    def enforceable(self, schema: Any) -> dict[str, Any]:
        """The schema as llguidance is to get it. Raises `InputError` if an answer could then break it."""
        if not isinstance(schema, dict):
            raise InputError(f"A JSON schema must be an object, not {schema!r:.60}.")
        self._root, layout = schema, schema.get(_OPTIONS, {})
        if not isinstance(layout, dict) or not layout.keys() <= _LAYOUT:
            raise InputError(f"A schema's {_OPTIONS} may set only {', '.join(sorted(_LAYOUT))}.")
        if layout.get("whitespace_flexible", True):
            layout = {"whitespace_pattern": _WHITESPACE} | layout
        self._unions, self._is_narrowed = [], False
        read = self._read(schema, "#", 0)
        self._resolve_unions(read)
        return {**read, _OPTIONS: layout}

    def _read(self, schema: Any, where: str, depth: int) -> Any:
        """A copy with only the keywords that are enforced. Without `$schema`, those of every draft are."""
        self._count += 1
        if depth > MAX_DEPTH or self._count > MAX_SUBSCHEMAS:
            raise InputError(f"A JSON schema may have {MAX_SUBSCHEMAS} subschemas, nested up to {MAX_DEPTH} deep.")
        if isinstance(schema, list):
            return [self._read(each, f"{where}/{n}", depth + 1) for n, each in enumerate(schema)]
        if not isinstance(schema, dict):
            return schema
        is_root, bounds = schema is self._root, schema_rewrites.nearer_bounds(schema)
        schema = schema_rewrites.rewritten(schema, self._root) | bounds
        self._is_narrowed |= bool(bounds)
        if reason := next(_faults(schema, is_root), None):
            raise InputError(f"The JSON schema cannot be enforced: at {where!r:.200}, {reason}.")
        self._keys += max(_length(schema.get(keyword)) for keyword in _KEYED)
        if self._keys > MAX_ALL_KEYS:
            raise InputError(f"A JSON schema may name {MAX_ALL_KEYS} keys in all.")
        kept = {keyword: value for keyword, value in schema.items() if keyword in _ENFORCED}
        for keyword, value in kept.items():
            if keyword in _NESTED:
                kept[keyword] = self._read(value, f"{where}/{keyword}", depth + (not isinstance(value, list)))
            elif keyword in _NAMED and isinstance(value, dict):
                kept[keyword] = {key: self._read(x, f"{where}/{keyword}/{key}", depth + 1) for key, x in value.items()}
        self._unions += [kept] if "oneOf" in kept else []
        return kept

    def _resolve_unions(self, root: dict[str, Any]) -> None:
        """llguidance takes a oneOf only if it sees that no value matches two branches, and cannot see past $ref.

        A tag that has a default becomes required, since an answer without it could match several.
        """
        for union in self._unions:
            if "anyOf" not in union and (found := schema_rewrites.tagged(union["oneOf"], root)):
                (key, objects), union["anyOf"] = found, union.pop("oneOf")
                for each in objects:
                    if key not in each.get("required", ()):
                        each["required"], self._is_narrowed = [*each.get("required", ()), key], True
        if self._is_narrowed and any("oneOf" in union for union in self._unions):  # its branches might only seem apart
            raise InputError(f"The JSON schema cannot be enforced: {AMBIGUOUS}.")


def _faults(schema: dict[str, Any], is_root: bool) -> Iterator[str]:
    for keyword, value in schema.items():
        is_idle = keyword in _ANNOTATIONS or keyword.startswith("x-") or value in _IDLE.get(keyword, ())
        if not (is_idle or keyword in _ENFORCED):
            yield f"the keyword {keyword!r:.60} is not supported. Remove it, or start its name with 'x-'"
        if keyword in _NUMBERS and _has_long_integer(value):
            yield f"{keyword} has an integer beyond 2**53, which would be rounded"
    if isinstance(target := schema.get("$ref"), str) and not target.startswith("#"):
        yield f"$ref must point into the schema itself, as '#/$defs/name' does, and not to {target!r:.60}"
    if "$id" in schema and not is_root and '"$ref"' in json.dumps(schema):
        yield "an inner $id changes what $ref means. Remove it"
    if "prefixItems" in schema and ("additionalItems" in schema or isinstance(schema.get("items"), list)):
        yield "prefixItems stands beside the keywords of an older draft. Give the other items' schema as items"
    for keyword, limit in _KEYED.items():
        if _length(schema.get(keyword)) > limit:
            yield f"{keyword} may have {limit} items"
    if isinstance(least := schema.get("minProperties"), int) and least > 1 + _length(schema.get("required")):
        yield "minProperties could be met by repeating a key. Name the keys in required"


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list | dict) else 0


def _has_long_integer(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(_has_long_integer(each) for each in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > schema_rewrites.EXACT
