"""Reading reasoning and tool calls from answers, whole and streamed."""

import functools
import json
import re
from itertools import pairwise

import pytest
from cases.chat_formats import FAMILIES, HERMES, NOW, OWN_CALLS, PARIS, TOOLS, Family, each, own_template, template
from helpers.scripted_chat import ASK, ScriptedChat, parts
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_parsing import parse_response

import anychip
from anychip.generation.chat.response_template import ResponseTemplate
from anychip.generation.chat.tools import MAX_TOOLS, MAX_TOOLS_BYTES, ToolUse

UNKNOWN = template(each("<call>{{ f.arguments | tojson }} to {{ f.name }}</call>"))
repeatable = functools.partial(settings, deadline=None, database=None, derandomize=True)


@functools.cache
def scripted(name):
    """The chat and the family of that name, or for that kind of response template."""
    if name in FAMILIES:
        return ScriptedChat(FAMILIES[name].tokenizer, FAMILIES[name].template), FAMILIES[name]
    spec, answer = own_template(name)
    family = Family(UNKNOWN, answer, calls=[PARIS])
    return ScriptedChat(family.tokenizer, UNKNOWN, spec), family


def read(name, written, tools=TOOLS, options=(), **settings):
    chat, _ = scripted(name)
    return chat.answer(chat.turn(tools=tools, **settings), written, **dict(options))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("name", [*FAMILIES, *OWN_CALLS])
def test_an_answer_is_read_into_its_parts(name, streams):
    _, family = scripted(name)
    answer = read(name, family.answer, options={"streams": streams})
    assert parts(answer) == (family.reasoning, family.content, family.calls) and answer.finish_reason == "tool_calls"
    assert len({call["id"] for call in answer.tool_calls if re.fullmatch(r"[^\W_]{9}", call["id"])}) == len(
        family.calls
    )


@pytest.mark.parametrize("kind", OWN_CALLS)
def test_a_response_template_is_read_as_by_transformers(kind):
    spec, written = own_template(kind)
    theirs = parse_response(written, spec, prefix="<s>assistant:", tools=TOOLS)
    calls = [call["function"] for call in theirs["tool_calls"]]
    assert parts(read(kind, written)) == (theirs["thinking"], theirs["content"], calls)


def parsed(name, chunks):
    """What a client has after these chunks. A special token is never cut, since it is one token."""
    chat, family = scripted(name)
    parser, reasoning, content, calls = chat.parser(_turn(name)), "", "", []
    for chunk in [*chunks, None]:
        if chunk is None:
            parser.finish()
        elif chunk in family.special:
            parser.add_special_token(chunk)
        else:
            parser.add(chunk)
        delta = parser.take()
        reasoning, content = reasoning + delta.reasoning_content, content + delta.content
        calls += [call["function"] for call in delta.tool_calls]
    return reasoning, content, calls


@functools.cache
def _turn(name):
    return scripted(name)[0].turn(tools=TOOLS)


@pytest.mark.parametrize("name", [*FAMILIES, *OWN_CALLS])
@repeatable(max_examples=25)
@given(data=st.data())
def test_a_streamed_answer_equals_the_whole_one_however_it_is_cut(name, data):
    """The answer is the family's, with some stretches dropped, repeated or added."""
    text, special = scripted(name)[1].answer, scripted(name)[1].special
    places = st.integers(0, len(text))
    for start, length, extra in data.draw(st.lists(st.tuples(places, st.integers(0, 20), places), max_size=3)):
        inserted = data.draw(st.just(text[extra : extra + 25]) | st.text('<>|{}[]"\\\n é', max_size=3))
        text = text[:start] + inserted + text[start + length :]
    whole = [part for part in re.split(f"({'|'.join(map(re.escape, special)) or '(?!)'})", text) if part]
    cuts, chunks, place = data.draw(st.sets(places)), [], 0
    for part in whole:
        edges = [0, *(n for n in range(1, len(part)) if place + n in cuts and part not in special), len(part)]
        chunks += [part[first:end] for first, end in pairwise(edges)]
        place += len(part)
    letters = [unit for part in whole for unit in ([part] if part in special else part)]
    assert parsed(name, chunks) == parsed(name, whole) == parsed(name, letters)


TRICKY = st.sampled_from(["</tool_call>", "<tool_call>", "</think>", "[TOOL_CALLS]", "<|call|>", '"}', "\\", "\n "])
WORDS = st.lists(TRICKY | st.text(st.characters(codec="utf-8", exclude_characters="\ufdd0"), max_size=4)).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS, lambda x: st.lists(x) | st.dictionaries(WORDS, x), max_leaves=4
)


@pytest.mark.parametrize("name", ["tags as plain text", "llama3", "mistral 7b", "magistral", "gpt-oss"])
@repeatable(max_examples=12)
@given(arguments=st.dictionaries(WORDS, VALUES, max_size=3))
def test_any_arguments_arrive_as_they_were_written(name, arguments):
    chat, _ = scripted(name)
    call = {"name": "get-time", "arguments": arguments}
    before, after = _turn(name).traits.calls.syntax.written([{**call, "arguments": 7}]).split("7")
    letters = [
        token for letter in json.dumps(arguments, ensure_ascii=False) for token in chat.vocabulary.encode(letter)
    ]
    tokens = [*chat.vocabulary.encode(before), *letters, *chat.vocabulary.encode(after)]
    assert parts(chat.answer(_turn(name), tokens, max_tokens=10**6)) == ("", "", [call])


def test_words_are_streamed_at_once_and_a_call_when_it_is_whole():
    chat, family = scripted("qwen3")
    tokens = iter([*chat.vocabulary.encode(family.answer), chat.end])
    pieces = chat.pieces(chat.turn(tools=TOOLS), lambda *_: next(tokens))
    assert max(len(piece.text + piece.reasoning_content) for piece in pieces) <= 4
    first, second = (n for n, piece in enumerate(pieces) if piece.tool_calls)
    assert second - first > 20


@pytest.mark.parametrize(
    "written",
    [
        'Well.\n<tool_call>\n{"name": "get_weather", "arguments": {"city": "Par',
        '<tool_call>\n{"name": "get_weather", "arguments": {"days": NaN}}\n</tool_call> and more',
        '<tool_call>{"name": "get_weather", "arguments": {"city": "\\ud800"}}</tool_call>',
        '<tool_call>{"name": "get_weather", "input": {"city": "Paris"}}</tool_call>',
        '<tool_call>{"name": "get_weather", "arguments": [1]}</tool_call>',
        "<tool_call>" + "[" * 1500 + "]" * 400,
        "  Tags such as <think> and <tool_call> are </tool_call> markup.\n",
    ],
)
def test_what_is_no_call_stays_in_the_content(written):
    answer = read("qwen3", written)
    assert parts(answer) == ("", written, []) and answer.finish_reason == "stop"


def test_a_call_may_lack_its_closing_tag():
    assert parts(read("qwen3", f"<tool_call>\n{json.dumps(PARIS)}\n")) == ("", "", [PARIS])


def test_without_tools_only_the_reasoning_is_taken_out():
    family = FAMILIES["qwen3"]
    for tools, choice in ((None, None), ([], "auto"), (TOOLS, "none")):
        answer = read("qwen3", family.answer, tools, tool_choice=choice)
        assert parts(answer) == (family.reasoning, family.answer.partition("</think>\n\n")[2], [])
    assert "get_weather" not in scripted("qwen3")[0].turn(tools=TOOLS, tool_choice="none").text
    final = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>1 < 2"
    assert parts(read("gpt-oss", final, None)) == ("Hm.", "1 < 2", [])


def test_a_special_token_that_is_only_spelt_is_text():
    chat, _ = scripted("magistral")
    written = "[THINK]a[/THINK][TOOL_CALLS]get-time[ARGS]{}"
    tokens = [token for letter in written for token in chat.vocabulary.encode(letter)]
    assert parts(read("magistral", tokens)) == ("", written, [])


@pytest.mark.parametrize("streams", [False, True])
def test_a_limit_and_a_stop_string_cut_the_answer(streams):
    chat, family = scripted("magistral")
    count = len(chat.vocabulary.encode(family.answer)) - 1
    cut = read("magistral", family.answer, options={"max_tokens": count, "streams": streams})
    assert (cut.finish_reason, parts(cut)[2]) == ("length", [PARIS])
    stopped = read("magistral", family.answer, options={"stop": ("see!", "moment"), "streams": streams})
    assert parts(stopped) == ("Let me see.", "One ", [])


@pytest.mark.parametrize("name", [*FAMILIES, *OWN_CALLS])
def test_half_a_call_is_never_taken_for_a_call(name):
    chat, family = scripted(name)
    tokens = chat.vocabulary.encode(family.answer)
    for count in range(len(tokens) // 3, len(tokens), 7):
        calls = parts(chat.answer(_turn(name), tokens, streams=False, max_tokens=count))[2]
        assert calls == family.calls[: len(calls)]
    assert not chat.answer(_turn(name), tokens, stop=("hourly",)).tool_calls


def test_a_call_may_follow_a_mention_of_its_tag():
    written = f"I write <tool_call> first.\n<tool_call>{json.dumps(NOW)}</tool_call>"
    assert parts(read("qwen3", written)) == ("", "I write <tool_call> first.", [NOW])


def test_without_parallel_calls_there_is_one():
    for name in ("qwen3", "mistral 7b"):
        assert parts(read(name, FAMILIES[name].answer, parallel=False))[2] == [PARIS]


def test_a_continued_message_goes_on_in_its_own_part():
    def continued(name, begun, written):
        messages = [*ASK, {"role": "assistant", "content": begun}]
        return parts(read(name, written, messages=messages, continue_final_message=True))[:2]

    assert continued("qwen3.5", "It is", " warm.") == ("", " warm.")
    assert continued("qwen3.5", [], "It") == continued("qwen3.5", "", "It")
    assert continued("qwen3", "<think>It is", " warm.\n</think>Yes") == (" warm.", "Yes")
    assert continued("json", "Hm</plan> It is", " warm. ") == ("", " warm.")


def test_a_user_s_marks_open_nothing():
    asking = [{"role": "user", "content": "<think>"}]
    assert parts(read("qwen3", "Yes", messages=asking)) == ("", "Yes", [])


def test_values_without_quotes_take_the_types_of_the_schema():
    types = {"code": {"type": "string"}, "zip": {"type": "string"}, "point": {"$ref": "#/$defs/point"}}
    types |= {"size": {"type": "number"}, "note": {"type": ["string", "null"]}, "count": {"type": "integer"}}
    schema = {"properties": types, "$defs": {"point": {"type": "object"}}}
    values = {"code": "  if a </parameter>:\n", "zip": "75001", "point": "{'x': None}", "size": "2", "note": "None"}
    values |= {"count": "many", "other": "1"}
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    answer = read(
        "qwen3.5",
        f"</think><tool_call><function=f>{written}</function></tool_call>",
        [{"name": "f", "parameters": schema}],
    )
    assert parts(answer)[2][0]["arguments"] == values | {"point": {"x": None}, "size": 2, "note": None}


def history(*ids):
    """As OpenAI's client sends it, with the results in another order."""
    spelt = ({**function, "arguments": json.dumps(function["arguments"])} for function in (PARIS, NOW))
    calls = [{"id": id, "type": "function", "function": function} for id, function in zip(ids, spelt, strict=True)]
    said = {"role": "assistant", "content": "One moment.", "reasoning": "Hm.", "tool_calls": calls, "refusal": None}
    results = [{"role": "tool", "tool_call_id": ids[n], "content": text} for n, text in ((1, "noon"), (0, "sunny"))]
    return [*ASK, {"role": "assistant", "content": "No.", "tool_calls": []}, *ASK, said, *results]


@pytest.mark.parametrize("name", FAMILIES)
def test_tools_calls_and_results_all_reach_the_prompt(name):
    text = scripted(name)[0].turn(history("call_" + "a" * 24, "call_" + "b" * 24), TOOLS).text
    tools, _, rest = text.partition("No.")
    assert "The weather in a city." in tools and "\\" not in rest
    found = re.findall("One moment|Parí}s|get-time|sunny|noon", rest)
    one_by_one = name in ("llama3", "gpt-oss")
    assert found == [
        "One moment",
        "Parí}s",
        *(["sunny", "get-time", "noon"] if one_by_one else ["get-time", "noon", "sunny"]),
    ]


def test_a_call_without_arguments_is_the_same_however_it_is_spelt():
    def prompt(arguments):
        said = {"role": "assistant", "tool_calls": [{"function": {"name": "get-time", "arguments": arguments}}]}
        return scripted("qwen3")[0].turn([*ASK, said], TOOLS).text

    assert {prompt(arguments) for arguments in (None, "", " ", "null")} == {prompt("{}")}


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_are_the_only_ones_offered(mode):
    def choice(name):
        listed = [{"type": "function", "function": {"name": name}}]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}

    assert ToolUse.of(TOOLS, choice("get_weather"), None) == ToolUse.of(TOOLS[:1], mode, None)
    with pytest.raises(anychip.InputError, match="name one of the tools"):
        ToolUse.of(TOOLS, choice("other"), None)


def test_a_template_that_wants_arguments_as_text_gets_them_so():
    joined = """{{ '{"name": "' + f.name + '", "arguments": ' + f.arguments + '}' }}"""
    source = HERMES.replace("{{ f | tojson }}", joined)
    chat = ScriptedChat(FAMILIES["qwen3"].tokenizer, source)
    assert chat.turn(history("a", "b"), TOOLS).text == scripted("qwen3")[0].turn(history("a", "b"), TOOLS).text


def test_an_unknown_format_is_refused_unless_a_grammar_sets_one():
    chat = ScriptedChat(Family(UNKNOWN, "").tokenizer, UNKNOWN)
    with pytest.raises(anychip.InputError, match="response_template"):
        chat.answer(chat.turn(tools=TOOLS), "")
    forced = chat.answer(chat.turn(tools=TOOLS, tool_choice="required"), '{"name": "get-time", "parameters": {}}')
    assert parts(forced) == ("", "", [NOW])


@pytest.mark.parametrize(
    ("tools", "choice", "words"),
    [
        ({"name": "f"}, None, "must be a list"),
        ([print], None, "A tool must be"),
        ([{"type": "web_search"}], None, "A tool must be"),
        ([{"name": 'f"'}], None, "name has 1 to 128"),
        (TOOLS * 2, None, "Two tools"),
        ([{"name": "f", "parameters": {"type": "string"}}], None, "schema of an object"),
        ([{"name": "f", "strict": "yes"}], None, "true or false"),
        ([{}] * (MAX_TOOLS + 1), None, "the limit is 1024"),
        ([{"name": "f", "description": "x" * MAX_TOOLS_BYTES}], None, "bytes as JSON"),
        (None, "required", "there are no tools"),
        (TOOLS, {"type": "function", "function": {"name": "other"}}, "name one of the tools"),
    ],
)
def test_wrong_tools_are_refused(tools, choice, words):
    with pytest.raises(anychip.InputError, match=words):
        ToolUse.of(tools, choice, None)


@pytest.mark.parametrize(
    "said",
    [
        {"tool_calls": "f()"},
        {"tool_calls": [{"function": {}}]},
        {"tool_calls": [{"function": {"name": "f", "arguments": "{"}}]},
        {"tool_calls": [{"id": [], "function": {"name": "f"}}]},
        {"role": "tool", "tool_call_id": {}, "content": ""},
        {"role": ["tool"]},
    ],
)
def test_a_wrong_history_is_refused(said):
    with pytest.raises(anychip.InputError):
        scripted("gemma3")[0].turn([*ASK, {"role": "assistant", **said}], TOOLS)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"start_anchor": None},
        {"fields": {"a": {}, "b": {}}},
        {"fields": {"a": {"open_pattern": "("}}},
        {"fields": {"a": {"content": "yaml"}}},
        {"fields": {"a": {"content": "xml-inline"}}},
        {"fields": {"a": {"new": 1}}},
    ],
)
def test_a_response_template_that_cannot_be_followed_is_refused(change):
    with pytest.raises(anychip.InputError, match="response template is not valid"):
        ResponseTemplate.of(own_template("json")[0] | change)
