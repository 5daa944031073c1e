"""Check generation on a GPU: the greedy tokens of each small family, and the speed of Llama-3.1-8B's shape.

python scripts/matrix/generation.py build DIR [families] [speed] -t cuda:sm_90    # with the compiler
python scripts/matrix/generation.py run DIR [families] [speed] --device cuda      # on the GPU machine
"""

import argparse
import statistics
import sys
import threading
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import timing
import torch
import transformers as hf

import anychip
from anychip.core.dtypes import NUMPY

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from cases import language_models

SCHEMES = {"bf16": None, "int4": "int4"}
TABLE = "model.embed_tokens"  # of which a step reads only a row
CACHE_BYTES = 34 << 30  # 128 sequences take 32.5 GiB
PROMPT = list(range(1000, 1032))
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True}


def llama() -> hf.LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    config = hf.LlamaConfig(vocab_size=128256, max_position_embeddings=131072, **sizes)
    return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def save(artifact: anychip.Artifact, path: Path) -> None:
    notes = [note for part in artifact.entries.values() for module in part.modules for note in module.notes]
    assert not notes, notes
    artifact.save(path, weights=False)


def build(folder: Path, parts: list[str], targets: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in chosen(parts, "families", language_models.CONFIGS):
        # If another PyTorch seeds other weights, `LLM` checks the device against the CPU's code.
        save(anychip.compile(language_models.build(name), targets=f"cpu:x86-64-v3,{targets}"), folder / name)
    for name in chosen(parts, "speed", SCHEMES):
        with torch.device("meta"):
            model = llama()
        save(anychip.compile(model, targets=targets, quantize=SCHEMES[name]), folder / name)


def chosen(parts: list[str], group: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if {group, name} & {*parts}]


def family(path: Path, device: str) -> None:
    model = language_models.build(path.name)
    with anychip.LLM(path, device, model.state_dict(), max_model_len=64) as llm:
        assert llm.status != "unchecked"  # that check covers random sampling
    language_models.assert_family(model, path, device, weights=model.state_dict())
    print(f"{path.name} on {device}: equal, and {llm.status}", flush=True)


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
def gap(answer: anychip.Completion, model: hf.LlamaForCausalLM) -> float:
    """The largest difference from PyTorch in a likely token's log-probability, over PROMPT and the steps after it."""
    logits = model(torch.tensor([PROMPT + answer.token_ids], device=model.device)).logits[0, len(PROMPT) - 1 : -1]
    steps = zip(answer.logprobs, logits.float().log_softmax(-1).cpu(), strict=True)
    return max(abs(logprob - float(theirs[token])) for ours, theirs in steps for token, logprob in ours.top.items())


@torch.no_grad()
def round_to_int4(model: torch.nn.Module) -> None:
    """As the scheme does: linear layers in groups of 32 with a zero point, and the table to int8."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            groups = layer.weight.float().unflatten(1, (-1, 32))
            low, high = groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
            step = (high / 15 - low / 15).bfloat16().float()
            least = (low / step).round().clamp(min=-15)
            layer.weight.copy_(((groups / step).round().clamp(least, least + 15) * step).flatten(1))
        elif isinstance(layer, torch.nn.Embedding):
            step = layer.weight.float().abs().amax(1, True) / 127
            layer.weight.copy_((layer.weight / step).round() * step)


def report(name: str, llm: anychip.LLM) -> None:
    recipes = [recipe for key, recipe in llm.artifact.step().program.weights.items() if TABLE not in key]
    size = sum(recipe.size * NUMPY[recipe.dtype].itemsize for recipe in recipes)
    bandwidth = 1e3 * timing.bandwidth(torch.device("cuda"))
    rate = statistics.median(255 / (end - first) for first, end in (timed(llm, 1, 32, 256) for _ in range(3)))
    print(f"{name}: one sequence, {rate:.1f} tokens/s, {rate * size / bandwidth:.0%} of {bandwidth / 1e12:.2f} TB/s")
    for given in (32, 2048):
        first = statistics.median(timed(llm, 1, given, 1)[0] for _ in range(5))
        print(f"{name}: the first token after {given} takes {1e3 * first:.1f} ms")
    cold, *warm = (1e3 * timed(llm, 128, 32, 1)[0] for _ in range(6))
    print(f"{name}: 128 requests' first tokens take {statistics.median(warm):.0f} ms, and {cold:.0f} ms the first time")
    print(f"{name}: 128 requests, {128 * 2048 / timed(llm, 128, 32, 2048)[1]:.0f} tokens/s", flush=True)


def speed(paths: list[Path], device: str) -> None:
    with torch.device("cuda"):
        model, answers = llama(), {}
    weights = model.cpu().state_dict()
    torch.cuda.empty_cache()
    for path in paths:
        with anychip.LLM(path, device, weights, max_model_len=4096, kv_cache_bytes=CACHE_BYTES, check=False) as llm:
            (answers[path.name],) = llm.generate(PROMPT, max_tokens=16, temperature=0, logprobs=20, ignore_eos=True)
            report(path.name, llm)
    model.cuda()
    for name in sorted(answers):  # bf16 first
        if SCHEMES[name]:
            round_to_int4(model)
        found = gap(answers[name], model)
        print(f"{name}: likely tokens' log-probabilities are within {found:.2f} of PyTorch's with the same weights")
        assert found < 1, "an unrelated model's are within about 8"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("half", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    names = ["families", "speed", *language_models.CONFIGS, *SCHEMES]
    parser.add_argument("parts", nargs="*", default=names[:2], help=", ".join(names))
    parser.add_argument("-t", "--targets", default="cuda:sm_90")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    if unknown := {*options.parts} - {*names}:
        parser.error(f"there is no part {min(unknown)}")
    if options.half == "build":
        build(options.folder, options.parts, options.targets)
    else:
        for name in chosen(options.parts, "families", language_models.CONFIGS):
            family(options.folder / name, options.device)
        if schemes := chosen(options.parts, "speed", SCHEMES):
            speed([options.folder / name for name in schemes], options.device)
