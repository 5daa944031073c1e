"""Time a prompt and generation on the CPU, beside llama.cpp.

CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf
python scripts/bench/generation.py

A prebuilt llama.cpp is several times slower than one that is built for the machine.
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
import transformers as hf
from workloads import SMOLLM

import anychip

PEERS = {"int8": "Q8_0", "int4": "Q4_0"}
PROMPT, GENERATED = 512, 128
# llama.cpp's settings that can be the quickest. It counts at the best of them for each measure.
SETTINGS = [{"flash_attn": flash} for flash in (False, True)]
Run = Callable[[list[int], int], list[int]]  # from a prompt, so many greedy tokens


def write_gguf(model: hf.LlamaForCausalLM, path: Path) -> None:
    """The same weights in f32, without a vocabulary."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # its rotary embedding turns neighbours, not a head's two halves
            weight = weight.view(-1, 2, config.head_dim // 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy(force=True))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def theirs(path: Path, threads: int, settings: dict) -> Run:
    """With no work in Python but an argmax, as `llama-bench` would run it."""
    options = {"n_ctx": 1024, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
    llama = llama_cpp.Llama(str(path), **options, **settings)

    def run(prompt: list[int], count: int) -> list[int]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(llama.ctx), False)
        made = []
        while len(made) < count:
            given = made[-1:] or prompt
            array = (ctypes.c_int32 * len(given))(*given)
            assert not llama_cpp.llama_decode(llama.ctx, llama_cpp.llama_batch_get_one(array, len(given)))
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), [llama.n_vocab()])
            made.append(int(logits.argmax()))
        return made

    return run


def ours(path: Path, threads: int) -> Run:
    llm = anychip.LLM(path, "cpu", threads=threads, enable_prefix_caching=False)
    return lambda prompt, count: llm.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True)[0].token_ids


def contenders(model: hf.LlamaForCausalLM, scheme: str, folder: Path, threads: int) -> dict[str, Run]:
    wide, packed, own = folder / "f32.gguf", folder / f"{PEERS[scheme]}.gguf", folder / f"{scheme}.anychip"
    if not wide.exists():
        write_gguf(model, wide)
    if not packed.exists():
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{PEERS[scheme]}")
        assert not llama_cpp.llama_model_quantize(bytes(wide), bytes(packed), ctypes.byref(options))
    if not own.exists():
        anychip.compile(SMOLLM, quantize=scheme).save(own)
    return {"anychip": ours(own, threads)} | {str(each): theirs(packed, threads, each) for each in SETTINGS}


def rates(calls: dict[str, Callable[[], object]], tokens: int, rounds: int) -> dict[str, float]:
    times = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            time.sleep(0.1)  # so that the last one's threads stop spinning
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: tokens / statistics.median(values[1:]) for name, values in times.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("schemes", nargs="*", default=list(PEERS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cache", type=Path, default=Path(__file__).parents[2] / "build/bench/generation")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    text = hf.AutoTokenizer.from_pretrained(SMOLLM).encode(Path(argparse.__file__).read_text()[:6000])
    for scheme in options.schemes:
        runs = contenders(model, scheme, options.cache, options.threads)
        for name, run in runs.items():
            made = run(text[:PROMPT], GENERATED)
            best = model(torch.tensor([text[:PROMPT] + made])).logits[0, PROMPT - 1 : -1].argmax(-1)
            agreement = (best == torch.tensor(made)).float().mean()
            print(f"{scheme}, {name}: {agreement:.0%} of its tokens are the ones that PyTorch in f32 would choose")
            assert agreement > 0.5
        for measure, arguments, tokens in (
            ("prompt", (text[:PROMPT], 1), PROMPT),
            ("generation", (text[:1], GENERATED), GENERATED),
        ):
            found = rates({name: partial(run, *arguments) for name, run in runs.items()}, tokens, options.rounds)
            own, best = found.pop("anychip"), max(found.values())
            print(f"{scheme}, {measure}: {own:.0f} tokens/s; {PEERS[scheme]} {best:.0f}; {own / best:.2f}x")


if __name__ == "__main__":
    main()
