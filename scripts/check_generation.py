"""Check that real checkpoints in f32 generate transformers' greedy tokens.

python scripts/check_generation.py [MODEL ...] [--device cpu]
"""

import argparse
import sys
from pathlib import Path

import torch
import transformers as hf

import anychip

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from cases import language_models

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
STORY = "The lighthouse keeper rose before dawn, climbed the ninety steps and trimmed the lamp. " * 3
STORY += "That morning the sea lay flat and grey, and a small boat with no sail was drifting towards the rocks. "
PROMPTS = [
    STORY * 2 + "He",
    STORY + "Nobody",
    "The capital of France is",
    "def fibonacci(n):",
    "Ein Bär, 熊 and 🐻",
    "1",
]
COUNT = 48


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--target", help="by default, the device's backend")
    options = parser.parse_args()
    for name in options.models:
        artifact = anychip.compile(name, targets=options.target or options.device.partition(":")[0], dtype="f32")
        model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
        prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
        expected = [language_models.greedy(model, prompt, COUNT) for prompt in prompts]
        language_models.assert_greedy(artifact, options.device, prompts, expected, COUNT)
        texts = [
            each.text
            for each in anychip.LLM(artifact, options.device).generate(PROMPTS, max_tokens=COUNT, temperature=0)
        ]
        assert texts == tokenizer.batch_decode(expected, skip_special_tokens=True)
        print(
            f"{name}: {sum(map(len, expected))} tokens are equal, alone, in a batch, reused and preempted", flush=True
        )


if __name__ == "__main__":
    main()
