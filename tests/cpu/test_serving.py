"""`anychip serve`, through OpenAI's own client."""

import http.client
import json
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager

import language_models
import numpy as np
import openai
import pytest
import torch
import transformers as hf
from harness import CPU

import anychip
from anychip.cli import main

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

    def metric(self, name):
        return float(re.search(rf"^anychip_{name} (.*)", self.ask("/metrics")[1], re.M)[1])

    def wait_for(self, **wanted):
        deadline = time.monotonic() + 60
        while (found := {name: self.metric(name) for name in wanted}) != wanted:
            assert time.monotonic() < deadline, found


@contextmanager
def serving(path, *options):
    command = [sys.executable, "-m", "anychip", "serve", path, "--port", "0", "--threads", "1", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(chat_model):
    limits = "--max-num-seqs", "3", "--max-num-queued-reqs", "1", "--max-body-bytes", "1M"
    with serving(chat_model[1], "--api-key", "other", "secret", *limits) as made:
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
    ("/v1/completions", {"prompt": "a", "min_p": 0.1}, 400, "unsupported_parameter"),
    ("/v1/completions", {"prompt": "a", "max_tokens": 70000}, 400, "context_length_exceeded"),
    ("/v1/completions", {"prompt": "x" * 70000}, 400, "context_length_exceeded"),
    ("/v1/completions", {"prompt": "x" * 1000000}, 400, "context_length_exceeded"),
    ("/v1/completions", {"prompt": "x" * 1100000}, 413, "request_too_large"),
    ("/v1/completions", [b" " * 600000] * 2, 413, "request_too_large"),  # with no length given
    ("/v1/completions", {"prompt": "a", "model": "other"}, 404, "model_not_found"),
    ("/v1/chat/completions", {"messages": []}, 400, None),
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, None),
    ("/v1/chat/completions", {"messages": TALK, "tools": [{"type": "function"}]}, 400, "unsupported_parameter"),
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


def test_a_full_queue_refuses_and_clients_that_leave_free_their_pages(server):
    with ExitStack() as clients:
        for stream in (False, True, False, True):
            clients.enter_context(closing(server.send("/v1/completions", ENDLESS | {"stream": stream})))
        server.wait_for(num_requests_running=3, num_requests_waiting=1)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            server.client.completions.create(model="tiny", prompt="a")
    server.wait_for(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)
    assert server.metric('requests_total{path="/v1/completions",status="499"}') == 4
    assert server.client.completions.create(model="tiny", prompt="a").choices


def test_sigterm_drains(chat_model):
    with serving(chat_model[1]) as server:
        options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        stream = server.client.completions.create(model="tiny", prompt="the", max_tokens=5000, **options)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 5000
        assert server.process.wait(60) == 0 and "Traceback" not in server.process.stderr.read()


def test_requests_that_outlast_the_draining_are_told(chat_model):
    with serving(chat_model[1], "--shutdown-timeout", "1") as server:
        clients = [server.send("/v1/completions", ENDLESS | {"stream": stream}) for stream in (False, True)]
        server.wait_for(num_requests_running=2)
        server.process.send_signal(signal.SIGTERM)
        streamed, whole = clients[1].getresponse().read(), clients[0].getresponse()
        assert whole.status == 503 and streamed.endswith(b"data: " + whole.read() + b"\n\n")
        assert server.process.wait(60) == 0 and "Traceback" not in server.process.stderr.read()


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
        bodies = [{"input": "x" * 513}, {"input": ""}, {"input": [300]}, {"input": "a", "dimensions": 4}]
        assert [server.ask("/v1/embeddings", body)[0] for body in bodies] == [400] * 4
        assert server.ask("/v1/completions", {"prompt": "a"})[0] == 400
