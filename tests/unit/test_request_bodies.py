"""The fields that front ends send when their user has set nothing."""

import json

import pytest

from anychip.integrations.server.generation_requests import ChatCompletionRequest, CompletionRequest
from anychip.integrations.server.http_errors import HttpError
from anychip.integrations.server.transcriptions import TranscriptionRequest


def options(kind=ChatCompletionRequest, **fields):
    given = {"prompt": "a"} if kind is CompletionRequest else {"messages": []}
    body = kind.parse(bytearray(json.dumps(given | fields).encode()))
    body.check_extras()
    return body.options()


@pytest.mark.parametrize("kind", [ChatCompletionRequest, CompletionRequest])
def test_minus_one_sets_no_seed_and_no_limit(kind):
    assert options(kind, seed=-1, max_tokens=-1) == options(kind, max_tokens=None)
    assert options(kind, seed=-2)["seed"] == -2
    assert TranscriptionRequest.of_form({"seed": "-1"}).seed is None


def test_llama_cpp_s_samplers_may_be_off():
    off = {"mirostat": 0, "mirostat_tau": 5.0, "mirostat_eta": 0.1, "dry_multiplier": 0, "dry_base": 1.75}
    assert options(**off, xtc_probability=0, xtc_threshold=0.1, repeat_last_n=64, n_predict=-1) == options()
    with pytest.raises(HttpError):
        options(**off | {"mirostat": 2})
