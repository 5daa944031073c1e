"""llama.cpp as a peer. A prebuilt one is several times slower than one that is built for the machine:

CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf
"""

import ctypes
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import transformers as hf

from benchmarks.calls import Greedy

SETTINGS = [{"flash_attn": flash} for flash in (False, True)]  # those that can be the quickest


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


def greedy(path: Path, threads: int, settings: dict) -> Greedy:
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


def entrants(model: hf.LlamaForCausalLM, scheme: str, folder: Path, threads: int) -> dict[str, Greedy]:
    """`scheme` is llama.cpp's name, such as Q8_0."""
    wide, packed = folder / "f32.gguf", folder / f"{scheme}.gguf"
    folder.mkdir(parents=True, exist_ok=True)
    if not wide.exists():
        write_gguf(model, wide)
    if not packed.exists():
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{scheme}")
        assert not llama_cpp.llama_model_quantize(bytes(wide), bytes(packed), ctypes.byref(options))
    return {f"llama.cpp {each}": greedy(packed, threads, each) for each in SETTINGS}
