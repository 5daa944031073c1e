"""A small random Whisper on recordings of several windows, against transformers' long-form generation."""

import pytest
import torch
from cases import media_models as media
from helpers.harness import CPU
from helpers.recordings import encoded
from starlette.testclient import TestClient

import anychip
from anychip.cli import main
from anychip.integrations.server import Settings, create_app


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    parts = media.whisper(folder := tmp_path_factory.mktemp("whisper"))
    anychip.compile(parts[0], targets=CPU).save(file := folder / "whisper.anychip")
    with anychip.LLM(file) as llm:
        yield anychip.Pipeline(llm), parts, str(file)


def segments(parts, samples, prompt=None, **options):
    """transformers' texts and times."""
    model, extractor, tokenizer = parts
    padding = "longest" if len(samples) > extractor.n_samples else "max_length"
    features = extractor(samples, truncation=False, padding=padding, sampling_rate=16000, return_tensors="pt")
    options |= {"prompt_ids": torch.tensor(tokenizer.get_prompt_ids(prompt))} if prompt else {}
    made = model.generate(features.input_features, return_timestamps=True, return_segments=True, **options)
    return [
        (tokenizer.decode([token for token in each["tokens"] if token < 256]), round(float(each["end"]), 2))
        for each in made["segments"][0]
    ]


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 1}, {"num_beams": 3, "language": "german"}, {"num_beams": 1, "task": "translate", "prompt": "Hi"}],
)
def test_a_long_recording_has_transformers_segments(whisper, options):
    pipeline, parts, _ = whisper
    clips = [media.sound(seconds, seed) for seed, seconds in enumerate((7.3, 2.01, 4))]
    for samples, found in zip(clips, pipeline(audio=clips, return_timestamps=True, **options), strict=True):
        expected = segments(parts, samples, **options)
        assert [(each["text"], each["timestamp"][1]) for each in found["chunks"]] == expected and len(expected) > 1
        assert found["text"] == "".join(text for text, _ in expected)


def test_a_short_recording_has_the_text_and_the_language_of_transformers(whisper):
    pipeline, (model, extractor, tokenizer), _ = whisper
    clips = [media.sound(2, seed) / 9**seed for seed in range(4)]
    features = extractor(clips, sampling_rate=16000, return_tensors="pt").input_features
    languages = [
        tokenizer.decode(each).strip("<|>") for each in model.detect_language(features, num_segment_frames=200)
    ]
    found = pipeline(audio=clips)
    assert [each["language"] for each in found] == languages and len({*languages}) > 1
    for one, answer in zip(features, found, strict=True):
        (tokens,) = model.generate(one[None], num_beams=5)
        assert answer["text"] == tokenizer.decode(tokens[tokens < 256]) != ""
    assert pipeline(audio=clips[0][:0])["text"] == ""


def test_the_engine_gives_timestamp_tokens(whisper):
    pipeline, (model, extractor, _), _ = whisper
    features = extractor(samples := media.sound(2), sampling_rate=16000, return_tensors="pt").input_features
    options = {"return_timestamps": True, "language": "en", "repetition_penalty": 1.5}
    (expected,) = model.generate(features, force_unique_generate_call=True, **options).tolist()
    (found,) = pipeline.model.generate({"multi_modal_data": {"audio": samples}}, **options)
    assert found.token_ids == expected[3:] and found.token_ids[0] > 266


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"return_timestamps": "word"}, "segments, not words"),
        ({"language": "xx"}, "'xx'"),
        ({"prompt": "a<|translate|>"}, "special tokens"),
        ({"chunk_length_s": 9}, "no option"),
    ],
)
def test_bad_options_are_refused(whisper, options, words):
    with pytest.raises(anychip.InputError, match=words):
        whisper[0](audio=media.sound(1), **options)


def test_the_command_and_the_server_give_the_pipelines_answer(whisper, tmp_path, capsys):
    pipeline, _, file = whisper
    (path := tmp_path / "talk.flac").write_bytes(data := encoded(media.sound(5), 16000, "flac"))
    expected = pipeline(audio=path, return_timestamps=True)
    assert main(["run", file, "--audio", str(path)]) == 0 and capsys.readouterr().out == f"{expected['text']}\n"
    with TestClient(create_app(pipeline.model, Settings(["m"]))) as client:

        def post(route="transcriptions", **fields):
            return client.post(f"/v1/audio/{route}", data=fields, files={"file": data})

        verbose = post(response_format="verbose_json").json()
        found = [{"text": each["text"], "timestamp": (each["start"], each["end"])} for each in verbose["segments"]]
        assert (found, verbose["language"]) == (expected["chunks"], expected["language"])
        greedy = pipeline(audio=path, task="translate", num_beams=1)["text"]
        assert post("translations", use_beam_search="false").json()["text"] == greedy != expected["text"]
        drawn = [post(temperature="1", seed=seed).json()["text"] for seed in "112"]
        assert drawn[0] == drawn[1] != drawn[2] and post(stream="true").text.count("transcript.text.delta") > 1
        assert post(stream="true", language="xx").status_code == post(top_p="7").status_code == 400
