"""Fifty JSON schemas, as applications and schema libraries write them."""

STRING, INTEGER, NUMBER, BOOLEAN = ({"type": name} for name in ("string", "integer", "number", "boolean"))
WORD = STRING | {"minLength": 1, "maxLength": 12}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


_CAT, _DOG = record(kind={"const": "cat"}, lives=INTEGER), record(kind={"const": "dog"}, barks=BOOLEAN)
_FORMATS = ("date", "time", "date-time", "duration", "uuid", "ipv4", "ipv6")
SCHEMAS = {
    "person": record(name=WORD, age=INTEGER | {"minimum": 0, "maximum": 120}),
    "free text": record(answer=STRING),
    "any object": {"type": "object"},
    "optional keys": {"type": "object", "properties": {"a": INTEGER, "b": WORD}, "additionalProperties": False},
    "more keys": {"type": "object", "properties": {"id": INTEGER}, "required": ["id"]},
    "required, not described": {"type": "object", "required": ["x", "y"], "maxProperties": 2},
    "map": {"type": "object", "additionalProperties": BOOLEAN, "minProperties": 1, "maxProperties": 3},
    "keys by pattern": {"type": "object", "patternProperties": {"^n[0-9]$": INTEGER}, "additionalProperties": False},
    "odd keys": record(**{'a "b"': BOOLEAN, "größe\n": BOOLEAN, "": BOOLEAN, "名前": WORD}),
    "keys named as keywords": record(**dict.fromkeys(("not", "type", "$ref", "uniqueItems"), BOOLEAN)),
    "nested": record(user=record(name=WORD, address=record(city=WORD, zip=STRING | {"pattern": r"^\d{5}$"}))),
    "enum": {"enum": ["red", "green", "blue"]},
    "mixed enum": {"enum": [1, 2.5, "two", None, True, [1, 2], {"a": "b"}]},
    "enum of prefixes": record(size={"type": "string", "enum": ["x", "xx", "xxl", "x l"]}),
    "enum beyond ASCII": {"enum": ["naïve", "空は青い", "🙂", 'a"b\\c', "tab\t"]},
    "const": record(version={"const": 3}, tag={"const": {"k": [None]}}),
    "boolean": BOOLEAN,
    "null": {"type": "null"},
    "integer": INTEGER,
    "number": record(value=NUMBER),
    "integer range": INTEGER | {"minimum": -17, "maximum": 3},
    "open range": record(p=NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1}),
    "fractional range": record(t=NUMBER | {"minimum": -2.5, "maximum": 37.75}),
    "multiples": record(n=INTEGER | {"multipleOf": 7, "minimum": 10, "maximum": 1000}),
    "lengths": STRING | {"minLength": 3, "maxLength": 5},
    "pattern": STRING | {"pattern": "^[A-Z]{2}-[0-9]{3,4}$"},
    "unanchored pattern": STRING | {"pattern": "[0-9]", "maxLength": 8},
    "pattern with escapes": STRING | {"pattern": r'^"[a-z]{1,4}"\\/$'},
    **{name: record(value=STRING | {"format": name}) for name in _FORMATS},
    "list": array(WORD, 1),
    "exact list": array(INTEGER | {"minimum": 0, "maximum": 9}, 4, 4),
    "matrix": array(array(BOOLEAN, 2, 2), 2, 2),
    "list of records": array(record(sku=WORD, count=INTEGER | {"minimum": 1, "maximum": 99}), 1, 2),
    "tuple": {"type": "array", "prefixItems": [WORD, BOOLEAN], "items": False, "minItems": 2},
    "draft 7 tuple": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array", "items": [BOOLEAN, {"$ref": "#/definitions/w"}], "additionalItems": False,
        "definitions": {"w": WORD},
    },
    "several types": record(value={"type": ["string", "null", "boolean"], "maxLength": 6}),
    "anyOf": {"anyOf": [record(ok=BOOLEAN), array(BOOLEAN), {"type": "null"}]},
    "tagged union": {
        "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}], "$defs": {"Cat": _CAT, "Dog": _DOG},
        "discriminator": {"propertyName": "kind", "mapping": {"cat": "#/$defs/Cat", "dog": "#/$defs/Dog"}},
    },
    "allOf": {"allOf": [INTEGER | {"minimum": 5}, {"maximum": 50}]},
    "reference with siblings": record(n={"$ref": "#/$defs/n", "maximum": 4}) | {"$defs": {"n": {"enum": [1, 3, 9]}}},
    "tree": record(leaf=BOOLEAN, children=array({"$ref": "#"}, 0, 1)),
    "annotated": record(
        tags=array(WORD) | {"uniqueItems": False, "title": "Tags", "default": [{"not": 1}], "x-order": 2},
        note={"anyOf": [WORD, {"type": "null"}], "default": None, "description": "Why", "examples": ["a"]},
    ),
    "zod's record": {"type": "object", "propertyNames": STRING, "additionalProperties": BOOLEAN, "maxProperties": 2},
    "tool call": record(name={"const": "weather"}, arguments=record(city=WORD, unit={"enum": ["C", "F"]})),
}  # fmt: skip
