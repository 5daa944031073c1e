"""CTC models and audio classifiers, against transformers' pipelines. PyTorch stands in for the compiled code."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from cases import media_models as media
from helpers.recordings import encoded

import anychip
from anychip.checkpoints.folder_settings import adopted, require_steps
from anychip.cli import answers
from anychip.generation.timestamps import TimestampRules
from anychip.models.huggingface.audio import audio_settings
from anychip.models.huggingface.preprocessing import UnsupportedError
from anychip.pipelines import subtitles
from anychip.pipelines.transcripts import Span
from anychip.preprocessing.audio import LogMel


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    """Our pipeline and transformers'."""
    model, extractor, tokenizer = media.wav2vec2(tmp_path_factory.mktemp("ctc"))
    theirs = hf.pipeline("automatic-speech-recognition", model, tokenizer=tokenizer, feature_extractor=extractor)
    return media.eager(model), theirs


@pytest.mark.parametrize(
    ("seconds", "ours", "theirs"),
    [
        (3, {}, {}),
        (3, {"return_timestamps": "char"}, {}),
        (30, {"return_timestamps": "word"}, {}),
        (53.3, {"return_timestamps": "word"}, {"chunk_length_s": 30}),
        (7.01, {"return_timestamps": True, "chunk_length_s": 2.5}, {"return_timestamps": "word"}),
        (7, {"chunk_length_s": 2, "stride_length_s": 0.5}, {}),
        (31, {"chunk_length_s": 0}, {}),
    ],
)
def test_a_ctc_models_text_and_times_are_transformers(ctc, seconds, ours, theirs):
    expected = ctc[1](samples := media.sound(seconds), **ours | theirs)
    assert ctc[0](audio=samples, **ours) == expected and len(expected["text"].split()) > 2


def test_audio_comes_in_any_form_and_in_lists(ctc, tmp_path):
    samples, ours = media.sound(1), ctc[0]
    (path := tmp_path / "a.wav").write_bytes(encoded(samples, 16000, codec="pcm_f32le"))
    assert ours(audio=[path, path.read_bytes(), (samples, 16000)]) == [ours(audio=(samples, 16000))] * 3
    assert ours(audio=samples[:0]) == {"text": ""} and len(ours(audio=samples[:9])["text"]) < 30
    assert [*answers.lines({"text": "A", "chunks": [{"text": " A", "timestamp": (1, 2.5)}]})] == ["   1.00    2.50  A"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"chunk_length_s": 2, "stride_length_s": 1}, "more than twice"),
        ({"return_timestamps": "line"}, '"word" or "char"'),
        ({"language": "en"}, "no option 'language'"),
    ],
)
def test_bad_options_are_refused(ctc, options, words):
    with pytest.raises(anychip.InputError, match=words):
        ctc[0](audio=media.sound(1), **options)


def test_weights_with_other_characters_are_refused(ctc, tmp_path):
    media.wav2vec2(tmp_path)
    require_steps(adopted(ctc[0].model.artifact, tmp_path))
    (tmp_path / "vocab.json").write_text(json.dumps({letter: n for n, letter in enumerate(media.LETTERS[::-1])}))
    with pytest.raises(anychip.WeightsError, match="other characters"):
        require_steps(adopted(ctc[0].model.artifact, tmp_path))


def test_an_extractor_that_does_more_is_not_imitated(tmp_path):
    model, *_ = media.wav2vec2(tmp_path)
    hf.SpeechT5FeatureExtractor(do_normalize=True).save_pretrained(tmp_path)
    assert audio_settings(model)["waveform"].normalize
    hf.ASTFeatureExtractor().save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match="ASTFeatureExtractor"):
        audio_settings(model)


def test_a_recordings_labels_are_transformers(tmp_path):
    model, extractor, _ = media.wav2vec2(tmp_path, hf.Wav2Vec2ForSequenceClassification)
    expected = hf.pipeline("audio-classification", model, feature_extractor=extractor)(samples := media.sound(1))
    found = media.eager(model)(audio=samples)["labels"]
    assert found == [each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in expected]


def test_a_long_spectrogram_is_transformers():
    samples, whole = media.sound(61.237), {"truncation": False, "padding": "longest", "sampling_rate": 16000}
    (expected,) = hf.WhisperFeatureExtractor()(samples, **whole)["input_features"]
    np.testing.assert_allclose(LogMel(16000, 480_000, 400, 160, 80).spectrogram(samples), expected, atol=1e-3)


def test_the_rules_for_timestamps_are_transformers():
    config = hf.GenerationConfig(no_timestamps_token_id=9, eos_token_id=6, max_initial_timestamp_index=3)
    theirs, ours = hf.WhisperTimeStampLogitsProcessor(config, 1), TimestampRules.of(config.to_dict(), [6])
    random = np.random.default_rng(0)
    for _ in range(60):
        tokens = []
        while len(tokens) < 12:
            scores = random.standard_normal(40).astype(np.float32) + (np.arange(40) < 10) * random.uniform(0, 4)
            expected = theirs(torch.tensor([[0, *tokens]]), torch.tensor(scores[None]))[0].isfinite().numpy()
            assert np.array_equal(ours.allowed(scores, tokens), expected), tokens
            tokens.append(int(random.choice(np.flatnonzero(expected)[:12])))


def test_subtitles_keep_their_text_as_text():
    segments = [Span(" a <b> &\n\nc --> d", 0.5, 59.9996), Span(" ", 60, 61), Span("e", 3661.02, 3662)]
    assert subtitles.srt(segments) == (
        "1\n00:00:00,500 --> 00:01:00,000\na <b> & c -> d\n\n2\n01:01:01,020 --> 01:01:02,000\ne\n\n"
    )
    assert subtitles.vtt(segments[:1]) == "WEBVTT\n\n00:00:00.500 --> 00:01:00.000\na &lt;b&gt; &amp; c --&gt; d\n\n"
