"""Small random encoder-decoders, and a check of their tokens against transformers'."""

import torch
import transformers as hf

import anychip

_TOKENS = {"vocab_size": 300, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "decoder_start_token_id": 2}
_BART = {"d_model": 48, "init_std": 0.3, "encoder_layers": 1, "decoder_layers": 2, "forced_eos_token_id": None}
_BART |= {
    f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in [("attention_heads", 2), ("ffn_dim", 64)]
}
_T5 = {"d_model": 48, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4}
_T5 |= {"relative_attention_max_distance": 20, "relative_attention_num_buckets": 8, "tie_word_embeddings": False}
_SPEECH = {"num_mel_bins": 12, "max_source_positions": 70, "max_target_positions": 128, "begin_suppress_tokens": [5, 1]}
CONFIGS = {
    "t5": lambda: hf.T5Config(**_TOKENS | _T5, feed_forward_proj="gated-gelu"),
    "bart": lambda: hf.BartConfig(**_TOKENS | _BART, max_position_embeddings=128),
    "whisper": lambda: hf.WhisperConfig(**_TOKENS | _BART | _SPEECH),
    "marian": lambda: hf.MarianConfig(**_TOKENS | _BART, max_position_embeddings=128),
    "m2m100": lambda: hf.M2M100Config(**_TOKENS | _BART, scale_embedding=False, max_position_embeddings=128),
}


def build(name):
    torch.manual_seed(0)
    auto = hf.AutoModelForSpeechSeq2Seq if name == "whisper" else hf.AutoModelForSeq2SeqLM
    model = auto.from_config(CONFIGS[name]()).eval()
    for path, parameter in model.named_parameters():  # so that tokens depend on more than the one before
        parameter.data *= 4 if "t5" in name and ("Attention" in path or "Dense" in path) and ".q." not in path else 1
    return model


def inputs(model):
    random = torch.Generator().manual_seed(1)
    if model.main_input_name == "input_features":
        return list(torch.randn(4, 12, 140, generator=random))
    return [torch.randint(3, 300, (count,), generator=random) for count in (99, 1, 33, 16)]


def prompt(given):
    return {"multi_modal_data": {"audio": given.numpy()}} if given.is_floating_point() else given.tolist()


@torch.no_grad()
def tokens(model, given, start=(2,), **options):
    generate = hf.GenerationMixin.generate  # Whisper's own strips tokens
    made = generate(model, given[None], decoder_input_ids=torch.tensor([start]), do_sample=False, **options)
    return made[0, len(start) :].tolist()


def assert_family(model, source, device, count=40, **loading):
    """Alone, in a mixed batch, past a chunk, with a reused prefix, after preemption, and with beams."""
    every, start = inputs(model), [2, *range(100, 140)]
    limits, our_limits = {"max_new_tokens": count, "min_new_tokens": count}, {"max_tokens": count, "min_tokens": count}
    prompts, expected = list(map(prompt, every)), [tokens(model, given, **limits) for given in every]
    assert len({tuple(each) for each in expected}) == len(expected)

    def found(llm, given, **options):
        return [answer.token_ids for answer in llm.generate(given, **our_limits | options)]

    with anychip.LLM(source, device, max_model_len=128, max_num_batched_tokens=25, **loading) as llm:
        assert found(llm, prompts[:1]) == expected[:1], "alone"
        assert found(llm, prompts) == expected, "in a mixed batch"
        long = (prompts[0] if isinstance(prompts[0], dict) else {"prompt": prompts[0]}) | {"decoder_prompt": start}
        first, second = (llm.generate(long, **our_limits)[0] for _ in range(2))
        assert first.token_ids == second.token_ids == tokens(model, every[0], start, **limits), "past a chunk"
        assert (first.cached_tokens, second.cached_tokens) == (0, 32)
        searched = [tokens(model, given, num_beams=3, **limits) for given in every]
        assert found(llm, prompts, num_beams=3) == searched != expected, "with beams"
        room = llm.sequence_bytes
    with anychip.LLM(source, device, max_model_len=128, kv_cache_bytes=room, **loading) as llm:
        assert found(llm, prompts[:1] * 4) == expected[:1] * 4 and found(llm, prompts) == expected, "after preemption"
        assert found(llm, prompts, num_beams=3) == searched, "with beams, after preemption"
        assert found(llm, [long | {"decoder_prompt": [2, n, *start[1:]]} for n in range(5, 9)]) == [
            tokens(model, every[0], (2, n, *start[1:]), **limits) for n in range(5, 9)
        ]
        assert llm.stats().preemptions and llm.stats().free_pages == llm.stats().pages
