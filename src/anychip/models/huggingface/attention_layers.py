"""The KV heads and the sliding window of each attention layer of a causal LM, found by a call on fake tensors.

The steps are checked on short prompts, so what changes only late in a sequence has to be found here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from anychip.errors import CompileError
from anychip.frontend.module.copying import private_copy

_NAME = "anychip_survey"
_FAR = 2**20  # tokens, past any window
# Options of the attention interface that a step follows, or that do not change the result.
_KNOWN = {"scaling", "softcap", "is_causal", "sliding_window"}
_KNOWN |= {"dropout", "position_ids", "use_cache", "cache_position", "output_attentions", "output_hidden_states"}
_INDEXING = ("aten::index", "aten::gather", "aten::scatter", "aten::take")


@dataclass(frozen=True)
class Layer:
    """The shape of one layer's KV cache, and its sliding window."""

    heads: int  # of keys and values
    head_size: int
    dtype: torch.dtype
    window: int  # 0 for none


def layers(model: Any, max_length: int | None) -> list[Layer]:
    """The attention layers, in the order of their calls.

    Raises `CompileError` with the reason if a step could not do as they do.
    """
    length = min(max_length or _FAR, _FAR) - 1 | 1  # odd, unlike the sizes of a model's own tables
    calls: list[tuple[Tensor, Any]] = []
    with torch.no_grad(), torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        hollow: Any = private_copy(model, lambda _, tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
        use_attention(hollow, _NAME)
        ids = torch.zeros(1, length, dtype=torch.long)
        given = {"input_ids": ids, "position_ids": ids, "attention_mask": ids + 1, _NAME: calls}
        try:
            with _Numbering(length) as numbering:
                logits = type(model).forward(hollow, **given, use_cache=False, return_dict=True).logits
        except CompileError:
            raise
        except Exception as error:
            raise CompileError(f"it fails with paged attention: {error!r:.200}") from error
    if numbering.reaches(logits):
        raise CompileError("it numbers its tokens itself, and not by position_ids")
    if len(calls) != model.config.num_hidden_layers:
        raise CompileError(f"only {len(calls)} of its {model.config.num_hidden_layers} layers use attention")
    windows = {mask: _window(mask) for mask in {mask for _, mask in calls}}
    return [Layer(v.shape[1], v.shape[3], v.dtype, windows[mask]) for v, mask in calls]


def use_attention(model: Any, name: str) -> None:
    for part in model.modules():
        if isinstance(getattr(part, "config", None), transformers.PreTrainedConfig):
            part.config._attn_implementation = name


def _window(mask: Callable[..., Tensor] | None) -> int:
    """A layer's sliding window, which its mask decides.

    Only FlashAttention reads a layer's `sliding_window`, and some models set it to no effect.
    """
    if mask is None:
        return 0
    keys, queries = torch.arange(_FAR), torch.tensor([[_FAR - 1], [_FAR - 2], [_FAR // 3], [0]])
    try:
        seen = mask(keys[0], keys[0], queries, keys).expand(len(queries), _FAR)
    except Exception as error:  # it reads tensors of the call
        raise CompileError("its mask is neither causal nor a sliding window") from error
    window = int(seen[0].sum())
    if not window or not seen.equal((keys <= queries) & (keys > queries - window)):
        raise CompileError("its mask is neither causal nor a sliding window")
    return window % _FAR


class _Numbering(TorchDispatchMode):
    """Follows the values that come from `arange(length)`. In a step, a token's row is not its position."""

    def __init__(self, length: int):
        super().__init__()  # type: ignore[no-untyped-call]
        self._length, self._reached = length, dict[int, Tensor]()

    def reaches(self, values: Any) -> bool:
        return bool(self._reached) and any(id(value) in self._reached for value in pytree.tree_leaves(values))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        result, name = op(*args, **kwargs or {}), op.name()
        numbers = name.startswith("aten::arange") and len(result) == self._length
        # An index only picks rows, as a mixture of experts does.
        read = [x for x in args if torch.is_tensor(x) and x.is_floating_point()] if name.startswith(_INDEXING) else args
        if numbers or self.reaches(read):
            self._reached |= {id(each): each for each in pytree.tree_leaves(result) if torch.is_tensor(each)}
        return result


def _mask(q_length: int, kv_length: int, mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
    """A stand-in mask that remembers its function.

    Code that edits this tensor makes another, which has no `function`.
    """
    mask: Any = torch.empty(1, 1, q_length, kv_length, dtype=torch.bool)
    mask.function = mask_function
    return mask  # type: ignore[no-any-return]


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if (calls := options.pop(_NAME, None)) is None:
        raise CompileError("its layers do not pass keyword arguments on to their attention")
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    mask = getattr(attention_mask, "function", None)
    if not causal or (attention_mask is not None and mask is None):
        raise CompileError("its attention is not plainly causal")
    given = [name for name, value in options.items() if value is not None and value is not False]
    if unknown := [name for name in given if name not in _KNOWN]:
        raise CompileError(f"its attention takes {', '.join(unknown)}")
    if k.shape != v.shape:
        raise CompileError("its keys and values differ in size")
    calls.append((v, mask))
    return (q + k[:, :1] + v[:, :1]).transpose(1, 2).to(v.dtype).contiguous(), None


transformers.AttentionInterface.register(_NAME, _attention)
transformers.AttentionMaskInterface.register(_NAME, _mask)
