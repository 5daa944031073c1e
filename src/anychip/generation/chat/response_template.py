"""transformers' `response_template`, which says where an answer has its reasoning, its content and its tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import regex

from anychip.errors import InputError
from anychip.generation.chat import content_parsers

Kind = Literal["content", "reasoning_content", "tool_calls"]
_KINDS: dict[str, Kind] = {"content": "content", "tool_calls": "tool_calls"}
_KINDS |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "reasoning_content")
_Word = Annotated[str, msgspec.Meta(min_length=1)]
_Literals = _Word | Annotated[list[_Word], msgspec.Meta(min_length=1)] | None


class FieldSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One field of a template, as it is written."""

    open: _Literals = None
    open_pattern: str | None = None
    close: _Literals = None
    close_pattern: str | None = None
    content: str = "text"  # the name of its parser
    content_args: dict[str, Any] = {}
    repeats: bool = False
    join: str | None = None
    optional: bool = True
    transform: Any = None
    transform_each: bool = False


class _TemplateSpec(msgspec.Struct, forbid_unknown_fields=True):
    fields: Annotated[dict[str, FieldSpec], msgspec.Meta(min_length=1)]
    version: Literal[1] = 1
    defaults: dict[str, Any] = {}
    start_anchor: _Literals = None
    start_anchor_pattern: str | None = None


class Delimiter:
    """A pattern that is looked for in a text that is still growing."""

    def __init__(self, pattern: str):
        self.pattern = regex.compile(pattern, regex.S)
        # This fails in every way that it can, so it gives a partial match wherever one of them reads the text's end.
        self._exhaustive = regex.compile(f"(?:{pattern})(*FAIL)", regex.S)
        self._matches_end = "$" in pattern or r"\Z" in pattern

    @staticmethod
    def of(literals: str | list[str] | None, pattern: str | None) -> "Delimiter | None":
        if literals is None:
            return None if pattern is None else Delimiter(pattern)
        listed = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
        return Delimiter("|".join(map(regex.escape, listed)))

    def search(self, text: str, start: int, is_whole: bool) -> tuple[Any, int]:
        """The first match, or `None`, and the first place at which more text could give another answer."""
        found = self.pattern.search(text, start)
        if is_whole:
            return found, len(text) + 1
        growing = self._exhaustive.search(text, start, partial=True)
        undecided = growing.start() if growing else len(text)
        if found and self._matches_end and text[found.end() : found.end() + 2] in ("", "\n"):
            undecided = min(undecided, found.start())
        return found, undecided


class Field:
    """A kind of region in an answer. The field without `open` gets the text between the others."""

    def __init__(self, name: str, spec: FieldSpec):
        self.kind, self._spec = _KINDS.get(name), spec
        self.open, self.close = Delimiter.of(spec.open, spec.open_pattern), Delimiter.of(spec.close, spec.close_pattern)
        if spec.content not in content_parsers.PARSERS:
            raise ValueError(f"there is no content parser {spec.content!r:.60}")
        if spec.content == "xml-inline" and "key" not in regex.compile(spec.content_args["tag_pattern"]).groupindex:
            raise ValueError("a tag_pattern has no group named key")
        self.strips, self.join = spec.content_args.get("strip", True), "\n" if spec.join is None else spec.join
        self.is_json = spec.content == "json" and not spec.content_args.get("string_delims")
        self.quotes_strings = spec.content in ("json", "python-call-list")
        self.names_types = "value_parser_by" in spec.content_args

    def value(self, text: str, captures: Mapping[str, str]) -> Any:
        """The value of one region. `captures` are the named groups of its delimiters."""
        spec = self._spec
        value = content_parsers.parse(text, spec.content, spec.content_args)
        if spec.transform is None:
            return value
        if spec.transform_each:
            return [_filled(spec.transform, {**captures, **item}) for item in value]
        return _filled(spec.transform, {**captures, "content": value})


def _filled(shape: Any, values: Mapping[str, Any]) -> Any:
    """`shape` with a value in place of each text like "{content}" or "{content.name}"."""
    if isinstance(shape, dict):
        return {key: _filled(item, values) for key, item in shape.items()}
    if isinstance(shape, list):
        return [_filled(item, values) for item in shape]
    if not isinstance(shape, str) or not regex.fullmatch(r"\{\w+(\.\w+)*\}", shape):
        return shape
    value: Any = values
    for key in shape[1:-1].split("."):
        value = value[key]
    return value


@dataclass(frozen=True)
class ResponseTemplate:
    """A model's own template, compiled."""

    fields: tuple[Field, ...]
    anchor: Delimiter  # what comes before the assistant's message

    @staticmethod
    def of(given: Any) -> "ResponseTemplate":
        try:
            spec = msgspec.convert(given, _TemplateSpec)
            fields = tuple(Field(name, each) for name, each in spec.fields.items())
            if (anchor := Delimiter.of(spec.start_anchor, spec.start_anchor_pattern)) is None:
                raise ValueError("it has no start_anchor")
            if sum(field.open is None for field in fields) > 1:
                raise ValueError("only one field may be without open and open_pattern")
        except (msgspec.ValidationError, regex.error, ValueError, KeyError, TypeError) as error:
            raise InputError(f"The response template is not valid: {error}.") from error
        return ResponseTemplate(fields, anchor)

    def begun(self, prompt: str) -> str:
        """The part of the assistant's message that is in the prompt."""
        return prompt[max((found.end() for found in self.anchor.pattern.finditer(prompt)), default=len(prompt)) :]
