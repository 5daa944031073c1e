"""The shapes of large mixtures of experts with seeded weights, and what PyTorch makes of them.

Every layer's experts have the same values, which saves minutes of seeding and rounding. On the card each has a copy.
"""

import functools
from unittest import mock

import torch
import transformers as hf

import anychip
from anychip.core.dtypes import to_numpy
from anychip.weights import derivations
from anychip.weights.packing import MXFP4
from anychip.weights.seeded import shared_by_layers
from cases.llama import PROMPT

CONFIGS = {
    "qwen3-30b-a3b": lambda layers: hf.Qwen3MoeConfig(
        num_hidden_layers=layers or 48, head_dim=128, norm_topk_prob=True, max_position_embeddings=40960
    ),
    "gpt-oss-20b": lambda layers: hf.GptOssConfig(num_hidden_layers=layers or 24, num_local_experts=32),
}
RECIPES = {"gpt-oss-20b": anychip.Quantization("mxfp4", skip=["self_attn", "lm_head"], embeddings="float")}


def make(name, layers=0):
    with torch.device("meta"):
        return hf.AutoModelForCausalLM.from_config(CONFIGS[name](layers), dtype=torch.bfloat16).eval()


def build(name, targets, layers=0):
    return anychip.compile(make(name, layers), targets=targets, quantize=RECIPES.get(name), strict=True)


def _on_mxfp4_grid(shape):
    """[experts, inputs, outputs], as a view of the rows that the scheme rounds. It changes none of these values."""
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cuda").bfloat16() / 256
    codes = torch.randint(16, (shape[0], shape[2], shape[1]), device="cuda", dtype=torch.int32)
    codes[..., ::32] |= 7
    return torch.cat([levels, -levels])[codes].mT


def seeded(name, layers=0):
    """The model on the card. Its embeddings are so large that tokens stay apart, and choose different experts."""
    torch.manual_seed(0)
    model, made = make(name, layers), {}
    for key, empty in model.state_dict().items():
        shared = shared_by_layers(key) if empty.ndim == 3 else key
        if shared not in made and empty.ndim == 3 and name in RECIPES:
            made[shared] = _on_mxfp4_grid(empty.shape)
        elif shared not in made:
            mean, spread = (1, 0.02) if "norm" in key else (0, 8 if "embed_tokens" in key else 0.02)
            made[shared] = torch.empty_like(empty, device="cuda").normal_(mean, spread)
        made[key] = made[shared]
    model.load_state_dict({key: made[key] for key in model.state_dict()}, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).cuda()
    model.set_experts_implementation("eager")
    return model.requires_grad_(False)


def load(path, device, model, **options):
    copy, make_weight, made = {}, derivations.WeightBuilder.__call__, {}
    for tensor in model.state_dict().values():
        if tensor.data_ptr() not in copy:
            copy[tensor.data_ptr()] = to_numpy(tensor.cpu())
    weights = {key: copy[tensor.data_ptr()] for key, tensor in model.state_dict().items()}

    @functools.wraps(make_weight)
    def rounded_once(builder, derivation):
        if derivation.transform != "quantize":
            return make_weight(builder, derivation)
        if (key := shared_by_layers(repr(derivation))) not in made:
            made[key] = make_weight(builder, derivation)
        return made[key]

    torch.cuda.empty_cache()
    with mock.patch.object(derivations.WeightBuilder, "__call__", rounded_once):
        return anychip.LLM(path, device, weights, max_model_len=4096, check=False, **options)


def gap(model, tokens, likeliest):
    """The largest difference of a `llama.probe` from PyTorch."""
    logits = model(torch.tensor([PROMPT + tokens], device="cuda")).logits[0, len(PROMPT) - 1 : -1]
    steps = zip(likeliest, logits.float().log_softmax(-1).cpu(), strict=True)
    return max(abs(logprob - float(theirs[token])) for ours, theirs in steps for token, logprob in ours.items())


def experts_touched(model, sequences):
    """How many experts the sequences' last tokens choose between them, on average over the layers."""
    counts, ids = [], torch.tensor(sequences, device="cuda")

    def count(_, args):
        counts.append(len(args[1].unflatten(0, ids.shape)[:, -1].unique()))

    hooks = [layer.mlp.experts.register_forward_pre_hook(count) for layer in model.model.layers]
    model.model(ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return sum(counts) / len(counts)


def sizes(model, name):
    """`active_bytes` are the weights that one token reads. Of the embedding table it reads only a row."""
    experts, slots = len(model.model.layers[0].mlp.experts.down_proj), model.config.num_experts_per_tok
    active = 0
    for key, tensor in model.state_dict().items():
        size = (
            MXFP4.size((tensor[:, 0].numel(), tensor.shape[1]))
            if tensor.ndim == 3 and name in RECIPES
            else tensor.nbytes
        )
        active += 0 if "embed_tokens" in key else size * slots // experts if ".experts." in key else size
    return {"experts": experts, "slots": slots, "active_bytes": active}
