"""What pydantic, zod and OpenAPI write in schemas, in the forms that llguidance takes."""

from collections.abc import Iterator
from typing import Any

EXACT = 2**53  # llguidance holds numbers as f64
_Schema = dict[str, Any]

# llguidance's formats allow the year 0, February 29 in any year, and a leap second in any minute.
_YEAR, _FOURS = r"([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])", r"(0[48]|[2468][048]|[13579][26])"
_DATE = rf"({_YEAR}-(0[13-9]|1[0-2]|02-[01]|02-2[0-8])|(\d\d{_FOURS}|{_FOURS}00)-02-29)"
_TIME = r"\d\d:\d\d:[0-5]"
_BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
# A format, as one that llguidance has or as none, and a pattern beside that.
_FORMATS: dict[str, tuple[str | None, str | None]] = {
    "date": ("date", f"^{_DATE}"),
    "time": ("time", f"^{_TIME}"),
    "date-time": ("date-time", f"^{_DATE}[0-9-]*[tT]{_TIME}"),
    **{f"uuid{version}": ("uuid", f"^.{{14}}{version}.{{4}}[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(("base64", "byte"), (None, _BASE64)),
    **dict.fromkeys(("binary", "password", "enum", "path", "file-path", "directory-path"), (None, None)),
}
_STANDARD = {"duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid", "regex", "idn-email", "idn-hostname"}
_STANDARD |= {"uri-reference", "uri-template", "iri", "iri-reference", "json-pointer", "relative-json-pointer"}
# How zod's e-mail addresses and pydantic's decimals begin, and a pattern that says the same without looking ahead.
_LOOKAHEADS = {r"^(?!\.)(?!.*\.\.)": r"^([^.]+\.)*[^.]*$", r"^(?!^[-+.]*$)": "[^-+.]"}
_SIGNS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}


def rewritten(given: _Schema, root: _Schema) -> _Schema:
    """A subschema of `root` with the same meaning. Those within it are left as they are."""
    schema, parts = dict(given), list[Any]()
    if not isinstance(schema.get("allOf", []), list):
        return schema
    if (name := str(schema.get("format"))) in _FORMATS:
        known, pattern = _FORMATS[schema.pop("format")]
        schema |= {"format": known} if known else {}
        parts += [{"pattern": pattern}] if pattern else []
    elif "pattern" in schema and name not in _STANDARD:  # a library's own name for that pattern, such as "ulid"
        schema.pop("format", None)
    for start, pattern in _LOOKAHEADS.items():
        if str(schema.get("pattern")).startswith(start) and "|" not in schema["pattern"]:
            schema["pattern"] = "^" + schema["pattern"].removeprefix(start)
            parts.append({"pattern": pattern})
    if schema.get("not") in ({}, True):
        del schema["not"]
        parts.append(False)
    if (keys := _keys(schema, root)) is not None:
        del schema["propertyNames"]
        schema |= keys | {"additionalProperties": False}
    return schema | ({"allOf": [*schema.get("allOf", []), *parts]} if parts else {})


def _keys(schema: _Schema, root: _Schema) -> _Schema | None:
    """The keys of a map whose `propertyNames` are a list or a pattern, with the schema of its values."""
    names, value = _followed(schema.get("propertyNames"), root), schema.get("additionalProperties", True)
    if not isinstance(names, dict) or "properties" in schema or "patternProperties" in schema:
        return None
    if names.get("type", "string") != "string":
        return None
    match [(keyword, x) for keyword, x in names.items() if keyword not in ("type", "title", "description")]:
        case [("enum", list(listed))]:
            return {"properties": {key: value for key in listed if isinstance(key, str)}}
        case [("const", str(key))]:
            return {"properties": {key: value}}
        case [("pattern", str(pattern))]:
            return {"patternProperties": {pattern: value}}
    return None


def nearer_bounds(schema: _Schema) -> dict[str, int]:
    """Bounds that can be held exactly, in place of wider ones such as an int64's."""
    bounds = ((keyword, sign, schema.get(keyword)) for keyword, sign in _SIGNS.items())
    return {keyword: sign * EXACT for keyword, sign, x in bounds if isinstance(x, int | float) and sign * x > EXACT}


def tagged(branches: Any, root: _Schema) -> tuple[str, list[_Schema]] | None:
    """The key whose value tells a union's branches apart, as in pydantic's, and the objects that they stand for."""
    if not (isinstance(branches, list) and branches):
        return None
    groups = [list(_objects(branch, root)) for branch in branches]
    if not all(groups):
        return None
    objects = [each for group in groups for each in group]
    for key in sorted(objects[0].get("properties", ()), key=lambda key: key not in objects[0].get("required", ())):
        if all(_tags(each, key) for each in objects):
            every = [tag for group in groups for tag in {tag for each in group for tag in _tags(each, key)}]
            if len(every) == len({*every}):
                return key, objects
    return None


def _objects(branch: Any, root: _Schema) -> Iterator[_Schema]:
    """A branch's object, or those of a union that is written in its place. Anything else is an empty schema."""
    if isinstance(branch, dict) and isinstance(inner := branch.get("oneOf", branch.get("anyOf")), list):
        yield from (each for part in inner for each in _objects(part, root))
        return
    match schema := _followed(branch, root):
        case {"type": "object", "properties": dict()} if isinstance(schema.get("required", []), list):
            yield schema
        case _:
            yield {}


def _tags(schema: _Schema, key: str) -> list[Any]:
    match schema.get("properties", {}).get(key):
        case {"const": str() | int() as tag}:
            return [tag]
        case {"enum": list(tags)} if all(isinstance(tag, str | int) for tag in tags):
            return tags
    return []


def _followed(schema: Any, root: _Schema) -> Any:
    match schema["$ref"].split("/") if isinstance(schema, dict) and isinstance(schema.get("$ref"), str) else None:
        case ["#", "$defs" | "definitions" as place, name] if isinstance(root.get(place), dict):
            return root[place].get(name)
    return schema
