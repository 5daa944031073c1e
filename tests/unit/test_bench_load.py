"""`anychip bench` under load: its requests, its figures on a simulated clock, and its client against a mock server."""

import asyncio
import itertools
import json
import math
import selectors
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

import anychip
from anychip.cli import main
from anychip.generation import Completion
from anychip.profiling.load import offline
from anychip.profiling.load.driver import Result, drive
from anychip.profiling.load.event_stream import EventStream
from anychip.profiling.load.metrics import summary
from anychip.profiling.load.workload import Request, Workload

KEY = "sk-hidden"
SMALL = "--num-prompts", "4", "--input-len", "5", "--output-len", "3"
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\n"
PIECE, DONE = b'data: {"choices": [{"text": ""}], "usage": null}\n\n', b"data: [DONE]\n\n"
USAGE = b'data: {"choices": [], "usage": {"prompt_tokens": 6, "completion_tokens": 3}}\r\n\r\n'


def chunked(*chunks):
    frames = (b"%x;note\r\n%b\r\n" % (len(chunk), chunk) for chunk in (*chunks, b""))
    return HEAD + b"Transfer-Encoding: chunked\r\n\r\n" + b"".join(frames)


def test_lengths_spread_both_ways_and_prompts_share_only_the_prefix():
    workload = Workload(400, input_len=30, output_len=10, range_ratio=0.1, prefix_len=7)
    requests, again = workload.requests(), workload.requests()
    assert {len(x.prompt) for x in requests} == set(range(34, 41)) and {x.max_tokens for x in requests} == {9, 10, 11}
    assert workload.longest == (40, 11)
    assert [len({x.prompt[:count].tobytes() for x in requests}) for count in (7, 9)] == [1, 400]
    assert [x.prompt.tolist() for x in requests] == [x.prompt.tolist() for x in again]
    assert len({x.cache_salt for x in (*requests, *again, *workload.warmups(3))}) == 3


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_arrivals_have_the_rate_and_the_burstiness(burstiness):
    gaps = np.diff([0, *(x.arrival for x in Workload(4000, 1, request_rate=50, burstiness=burstiness).requests())])
    assert gaps.mean() == pytest.approx(1 / 50)
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness**-0.5, rel=0.05, abs=1e-6)


class SimulatedLoop(asyncio.SelectorEventLoop):
    """Its time jumps ahead where another loop would wait."""

    def __init__(self):
        self.now, selector = 100.0, selectors.SelectSelector()
        selector.select = lambda timeout: setattr(self, "now", self.now + timeout) or []
        super().__init__(selector)

    def time(self):
        return self.now


def simulated(arrivals, max_concurrency):
    """Each answer has three tokens, in two pieces that come 1 s and 3 s after it is sent."""

    async def send(request, result, clock):
        for seconds in (1, 2):
            await asyncio.sleep(seconds)
            result.times.append(clock())
        result.input_tokens, result.output_tokens = 5, 3

    requests = [Request(number, np.ones(5), 3, at, "") for number, at in enumerate(arrivals)]
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        return runner.run(drive(requests, send, max_concurrency, runner.get_loop().time))


@pytest.mark.parametrize(
    ("arrivals", "max_concurrency", "first_tokens", "duration"),
    [([1, 2, 9], None, [1, 1, 1], 12), ([1, 2, 3], 1, [1, 3, 5], 10), ([None] * 3, 2, [1, 1, 1], 6)],
)
def test_times_count_from_the_arrival(arrivals, max_concurrency, first_tokens, duration):
    results, seconds = simulated(arrivals, max_concurrency)
    assert ([x.times[0] - x.arrival for x in results], seconds) == (first_tokens, duration)


def test_the_figures():
    results, duration = simulated([1, 2, 3], 1)
    report = summary([Result(0, [50, 90], 7, 0, 7, "broken"), *results], duration)
    expected = {"completed": 3, "failed": 1, "request_throughput": 0.3, "output_throughput": 0.9}
    expected |= {"total_token_throughput": 2.4, "median_ttft_ms": 3000, "p99_ttft_ms": 4960, "p99_itl_ms": 2000}
    expected |= {"median_tpot_ms": 1000, "mean_itl_ms": 1000, "mean_e2el_ms": 5000}
    assert {name: report[name] for name in expected} == pytest.approx(expected)
    assert report["errors"] == [{"error": "broken", "requests": [0]}]
    assert summary([Result(0, [1], 1, 0, 1)], 1)["median_tpot_ms"] is None


def test_offline_requests_take_turns_among_adapters_and_may_fail():
    def submit(jobs):
        ((_, options, listen),) = jobs
        if options["lora"] == "refused":
            raise anychip.InputError("no")
        listen(Completion("", [1, 2], None, None))
        listen(anychip.DeviceError("lost") if options["lora"] == "lost" else Completion("", [3], "length", None, 5, 4))
        return lambda: None

    llm = SimpleNamespace(lora_modules=("good", "refused", "lost"), submit=submit)
    results, _ = asyncio.run(drive(Workload(4, 5).requests(), lambda *each: offline.send(llm, {}, *each)))
    assert [x.error for x in results] == [None, "no", "lost", None]
    assert (len(results[0].times), results[0].output_tokens, results[0].cached_tokens) == (2, 3, 4)


@pytest.mark.parametrize("size", [1, 7, 9999])
@pytest.mark.parametrize(
    "response",
    [chunked(b"data: a\n\n: idle\nda", b"ta:b\r\n\r\n", DONE), HEAD + b"\r\ndata: a\ndata:b\n" + DONE],
    ids=["chunked", "plain"],
)
def test_a_stream_may_be_cut_anywhere(response, size):
    async def events():
        stream = EventStream(lambda data, _: seen.append(data), itertools.count().__next__)
        for start in range(0, len(response), size):
            stream.data_received(response[start : start + size])
        stream.ended.result()

    seen = []
    asyncio.run(events())
    assert seen == [b"a", b"b"]


@pytest.fixture
def server():
    """It gives its `responses` in turn, and keeps what it was asked. For `None`, it waits until the client leaves."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            made.asked.append((self.path, self.headers["Authorization"], body))
            response = next(made.responses)
            self.wfile.write(self.rfile.read() if response is None else response)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.asked, made.url = [], f"http://127.0.0.1:{made.server_port}"
        made.responses = itertools.repeat(chunked(PIECE, PIECE, USAGE, DONE))
        threading.Thread(target=made.serve_forever, args=[0.005]).start()
        yield made
        made.shutdown()


def test_tokens_are_the_servers_and_the_warm_up_is_left_out(server, capsys, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)  # which would show in the path
    options = "--model", "a", "b", "--api-key", KEY, "--temperature", "0.5", "--top-p", "0.9", "--num-warmups", "2"
    assert main(["bench", "--base-url", f"{server.url}/v1/", *SMALL, *options, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [report[name] for name in ("completed", "total_input_tokens", "total_output_tokens")] == [4, 24, 12]
    assert {each[:2] for each in server.asked} == {("/v1/completions", f"Bearer {KEY}")}
    bodies = [each[2] for each in server.asked[2:]]
    assert sorted(body["model"] for body in bodies) == ["a", "a", "b", "b"]
    assert {(len(x["prompt"]), x["max_tokens"], x["ignore_eos"], x["top_p"]) for x in bodies} == {(5, 3, True, 0.9)}
    assert server.asked[0][2]["cache_salt"] != bodies[0]["cache_salt"]


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (b'HTTP/1.1 401 No\r\n\r\n{"error": {"message": "\\u001b[2J sk-hidden"}}', r"HTTP 401: \x1b[2J ***"),
        (b"HTTP/1.1 307 Go\r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n", "HTTP 307"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}", "HTTP 200, but not a stream of events: {}"),
        (b"SSH-2.0\r\n\r\n", "the response is not HTTP"),
        (HEAD + b"Transfer-Encoding: chunked\r\n\r\n-5\r\n", "broken HTTP"),
        (chunked(PIECE, USAGE), "the response ended early"),
        (chunked(PIECE, b'data: {"error": {"message": "lost"}}\n', DONE), "the stream failed: lost"),
        (chunked(b"data: [\xff\n"), "an event is not a completion"),
        (chunked(PIECE, DONE), "the stream has no usage"),
        (chunked(USAGE, DONE), "the stream has no tokens"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_failure_is_counted_and_named(server, capsys, response, words):
    server.responses = itertools.cycle([next(server.responses), response])
    options = "--api-key", KEY, "--max-concurrency", "1", "--num-warmups", "0", "--verbose"
    assert main(["bench", "--base-url", server.url, *SMALL, *options]) == 2
    out, err = capsys.readouterr()
    assert f"2 failed (1, 3): {words}" in out and "6 output tokens" in out and "2 of 4 requests failed" in err
    assert KEY not in out + err and len(server.asked) == 4


def test_a_server_that_is_silent_or_absent_ends_the_command(server, capsys):
    server.responses = itertools.repeat(None)
    assert main(["bench", "--base-url", server.url, "--num-prompts", "1", "--timeout", "0.02"]) == 2
    assert "The warm-up failed: no answer within 0.02 s" in capsys.readouterr().err
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main(["bench", "--base-url", f"http://127.0.0.1:{closed.getsockname()[1]}"]) == 2
    assert "Cannot connect to 127.0.0.1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "either a FILE or --base-url"),
        ("m --base-url http://HOST", "either a FILE or --base-url"),
        ("m --request-rate 2", "--request-rate needs --num-prompts"),
        ("--max-model-len 9 m", "--max-model-len needs --num-prompts"),
        ("m --num-prompts 2 --profile", "--profile does not apply"),
        ("m --num-prompts 2 --api-key sk-hidden", "--api-key needs --base-url"),
        ("m --num-prompts 2 --burstiness 2", "needs a finite --request-rate"),
        ("m --num-prompts 2 --top-p 0.5", "needs a --temperature"),
        ("m --num-prompts 1m --input-len 1m", "at most"),
        ("--base-url http://HOST --threads 2", "--threads does not apply"),
        ("--base-url http://HOST --seconds 1", "--seconds does not apply"),
        ("--base-url http://HOST --api-key sk-hidden\n", "must be ASCII"),
        *(
            (f"--base-url {url}", "must be like")
            for url in ("HOST", "ftp://HOST", "http://a:sk-hidden@HOST", "http://HOST?a")
        ),
    ],
)
def test_options_that_do_not_apply_are_refused(server, capsys, line, words):
    assert main(["bench", *filter(None, line.replace("HOST", f"127.0.0.1:{server.server_port}").split(" "))]) == 2
    assert words in (err := capsys.readouterr().err) and KEY not in err


@pytest.mark.parametrize("option", ["--num-prompts=0", "--request-rate=nan", "--random-range-ratio=1", "--seed=-1"])
def test_a_number_out_of_range_is_refused(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "m", option])
    assert "must be" in capsys.readouterr().err
