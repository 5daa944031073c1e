"""Llama's shapes with seeded weights, and how far an answer is from PyTorch's. Uses only the public API."""

import torch
import transformers as hf

import anychip

SHAPES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},  # Llama-3.1-8B
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},  # 3.2
}
SCHEMES = {"bf16": None, "fp8": "fp8", "int4": "int4"}
PROMPT = list(range(1000, 1032))
PROBE = {"max_tokens": 16, "temperature": 0, "logprobs": 20, "ignore_eos": True}
MAX_GAP = 1  # an unrelated model's is about 8


def make(device, shape):
    torch.manual_seed(0)
    config = hf.LlamaConfig(vocab_size=128256, max_position_embeddings=131072, num_key_value_heads=8, **SHAPES[shape])
    with torch.device(device):
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def build(name, targets, shape="8b", **options):
    return anychip.compile(make("meta", shape), targets=targets, quantize=SCHEMES[name], **options)


def load(path, device, kv_cache_bytes, shape="8b", **options):
    weights = make("cuda", shape).cpu().state_dict()
    torch.cuda.empty_cache()
    return anychip.LLM(path, device, weights, max_model_len=4352, kv_cache_bytes=kv_cache_bytes, check=False, **options)


def probe(llm):
    """The tokens after PROMPT, and for each the log-probabilities of the likeliest."""
    (answer,) = llm.generate(PROMPT, **PROBE)
    return answer.token_ids, [step.top for step in answer.logprobs]


@torch.no_grad()
def _round_to_int4(model):
    """As the scheme does: linear layers in groups of 32 with a zero point, and the table to int8."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer.weight is not model.get_input_embeddings().weight:
            groups = layer.weight.float().unflatten(1, (-1, 32))
            low, high = groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
            step = (high / 15 - low / 15).bfloat16().float()
            least = (low / step).round().clamp(min=-15)
            layer.weight.copy_(((groups / step).round().clamp(least, least + 15) * step).flatten(1))
        elif isinstance(layer, torch.nn.Embedding):
            step = layer.weight.float().abs().amax(1, True) / 127
            layer.weight.copy_((layer.weight / step).round() * step)


def _in_fp8(rows):
    scale = rows.float().abs().amax(-1, True) / 448
    return ((rows / scale).to(torch.float8_e4m3fn).float() * scale).to(rows.dtype)


@torch.no_grad()
def gap(name, tokens, likeliest, shape="8b"):
    """The largest difference of a `probe` from PyTorch with the same weights.

    Inputs that are rounded to fp8 move a seeded model far, and the last bit decides where. So in fp8 it is a share of
    twice the difference that rounding them makes in PyTorch.
    """
    model = make("cuda", shape)
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]

    def logprobs():
        logits = model(torch.tensor([PROMPT + tokens], device="cuda")).logits[0, len(PROMPT) - 1 : -1]
        rows = zip(likeliest, logits.float().log_softmax(-1).cpu(), strict=True)
        return torch.cat([row[list(top)] for top, row in rows])

    if name == "int4":
        _round_to_int4(model)
    for layer in layers * (name == "fp8"):
        layer.weight.copy_(_in_fp8(layer.weight))
    exact = logprobs()
    found = (torch.tensor([logprob for top in likeliest for logprob in top.values()]) - exact).abs().max().item()
    if name != "fp8":
        return found
    for layer in layers:
        layer.register_forward_pre_hook(lambda _, given: _in_fp8(*given))
    return found / (2 * (logprobs() - exact).abs().max().item())
