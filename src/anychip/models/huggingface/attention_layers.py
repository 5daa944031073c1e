"""The cache that each layer of a decoder needs, found by a call on fake tensors.

The steps are checked on short prompts, so what changes only late in a sequence has to be found here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from anychip.core.paging import PAGE, CacheGroup
from anychip.errors import CompileError
from anychip.frontend.module.copying import private_copy
from anychip.models.huggingface import decoders
from anychip.models.huggingface.numbering import NumberingWatch

_FAR, _ENCODED = 2**20, 2  # tokens: past any window, and of a made-up encoder's result
# Options of the attention interface that a step follows, or that do not change the result.
_KNOWN = {"scaling", "softcap", "is_causal", "sliding_window", "s_aux", "position_bias"}
_KNOWN |= {"dropout", "position_ids", "use_cache", "cache_position", "output_attentions", "output_hidden_states"}
_KNOWN |= {"return_dict", "logits_to_keep", "output_router_logits"}
_STATES = {"linear_attention": 2, "conv": 1}  # that a layer of each of transformers' recurrent types takes, at least
LAYER_TYPES = {"full_attention", "sliding_attention", *_STATES}
_ORDER = ("full", "sliding", "recurrent", "cross")


@dataclass(frozen=True)
class Cache:
    """One input of the step."""

    kind: Any  # as for a `CacheGroup`
    shape: tuple[int, ...]  # of a page
    dtype: torch.dtype
    window: int = 0


@dataclass
class Survey:
    """The caches in the order of their first use, and the one that each layer's call uses."""

    caches: list[Cache] = field(default_factory=list)
    uses: list[int] = field(default_factory=list)
    renumbers: bool = False  # the model counts its tokens, and has to be given their positions in another way

    def groups(self, max_encoded: int) -> tuple[CacheGroup, ...]:
        kinds = sorted({(x.kind, x.window) for x in self.caches}, key=lambda each: (_ORDER.index(each[0]), each[1]))
        return tuple(
            CacheGroup(
                kind,
                tuple(n for n, cache in enumerate(self.caches) if (cache.kind, cache.window) == (kind, window)),
                max_encoded if kind == "cross" else window,
            )
            for kind, window in kinds
        )


def survey(model: Any, max_length: int | None, encoder_width: int | None) -> Survey:
    """Raises `CompileError` with the reason if a step could not do as the layers do."""
    length = min(max_length or _FAR, _FAR) - 1 | 1  # odd, unlike the sizes of a model's own tables
    for renumbers in (False, True):
        surveyor = _Surveyor(Survey(renumbers=renumbers))
        if not _numbers_its_tokens(model, surveyor, length, encoder_width):
            break
    else:
        raise CompileError("it numbers its tokens itself, and not by position_ids")
    found, config = surveyor.finish(), model.config.get_text_config(decoder=True)
    kinds = [found.caches[n].kind for n in found.uses]
    layers = config.num_hidden_layers  # a model that was cut short may list more types
    types = (getattr(config, "layer_types", None) or ["full_attention"] * layers)[:layers]
    attending = sum(each not in _STATES for each in types)
    if (count := len(kinds) - kinds.count("recurrent") - kinds.count("cross")) < attending and not encoder_width:
        raise CompileError(f"only {count} of its {attending} layers use attention")
    if kinds.count("recurrent") < sum(_STATES.get(each, 0) for each in types):
        raise CompileError("its recurrent layers are other than the gated delta rule and the short convolution")
    if encoder_width and not 0 < kinds.count("cross") <= count:
        raise CompileError("its decoder does not use transformers' attention interface")
    return found


def _numbers_its_tokens(model: Any, surveyor: "_Surveyor", length: int, encoder_width: int | None) -> bool:
    with torch.no_grad(), torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        hollow: Any = private_copy(model, lambda _, tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
        decoders.use_attention(hollow, "anychip_survey", _mask)
        ids, surveyor.saves = torch.zeros(length, dtype=torch.long), torch.empty(length, dtype=torch.int32)
        encoded = torch.empty(_ENCODED, encoder_width, dtype=model.dtype) if encoder_width else None
        more = {f"{'decoder_' * bool(encoder_width)}attention_mask": ids[None] + 1}  # or it looks for packed texts
        try:
            with NumberingWatch(length, [*hollow.parameters(), *hollow.buffers()]) as numbering:
                renumbers = surveyor.survey.renumbers
                logits = decoders.logits(type(model), hollow, surveyor, ids, ids, renumbers, encoded, ids[:2], **more)
        except CompileError:
            raise
        except Exception as error:
            raise CompileError(f"the code of {type(model).__name__} does not run on a paged KV cache") from error
    return bool(numbering.reaches(logits))


class _Surveyor:
    """A `decoders.Handler` that notes what each layer asks for."""

    saves: Tensor

    def __init__(self, survey: Survey):
        self.survey, self.calls = survey, 0
        self._keys: dict[int, Tensor] = {}  # by cache
        self._masks: list[tuple[int, Any]] = []  # of each call of self-attention, with its cache

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        function, is_cross = getattr(mask, "function", None), k.shape[2] == _ENCODED
        if not is_cross and (not causal or (mask is not None and function is None) or k.shape[2] != q.shape[2]):
            raise CompileError("its attention is not plainly causal")
        given = [name for name, value in options.items() if value is not None and value is not False]
        if unknown := [name for name in given if name not in _KNOWN]:
            raise CompileError(f"its attention takes {', '.join(unknown)}")
        if not is_cross and "position_bias" in given and options["position_bias"].shape[-1] != 1:
            raise CompileError("its attention has a bias that is not a table by distance")
        cache = next((n for n, earlier in self._keys.items() if earlier is k), len(self.survey.caches))
        shape = 2, k.shape[1], PAGE, max(k.shape[3], v.shape[3])
        self._use(cache, Cache("cross" if is_cross else "full", shape, v.dtype))
        self._keys[cache] = k
        self._masks += [] if is_cross else [(cache, function)]
        mixed = q[..., :1] + k[:, :1, :1, :1] + v[:, :1, :1]  # so that what reaches them reaches the logits
        return mixed.transpose(1, 2).to(v.dtype).contiguous()

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        self._use(len(self.survey.caches), Cache("recurrent", tuple(shape), dtype))
        return torch.empty(2, *shape, dtype=dtype), torch.empty(1, 3, dtype=torch.int32), self.saves

    def put(self, cache: Tensor) -> None:
        pass

    def finish(self) -> Survey:
        """The survey, with the windows. Those take real tensors to find."""
        caches, by_mask = self.survey.caches, {mask: _window(mask) for mask in {mask for _, mask in self._masks}}
        windows = {(cache, by_mask[mask]) for cache, mask in self._masks}
        if len(windows) > len(dict(windows)):
            raise CompileError("layers that share their keys have different windows")
        for cache, window in windows:
            caches[cache] = Cache("sliding" if window else "full", caches[cache].shape, caches[cache].dtype, window)
        return self.survey

    def _use(self, number: int, cache: Cache) -> None:
        self.calls += 1
        self.survey.uses.append(number)
        self.survey.caches += [cache] * (number == len(self.survey.caches))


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


def _mask(q_length: int, kv_length: int, mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
    """A stand-in mask that remembers its function.

    Code that edits this tensor makes another, which has no `function`.
    """
    mask: Any = torch.empty(1, 1, q_length, kv_length, dtype=torch.bool)
    mask.function = mask_function
    return mask  # type: ignore[no-any-return]
