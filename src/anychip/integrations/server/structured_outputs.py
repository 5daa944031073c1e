"""OpenAI's `response_format` and vLLM's `structured_outputs`, as options of `LLM`."""

from typing import Any

from anychip.generation.structured.grammars import MAX_CHARS
from anychip.integrations.server.http_errors import HttpError

_OPTIONS = {"json": "json_schema", **{name: name for name in ("json_object", "regex", "choice", "grammar")}}


def structure(response_format: dict[str, Any] | None, structured_outputs: dict[str, Any] | None) -> dict[str, Any]:
    """The one option that they ask for, if any."""
    asked = [*_from_response_format(response_format or {}), *_from_structured_outputs(structured_outputs or {})]
    if len(asked) > 1:
        raise HttpError(400, "Ask for only one kind of structured output.", None, "structured_outputs")
    return dict(asked)


def _from_response_format(given: dict[str, Any]) -> list[tuple[str, Any]]:
    match given:
        case {"type": "json_object", "schema": dict(schema)} | {
            "type": "json_schema",
            "json_schema": {"schema": dict(schema)},
        }:
            return [("json_schema", schema)]
        case {"type": "json_object"}:
            return [("json_object", True)]
    if not given or given.get("type") == "text":
        return []
    raise HttpError(
        400,
        'response_format must be {"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "json_schema":'
        ' {"name": ..., "schema": {...}}}.',
        None,
        "response_format",
    )


def _from_structured_outputs(given: dict[str, Any]) -> list[tuple[str, Any]]:
    asked = {name: value for name, value in given.items() if value is not None and value is not False}
    if unknown := [name for name in asked if name not in _OPTIONS]:
        message = f"structured_outputs has no {unknown[0]!r:.60}. It takes {', '.join(_OPTIONS)}."
        raise HttpError(400, message, "unsupported_parameter", "structured_outputs")
    if isinstance(grammar := asked.get("grammar"), str) and len(grammar) <= MAX_CHARS:
        asked["grammar"] = _lark(grammar)
    return [(_OPTIONS[name], value) for name, value in asked.items()]


def _lark(grammar: str) -> str:
    """vLLM also takes llama.cpp's GBNF."""
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(grammar)
    except Exception as error:  # the library has no kind of its own
        message = f"The grammar has no rule `start:` as in Lark, and is not valid GBNF: {error!s:.200}"
        raise HttpError(400, message, None, "structured_outputs") from error
