"""Check generation on a GPU: the greedy tokens of each small family, and the speed of Llama-3.1-8B's shape.

python scripts/matrix/generation.py build DIR [families] [speed] -t cuda:sm_90    # with the compiler
python scripts/matrix/generation.py run DIR [families] [speed] --device cuda      # on the GPU machine
"""

import argparse
import statistics
import sys
import threading
import time
from functools import partial
from pathlib import Path

import timing
import torch
import transformers as hf

import anychip
from anychip.dtypes import NUMPY

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
import language_models

SCHEMES = {"bf16": None, "int4": "int4"}
TABLE = "model.embed_tokens"  # of which a step reads only a row
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True}


def llama() -> hf.LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    config = hf.LlamaConfig(vocab_size=128256, max_position_embeddings=131072, **sizes)
    return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def build(folder: Path, parts: list[str], targets: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in language_models.CONFIGS if "families" in parts else ():
        anychip.compile(language_models.build(name), targets=targets).save(folder / name, weights=False)
    for name, scheme in SCHEMES.items() if "speed" in parts else ():
        with torch.device("meta"):
            model = llama()
        anychip.compile(model, targets=targets, quantize=scheme).save(folder / name, weights=False)


def families(folder: Path, device: str) -> None:
    for name in (name for name in language_models.CONFIGS if (folder / name).exists()):
        model = language_models.build(name)
        language_models.assert_family(model, folder / name, device, weights=model.state_dict())
        print(f"{name} on {device}: equal", flush=True)


def timed(llm: anychip.LLM, count: int, given: int, made: int) -> tuple[float, float]:
    """Seconds until every sequence has its first token, and until the last has ended."""
    firsts, ends, done = {}, [], threading.Event()

    def listen(number: int, news: anychip.Completion | Exception) -> None:
        firsts.setdefault(number, time.perf_counter())
        if isinstance(news, Exception) or news.finish_reason:
            ends.append(news)
            if len(ends) == count:
                done.set()

    prompts, start = torch.randint(128000, (count, given), device="cpu").tolist(), time.perf_counter()
    llm.submit([(prompt, SAMPLED | {"max_tokens": made}, partial(listen, n)) for n, prompt in enumerate(prompts)])
    done.wait()
    assert not any(isinstance(end, Exception) for end in ends), ends
    return max(firsts.values()) - start, time.perf_counter() - start


@torch.no_grad()
def speed(folder: Path, device: str) -> None:
    with torch.device("cuda"):
        model = llama()
    prompt, bandwidth = list(range(1000, 1032)), 1e3 * timing.bandwidth(torch.device("cuda"))
    expected = model(torch.tensor([prompt], device="cuda")).logits[0, -1].float().log_softmax(-1).cpu()
    weights, model = {name: weight.cpu() for name, weight in model.state_dict().items()}, None
    torch.cuda.empty_cache()
    for name in (name for name in SCHEMES if (folder / name).exists()):
        with anychip.LLM(folder / name, device, weights, max_model_len=4096, check=False) as llm:
            top = llm.generate(prompt, max_tokens=1, logprobs=20)[0].logprobs[0].top
            gap = max(abs(logprob - expected[token]) for token, logprob in top.items())
            print(f"{name}: the 20 likeliest tokens' log-probabilities are within {gap:.2f} of PyTorch's in bf16")
            recipes = [
                recipe for key, recipe in llm.artifact.step().manifest.program.weights.items() if TABLE not in key
            ]
            size = sum(recipe.size * NUMPY[recipe.dtype].itemsize for recipe in recipes)
            rate = statistics.median(255 / (end - first) for first, end in (timed(llm, 1, 32, 256) for _ in range(3)))
            print(f"{name}: one sequence, {rate:.1f} tokens/s, {rate * size / bandwidth:.0%} of the bandwidth")
            for given in (32, 2048):
                first = statistics.median(timed(llm, 1, given, 1)[0] for _ in range(5))
                print(f"{name}: the first token after {given} takes {1e3 * first:.1f} ms")
            first, end = timed(llm, 128, 32, 2048)
            print(
                f"{name}: 128 requests, {128 * 2048 / end:.0f} tokens/s; first tokens by {1e3 * first:.0f} ms",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("half", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=["families", "speed"])
    parser.add_argument("-t", "--targets", default="cuda:sm_90")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    if options.half == "build":
        build(options.folder, options.parts, options.targets)
    for part in options.parts if options.half == "run" else ():
        {"families": families, "speed": speed}[part](options.folder, options.device)
