"""How families of models write their reasoning and their tool calls, for those without a response template."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from regex import escape

from anychip.generation.chat.response_template import Field, FieldSpec

_GAP = r"\s{0,8}"  # before a delimiter. Without a bound, a long run of spaces would take quadratic time
_NAMED = {"name": "{name}", "arguments": "{content}"}
_NAME = r"(?P<name>[\w.:-]+)"


@dataclass(frozen=True)
class Reasoning:
    """The marks around a model's reasoning, and before an answer in words."""

    open: str
    close: str
    sign: str  # by which a chat template is known to have them
    answer: str = ""
    pattern: str | None = None  # for `open`, if it is not only at the answer's start

    @cached_property
    def field(self) -> Field:
        opening = self.pattern or rf"\A\s*{escape(self.open.strip())}"
        return Field("reasoning", FieldSpec(open_pattern=opening, close_pattern=rf"{escape(self.close)}\s*"))


@dataclass(frozen=True)
class CallSyntax:
    """What a grammar has the model write: `start`, calls with `separator` between them, and `end`.

    A call is `before`, a name, `middle`, the arguments in JSON, and `after`.
    """

    before: str
    middle: str
    after: str = ""
    separator: str | None = ""  # `None` if an answer has only one call
    start: str = ""
    end: str = ""
    tag: str | None = None  # with which the calls begin, if they can follow a text
    giveaway: str = ""  # without a tag, a part of everything that is read as a call

    def written(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """The text of these calls."""
        spelt = ((each["name"], json.dumps(each["arguments"], ensure_ascii=False)) for each in functions)
        calls = (f"{self.before}{name}{self.middle}{arguments}{self.after}" for name, arguments in spelt)
        return self.start + (self.separator or "").join(calls) + self.end


@dataclass(frozen=True)
class CallFormat:
    """One way to write tool calls."""

    sign: str  # in the chat template or the vocabulary of a model that has it
    fields: tuple[Field, ...]
    syntax: CallSyntax | None  # which the fields must read
    end_token: str | None = None  # after the calls, in place of the usual one


def _calls(opening: str, closing: str | None, parser: str = "json", **arguments: Any) -> Field:
    transform = _NAMED if "<name>" in opening else None
    closing = closing and rf"{closing}\s*"
    spec = FieldSpec(None, opening, None, closing, parser, arguments, transform=transform)
    return Field("tool_calls", spec)


def _gemma(opening: str, closing: str, quote: str, end_token: str) -> CallFormat:
    dialect: Any = {"unquoted_keys": True, "string_delims": [[quote, quote]]}
    calls = _calls(rf"{_GAP}{escape(opening)}call:{_NAME}", escape(closing), **dialect)
    return CallFormat(opening, (calls,), CallSyntax(f"{opening}call:", "", closing, tag=opening), end_token)


def _mistral_list(start: str) -> CallFormat:
    syntax = CallSyntax('{"name": "', '", "arguments": ', "}", ", ", start, "]", tag="[TOOL_CALLS]")
    return CallFormat(start, (_calls(rf"{_GAP}\[TOOL_CALLS\]", None),), syntax)


# Qwen and many others have JSON between the tags. Qwen3-Coder, Qwen3.5 and GLM have more tags there.
TAGGED = CallFormat(
    "<tool_call>",
    (
        _calls(rf"{_GAP}<tool_call>(?=\s*[{{\[])", "</tool_call>"),
        _calls(
            rf"{_GAP}<tool_call>\s*<function={_NAME}>",
            r"</function>\s*</tool_call>",
            "xml-inline",
            tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?(?:</parameter>\s*(?=<parameter=|\Z)|\Z)",
        ),
        _calls(
            rf"{_GAP}<tool_call>{_NAME}\s*(?=<arg_key>|</tool_call>)",
            "</tool_call>",
            "xml-inline",
            tag_pattern=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
    ),
    CallSyntax('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n", tag="<tool_call>"),
)
# Llama 3 writes a bare object.
_BARE_CALL = r'(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]{1,128}",\s*"parameters":)'
BARE = CallFormat(
    "<|python_tag|>",
    (_calls(rf"(?:(?<=\}});)?{_GAP}(?:<\|python_tag\|>{_GAP})?{_BARE_CALL}", None),),
    CallSyntax('{"name": "', '", "parameters": ', "}", "; ", giveaway='"parameters":'),
    "<|eom_id|>",
)
# In gpt-oss, each part is a message with a header, in which a recipient comes before or after the channel.
_TURN, _HEADER = r"(?:<\|start\|>assistant)?", r"(?:[^<]|<\|(?:channel|constrain)\|>){0,100}"
_HARMONY = CallFormat(
    "to=functions.",
    (_calls(rf"{_TURN}(?:<\|channel\|>\w+)? ?to=functions\.{_NAME}{_HEADER}<\|message\|>", None),),
    CallSyntax(
        "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", separator=None, giveaway="to=functions."
    ),
    "<|call|>",
)
CALL_FORMATS = (
    _HARMONY,
    _gemma("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    _gemma("<start_function_call>", "<end_function_call>", "<escape>", "<start_function_response>"),
    CallFormat(
        "[ARGS]",
        (_calls(rf"{_GAP}\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]", None),),
        CallSyntax("[TOOL_CALLS]", "[ARGS]", tag="[TOOL_CALLS]"),
    ),
    _mistral_list("[TOOL_CALLS] ["),
    _mistral_list("[TOOL_CALLS]["),
    CallFormat(
        "<|tool_call_start|>",
        (_calls(rf"{_GAP}<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list"),),
        None,
    ),
    TAGGED,
    BARE,
)
REASONINGS = (
    Reasoning(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        sign="<|channel|>analysis",
        answer="<|channel|>final<|message|>",
        pattern=rf"<\|channel\|>analysis(?! to=functions){_HEADER}<\|message\|>",
    ),
    Reasoning("<|channel>thought\n", "<channel|>", sign="<|channel>"),
    Reasoning("[THINK]", "[/THINK]", sign="[THINK]"),
    Reasoning("<think>", "</think>", sign="think>"),
)


@cache
def content_field(reasoning: Reasoning | None) -> Field:
    """The words of an answer, as they are written. Of gpt-oss's, the headers are left out."""
    headers = rf"<\|(?:start|channel)\|>{_HEADER}(?:<\|message\|>|\Z)" if reasoning and reasoning.answer else None
    return Field("content", FieldSpec(close_pattern=headers, content_args={"strip": False}))
