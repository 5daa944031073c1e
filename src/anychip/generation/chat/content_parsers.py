"""The parsers that a response template names, each from the text of one region to a value.

Each raises `ValueError` for a text that it cannot read.
"""

import ast
import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import regex

_Arguments = Mapping[str, Any]
_JSON_STRING = r'"(?:[^"\\]|\\.)*+"'
_BARE_KEY = r'(?<=[{,]\s*)(?P<key>[^\s"{}\[\],:]++)(?=\s*:)'
_CONSTANTS = {"true": True, "false": False, "null": None}
_CALLED_NAME = rf"""{_JSON_STRING}|'(?:[^'\\]|\\.)*+'|(?P<name>[A-Za-z_][\w.-]*+)(?=\s*[(=])"""


def parse(text: str, name: str, arguments: _Arguments) -> Any:
    try:
        return PARSERS[name](text, arguments)
    except (SyntaxError, RecursionError, MemoryError) as error:  # Python's parser runs out of its own stack
        raise ValueError(str(error)) from error


def _text(text: str, arguments: _Arguments) -> str:
    return text.strip() if arguments.get("strip", True) else text


def _json(text: str, arguments: _Arguments) -> Any:
    """JSON, or a dialect with `unquoted_keys`, or with raw strings between `string_delims`."""
    escape = regex.escape
    strings = [f"{escape(left)}(?P<raw>.*?){escape(right)}" for left, right in arguments.get("string_delims", ())]
    keys = [_BARE_KEY] if arguments.get("unquoted_keys") else []

    def quoted(found: Any) -> str:
        return json.dumps(found[found.lastgroup]) if found.lastgroup else str(found[0])

    standard = regex.sub("|".join([*strings, _JSON_STRING, *keys]), quoted, text, flags=regex.S)
    try:
        return json.loads(standard, strict=False)  # models write line breaks inside strings
    except ValueError:
        if arguments.get("allow_non_json"):
            return _text(text, arguments)
        raise


def _inner(text: str, parser: _Arguments | None) -> Any:
    return text if parser is None else parse(text, parser.get("name", "text"), parser.get("args", {}))


def _xml_inline(text: str, arguments: _Arguments) -> dict[str, Any]:
    """A key and a value for each match of `tag_pattern`."""
    values: dict[str, list[Any]] = {}
    chooser = arguments.get("value_parser_by")
    for tag in regex.finditer(arguments["tag_pattern"], text, flags=regex.S):
        parser = arguments.get("value_parser")
        if chooser:
            parser = chooser["parsers"].get(tag[chooser["group"]], parser)
        values.setdefault(tag["key"], []).append(_inner(tag.groupdict().get("value") or "", parser))
    merges = arguments.get("merge_duplicates")
    return {key: found if merges and len(found) > 1 else found[-1] for key, found in values.items()}


def _kv_lines(text: str, arguments: _Arguments) -> dict[str, Any]:
    lines = (_text(line, arguments) for line in text.split(arguments.get("line_sep", "\n")))
    pairs = (line.partition(arguments.get("kv_sep", ":")) for line in lines)
    parser = arguments.get("value_parser")
    return {_text(key, arguments): _inner(_text(value, arguments), parser) for key, sign, value in pairs if sign}


def _python_call_list(text: str, arguments: _Arguments) -> list[dict[str, Any]]:
    """Calls such as `[f(a=1), g()]`. A name may be one that Python would refuse, such as `get-time` or `from`."""
    names: dict[str, str] = {}

    def renamed(found: Any) -> str:
        if not found["name"]:
            return str(found[0])
        names[alias := f"_{len(names)}"] = found["name"]
        return alias

    def call(node: ast.expr) -> dict[str, Any]:
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name) or node.args:
            raise ValueError("It is not a call with keyword arguments.")
        given = {names[word.arg or ""]: _literal(word.value) for word in node.keywords}
        return {"name": names[node.func.id], "arguments": given}

    listed = _expression(regex.sub(_CALLED_NAME, renamed, text, flags=regex.S))
    if not isinstance(listed, ast.List):
        raise ValueError("It is not a list of calls.")
    return list(map(call, listed.elts))


def _expression(text: str) -> ast.expr:
    with warnings.catch_warnings(action="ignore"):  # about escapes that Python does not know
        return ast.parse(text.strip(), mode="eval").body


def _literal(node: ast.expr) -> Any:
    """A Python literal, which may spell its constants as JSON does."""
    match node:
        case ast.Name(id=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.List(elts=items):
            return list(map(_literal, items))
        case ast.Dict(keys=keys, values=values):
            return {str(_literal(key)): _literal(value) for key, value in zip(keys, values, strict=True) if key}
        case ast.Constant() | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError("It is not a literal.")


def literal(text: str) -> Any:
    """The value of a text in JSON or in Python."""
    try:
        return parse(text, "json", {})
    except ValueError:
        (call,) = parse(f"[f(value={text})]", "python-call-list", {})
        return call["arguments"]["value"]


PARSERS: dict[str, Callable[[str, _Arguments], Any]] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, arguments: _text(text, arguments).lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _xml_inline,
    "kv-lines": _kv_lines,
    "python-call-list": _python_call_list,
}
