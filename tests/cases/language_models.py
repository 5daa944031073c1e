"""Small random language models, and a check of their greedy tokens against transformers'."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import anychip

SIZES = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
SIZES |= {"initializer_range": 0.15, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
MIXED = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SIZES | {"vocab_size": 2501}),
    "qwen2": lambda: hf.Qwen2Config(**SIZES | MIXED, use_sliding_window=True, tie_word_embeddings=True),
    "qwen3": lambda: hf.Qwen3Config(**SIZES, head_dim=32),
    "mistral": lambda: hf.MistralConfig(**SIZES, sliding_window=40),
    "gemma": lambda: hf.GemmaConfig(**SIZES | {"num_key_value_heads": 1, "tie_word_embeddings": False}, head_dim=24),
    "gemma2": lambda: hf.Gemma2Config(
        **SIZES | MIXED | {"tie_word_embeddings": False},
        head_dim=16,
        query_pre_attn_scalar=8,
        attn_logit_softcapping=1.0,
        attn_implementation="eager",
    ),
    "phi": lambda: hf.PhiConfig(**SIZES),
    "gpt2": lambda: hf.GPT2Config(
        vocab_size=300, n_embd=60, n_layer=2, n_head=2, n_positions=256, initializer_range=0.15,
        bos_token_id=None, eos_token_id=None, scale_attn_by_inverse_layer_idx=True,
    ),
    "gemma3": lambda: hf.Gemma3TextConfig(**SIZES | MIXED | {"tie_word_embeddings": False}, head_dim=16),
    "phi3": lambda: hf.Phi3Config(**SIZES, sliding_window=40),
}  # fmt: skip
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('No tools here') }}{% endif %}"
    "<s>{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def build(name, **changes):
    torch.manual_seed(0)
    config = CONFIGS[name]()
    config.update(changes)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation=config._attn_implementation).eval()


def tokenizer():
    """Of bytes, with a few merges, so that random tokens often split a character."""
    made = Tokenizer(models.BPE())
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, text = (
        pre_tokenizers.ByteLevel.alphabet(),
        "the sky is blue, und die Straße ist grün: 空は青い 🙂🙂 once upon a time",
    )
    settings = trainers.BpeTrainer(vocab_size=300, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    made.train_from_iterator([text], settings)
    return hf.PreTrainedTokenizerFast(tokenizer_object=made, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


@torch.no_grad()
def greedy(model, prompt, count, **options):
    ids = torch.tensor([prompt], device=model.device)
    made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options)
    return made[0, len(prompt) :].tolist()


def assert_greedy(source, device, prompts, expected, count, **loading):
    """Alone, in a mixed batch, with a reused prefix and after preemption. The first prompt is the longest."""

    def tokens(llm, given):
        answers = llm.generate(given, max_tokens=count, temperature=0)
        return [answer.token_ids for answer in answers], [answer.cached_tokens for answer in answers]

    length = len(prompts[0]) + count
    with anychip.LLM(source, device, max_model_len=length, **loading) as llm:
        assert tokens(llm, prompts[:1]) == (expected[:1], [0]), "alone"
        found, cached = tokens(llm, prompts)
        assert found == expected and cached[0] == (len(prompts[0]) - 1) // 16 * 16 > 0, "with a reused prefix"
        room = llm.sequence_bytes + llm.page_bytes
    with anychip.LLM(source, device, max_model_len=length, max_num_batched_tokens=45, **loading) as llm:
        assert tokens(llm, prompts)[0] == expected, "in a mixed batch"
    with anychip.LLM(source, device, kv_cache_bytes=room, **loading) as llm:
        assert tokens(llm, prompts[::-1])[0] == expected[::-1], "after preemption"
        assert llm.stats().preemptions and llm.stats().free_pages == llm.stats().pages


def assert_family(model, source, device, count=24, **loading):
    ids = torch.randint(300, (400,), generator=torch.Generator().manual_seed(0), device="cpu").tolist()
    prompts = [ids[:139], ids[:50] + ids[200:214], ids[300:301], ids[310:341], ids[350:381]]
    assert_greedy(source, device, prompts, [greedy(model, prompt, count) for prompt in prompts], count, **loading)
