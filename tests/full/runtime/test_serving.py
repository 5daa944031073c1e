"""Servers that wait for slow clients, run out of descriptors, or are shut down."""

import resource
import signal
import time
from contextlib import ExitStack, closing

import pytest
from e2e.test_serving import ENDLESS, TALK, posted, serving, until_closed

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says the client of /v1/completions


@pytest.fixture(scope="module")
def impatient(chat_model):
    with serving(chat_model[1], "--client-timeout", "2", "--max-num-seqs", "3", "--max-num-queued-reqs", "1") as made:
        yield made


def test_requests_that_never_arrive_are_dropped(impatient):
    whole = posted({"prompt": "a", "max_tokens": 1})
    silent, headers, body, second = map(impatient.stall, (b"", whole[:30], whole[:-1], whole + whole[:30]))
    with impatient.stall(posted({}, length=1 << 30)) as refused, pytest.raises(ConnectionError):
        for _ in range(1200):
            refused.send(b" ")
            time.sleep(0.05)
    assert until_closed(silent) == until_closed(headers) == b""
    assert until_closed(body).startswith(b"HTTP/1.1 408")
    assert until_closed(second).count(b"HTTP/1.1 200") == 1


def test_answers_that_nobody_reads_give_up_their_places(impatient):
    body = {"messages": TALK, "n": 2, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    bodies = body | {"stream": True}, body | {"max_tokens": 2500}
    with ExitStack() as clients:
        for each in bodies:
            clients.enter_context(impatient.stall(posted(each, "/v1/chat/completions")))
        impatient.wait_for(**{'requests_total{path="/v1/chat/completions",status="499"}': 2}, num_requests_running=0)
        assert impatient.ask("/v1/completions", {"prompt": "a", "n": 4})[0] == 200


def test_idle_connections_make_way_for_requests(chat_model):
    few_files = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (50, 100))}
    with serving(chat_model[1], "--client-timeout", "600", **few_files) as server, ExitStack() as clients:
        clients.enter_context(closing(server.send("/v1/completions", ENDLESS)))
        server.wait_for(num_requests_running=1)
        idle = []
        for _ in range(120):
            idle.append(clients.enter_context(server.stall(b"")))
            assert server.ask("/health")[0] == 200
        assert until_closed(idle[0]) == b"" and server.metric("num_requests_running") == 1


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
