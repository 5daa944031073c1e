"""`anychip serve`, through OpenAI's own client."""

import asyncio
import http.client
import json
import re
import select
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import openai
import pytest
import torch
import transformers as hf
from cases import language_models
from helpers.harness import CPU

import anychip
from anychip.cli import main
from anychip.core.records import replace
from anychip.integrations.server import Settings, create_app
from anychip.integrations.server.generation_requests import CompletionRequest
from anychip.integrations.server.http_errors import HttpError

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says the client of /v1/completions
TALK = [{"role": "user", "content": "Why is the sky blue?"}]
ENDLESS = {"prompt": "the", "max_tokens": 60000, "ignore_eos": True}


class Server:
    def __init__(self, process):
        self.process = process
        line = next(line for line in process.stderr if line.startswith("Serving on"))
        self.port = int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", line)[1])
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=line.split()[-1], api_key="secret", max_retries=0, http_client=direct)

    def send(self, path, body=None, key="secret"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, {"Authorization": f"Bearer {key}"})
        return connection

    def ask(self, *request):
        with closing(self.send(*request)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def stall(self, data):
        """A client that sends `data`, and then neither writes nor reads."""
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(60)
        client.connect(("127.0.0.1", self.port))
        client.sendall(data)
        return client

    def metric(self, name):
        found = re.search(rf"^anychip_{name} (.*)", self.ask("/metrics")[1], re.M)
        return found and float(found[1])

    def wait_for(self, **wanted):
        deadline = time.monotonic() + 60
        while (found := {name: self.metric(name) for name in wanted}) != wanted:
            assert time.monotonic() < deadline, found
            time.sleep(0.02)


def posted(body, path="/v1/completions", length=None):
    data = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret\r\nContent-Length: {length or len(data)}"
    return f"{head}\r\n\r\n{data}".encode()


def until_closed(client):
    with client, client.makefile("rb") as answer:
        return answer.read()


@contextmanager
def serving(path, *options, **process_options):
    command = [sys.executable, "-m", "anychip", "serve", path, "--port", "0", "--threads", "1", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **process_options) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(chat_model):
    limits = "--max-num-seqs", "3", "--max-num-queued-reqs", "1", "--max-body-bytes", "1M"
    origins = "--allowed-origins", "http://LocalHost:3000/", "https://chat.example:443"
    with serving(chat_model[1], "--api-key", "other", "secret", *limits, *origins) as made:
        yield made


@pytest.fixture(scope="module")
def llm(chat_model):
    return anychip.LLM(chat_model[1], max_model_len=4096, threads=1)


def test_completions(server, llm):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id]
    prompts, options = ["the sky", "once"], {"seed": 5, "temperature": 0.8}
    answer = server.client.completions.create(model="tiny", prompt=prompts, n=2, logprobs=2, **options)
    expected = [llm.generate(p, max_tokens=16, logprobs=2, **options | {"seed": s})[0] for p in prompts for s in (5, 6)]
    for index, (choice, ours) in enumerate(zip(answer.choices, expected, strict=True)):
        assert (choice.index, choice.text, choice.finish_reason) == (index, ours.text, ours.finish_reason)
        assert choice.logprobs.token_logprobs == pytest.approx([each.logprob for each in ours.logprobs], abs=1e-4)
        assert {len(top) for top in choice.logprobs.top_logprobs} <= {2, 3}
    assert answer.usage.prompt_tokens == expected[0].prompt_tokens + expected[2].prompt_tokens
    assert answer.usage.completion_tokens == sum(len(each.token_ids) for each in expected)
    echoed = server.client.completions.create(model="tiny", prompt="the", echo=True, stream=True, logit_bias={"70": 9})
    assert (
        "".join(chunk.choices[0].text for chunk in echoed)
        == "the" + llm.generate("the", max_tokens=16, logit_bias={70: 9})[0].text
    )


def test_chat_whole_and_streamed(server, llm):
    (expected,) = llm.chat(TALK, max_tokens=40)
    parts = [{"role": "user", "content": [{"type": "text", "text": TALK[0]["content"]}]}]
    whole = server.client.chat.completions.create(
        model="tiny", messages=parts, max_completion_tokens=40, logprobs=True, top_logprobs=2
    )
    (choice,) = whole.choices
    assert "refusal" in choice.message.model_fields_set & choice.logprobs.model_fields_set  # the schema requires it
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    spelled = b"".join(bytes(each.bytes) for each in choice.logprobs.content if each.token not in ("<s>", "</s>"))
    assert spelled.decode(errors="replace") == expected.text and len(choice.logprobs.content[0].top_logprobs) == 2
    *chunks, last = server.client.chat.completions.create(
        model="tiny", messages=TALK, max_tokens=40, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert (
        chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason == expected.finish_reason
    )
    assert not last.choices and last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == (expected.prompt_tokens - 1) // 16 * 16 > 0


MISTAKES = [
    ("/v1/completions", "{", 400, None),
    ("/v1/completions", "[" * 100000, 400, None),
    ("/v1/completions", b"\xff", 400, None),
    ("/v1/completions", {}, 400, None),
    ("/v1/completions", {"prompt": []}, 400, None),
    ("/v1/completions", {"prompt": [10**30]}, 400, None),
    ("/v1/completions", {"prompt": "a", "temperature": -1, "stream": True}, 400, None),
    ("/v1/completions", {"prompt": "a", "max_tokens": "7"}, 400, None),
    ("/v1/completions", {"prompt": [-1, 5], "echo": True}, 400, None),
    ("/v1/completions", {"prompt": "a", "skip_special_tokens": False}, 400, "unsupported_parameter"),
    ("/v1/completions", {"prompt": "a", "n": 5}, 400, None),
    ("/v1/completions", {"prompt": "a", "logit_bias": {"x": 1}}, 400, None),
    ("/v1/completions", {"prompt": "a", "logit_bias": {"5": "a"}}, 400, None),
    ("/v1/completions", {"prompt": "a", "n": 3, "stop_token_ids": [5] * 90000}, 400, None),
    ("/v1/completions", {"prompt": "a", "typical_p": 0.1}, 400, "unsupported_parameter"),
    ("/v1/completions", {"prompt": "a", "max_tokens": 70000}, 400, "context_length_exceeded"),
    ("/v1/completions", {"prompt": "x" * 70000}, 400, "context_length_exceeded"),
    ("/v1/completions", {"prompt": "x" * 1000000}, 400, "context_length_exceeded"),
    ("/v1/completions", {"prompt": "x" * 1100000}, 413, "request_too_large"),
    ("/v1/completions", [b" " * 600000] * 2, 413, "request_too_large"),  # with no length given
    ("/v1/completions", {"prompt": "a", "model": "other"}, 404, "model_not_found"),
    ("/v1/chat/completions", {"messages": []}, 400, None),
    ("/v1/chat/completions", {"messages": [{}] * 70000}, 400, "context_length_exceeded"),
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, None),
    ("/v1/chat/completions", {"messages": TALK, "tools": [{"type": "function"}]}, 400, None),
    ("/v1/embeddings", {"input": "a"}, 400, None),
    ("/v1/completions", None, 405, None),
    ("/v1/nothing", None, 404, None),
]


def test_mistakes_get_their_status_and_disturb_no_one(server, llm):
    stream = server.client.completions.create(
        model="tiny", prompt="the", max_tokens=3000, stream=True, extra_body={"ignore_eos": True}
    )
    for path, body, status, code in MISTAKES:
        found, text = server.ask(path, body)
        error = json.loads(text)["error"]
        assert (found, error["code"], {*error}) == (status, code, {"message", "type", "param", "code"}), error
    assert (
        "".join(chunk.choices[0].text for chunk in stream)
        == llm.generate("the", max_tokens=3000, ignore_eos=True)[0].text
    )


def test_the_key_guards_the_api_alone(server):
    statuses = [server.ask(path, None, "wrong")[0] for path in ("/v1/models", "/v1/models/tiny", "/health", "/metrics")]
    assert statuses == [401, 401, 200, 200]
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="secre").completions.create(model="tiny", prompt="a")


def test_only_pages_of_the_named_origins_may_read_answers(server, llm):
    def allowed(method, origin, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
            connection.request(method, "/v1/completions", '{"prompt": "a"}', {"Origin": origin, **headers})
            response = connection.getresponse()
            return response.status, response.getheader("Access-Control-Allow-Origin")

    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    for origin in ("http://localhost:3000", "https://chat.example"):
        assert allowed("OPTIONS", origin, **asking) == allowed("POST", origin, Authorization="Bearer secret")
        assert allowed("OPTIONS", origin, **asking) == (200, origin) and allowed("POST", origin) == (401, origin)
    assert allowed("OPTIONS", "http://localhost:3001", **asking) == (400, None)
    assert allowed("POST", "http://localhost:3001", Authorization="Bearer secret") == (200, None)
    assert not create_app(llm, Settings(["tiny"])).user_middleware


def test_keys_and_salts_share_no_prefix(server):
    def cached(key, **salt):
        _, text = server.ask("/v1/completions", {"prompt": list(range(50, 90)), "max_tokens": 1, **salt}, key)
        return json.loads(text)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("secret"), cached("other"), cached("other"), cached("secret")] == [0, 0, 32, 32]
    assert [cached(key, cache_salt="a") for key in ("secret", "other", "secret")] == [0, 0, 32]


def test_a_long_answer_is_sent_in_parts(server, llm):
    options = {"max_tokens": 300, "min_tokens": 300, "temperature": 1}
    body = {"messages": TALK, "n": 2, "seed": 1, "logprobs": True, "top_logprobs": 20, **options}
    with closing(server.send("/v1/chat/completions", body)) as connection:
        response = connection.getresponse()
        assert response.chunked
        answer = json.load(response)
    for seed, choice in enumerate(answer["choices"], 1):
        (expected,), entries = llm.chat(TALK, seed=seed, logprobs=20, **options), choice["logprobs"]["content"]
        assert choice["message"]["content"] == expected.text and {len(each["top_logprobs"]) for each in entries} == {20}
        assert [each["logprob"] for each in entries] == pytest.approx([x.logprob for x in expected.logprobs], abs=1e-4)
    assert answer["usage"]["completion_tokens"] == 600


def test_bodies_that_are_still_arriving_share_a_limit(server):
    large = {"prompt": "a", "user": "x" * 1040000}
    with ExitStack() as stack:
        clients = [stack.enter_context(server.stall(posted(large)[:-1])) for _ in range(17)]
        refused, _, _ = select.select(clients, [], [], 20)
        assert refused[0].recv(12) == b"HTTP/1.1 429"
        assert server.ask("/v1/completions", {"prompt": "a"})[0] == 200
        for client in set(clients) - set(refused):
            client.shutdown(socket.SHUT_WR)
            until_closed(client)
    assert server.ask("/v1/completions", large)[0] == 200


def test_countless_lists_are_refused_unparsed_but_brackets_in_a_text_are_not():
    text = '\\"[{' * 100000 + "\\"
    assert CompletionRequest.parse(bytearray(json.dumps({"user": "\\", "prompt": text}).encode())).prompt == text
    with pytest.raises(HttpError, match="lists and objects"):
        CompletionRequest.parse(bytearray(json.dumps({"user": '"\\', "prompt": [[]] * 200000, "model": ""}).encode()))


async def call(app, body, gone=None):
    """The status and the text of a request to an app in this process. Its client leaves once `gone` is set."""
    unread, sent = [{"type": "http.request", "body": json.dumps(body).encode()}], []

    async def receive():
        if unread:
            return unread.pop()
        await (gone or asyncio.Event()).wait()
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    await app(
        {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "query_string": b""}, receive, send
    )
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:]).decode()


def test_slow_work_is_off_the_event_loop_and_a_long_prompt_is_not_tokenized(llm, monkeypatch):
    calls = []

    def note(name, function):
        return lambda given, *more: calls.append((name, threading.current_thread())) or function(given, *more)

    for name in ("encode", "decode", "spelling"):
        monkeypatch.setattr(llm.vocabulary, name, note(name, getattr(llm.vocabulary, name)))
    app = create_app(llm, Settings(["tiny"]))
    status, text = asyncio.run(call(app, {"prompt": "x" * 16000}))
    assert status == 400 and "context_length_exceeded" in text and not calls
    for body in ({"prompt": "a", "logprobs": 3}, {"prompt": [70], "echo": True}):
        assert asyncio.run(call(app, body))[0] == 200
    assert len(dict(calls)) == 3 and threading.current_thread() not in {thread for _, thread in calls}


def test_large_bodies_take_turns_even_if_their_clients_leave(llm, monkeypatch):
    entered, released, encode = [], threading.Event(), llm.vocabulary.encode

    def held(text, special):
        if text == "large":
            entered.append(text)
            released.wait(60)
        return encode(text, special)

    async def scenario():
        app, large, gone = (
            create_app(llm, Settings(["tiny"])),
            {"prompt": "large", "user": "x" * 50000},
            asyncio.Event(),
        )
        calls = [asyncio.ensure_future(call(app, large, leaves)) for leaves in (gone, gone, None, None)]
        while len(entered) < 2:
            await asyncio.sleep(0.01)
        gone.set()
        small, count = await call(app, {"prompt": "small"}), len(entered)
        released.set()
        return small[0], count, [status for status, _ in await asyncio.gather(*calls)]

    monkeypatch.setattr(llm.vocabulary, "encode", held)
    assert asyncio.run(scenario()) == (200, 2, [499, 499, 200, 200])


def test_a_failure_tells_its_cause_to_the_log_alone(llm, monkeypatch):
    def fail(jobs):
        raise anychip.WeightsError("Cannot read /srv/private/model.safetensors.")

    monkeypatch.setattr(llm, "submit", fail)
    status, text = asyncio.run(call(create_app(llm, Settings(["tiny"])), {"prompt": "a"}))
    assert status == 500 and "private" not in text


@pytest.fixture
def started(chat_model, tmp_path, monkeypatch):
    """Runs the command on the file with another manifest, and gives its status and the settings that it serves."""

    def start(*options, **changes):
        artifact, served = anychip.Artifact.open(chat_model[1]), []
        replace(artifact, manifest=replace(artifact.manifest, **changes)).save(path := tmp_path / "lm.anychip")
        monkeypatch.setattr("anychip.integrations.server.create_app", lambda model, settings: settings)
        monkeypatch.setattr("anychip.integrations.server.serve", lambda settings, *_, **__: served.append(settings))
        return main(["serve", str(path), "--port", "0", "--max-model-len", "64", *options]), served

    return start


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("/home/me/models/tiny/", "tiny"),
        ("../private/tiny", "tiny"),
        ("C:\\me\\tiny", "tiny"),
        (".", "lm"),
        ("org/tiny", "org/tiny"),
    ],
)
def test_the_name_that_clients_see_is_no_path(started, name, shown):
    _, (settings,) = started(name=name)
    assert settings.names[0] == shown and name in settings.names


@pytest.mark.parametrize("source", ["{% for m in messages %}", " ", "{{ messages[0].content | nothing }}", "Hello"])
def test_a_broken_template_stops_the_start(started, chat_model, tmp_path, capsys, source):
    (path := tmp_path / "chat.jinja").write_text(source)
    own = replace(anychip.Artifact.open(chat_model[1]).manifest.generation, chat_template=source)
    assert started("--chat-template", str(path)) == started(generation=own) == (2, [])
    assert capsys.readouterr().err.count("The chat template is") == 2


def test_a_response_template_is_checked_at_the_start(started, tmp_path, capsys):
    path, statuses = tmp_path / "response.json", []
    for text in ('{"start_anchor": ":", "fields": {"content": {}}}', '{"fields": {"content": {}}}', "{"):
        path.write_text(text)
        statuses.append(started("--response-template", str(path))[0])
    assert statuses == [0, 2, 2] and re.search("no start_anchor.*is not JSON", capsys.readouterr().err, re.S)


def test_a_full_queue_refuses_and_clients_that_leave_free_their_pages(server):
    gone = 'requests_total{path="/v1/completions",status="499"}'
    before = server.metric(gone) or 0
    with ExitStack() as clients:
        for stream in (False, True, False, True):
            clients.enter_context(closing(server.send("/v1/completions", ENDLESS | {"stream": stream})))
        server.wait_for(num_requests_running=3, num_requests_waiting=1)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            server.client.completions.create(model="tiny", prompt="a")
    server.wait_for(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)
    assert server.metric(gone) == before + 4
    assert server.client.completions.create(model="tiny", prompt="a").choices


def test_a_port_that_is_taken_is_explained(server, chat_model, capsys):
    assert main(["serve", str(chat_model[1]), "--port", str(server.port)]) == 2
    assert "Choose another --host or --port" in capsys.readouterr().err


def test_embeddings_are_pooled_as_the_folder_says(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, tokenizer = hf.BertModel(hf.BertConfig(vocab_size=300, **sizes)).eval(), language_models.tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "modules.json").write_text('[{"path": "pool", "type": "sentence_transformers.models.Pooling"}]')
    (tmp_path / "pool").mkdir()
    (tmp_path / "pool/config.json").write_text('{"pooling_mode_cls_token": false, "pooling_mode_max_tokens": true}')
    anychip.compile(tmp_path, targets=CPU).save(path := tmp_path / "encoder.anychip")
    texts = ["the sky", "once upon a time " * 9, "空"]
    states = [model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0].detach() for text in texts]
    expected = torch.nn.functional.normalize(torch.stack([each.amax(0) for each in states]))
    with serving(path) as server:
        for options in ({}, {"encoding_format": "float"}):  # the client asks for base64 by itself
            answer = server.client.embeddings.create(model="encoder", input=texts, **options)
            assert np.allclose([each.embedding for each in answer.data], expected, atol=1e-5)
        assert answer.usage.total_tokens == sum(map(len, states))
        bodies = [{"input": "x" * 513}, {"input": ""}, {"input": [300]}, {"input": "a", "dimensions": 33}]
        assert [server.ask("/v1/embeddings", body)[0] for body in bodies] == [400] * 4
        assert server.ask("/v1/completions", {"prompt": "a"})[0] == 400
        assert json.loads(server.ask("/tokenize", {"prompt": texts[1]})[1])["tokens"] == tokenizer.encode(texts[1])


def test_a_model_for_text_refuses_images(server, llm):
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    status, words = server.ask("/v1/chat/completions", {"messages": [{"role": "user", "content": [part]}]})
    assert status == 400 and "takes no images: it reads only text" in words
    with pytest.raises(anychip.InputError, match="takes no images"):
        llm.generate({"prompt": "the", "multi_modal_data": {"image": "photo.png"}})
