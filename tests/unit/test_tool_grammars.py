"""What a grammar lets a chat's answer be: forced and strict tool calls, and structured output after reasoning."""

import functools
from contextlib import suppress

import jsonschema
import numpy as np
import pytest
from cases.chat_formats import CLOCK, FAMILIES, NOW, PARIS, TOOLS, WEATHER
from helpers.scripted_chat import ForbiddenError, ScriptedChat, parts

import anychip
from anychip.generation import Completion

STRICT = [WEATHER | {"strict": True}, CLOCK]
SCHEMAS = {"get_weather": WEATHER["parameters"] | {"additionalProperties": False}, "get-time": {"maxProperties": 0}}
WITH_SYNTAX = [name for name in FAMILIES if name != "lfm2"]
# What comes before an answer in words, with and without reasoning. Qwen3.5's prompt has opened that.
BEFORE = {
    "qwen3": ("<think>\nHm.\n</think>\n\n", ""),
    "tags as plain text": ("<think>Hm.</think>", ""),
    "qwen3.5": ("Hm.\n</think>\n\n", "</think>"),
    "magistral": ("[THINK]Hm.[/THINK]", ""),
    "gemma4": ("<|channel>thought\nHm.<channel|>", ""),
    "gpt-oss": ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant", ""),
}


@functools.cache
def scripted(name):
    return ScriptedChat(FAMILIES[name].tokenizer, FAMILIES[name].template)


def wandering(name, turn, seed, begun="", **options):
    """The answer of a model that chooses at random after `begun`, but likes tokens of its own and closing signs."""
    chat, random = scripted(name), np.random.default_rng(seed)
    weights, first = np.ones(chat.size), chat.vocabulary.encode(begun)
    weights[[*range(300, chat.size), chat.end, *chat.vocabulary.encode('" } ] ,')[::2]]] = 40

    def choose(allowed, request):
        if (number := len(request.tokens) - 1) < len(first):
            return first[number]
        return random.choice(chat.size, p=(odds := weights * allowed) / odds.sum())

    return Completion.joined(chat.pieces(turn, choose, **options))


def written(turn, *calls):
    return turn.traits.calls.syntax.written(calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_required_call_is_valid_whatever_the_model_prefers(name):
    turn, names = scripted(name).turn(tools=TOOLS, tool_choice="required"), set()
    for seed in range(12):
        answer = wandering(name, turn, seed, BEFORE[name][seed % 2] if name in BEFORE else "")
        assert (answer.finish_reason, answer.text) == ("tool_calls", "") or answer.finish_reason == "length"
        for call in parts(answer)[2]:
            jsonschema.validate(call["arguments"], SCHEMAS[call["name"]])
            names.add(call["name"])
    assert names == {*SCHEMAS}


@pytest.mark.parametrize("name", WITH_SYNTAX)
def test_a_named_tool_is_called_once_and_required_ones_may_be_called_together(name):
    chat, before = scripted(name), BEFORE.get(name, [""])[0]
    named = chat.turn(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "get-time"}})
    assert parts(wandering(name, named, 0, before)) == ("Hm." * bool(before), "", [NOW])
    calls = [PARIS] if name == "gpt-oss" else [PARIS, NOW]
    turn = chat.turn(tools=TOOLS, tool_choice="required")
    assert parts(chat.answer(turn, before + written(turn, *calls)))[2] == calls
    single = chat.turn(tools=TOOLS, tool_choice="required", parallel=False)
    with suppress(ForbiddenError):
        assert chat.answer(single, before + written(turn, *calls)).token_ids == chat.vocabulary.encode(
            before + written(turn, PARIS)
        )


@pytest.mark.parametrize("name", WITH_SYNTAX)
def test_a_strict_tool_leaves_the_choice_but_not_the_arguments(name):
    chat, before = scripted(name), BEFORE.get(name, [""])[0]
    turn, heading = chat.turn(tools=STRICT), "<|channel|>final<|message|>" * (name == "gpt-oss")
    assert parts(chat.answer(turn, f"{before}{heading}It is <warm> {{}}."))[1:] == ("It is <warm> {}.", [])
    free = {"name": "get-time", "arguments": {"zone": [1]}}
    for call in (PARIS, free):
        assert parts(chat.answer(turn, before + written(turn, call)))[1:] == ("", [call])
    wrong = written(turn, {"name": "get_weather", "arguments": {"city": 5}})
    for words in ("", heading + "Well. "):
        with pytest.raises(ForbiddenError):
            chat.answer(turn, before + words + wrong)


def test_a_tag_that_is_spelt_out_does_not_get_past_a_strict_tool():
    chat = scripted("qwen3")
    turn = chat.turn(tools=STRICT)
    assert parts(chat.answer(turn, "Well.\n" + written(turn, PARIS))) == ("", "Well.", [PARIS])
    with pytest.raises(ForbiddenError, match=r"<tool_call>$"):
        chat.answer(turn, [token for letter in written(turn, PARIS) for token in chat.vocabulary.encode(letter)])


@pytest.mark.parametrize("name", BEFORE)
@pytest.mark.parametrize(
    ("option", "text"),
    [
        ({"json_schema": WEATHER["parameters"]}, '{"city": "</think>"}'),
        ({"choice": ["yes", "no"]}, "no"),
        ({"regex": r"\d+ ?"}, "12 "),
        ({"grammar": 'start: "a" item\nitem: %json {"type": "integer"}'}, "a5"),
    ],
)
def test_structured_output_binds_the_content_and_leaves_the_reasoning_free(name, option, text):
    chat, heading = scripted(name), "<|channel|>final<|message|>" * (name == "gpt-oss")
    letters = [token for letter in text for token in chat.vocabulary.encode(letter)]
    for before, reasoning in zip(BEFORE[name], ("Hm.", ""), strict=True):
        answer = chat.answer(chat.turn(), chat.vocabulary.encode(before + heading) + letters, **option)
        assert parts(answer) == (reasoning, text, []) and answer.finish_reason == "stop"
        with pytest.raises(ForbiddenError):
            chat.answer(chat.turn(), f"{before}{heading}Well", **option)


def test_no_reasoning_is_offered_once_the_template_has_closed_it():
    family = FAMILIES["qwen3.5"]
    chat = ScriptedChat(family.tokenizer, family.template.replace("<think>\n", "<think>\n\n</think>\n\n"))
    assert chat.answer(chat.turn(), "yes", choice=["yes"]).text == "yes"
    with pytest.raises(ForbiddenError):
        chat.answer(chat.turn(), "<think>", choice=["yes"])


@pytest.mark.parametrize("name", ["qwen3", "llama3", "mistral 7b", "gemma3"])
def test_with_tools_and_a_schema_the_answer_is_either(name):
    chat = scripted(name)
    turn, schema = chat.turn(tools=TOOLS), {"properties": {"name": {"type": "string"}}, "type": "object"}
    assert parts(chat.answer(turn, written(turn, PARIS), json_schema=schema)) == ("", "", [PARIS])
    for text in ('{"name": "get-time"}', '{"name":"Bob", "age": 3}', '{\n  "note": 1\n}'):
        assert parts(chat.answer(turn, text, json_schema=schema)) == ("", text, [])


def test_what_cannot_be_enforced_is_refused():
    chat, odd = scripted("qwen3"), {"name": "odd", "parameters": {"properties": {"a": {"not": {"type": "string"}}}}}
    assert chat.answer(chat.turn(tools=[odd]), "Yes").text == "Yes"
    with pytest.raises(anychip.InputError, match=r"tool odd: .*cannot be enforced"):
        chat.answer(chat.turn(tools=[odd], tool_choice="required"), "")
    with pytest.raises(anychip.InputError, match="strict tools"):
        scripted("lfm2").answer(scripted("lfm2").turn(tools=STRICT), "")
