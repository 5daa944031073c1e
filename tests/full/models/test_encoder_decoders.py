"""The prompts of encoder-decoders, and the tools on their files."""

import pytest
import torch
from cases import encoder_decoders, language_models
from helpers.harness import CPU

import anychip
from anychip.cli import main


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
