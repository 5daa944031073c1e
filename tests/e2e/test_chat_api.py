"""Tools, structured output, prompt logprobs and tokenization, through `LLM` and through OpenAI's own client."""

import json
import shutil
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch
from cases import language_models
from cases.chat_formats import HERMES, NOW, THINKS, TOOLS, WEATHER
from e2e.test_serving import TALK, serving

import anychip
from anychip.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says the client of /v1/completions
TOKENIZER = language_models.tokenizer()
# With `open`, the prompt begins the reasoning. The model is random, so only a grammar makes it write what is wanted.
TEMPLATE = THINKS + HERMES + "{{ '<think>' if open else '<think></think>' if add_generation_prompt }}"
NAMED = {"type": "function", "function": {"name": "get_weather"}}


class Trip(pydantic.BaseModel):
    city: Literal["Paris", "Zürich"]
    days: int = pydantic.Field(ge=1, le=9)
    booked: bool


@pytest.fixture(scope="module")
def llm(chat_model):
    with anychip.LLM(chat_model[1], max_model_len=4096, threads=1, chat_template=TEMPLATE) as made:
        yield made


@pytest.fixture(scope="module")
def server(chat_model, tmp_path_factory):
    (path := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(TEMPLATE)
    with serving(chat_model[1], "--max-model-len", "4096", "--chat-template", str(path), "--api-key", "secret") as made:
        yield made


def post(server, path, status=200, **body):
    found, text = server.ask(path, body)
    assert found == status, text
    return json.loads(text)


def functions(answer):
    return [call["function"] for call in answer.tool_calls]


def test_a_chat_calls_tools_and_reads_their_results(llm):
    options = {"tools": TOOLS, "tool_choice": "get_weather", "temperature": 1, "seed": 3}
    (answer,) = llm.chat(TALK, **options)
    ((call,), streamed) = answer.tool_calls, anychip.Completion.joined(list(llm.chat_stream(TALK, **options)))
    jsonschema.validate(call["function"]["arguments"], WEATHER["parameters"])
    assert (answer.text, answer.finish_reason, functions(answer)) == ("", "tool_calls", functions(streamed))
    talk = [*TALK, answer.message, {"role": "tool", "tool_call_id": call["id"], "content": "sunny"}]
    expected = TOKENIZER.apply_chat_template(talk, tools=TOOLS[:1], chat_template=TEMPLATE, add_generation_prompt=True)
    assert llm.chat_prompt(talk, tools=TOOLS[:1]) == expected["input_ids"]
    (searched,) = llm.chat(TALK, tools=TOOLS, tool_choice="get-time", num_beams=2)
    assert functions(searched) == [NOW]


def test_a_folder_brings_its_response_template(chat_model, tmp_path, capsys):
    folder = shutil.copytree(chat_model[1].with_suffix(""), tmp_path / "other")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["response_template"] = {
        "start_anchor": "assistant:",
        "fields": {"thinking": {"content_args": {"strip": False}}},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with anychip.LLM(chat_model[1], weights=folder, max_model_len=128, threads=1) as other:
        (answer,), (raw,) = other.chat(TALK, max_tokens=9), other.generate(other.chat_prompt(TALK), max_tokens=9)
    assert (answer.text, answer.reasoning_content) == ("", raw.text) and raw.text
    assert (
        main(["generate", str(chat_model[1]), TALK[0]["content"], "--weights", str(folder), "--max-tokens", "9"]) == 0
    )
    printed = capsys.readouterr()
    assert printed.out == "\n" and f"{raw.text}\n\n" in printed.err


def test_a_tool_loop_whole_and_streamed(server, llm):
    chats, options = server.client.chat.completions, {"tools": TOOLS, "temperature": 1, "seed": 3}
    (choice,) = chats.create(model="tiny", messages=TALK, tool_choice=NAMED, **options).choices
    (call,), (expected,) = choice.message.tool_calls, llm.chat(TALK, tool_choice=NAMED, **options)
    assert (choice.finish_reason, choice.message.content, call.type) == ("tool_calls", None, "function")
    assert [{"name": call.function.name, "arguments": json.loads(call.function.arguments)}] == functions(expected)
    talk = [*TALK, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    after = chats.create(model="tiny", messages=talk, max_tokens=9, **options).choices[0]
    assert (after.message.content, after.message.tool_calls) == (llm.chat(talk, max_tokens=9, **options)[0].text, None)

    more = {"tools": [openai.pydantic_function_tool(Trip)], "tool_choice": "required", "max_tokens": 400, "n": 2}
    more |= {"temperature": 1, "seed": 1, "logit_bias": {"1": -100}}  # so it calls until it is cut off
    whole = chats.create(model="tiny", messages=TALK, **more)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chats.create(model="tiny", messages=TALK, stream=True, **more):
        state.handle_chunk(chunk)
    for one, other in zip(whole.choices, state.current_completion_snapshot.choices, strict=True):
        trips = [[Trip.model_validate_json(x.function.arguments) for x in y.message.tool_calls] for y in (one, other)]
        assert trips[0] == trips[1] and len(trips[0]) == len({x.id for x in other.message.tool_calls}) > 1
        assert (one.finish_reason, one.message.content or "") == ("length", other.message.content)


def test_the_client_parses_structured_output(server):
    answer = server.client.chat.completions.parse(model="tiny", messages=TALK, response_format=Trip, temperature=1)
    assert isinstance(answer.choices[0].message.parsed, Trip)
    closing = {str(TOKENIZER.encode("}")[0]): 100}
    free = post(server, "/v1/completions", prompt="a", response_format={"type": "json_object"}, logit_bias=closing)
    assert json.loads(free["choices"][0]["text"]) == {}


@pytest.mark.parametrize(
    ("asked", "texts"),
    [
        ({"choice": ["yes", "no"], "json": None, "disable_any_whitespace": False}, ["yes", "no"]),
        ({"regex": "a[bc]"}, ["ab", "ac"]),
        ({"json": {"enum": [10, "x"]}}, ["10", '"x"']),
        ({"json": '{"const": true}'}, ["true"]),
        ({"grammar": 'start: "x" ("y" | "z")'}, ["xy", "xz"]),
        ({"grammar": 'root ::= "x" last\nlast ::= [yz]'}, ["xy", "xz"]),
    ],
)
def test_structured_outputs(server, asked, texts):
    assert post(server, "/v1/completions", prompt="a", structured_outputs=asked)["choices"][0]["text"] in texts
    (choice,) = post(server, "/v1/chat/completions", messages=TALK, structured_outputs=asked)["choices"]
    assert choice["message"]["content"] in texts and choice["finish_reason"] == "stop"


def test_reasoning_is_apart_from_the_content(server, llm):
    body = {"messages": TALK, "max_tokens": 12, "chat_template_kwargs": {"open": True}}
    thought = llm.generate(llm.chat_prompt(TALK, {"open": True}), max_tokens=12)[0].text.strip()
    message = post(server, "/v1/chat/completions", **body)["choices"][0]["message"]
    assert (message["content"], message["reasoning"], message["reasoning_content"]) == ("", thought, thought)
    assert (
        "reasoning"
        not in post(server, "/v1/chat/completions", **body, include_reasoning=False)["choices"][0]["message"]
    )
    extra = {"chat_template_kwargs": body.pop("chat_template_kwargs")}
    chunks = server.client.chat.completions.create(model="tiny", stream=True, extra_body=extra, **body)
    assert "".join(getattr(chunk.choices[0].delta, "reasoning_content", "") for chunk in chunks) == thought != ""


def test_the_final_message_is_continued(server, llm):
    talk = [*TALK, {"role": "assistant", "content": "the sky is"}]
    (expected,) = llm.generate("<s>user:Why is the sky blue?</s><s>assistant:the sky is", max_tokens=9)
    assert llm.chat(talk, continue_final_message=True, max_tokens=9)[0].text == expected.text
    body = {"messages": talk, "continue_final_message": True, "max_tokens": 9}
    for more, start in (({}, ""), ({"add_generation_prompt": False, "echo": True}, "the sky is")):
        answer = post(server, "/v1/chat/completions", **body, **more)
        assert answer["choices"][0]["message"]["content"] == start + expected.text


def test_a_prompt_is_echoed_with_its_logprobs(server, chat_model):
    text, create = "<s>the sky ist grün: 空 x", server.client.completions.create
    encoded = TOKENIZER(text, return_offsets_mapping=True)
    ids = encoded["input_ids"]
    with torch.no_grad():
        scores = chat_model[0](torch.tensor([ids])).logits[0].log_softmax(-1)
    expected = scores[range(len(ids) - 1), ids[1:]].tolist()
    scored = create(model="tiny", prompt=[text, ids], max_tokens=0, echo=True, logprobs=1)
    assert [x.text for x in scored.choices] == [text, text[3:]] and scored.usage.completion_tokens == 0
    for choice, hidden in zip(scored.choices, (0, 3), strict=True):
        found = choice.logprobs
        assert (found.tokens[0], found.token_logprobs[0], found.top_logprobs[0]) == ("<s>", None, None)
        assert found.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
        assert [max(x.values()) for x in found.top_logprobs[1:]] == pytest.approx(scores.amax(1)[:-1], abs=1e-4)
        assert found.text_offset == [max(start - hidden, 0) for start, _ in encoded["offset_mapping"]]
    longer = {"model": "tiny", "prompt": text, "max_tokens": 3, "echo": True, "logprobs": 0}
    whole, chunks = create(**longer).choices[0].logprobs, list(create(**longer, stream=True))
    assert len(whole.tokens) == len(ids) + 3 and whole.text_offset[len(ids)] == len(text)
    assert [n for chunk in chunks for n in chunk.choices[0].logprobs.text_offset] == whole.text_offset

    (choice,) = post(server, "/v1/completions", prompt=ids, max_tokens=0, prompt_logprobs=2)["choices"]
    assert (choice["text"], choice["logprobs"], choice["prompt_logprobs"][0]) == ("", None, None)
    for token, found, wanted, row in zip(ids[1:], choice["prompt_logprobs"][1:], expected, scores, strict=False):
        assert found[str(token)]["logprob"] == pytest.approx(wanted, abs=1e-4)
        assert found[str(int(row.argmax()))]["rank"] == 1
    chat = post(server, "/v1/chat/completions", messages=TALK, max_tokens=1, n=2, prompt_logprobs=0)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


def test_a_prompt_is_truncated_on_request(server, llm):
    text = "once upon a time, 空は青い. " * 2000
    ids = TOKENIZER.encode(text)
    cases = [
        ({"truncate_prompt_tokens": 7}, ids[-7:]),
        ({"truncate_prompt_tokens": 7, "truncation_side": "right"}, ids[:7]),
    ]
    for options, kept in cases:
        answer = post(server, "/v1/completions", prompt=[text, ids], max_tokens=4, return_token_ids=True, **options)
        assert [x["token_ids"] for x in answer["choices"]] == [llm.generate(kept, max_tokens=4)[0].token_ids] * 2
    talk = [{"role": "user", "content": text}]
    fitted = post(
        server,
        "/v1/chat/completions",
        messages=talk,
        max_tokens=4000,
        truncate_prompt_tokens=-1,
        stop_token_ids=[*range(300)],
    )
    assert fitted["usage"]["prompt_tokens"] == 96


def test_tokenize_and_detokenize(server, llm):
    text = "<s>空 is blue" * 1000
    ids = TOKENIZER.encode(text)
    expected = {"count": len(ids), "max_model_len": 4096, "tokens": ids, "token_strs": TOKENIZER.tokenize(text)}
    assert post(server, "/tokenize", prompt=text, return_token_strs=True) == expected and len(ids) > 4096
    assert post(server, "/detokenize", model="tiny", tokens=ids) == {"prompt": text}
    assert post(server, "/tokenize", messages=TALK, tools=TOOLS)["tokens"] == llm.chat_prompt(TALK, tools=TOOLS)
    assert json.loads(server.ask("/tokenizer_info")[1])["eos_token"] == "</s>"
    keyless = [("/tokenizer_info", None), ("/tokenize", {"prompt": "a"}), ("/detokenize", {"tokens": []})]
    assert [server.ask(*request, "wrong")[0] for request in keyless] == [401] * 3


DEFAULTS = {"n": 1, "best_of": 1, "top_p": 1, "top_k": -1, "min_p": 0, "stop": [], "echo": False, "suffix": None}
DEFAULTS |= {"skip_special_tokens": True, "spaces_between_special_tokens": True, "use_beam_search": False}
DEFAULTS |= {"tools": [], "tool_choice": "none", "parallel_tool_calls": True, "response_format": {"type": "text"}}
DEFAULTS |= {"add_generation_prompt": True, "continue_final_message": False, "include_reasoning": True, "priority": 0}
DEFAULTS |= {"structured_outputs": {}, "prompt_logprobs": None, "truncate_prompt_tokens": None, "documents": None}
DEFAULTS |= {"verbosity": "medium", "reasoning_effort": "medium", "function_call": "none", "modalities": ["text"]}
DEFAULTS |= {
    "length_penalty": 1,
    "logit_bias": {},
    "bad_words": [],
    "store": False,
    "typical_p": 1.0,
    "top_logprobs": 0,
}


@pytest.mark.parametrize(("path", "body"), [("completions", {"prompt": "a"}), ("chat/completions", {"messages": TALK})])
def test_fields_at_their_defaults_change_nothing(server, path, body):
    plain, full = (post(server, f"/v1/{path}", max_tokens=5, temperature=0, **body, **more) for more in ({}, DEFAULTS))
    assert plain["choices"] == full["choices"]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/chat/completions", {"tool_choice": "required"}, "no tools"),
        ("/v1/chat/completions", {"tools": TOOLS * 600}, "the limit is 1024"),
        ("/v1/chat/completions", {"response_format": {"type": "json_schema"}}, "response_format must be"),
        ("/v1/chat/completions", {"structured_outputs": {"json": {"$ref": "other.json"}}}, "cannot be enforced"),
        ("/v1/chat/completions", {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one"),
        ("/v1/chat/completions", {"structured_outputs": {"structural_tag": "{}"}}, "has no 'structural_tag'"),
        ("/v1/chat/completions", {"structured_outputs": {"grammar": "root ::= ("}}, "not valid GBNF"),
        ("/v1/chat/completions", {"continue_final_message": True, "add_generation_prompt": True}, "cannot go with"),
        ("/v1/chat/completions", {"truncate_prompt_tokens": 0}, "-1, or at least 1"),
        ("/v1/chat/completions", {"prompt_logprobs": 21}, "prompt_logprobs must be"),
        ("/tokenize", {"prompt": "a"}, "either a prompt or messages"),
        ("/detokenize", {"messages": None, "tokens": [300]}, "no token with the id 300"),
    ],
)
def test_mistakes_are_explained(server, path, body, words):
    assert words in post(server, path, 400, **{"messages": TALK, **body})["error"]["message"]
