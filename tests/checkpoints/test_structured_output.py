"""Real checkpoints give valid answers to schemas, and transformers' logprobs for a prompt."""

import json
import queue
import re

import jsonschema
import pytest
import torch
import transformers as hf
from cases import structured_output
from cases.json_schemas import SCHEMAS
from helpers.on_demand import targets_for

import anychip
from anychip.generation import Completion

SMOLLM, SAMPLES = "HuggingFaceTB/SmolLM2-135M-Instruct", 10
FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER


@pytest.fixture
def smollm(device, pytestconfig, built_once):
    def build(folder):
        anychip.compile(SMOLLM, targets=targets_for(pytestconfig, [device]), dtype="f32").save(folder / "lm.anychip")

    with anychip.LLM(built_once(f"smollm2-{device}", build) / "lm.anychip", device, max_model_len=1024) as llm:
        yield llm


def test_every_finished_answer_to_fifty_schemas_is_valid(smollm):
    """All are in the engine at once."""
    jobs, news = [], queue.SimpleQueue()
    for name, schema in SCHEMAS.items():
        prompt = smollm.chat_prompt([{"role": "user", "content": f"Give a short example of a {name} in JSON."}])
        for seed in range(SAMPLES):
            options = {"json_schema": schema, "temperature": 1, "seed": seed, "max_tokens": 160}
            jobs.append((prompt, options, lambda piece, key=(name, seed): news.put((key, piece))))
    smollm.submit(jobs)
    pieces, answers = {}, {}
    while len(answers) < len(jobs):
        key, piece = news.get()
        assert isinstance(piece, Completion), (key, piece)
        pieces.setdefault(key, []).append(piece)
        if piece.finish_reason:
            answers[key] = Completion.joined(pieces[key])
    finished = {key: answer for key, answer in answers.items() if answer.finish_reason == "stop"}
    for (name, _), answer in finished.items():
        jsonschema.validate(json.loads(answer.text), SCHEMAS[name], format_checker=FORMATS)
        assert answer.text == smollm.vocabulary.decode(answer.token_ids)
    print(f"{len(finished)} of {len(answers)} answers are finished, and valid.")
    assert len(finished) > 400  # most of the others are numbers that the model never ends


def test_the_logprobs_of_prompts(smollm):
    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    story = " ".join(f"On day {n}, the keeper climbed {n * n} steps." for n in range(30))
    prompts = [smollm.vocabulary.encode(text) for text in (story, "Ein Bär, 熊 and 🐻", story[:300])]
    structured_output.assert_scores(model, prompts, smollm.generate(prompts, prompt_logprobs=5, max_tokens=0), 5, 1e-3)


def test_an_encoder_decoder_with_sentencepiece(device, pytestconfig):
    artifact = anychip.compile("google-t5/t5-small", targets=targets_for(pytestconfig, [device]), dtype="f32")
    reviews = [f"sst2 sentence: a {word} film." for word in ("wonderful", "dreadful")]
    with anychip.LLM(artifact, device) as llm:
        for beams in (1, 3):
            answers = llm.generate(reviews, choice=["positive", "negative"], num_beams=beams)
            assert [(each.text, len(each.token_ids)) for each in answers] == [("positive", 1), ("negative", 1)]
        (answer,) = llm.generate("translate English to German: The house is wonderful.", regex=r"Das [a-zA-Z ]+!")
        assert re.fullmatch(r"Das Haus ist wunderbar!", answer.text)
        with pytest.raises(anychip.InputError, match="no token"):  # T5 has none for a brace
            llm.generate(reviews, json_object=True)
