"""What Whisper is given: its features, and the tokens that its decoder starts from."""

import numpy as np
import pytest
import torch
import transformers as hf
from cases import encoder_decoders

import anychip
from anychip.generation import whisper
from anychip.preprocessing.audio import LogMel, features

EXTRACTOR = LogMel(16000, 480_000, 400, 160, 80)
ENGLISH = {"decoder_start_token_id": 2, "no_timestamps_token_id": 9, "return_timestamps": False}
MANY = ENGLISH | {"lang_to_id": {"<|en|>": 20, "<|de|>": 21}, "task_to_id": {"transcribe": 7, "translate": 8}}


@pytest.mark.parametrize(("mels", "count"), [(80, 0), (80, 7777), (128, 480_000)])
def test_features_are_transformers(mels, count):
    samples = np.random.default_rng(0).standard_normal(count).astype(np.float32) * np.linspace(0, 1, count) ** 4
    (expected,) = hf.WhisperFeatureExtractor(mels)(samples, sampling_rate=16000)["input_features"]
    np.testing.assert_allclose(features((samples, 16000), LogMel(16000, 480_000, 400, 160, mels)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ((np.zeros(99, np.float32), 44100), "16000 Hz"),
        (np.zeros((99, 2), np.float32), "one channel"),
        (np.zeros(99, np.int16), "float samples"),
        (np.full(99, np.nan), "finite"),
        ("talk.wav", "Decode a file"),
        (np.zeros(480_001), "30 s at a time"),
    ],
)
def test_audio_that_would_be_misheard_is_refused(given, words):
    with pytest.raises(anychip.InputError, match=words):
        features(given, EXTRACTOR)


@pytest.mark.parametrize(
    "settings",
    [
        ENGLISH,
        ENGLISH | {"forced_decoder_ids": [[1, 9]]},
        MANY,
        MANY | {"forced_decoder_ids": [[1, None], [2, 7]]},
        MANY | {"forced_decoder_ids": [[1, 20], [2, 8], [3, 9]]},
        MANY | {"language": "German"},
        MANY | {"language": "<|en|>", "task": "translate", "forced_decoder_ids": [[1, 21]]},
        MANY | {"task": "translate"},
    ],
)
def test_the_opening_is_transformers(settings):
    model, config = encoder_decoders.build("whisper"), hf.GenerationConfig()
    vars(config).update(settings)
    model.detect_language = lambda **_: torch.tensor([-1])
    (expected,) = model._retrieve_init_tokens(None, 1, config, model.config, 0, {}).tolist()
    tokens, candidates = whisper.opening(settings, {"german": "de"})
    assert ([tokens[0], -1, *tokens[2:]] if candidates else tokens) == expected and candidates in ((), (20, 21))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (ENGLISH | {"language": "de"}, "only English"),
        (MANY | {"language": "xx"}, "'xx'"),
        (MANY | {"task": "sing"}, "'sing'"),
    ],
)
def test_what_the_model_does_not_know_is_refused(settings, words):
    with pytest.raises(anychip.InputError, match=words):
        whisper.opening(settings, {})
