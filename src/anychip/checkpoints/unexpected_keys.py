"""Find the unexpected keys that matter: tensors that the model does not read, and that would change its answer.

A tensor counts as one that would, unless it is of a kind that is known not to.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence

from anychip.artifact.provenance import ModelFamily
from anychip.core.dtypes import Array

ADAPTER_ADVICE = "Merge the adapter into the weights first, as PEFT's merge_and_unload() does."
_ADAPTER = re.compile(r"(^|[._])(lora|ia3|adapters?|modules_to_save|prompt_encoder|prompt_embeddings)([._]|$)")
_SCALE = re.compile(r"(^|\.)(qweight|qzeros|scales|weight_packed|SCB|(weight|input|output|pre_quant)_\w*scale\w*)$")
# Counters, what only training reads, and buffers that are computed from the config.
_IDLE = re.compile(
    r"(^|\.)(num_batches_tracked|mask_token|masked_spec_embed|position_ids|token_type_ids|inv_freq|(cos|sin)_cached"
    r"|masked_bias|causal_mask|relative_position_index|_float_tensor|(encoder|decoder)\.version"
    r"|EncDecAttention\.relative_attention_bias\.weight)$"
)
_MASK = re.compile(r"(^|\.)(attn|attention)\.bias$")
# They read what the model gives, for another task or for training.
_HEADS = re.compile(
    r"(pooler|cls|lm_head|embed_out|proj_out|final_logits_bias|vocab_(transform|layer_norm|projector)|\w+_predictions"
    r"|predictions|generator_lm_head|mlm_layer|(pre_|sop_)?classifier|classification_head|score|qa_outputs"
    r"|multiple_choice_head|v_head|value_head|medusa_head|mtp\w*|quantizer|project_(q|hid))(\.|$)"
)


def consequential(
    names: Iterable[str],
    value: Callable[[str], Array],
    known: Collection[str],
    family: ModelFamily | None,
    prefixed: bool = False,
) -> list[str]:
    """The unexpected keys that would change the answer.

    `known` are the model's own names. `prefixed` says that the checkpoint is of a model with a head.
    """
    modules, roots = {_module(name) for name in known}, {name.partition(".")[0] for name in known}

    def is_idle(name: str) -> bool:
        if is_adapter(name):
            return False
        if _is_inert(name, value):
            return True
        if family is None:
            return False
        if any(re.search(pattern, name) for pattern in family.ignored):
            return True
        if _within(name, modules):
            return False
        inner = name.removeprefix(f"{family.prefix}.")
        beside_the_base = prefixed and inner == name and name.partition(".")[0] not in roots
        return bool(_HEADS.match(inner)) or (family.headless and beside_the_base)

    return sorted(name for name in names if not is_idle(name))


def attached(names: Iterable[str], value: Callable[[str], Array], read: Collection[str]) -> list[str]:
    """The unexpected keys that extend or repeat a layer of the model.

    It serves where its unread names are not known.
    """
    modules = {_module(name) for name in read} - {""}
    layers = {name[: index.end()] for name in read for index in re.finditer(r"(^|\.)\d+(?=\.)", name)}
    patterns = {re.sub(r"\d+", "#", name) for name in read}

    def is_attached(name: str) -> bool:
        if is_adapter(name) or _SCALE.search(name):
            return True
        if _is_inert(name, value):
            return False
        if name == "bias" and "weight" in read:
            return True
        inside = _module(name) in modules or any(name.startswith(f"{layer}.") for layer in layers)
        numbered = name.partition(".")[0].isdigit() and any(layer.isdigit() for layer in layers)
        return inside or numbered or re.sub(r"\d+", "#", name) in patterns

    return sorted(filter(is_attached, names))


def is_adapter(name: str) -> bool:
    return bool(_ADAPTER.search(name))


def explain(names: Sequence[str], otherwise: str) -> str:
    """The rest of a sentence that begins with "has", and the way out."""
    advice = otherwise
    if any(map(is_adapter, names)):
        advice = ADAPTER_ADVICE
    elif any(_SCALE.search(name) for name in names):
        advice = "They belong to a quantization that is not applied here. Use the float checkpoint."
    return f"tensors that would change the answer, and that the model does not read: {listed(names)}. {advice}"


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _is_inert(name: str, value: Callable[[str], Array]) -> bool:
    if _IDLE.search(name):
        return True
    if name.rpartition(".")[2] != "bias":
        return False
    bias = value(name)
    # GPT-2 and its kin called their causal mask a bias, and AutoGPTQ gives every layer a bias of zeros.
    return not bias.any() or (bias.ndim == 4 and bool(_MASK.search(name)))


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _within(name: str, modules: Collection[str]) -> bool:
    """Whether it is part of a module that has tensors of its own."""
    while name := _module(name):
        if name in modules:
            return True
    return False
