"""The tools of a request, and the calls that are made of them."""

import json
import re
import secrets
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from anychip.errors import InputError
from anychip.generation.chat.content_parsers import literal
from anychip.generation.chat.response_template import Field
from anychip.generation.outputs import ToolCall
from anychip.preprocessing.chat import plain
from anychip.support.options import Flag, checked

MAX_TOOLS = 1024
MAX_TOOLS_BYTES = 1 << 20  # of all of them, as JSON
ID_LENGTH = 9  # Mistral's templates take no other
_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_EXAMPLE = '{"type": "function", "function": {"name": ..., "description": ..., "parameters": {...}}}'


@dataclass(frozen=True)
class ToolUse:
    """A request's tools, and how they may be called."""

    offered: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # the functions that the model sees, by name
    required: bool = False  # whether the answer must be calls
    only: str | None = None  # the function that it must call, once
    parallel: bool = True

    @staticmethod
    def of(tools: Any, tool_choice: Any, parallel_tool_calls: Any) -> "ToolUse":
        """From OpenAI's fields, any of which may be `None`."""
        functions, choice = _functions(tools), plain(tool_choice)
        parallel = parallel_tool_calls is None or checked("parallel_tool_calls", parallel_tool_calls, Flag, InputError)
        if choice in (None, "auto", "none"):
            return ToolUse({} if choice == "none" else functions, parallel=parallel)
        if not functions:
            raise InputError(f"tool_choice is {choice!r:.60}, but there are no tools.")
        if choice == "required":
            return ToolUse(functions, required=True, parallel=parallel)
        match choice:
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)}} if (
                allowed := _functions(listed).keys()
            ) and allowed <= functions.keys():
                return ToolUse({name: functions[name] for name in allowed}, mode == "required", parallel=parallel)
            case str(name) | {"function": {"name": str(name)}} if name in functions:
                return ToolUse(functions, required=True, only=name, parallel=False)
        raise InputError(
            f'tool_choice must be "auto", "none", "required", or name one of the tools, as in {{"type": "function",'
            f' "function": {{"name": "{next(iter(functions))}"}}}}. It is {choice!r:.100}.'
        )

    @property
    def listed(self) -> list[dict[str, Any]]:
        """As a chat template takes them."""
        return [{"type": "function", "function": function} for function in self.offered.values()]

    @property
    def is_enforced(self) -> bool:
        return self.required or any(function.get("strict") for function in self.offered.values())

    def call(self, parsed: Any, kind: Field) -> ToolCall:
        """The call that a field's value stands for. Raises `ValueError` if it is none."""
        function = parsed.get("function", parsed) if isinstance(parsed, dict) else None
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
            raise ValueError("It names no function.")
        keys = [key for key in ("arguments", "parameters") if key in function]
        if not keys and function.keys() - {"name", "type", "id"}:
            raise ValueError("It has its arguments under another name.")
        given = (function[keys[0]] if keys else None) or {}
        arguments = literal(given) if isinstance(given, str) else given
        if not isinstance(arguments, dict):
            raise ValueError("Its arguments are not an object.")
        schema = self.offered.get(name, {}).get("parameters") or {}
        for key, value in arguments.items():
            if isinstance(value, str) and not kind.names_types:
                types = {*_types(schema.get("properties", {}).get(key), schema)}
                arguments[key] = value if kind.quotes_strings and "string" in types else _typed(value, types)
        json.dumps(
            [name, arguments], ensure_ascii=False, allow_nan=False
        ).encode()  # no NaN, and no half of a surrogate
        letters = (secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
        return {"id": "".join(letters), "type": "function", "function": {"name": name, "arguments": arguments}}


def _functions(tools: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(tools := [] if tools is None else tools, list | tuple):
        raise InputError(f"tools must be a list of {_EXAMPLE}.")
    if len(tools) > MAX_TOOLS:
        raise InputError(f"There are {len(tools)} tools, and the limit is {MAX_TOOLS}.")
    functions: dict[str, dict[str, Any]] = {}
    for tool in plain(tools):
        is_function = isinstance(tool, dict) and tool.get("type", "function") == "function"
        function = tool.get("function", tool) if is_function else None
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
            raise InputError(f"A tool must be {_EXAMPLE}, not {tool!r:.60}.")
        if not _NAME.fullmatch(name):
            raise InputError(f"A tool's name has 1 to 128 letters, digits and _-.: signs, unlike {name!r:.60}.")
        if name in functions:
            raise InputError(f"Two tools have the name {name}.")
        functions[name] = function = {key: value for key, value in function.items() if value is not None}
        _check_function(name, function)
    try:
        size = len(msgspec.json.encode(functions))
    except (TypeError, ValueError) as error:
        raise InputError(f"The tools must be JSON: {error}.") from error
    if size > MAX_TOOLS_BYTES:
        raise InputError(f"The tools have {size} bytes as JSON, and the limit is {MAX_TOOLS_BYTES}.")
    return functions


def _check_function(name: str, function: dict[str, Any]) -> None:
    """Gives it an empty description and no parameters by default, since templates fail without those."""
    if not isinstance(function.setdefault("description", ""), str):
        raise InputError(f"The description of the tool {name} must be a text.")
    checked(f"strict of the tool {name}", function.get("strict", False), Flag, InputError)
    schema = function.setdefault("parameters", {"type": "object", "properties": {}})
    is_object = isinstance(schema, dict) and schema.get("type", "object") == "object"
    if not is_object or not isinstance(schema.get("properties", {}), dict):
        raise InputError(f"The parameters of the tool {name} must be the JSON schema of an object.")


def _types(schema: Any, root: Mapping[str, Any]) -> Iterator[str]:
    """The names of the types that a schema mentions for its value."""
    waiting, followed = [schema], set[str]()
    while waiting:
        if not isinstance(each := waiting.pop(), dict):
            continue
        named = each.get("type", [])
        yield from map(str, named if isinstance(named, list) else [named])
        yield from ["null"] * bool(each.get("nullable"))
        values = [*each.get("enum", ()), *[each.get("const")] * ("const" in each)]
        yield from (_TYPES.get(type(value), "string") for value in values)
        waiting += [part for word in ("anyOf", "oneOf", "allOf") for part in each.get(word, ())]
        if isinstance(path := each.get("$ref"), str) and path not in followed:
            followed.add(path)
            target: Any = root
            for key in path.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            waiting.append(target)


def _typed(text: str, types: set[str]) -> Any:
    """The value that a text spells, if that is of one of these types. Some models write every value as a text."""
    try:
        value = literal(text) if types - {"string"} else text
    except (ValueError, LookupError):
        return text
    if isinstance(value, float) and value.is_integer() and "number" not in types:
        value = int(value)
    name = _TYPES.get(type(value))
    return value if name in types or (name == "integer" and "number" in types) else text
