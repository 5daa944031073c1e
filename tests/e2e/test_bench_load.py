"""`anychip bench` under load, on a real model and a real server."""

import json
import signal
import subprocess
import sys

import pytest
from e2e.test_serving import serving

from anychip.cli import main

LOAD = "--num-prompts 6 --input-len 40 --output-len 5 --random-range-ratio 0.5 --max-concurrency 1 --vocab-size 300"


def counts(capsys, *options):
    assert main(["bench", *map(str, options), *LOAD.split(), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["completed"] == 6 and report["median_ttft_ms"] > 0
    return [report[f"total_{kind}_tokens"] for kind in ("input", "output", "cached")]


def test_a_file_and_its_server_get_the_same_tokens_and_only_the_prefix_is_cached(chat_model, capsys):
    prefix = "--random-prefix-len", 32
    offline = counts(capsys, "--threads", 1, chat_model[1], *prefix)
    assert offline[2] == 5 * 32
    with serving(chat_model[1], "--api-key", "secret") as server:
        options = "--base-url", f"http://127.0.0.1:{server.port}", "--api-key", "secret", *prefix
        assert [counts(capsys, *options) for _ in range(2)] == [offline] * 2


@pytest.mark.parametrize(
    ("options", "words"), [("--max-model-len 1100", "may have 1152 tokens"), ("--vocab-size 301", "which is 300")]
)
def test_a_load_that_does_not_fit_the_model_is_refused(chat_model, capsys, options, words):
    assert main(["bench", str(chat_model[1]), "--num-prompts", "1", *options.split()]) == 2
    assert words in capsys.readouterr().err


def test_ctrl_c_ends_a_run(chat_model):
    options = "--num-prompts 8 --input-len 4 --output-len 60000 --threads 1"
    command = [sys.executable, "-m", "anychip", "bench", chat_model[1], *options.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if line.startswith("Sending"))
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stderr.read()) == (130, "")
        finally:
            process.kill()
