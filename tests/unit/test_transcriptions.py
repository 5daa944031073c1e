"""/v1/audio/transcriptions, through OpenAI's client. The model is a CTC one, with PyTorch in place of compiled code."""

import asyncio
import json
from contextlib import ExitStack

import numpy as np
import openai
import pytest
from cases import media_models as media
from helpers.recordings import encoded
from starlette.requests import Request
from starlette.testclient import TestClient

from anychip.integrations.server import Settings, TranscriptionHandler, create_app
from anychip.integrations.server.http_errors import HttpError
from anychip.integrations.server.uploads import UploadReader

PATH, SOUND = "/v1/audio/transcriptions", encoded(media.sound(9.5), 16000, "flac")


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    return media.eager(media.wav2vec2(tmp_path_factory.mktemp("ctc"))[0])


@pytest.fixture(scope="module")
def http(pipeline):
    settings = Settings(["m"], ["key"], max_upload_bytes=1 << 21, max_audio_seconds=60)
    app = create_app(TranscriptionHandler(pipeline.model), settings)
    with TestClient(app, headers={"Authorization": "Bearer key"}) as client:
        yield client


@pytest.fixture(scope="module")
def create(http):
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="key", http_client=http, max_retries=0)
    return lambda file=SOUND, **more: client.audio.transcriptions.create(model="m", file=("a", file), **more)


def test_each_format_has_the_pipelines_answer(pipeline, create):
    expected = pipeline(audio=SOUND, return_timestamps="word")
    text, words = expected["text"], [(each["text"], *each["timestamp"]) for each in expected["chunks"]]
    plain = create(language="en", temperature=0)
    assert (plain.text, plain.usage.seconds, create(response_format="text")) == (text, 10, f"{text}\n")
    verbose = create(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    assert verbose.duration == 9.5 and [(each.word, each.start, each.end) for each in verbose.words] == words
    assert " ".join(each.text for each in verbose.segments).split() == text.split() and len(verbose.segments) > 1
    cues = create(response_format="srt").split("\n\n")[:-1]
    assert [cue.split("\n")[2] for cue in cues] == [each.text for each in verbose.segments]
    assert create(response_format="vtt").startswith("WEBVTT\n\n00:00:0")


def test_a_stream_has_openais_events_and_vllms(create):
    *deltas, done = create(stream=True)
    assert "".join(each.delta for each in deltas) == done.text == create().text and done.type == "transcript.text.done"
    assert "".join(each.choices[0]["delta"]["content"] for each in deltas) == done.text


def test_a_file_that_is_spooled_to_disk_is_read(pipeline, create):
    wide = encoded(media.sound(9.5), 16000, codec="pcm_f64le")
    assert len(wide) > 1 << 20 and create(wide).text == pipeline(audio=wide)["text"]


def test_fields_at_their_defaults_are_taken(http):
    fields = {"prompt": "", "top_p": "1.0", "n": "1", "use_beam_search": "false", "include_stop_str_in_output": "False"}
    assert http.post(PATH, data=fields | {"to_language": "", "seed": "3"}, files={"file": SOUND}).status_code == 200


@pytest.mark.parametrize(
    ("fields", "file", "status", "words"),
    [
        ({}, b"not sound" * 9, 400, "Cannot read the data as audio"),
        ({}, bytes(1 << 21), 413, "more than 2097152 bytes"),
        ({}, encoded(np.zeros(8000 * 61), 8000, "flac"), 413, "longer than 60 seconds"),
        ({"model": "other"}, SOUND, 404, "no model 'other'"),
        ({"response_format": "diarized_json"}, SOUND, 400, "response_format"),
        ({"temperature": "nan"}, SOUND, 400, "temperature"),
        ({"prompt": "Hello"}, SOUND, 400, "CTC model, so it has no prompt"),
        ({"include[]": "logprobs"}, SOUND, 400, "not supported"),
        ({"timestamp_granularities[]": "word"}, SOUND, 400, "needs verbose_json"),
        ({"stream": "true", "response_format": "srt"}, SOUND, 400, "json or text"),
        ({"prompt": "a" * 70_000}, SOUND, 400, "form cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_before_the_model_runs(pipeline, http, fields, file, status, words):
    calls, answer = len(pipeline.model.calls), http.post(PATH, data=fields, files={"file": file})
    assert (answer.status_code, len(pipeline.model.calls)) == (status, calls)
    assert words in answer.json()["error"]["message"]


def test_the_body_must_be_a_form_with_a_file_and_a_key(http):
    assert "multipart/form-data" in http.post(PATH, json={"file": "/etc/hostname"}).text
    assert "has no file" in http.post(PATH, data={"file": "/etc/hostname"}, files={"other": SOUND}).text
    broken = http.post(PATH, content=b"--x\r\nno header", headers={"Content-Type": "multipart/form-data; boundary=y"})
    assert (
        broken.status_code == 400
        and "no translation" in http.post("/v1/audio/translations", files={"file": SOUND}).text
    )
    assert http.post(PATH, files={"file": SOUND}, headers={"Authorization": "Bearer other"}).status_code == 401
    assert "does not serve" in http.post("/v1/completions", json={"prompt": "a"}).text


@pytest.mark.parametrize(("stalls", "status"), [(False, 413), (True, 408)])
def test_an_upload_without_a_length_is_limited_too(stalls, status):
    parts = iter([b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'])

    async def receive():
        await asyncio.sleep(60 * stalls)
        return {"type": "http.request", "body": next(parts, bytes(999)), "more_body": True}

    request = Request({"type": "http", "headers": [(b"content-type", b"multipart/form-data; boundary=x")]}, receive)
    with ExitStack() as until, pytest.raises(HttpError) as refusal:
        asyncio.run(UploadReader(9999, 0.01 if stalls else 60).read(request, until))
    assert refusal.value.status == status, json.dumps(refusal.value.body)
