"""Real checkpoints in f32 generate transformers' greedy tokens, and its texts."""

import pytest
import torch
import transformers as hf
from cases import language_models, vision_models
from helpers.on_demand import targets_for

import anychip

STORY = "The lighthouse keeper rose before dawn, climbed the ninety steps and trimmed the lamp. " * 3
STORY += "That morning the sea lay flat and grey, and a small boat with no sail was drifting towards the rocks. "
PROMPTS = [STORY * 2 + "He", STORY + "Nobody", "The capital of France is", "def fibonacci(n):"]
PROMPTS += ["Ein Bär, 熊 and 🐻", "1"]
COUNT = 48


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_greedy_tokens(name, device, pytestconfig):
    artifact = anychip.compile(name, targets=targets_for(pytestconfig, [device]), dtype="f32")
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    expected = [language_models.greedy(model, prompt, COUNT) for prompt in prompts]
    language_models.assert_greedy(artifact, device, prompts, expected, COUNT)
    with anychip.LLM(artifact, device) as llm:
        texts = [each.text for each in llm.generate(PROMPTS, max_tokens=COUNT, temperature=0)]
    assert texts == tokenizer.batch_decode(expected, skip_special_tokens=True)


def test_images(device, pytestconfig):
    name, ask = "HuggingFaceTB/SmolVLM-256M-Instruct", {"type": "text", "text": "Describe this image."}
    messages = [{"role": "user", "content": [{"type": "image", "image": vision_models.photo(400, 90)}, ask]}]
    artifact = anychip.compile(name, targets=targets_for(pytestconfig, [device]), dtype="f32", strict=True)
    with anychip.LLM(artifact, device) as llm:
        (answer,) = llm.chat(messages, max_tokens=24, temperature=0)
    inputs = hf.AutoProcessor.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    assert answer.token_ids == model.generate(**inputs, max_new_tokens=24)[0, answer.prompt_tokens :].tolist()


@pytest.mark.parametrize(("name", "task"), [("google-t5/t5-small", "summarize: "), ("facebook/bart-large-cnn", "")])
def test_summaries(name, task, device, pytestconfig):
    """BART searches with four beams."""
    artifact = anychip.compile(name, targets=targets_for(pytestconfig, [device]), dtype="f32")
    model, tokenizer = hf.AutoModelForSeq2SeqLM.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    texts = [task + prompt for prompt in PROMPTS[:2]]
    expected = [model.generate(**tokenizer(x, return_tensors="pt"), max_new_tokens=70)[0, 1:].tolist() for x in texts]
    with anychip.LLM(artifact, device) as llm:
        assert [answer.token_ids for answer in llm.generate(texts, max_tokens=70)] == expected


def test_a_transcript(device, pytestconfig):
    from benchmarks.speech import RATE, speech

    artifact = anychip.compile(name := "openai/whisper-tiny", targets=targets_for(pytestconfig, [device]), dtype="f32")
    features = hf.WhisperFeatureExtractor.from_pretrained(name)(speech(), sampling_rate=RATE, return_tensors="pt")
    expected = hf.WhisperForConditionalGeneration.from_pretrained(name).generate(**features)[0].tolist()
    with anychip.LLM(artifact, device) as llm:
        (answer,) = llm.generate({"multi_modal_data": {"audio": (speech(), RATE)}})
    assert answer.token_ids[:-1] == expected and "lighthouse" in answer.text
