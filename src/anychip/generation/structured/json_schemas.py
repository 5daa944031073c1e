"""Check that a JSON schema can be enforced. llguidance refuses much of what it cannot do, and passes over the rest."""

import json
from collections.abc import Iterator
from typing import Any

from anychip.errors import InputError

MAX_DEPTH, MAX_SUBSCHEMAS = 48, 10_000
MAX_KEYS, MAX_PATTERNS, MAX_ALL_KEYS = 1000, 50, 5000  # the first two are for one object
_EXACT = 2**53  # llguidance holds numbers as f64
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
_ANNOTATIONS |= {"$schema", "$id", "id", "contentMediaType", "contentEncoding", "propertyOrdering", "strict"}
_IDLE: dict[str, tuple[Any, ...]] = {  # the values with which these rule out none either
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
}
# llguidance's formats allow the year 0, February 29 in any year, and a leap second in any minute.
_YEAR, _FOURS = r"([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])", r"(0[48]|[2468][048]|[13579][26])"
_DATE = rf"({_YEAR}-(0[13-9]|1[0-2]|02-[01]|02-2[0-8])|(\d\d{_FOURS}|{_FOURS}00)-02-29)"
_TIME = r"\d\d:\d\d:[0-5]"
_STRICTER = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}[0-9-]*[tT]{_TIME}"}


def enforceable(schema: Any) -> dict[str, Any]:
    """As `SchemaReader.enforceable`, for a schema on its own."""
    return SchemaReader().enforceable(schema)


class SchemaReader:
    """The reader of one grammar's schemas, which share the limits."""

    def __init__(self) -> None:
        self._root: dict[str, Any] = {}
        self._count = self._keys = 0

    def enforceable(self, schema: Any) -> dict[str, Any]:
        """The schema as llguidance is to get it. Raises `InputError` if an answer could then break it."""
        if not isinstance(schema, dict):
            raise InputError(f"A JSON schema must be an object, not {schema!r:.60}.")
        self._root, layout = schema, schema.get(_OPTIONS, {})
        if not isinstance(layout, dict) or not layout.keys() <= _LAYOUT:
            raise InputError(f"A schema's {_OPTIONS} may set only {', '.join(sorted(_LAYOUT))}.")
        if layout.get("whitespace_flexible", True):
            layout = {"whitespace_pattern": _WHITESPACE} | layout
        return {**self._read(schema, "#", 0), _OPTIONS: layout}

    def _read(self, schema: Any, where: str, depth: int) -> Any:
        """A copy with only the keywords that are enforced. Without `$schema`, those of every draft are."""
        self._count += 1
        if depth > MAX_DEPTH or self._count > MAX_SUBSCHEMAS:
            raise InputError(f"A JSON schema may have {MAX_SUBSCHEMAS} subschemas, nested up to {MAX_DEPTH} deep.")
        if isinstance(schema, list):
            return [self._read(each, f"{where}/{n}", depth + 1) for n, each in enumerate(schema)]
        if not isinstance(schema, dict):
            return schema
        if reason := next(_faults(schema, is_root=schema is self._root), None):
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
        if "anyOf" not in kept and self._is_tagged(schema.get("oneOf")):
            kept = {"anyOf" if keyword == "oneOf" else keyword: value for keyword, value in kept.items()}
        if (pattern := _STRICTER.get(str(kept.get("format")))) and isinstance(others := kept.get("allOf", []), list):
            kept["allOf"] = [*others, {"pattern": pattern}]
        return kept

    def _is_tagged(self, branches: Any) -> bool:
        """Whether one key tells these objects apart, as in pydantic's unions. llguidance cannot see that past $ref."""
        if not (isinstance(branches, list) and branches):
            return False
        tags = [_tags(self._followed(branch)) for branch in branches]
        shared = set(tags[0]).intersection(*tags)
        return any(len(every := [x for each in tags for x in each[key]]) == len({*every}) for key in shared)

    def _followed(self, schema: Any) -> Any:
        match schema["$ref"].split("/") if isinstance(schema, dict) and isinstance(schema.get("$ref"), str) else None:
            case ["#", "$defs" | "definitions" as place, name] if isinstance(self._root.get(place), dict):
                return self._root[place].get(name)
        return schema


def _tags(schema: Any) -> dict[str, list[str]]:
    """The keys of an object that must have one of a few strings, with those."""
    match schema:
        case {"type": "object", "properties": dict(properties), "required": list(required)}:
            described = {key: x for key, x in properties.items() if isinstance(x, dict) and key in required}
            values = {key: [x["const"]] if "const" in x else x.get("enum") for key, x in described.items()}
            return {key: x for key, x in values.items() if isinstance(x, list) and all(isinstance(y, str) for y in x)}
    return {}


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
    return isinstance(value, int) and abs(value) > _EXACT
