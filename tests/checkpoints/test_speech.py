"""Real speech models give the answers of transformers' pipeline, from Python and from the server."""

import re
import subprocess
import sys
from difflib import SequenceMatcher

import numpy as np
import openai
import pytest
import transformers as hf
from helpers import speech
from helpers.on_demand import targets_for
from helpers.recordings import encoded

import anychip
from anychip.preprocessing.recordings import read_audio

WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"


def likeness(text, count=None):
    """The share of words that are as they were spoken."""
    words = [re.findall(r"\w+", each.lower()) for each in (text, " ".join(list(speech.SENTENCES)[:count]))]
    return SequenceMatcher(None, *words).ratio()


def pipelines(name, request, device):
    artifact = anychip.compile(name, targets=targets_for(request.config, [device]))
    return anychip.Pipeline(anychip.load(artifact, device)), hf.pipeline("automatic-speech-recognition", name)


def check_formats(ours):
    """The same two sentences, as people save them."""
    for kind, rate, channels in [("wav", 8000, 1), ("flac", 96000, 6), ("mp3", 44100, 2), ("ogg", 48000, 1)]:
        samples = read_audio((speech.talk(2), speech.RATE), rate)
        assert likeness(ours(audio=encoded(np.stack([samples] * channels, 1), rate, kind))["text"], 2) > 0.7, kind


def check_server(ours, folder):
    ours.model.artifact.save(file := folder / "model.anychip")
    (path := folder / "talk.webm").write_bytes(encoded(read_audio((speech.talk(2), speech.RATE), 48000), 48000, "webm"))
    command = [sys.executable, "-m", "anychip", "serve", file, "--port", "0", "--served-model-name", "m"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving on")).split()[-1]
            client = openai.OpenAI(base_url=url, api_key="-", http_client=openai.DefaultHttpxClient(trust_env=False))
            found = client.audio.transcriptions.create(model="m", file=path).text
            *_, done = client.audio.transcriptions.create(model="m", file=path, stream=True)
            with pytest.raises(openai.APIStatusError, match="more than"):
                client.audio.transcriptions.create(model="m", file=bytes(1 << 27))
        finally:
            server.terminate()
    assert found == done.text == ours(audio=path)["text"].strip()


def test_whisper(request, device, tmp_path):
    ours, theirs = pipelines(WHISPER, request, device)
    short, long = (read_audio((speech.talk(count), speech.RATE), 16000) for count in (2, None))
    assert ours(audio=short)["text"] == theirs(short)["text"]
    for samples, options in [(short, {"num_beams": 1}), (long, {}), (long, {"num_beams": 1, "language": "en"})]:
        found = ours(audio=samples, return_timestamps=True, **options)
        assert found == theirs(samples, return_timestamps=True, generate_kwargs=options) | {"language": "en"}
    assert likeness(found["text"]) > 0.9 and found["chunks"][-1]["timestamp"][1] > 35
    check_formats(ours)
    check_server(ours, tmp_path)


def test_wav2vec2(request, device, tmp_path):
    ours, theirs = pipelines(WAV2VEC2, request, device)
    short, long = (read_audio((speech.talk(count), speech.RATE), 16000) for count in (2, None))
    assert ours(audio=short, return_timestamps="char") == theirs(short, return_timestamps="char")
    found = ours(audio=long, return_timestamps="word")
    assert found == theirs(long, return_timestamps="word", chunk_length_s=30) and likeness(found["text"]) > 0.85
    check_formats(ours)
    check_server(ours, tmp_path)
