"""What a chat template does with tools, calls and results. That is found by rendering a few conversations."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anychip.errors import InputError
from anychip.generation.chat.formats import CALL_FORMATS, TAGGED, CallFormat, content_field
from anychip.generation.chat.response_parser import ResponseParser
from anychip.generation.chat.tools import ToolUse
from anychip.preprocessing.chat import Message

_QUESTION, _NAME, _RESULT, _VALUES = "Is it 31807?", "f_60542", "90217", ("v_48113", "v_75920")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = ToolUse({_NAME: {"name": _NAME, "description": "A function.", "parameters": _PARAMETERS}})


@dataclass(frozen=True)
class TemplateTraits:
    """The traits of one template."""

    shows_system: bool  # a message of that role
    shows_tools: bool
    shows_calls: bool
    shows_results: bool
    shows_several_calls: bool  # of one message
    needs_json_arguments: bool  # as a text
    takes_any_id: bool
    takes_content_with_reasoning: bool  # in a message with calls
    calls: CallFormat | None  # in which its model writes them, if that is a known one

    @staticmethod
    def of(render: Callable[[list[Message], dict[str, Any]], str], signs: str) -> "TemplateTraits":
        """`signs` has the template's source, and the model's added tokens."""

        question = {"role": "user", "content": _QUESTION}

        def shown(*messages: Message) -> str:
            try:
                return render(list(messages), {"tools": _TOOLS.listed})
            except InputError:
                return ""

        def exchange(count: int = 1, prefix: str = "call0000", spell: Any = dict, **more: str) -> str:
            functions = [{"name": _NAME, "arguments": spell({"key": value})} for value in _VALUES[:count]]
            calls = [{"id": f"{prefix}{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
            results = [{"role": "tool", "tool_call_id": x["id"], "name": _NAME, "content": _RESULT} for x in calls]
            return shown(question, {"role": "assistant", "content": "", "tool_calls": calls, **more}, *results)

        spell = json.dumps if _VALUES[0] not in exchange() and _VALUES[0] in exchange(spell=json.dumps) else dict
        usual, shows_tools = exchange(spell=spell), _NAME in shown(question)
        shows_calls = _VALUES[0] in usual
        likely = [each for each in CALL_FORMATS if each.sign in signs]
        if shows_calls:
            likely = [each for each in (*likely, *CALL_FORMATS) if _reads(each, usual.rpartition(_QUESTION)[2])]
        return TemplateTraits(
            shows_system=_RESULT in shown({"role": "system", "content": _RESULT}, question),
            shows_tools=shows_tools,
            shows_calls=shows_calls,
            shows_results=_RESULT in usual,
            shows_several_calls=_VALUES[1] in exchange(2, spell=spell),
            needs_json_arguments=spell is json.dumps,
            takes_any_id=not usual or bool(exchange(prefix="call_of_any_length", spell=spell)),
            takes_content_with_reasoning=not usual or bool(exchange(spell=spell, content="A", reasoning_content="B")),
            calls=next(iter(likely), None) if shows_tools else TAGGED,
        )


def _reads(calls: CallFormat, text: str) -> bool:
    parser = ResponseParser([*calls.fields, content_field(None)], "", _TOOLS, frozenset())
    parser.add(text)
    parser.finish()
    found = [call["function"] for call in parser.take().tool_calls]
    return found == [{"name": _NAME, "arguments": {"key": _VALUES[0]}}]
