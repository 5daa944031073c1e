"""Put a conversation's tools, calls and results into the form that its chat template takes, so that none is lost."""

import hashlib
import json
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from anychip.errors import InputError
from anychip.generation.chat.formats import BARE
from anychip.generation.chat.template_traits import TemplateTraits
from anychip.generation.chat.tools import ID_LENGTH, ToolUse
from anychip.preprocessing.chat import REASONING, Message

_RESULTS = ("tool", "ipython")  # roles
_INSTRUCTIONS = """You can call these functions:

{tools}

To call one, write its name and its arguments as JSON between tags, and then wait for its result:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def adapted(messages: list[Message], traits: TemplateTraits, tools: ToolUse) -> list[Message]:
    """The messages for a template with these traits."""
    messages = list(_normalized(messages, traits))
    if not traits.shows_calls:
        messages = [_with_calls_as_text(each, traits) for each in messages]
    elif not traits.shows_several_calls:
        messages = list(_with_single_calls(messages))
    if not traits.shows_results or (tools.offered and not traits.shows_tools and not traits.shows_calls):
        messages = _with_results_from_the_user(messages)
    return messages


def with_instructions(messages: list[Message], tools: ToolUse, takes_system: bool) -> list[Message]:
    """The messages with a description of the tools, for a template that has none."""
    listed = (json.dumps(function, ensure_ascii=False) for function in tools.offered.values())
    words, first = _INSTRUCTIONS.format(tools="\n".join(listed)), messages[0]
    if first["role"] in ("system", "developer"):
        return [{**first, "content": _joined(first.get("content"), words)}, *messages[1:]]
    if takes_system:
        return [{"role": "system", "content": words}, *messages]
    return [{**first, "content": _joined(words, first.get("content"))}, *messages[1:]]


def _normalized(messages: list[Message], traits: TemplateTraits) -> Iterator[Message]:
    """OpenAI's clients give arguments as a text, no content beside calls, and no name with a result."""
    names: dict[Any, str] = {}
    for given in messages:
        message = {key: value for key, value in given.items() if value is not None}
        if not isinstance(listed := message.pop("tool_calls", []), list | tuple):
            raise InputError("A message's tool_calls must be a list.")
        if calls := [_call(each, traits) for each in listed]:
            message = {"content": "", **message, "tool_calls": calls}
            names |= {call.get("id"): call["function"]["name"] for call in calls}
            reasoning = [message[key] for key in REASONING if message.get(key)]
            if reasoning and message["content"] and not traits.takes_content_with_reasoning:
                message = {key: value for key, value in message.items() if key not in REASONING}
                message["content"] = _joined(reasoning[0], message["content"])
        elif "tool_calls" in given:
            message.setdefault("content", "")
        if "tool_call_id" in message:
            message["tool_call_id"] = _id(message["tool_call_id"], traits)
            if message["tool_call_id"] in names:
                message.setdefault("name", names[message["tool_call_id"]])
        yield message


def _call(given: Any, traits: TemplateTraits) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise InputError(f"A tool call must have a function with a name and arguments, unlike {given!r:.60}.")
    arguments = function.get("arguments") or {}
    try:
        arguments = (json.loads(arguments.strip() or "{}") or {}) if isinstance(arguments, str) else arguments
        spelt = json.dumps(arguments, ensure_ascii=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"The arguments of a call of {name!r:.60} are not JSON: {error}.") from error
    function = {"name": name, "arguments": spelt if traits.needs_json_arguments else arguments}
    named = {} if given.get("id") is None else {"id": _id(given["id"], traits)}
    return {**named, "type": "function", "function": function}


def _id(given: Any, traits: TemplateTraits) -> str:
    if not isinstance(given, str):
        raise InputError(f"The id of a tool call must be a text, not {given!r:.60}.")
    if traits.takes_any_id or (len(given) == ID_LENGTH and given.isalnum()):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:ID_LENGTH]


def _with_calls_as_text(message: Message, traits: TemplateTraits) -> Message:
    if "tool_calls" not in message:
        return message
    syntax, rest = (traits.calls and traits.calls.syntax) or BARE.syntax, dict(message)
    assert syntax is not None
    return rest | {"content": _joined(rest["content"], syntax.written([x["function"] for x in rest.pop("tool_calls")]))}


def _with_single_calls(messages: list[Message]) -> Iterator[Message]:
    """Each call in a message of its own, with its result after it."""
    place = 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        following = (messages[n] for n in range(place, len(messages)))
        results = list(takewhile(lambda each: each["role"] in _RESULTS, following))
        order = {call["id"]: number for number, call in enumerate(calls) if "id" in call}
        answers: dict[int, list[Message]] = {}
        for number, result in enumerate(results):
            answers.setdefault(order.get(result.get("tool_call_id"), min(number, len(calls) - 1)), []).append(result)
        for number, call in enumerate(calls):
            yield (message if number == 0 else {"role": message["role"], "content": ""}) | {"tool_calls": [call]}
            yield from answers.get(number, ())
        place += len(results)


def _with_results_from_the_user(messages: list[Message]) -> list[Message]:
    """Results in a row share one message, with what the user says next, since roles may have to alternate."""
    turns: list[list[Message]] = []
    for message in messages:
        follows_result = turns and turns[-1][-1]["role"] in _RESULTS and message["role"] in (*_RESULTS, "user")
        if follows_result:
            turns[-1].append(message)
        else:
            turns.append([message])
    return [
        {"role": "user", "content": _joined(*map(_tagged, turn))} if turn[0]["role"] in _RESULTS else turn[0]
        for turn in turns
    ]


def _tagged(message: Message) -> Any:
    content = message.get("content", "")
    if message["role"] not in _RESULTS:
        return content
    has_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    result = content if isinstance(content, str) or has_parts else json.dumps(content, ensure_ascii=False, default=str)
    return _joined("<tool_response>", result, "</tool_response>", gap="\n")


def _joined(*contents: Any, gap: str = "\n\n") -> Any:
    """One content of several, each of which is a text or a list of parts."""
    if all(isinstance(each, str) for each in contents if each):
        return gap.join(filter(None, contents))
    listed = (
        [*each] if isinstance(each, list | tuple) else [{"type": "text", "text": each}] for each in contents if each
    )
    return [part for parts in listed for part in parts]
