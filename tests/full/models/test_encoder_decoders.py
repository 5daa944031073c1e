"""The prompts of encoder-decoders, and the tools on their files."""

import pytest
import torch
import transformers as hf
from cases import encoder_decoders, language_models
from helpers.harness import CPU
from PIL import Image
from starlette.testclient import TestClient

import anychip
from anychip import models
from anychip.cli import main
from anychip.core.methods import Example
from anychip.integrations.server import Settings, create_app
from anychip.models.huggingface import causal_lm, encoders
from anychip.preprocessing.images import ImageTransform


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("bart"), encoder_decoders.build("bart")
    model.generation_config.update(num_beams=3, max_length=12, min_length=12, forced_bos_token_id=7)
    model.save_pretrained(folder)
    language_models.tokenizer().save_pretrained(folder)
    anychip.compile(folder, targets=CPU).save(folder / "bart.anychip")
    return model, str(folder / "bart.anychip")


def test_a_text_is_answered_by_the_models_own_settings(bart, capsys):
    tokenizer, text = language_models.tokenizer(), "the sky is blue"
    expected = bart[0].generate(torch.tensor([ids := tokenizer.encode(text)]))[0, 1:].tolist()
    (answer,) = anychip.LLM(bart[1]).generate(text)
    assert (answer.token_ids, answer.prompt_tokens) == (expected, len(ids)) and expected[0] == 7
    assert main(["generate", bart[1], text, "--raw"]) == 0 and capsys.readouterr().out == f"{answer.text}\n"


def test_a_bad_prompt_fails_alone(bart):
    llm = anychip.LLM(bart[1])
    for prompt, words in [
        ([5] * 129, "The encoder takes 128"),
        ({"prompt": []}, "empty"),
        ([300], "outside"),
        ({"multi_modal_data": {"audio": [0.0]}}, "a text or token ids"),
        ({"text": "a"}, "has no 'text'"),
        ({"prompt": [5], "decoder_prompt": [5] * 128}, "the decoder 128"),
    ]:
        with pytest.raises(anychip.InputError, match=words):
            llm.generate(prompt)
    with pytest.raises(anychip.InputError, match="Whisper"):
        llm.generate([5], language="en")
    assert len(llm.generate([5] * 128)[0].token_ids) == 11 and llm.stats().free_pages == llm.stats().pages


def test_the_server_limits_the_prompt_and_the_answer_apart(bart):
    with anychip.LLM(bart[1]) as llm, TestClient(create_app(llm, Settings(["m"], [], 8, 1 << 20, 30))) as client:

        def ask(length, **more):
            return client.post("/v1/completions", json={"prompt": [5] * length, "return_token_ids": True, **more})

        (expected,) = llm.generate([5] * 128, max_tokens=20)
        assert ask(128, max_tokens=20).json()["choices"][0]["token_ids"] == expected.token_ids
        for refused in (ask(129), ask(1, max_tokens=128)):
            assert refused.json()["error"]["code"] == "context_length_exceeded"
        assert "has 320 sequences" in ask(1, n=5, num_beams=64).text


def test_the_encoder_follows_a_shapes_collection():
    ids, shapes = torch.ones(2, 9, dtype=torch.long), torch.export.ShapesCollection()
    given = {"input_ids": ids, "attention_mask": ids.clone(), "decoder_input_ids": ids.clone()}
    shapes[ids] = shapes[given["attention_mask"]] = {1: (length := torch.export.Dim("length", max=64))}
    subjects = models.resolve(encoder_decoders.build("t5"), {"forward": Example((), given, shapes)})
    assert encoders.with_encoder(subjects)[1].dynamic_shapes == {"input_ids": {1: length}}


@pytest.mark.parametrize(("length", "methods"), [(12, ["forward"]), ((1, 12), ["forward", "encoder_states"])])
def test_an_encoder_for_one_length_is_left_out(length, methods):
    subjects = models.resolve(encoder_decoders.build("t5"), shapes={"input_ids": [2, length]})
    assert [each.method for each in encoders.with_encoder(subjects)] == methods
    assert ("one length" in str(causal_lm.refusal(subjects[0]))) == (length == 12)


@pytest.mark.slow
def test_an_encoder_that_does_not_compile_alone_leaves_the_logits(strict_compiles):
    """While it is traced, LongT5's needs a mask."""
    config = hf.LongT5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, local_radius=3)
    artifact = strict_compiles(model := hf.LongT5ForConditionalGeneration(config).eval(), targets=CPU)
    assert [entry.name for entry in artifact.methods] == ["forward"]
    with pytest.raises(anychip.AnychipError, match="its encoder does not compile alone") as refusal:
        anychip.LLM(artifact)
    assert "Error" not in str(refusal.value)
    with pytest.raises(anychip.CompileError, match="In encoder_states"):
        anychip.compile(model, targets=CPU, strict=True)


def test_a_decoder_that_fails_on_a_step_is_refused_in_words():
    sizes = {
        f"{side}_num_{name}": 1 for side in ("encoder", "decoder") for name in ("hidden_layers", "attention_heads")
    }
    model = hf.MoonshineForConditionalGeneration(hf.MoonshineConfig(vocab_size=50, hidden_size=16, **sizes)).eval()
    given = {"input_values": torch.zeros(2, 4000), "decoder_input_ids": torch.ones(2, 7, dtype=torch.long)}
    (subject,) = models.resolve(model, {"forward": Example((), given, None)})
    with pytest.raises(anychip.CompileError, match=r"^the code of Moonshine\w+ does not run on a paged KV cache$"):
        causal_lm.as_step(subject, None, causal_lm.Encoding(16, 0))


def test_an_image_encoder_gets_an_example_of_its_own_size():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    parts = hf.ViTConfig(**sizes, image_size=32), hf.TrOCRConfig(**sizes, vocab_size=50)
    model = hf.VisionEncoderDecoderModel(hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*parts))
    assert models.resolve(model)[0].kwargs["pixel_values"].shape[1:] == (3, 32, 32)


def test_max_image_pixels_limits_an_encoders_image(bart, tmp_path):
    """Only the header is read: the file is cut after it."""
    artifact = anychip.Artifact.open(bart[1]).with_metadata(image=ImageTransform((8, 8)))
    Image.effect_noise((40, 30), 99).save(path := tmp_path / "photo.png")
    with anychip.LLM(artifact, max_image_pixels=1200) as llm:
        assert llm._prompts._features("image", path).shape == (3, 8, 8)
    path.write_bytes(path.read_bytes()[:99])
    with anychip.LLM(artifact, max_image_pixels=1199) as llm, pytest.raises(anychip.InputError, match="is 1199"):
        llm._prompts._features("image", path)


def test_the_tools_cover_the_step(bart, capsys):
    assert main(["bench", bart[1], "--seconds", "0.01"]) == 0 and "decode" in capsys.readouterr().out
    assert main(["compare", bart[1], "--entry", "generation-step"]) == 0


def test_whisper_detects_the_language_and_hides_its_opening():
    model = encoder_decoders.build("whisper")
    languages = {f"<|{code}|>": 200 + n for n, code in enumerate(["en", "de", "fr", "it", "es", "nl", "pl"])}
    vars(model.generation_config).update(
        lang_to_id=languages, task_to_id={"transcribe": 7, "translate": 8}, no_timestamps_token_id=299,
        is_multilingual=True, _from_model_config=False,
    )  # fmt: skip
    llm, clips = anychip.LLM(anychip.compile(model, targets=CPU)), encoder_decoders.inputs(model)
    assert len({*model.detect_language(torch.stack(clips), num_segment_frames=140).tolist()}) > 1
    for options in ({}, {"language": "german"}, {"task": "translate", "num_beams": 2}):
        expected = [model.generate(x[None], max_new_tokens=9, min_new_tokens=9, **options)[0].tolist() for x in clips]
        answers = llm.generate(list(map(encoder_decoders.prompt, clips)), max_tokens=9, min_tokens=9, **options)
        assert [answer.token_ids for answer in answers] == expected
