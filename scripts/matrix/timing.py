"""Time one call beside PyTorch's ways of making it, and against the most that the device can multiply and move."""

import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import suites
import torch
import torch._inductor.config
import transformers as hf
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MODES = ("reduce-overhead", "max-autotune")
_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
_WARM_UP = 5  # turns. torch.compile records its CUDA graph in the first three.
Contender = Callable[[], Any]


class Race:
    def __init__(self, ours: Contender, module: torch.nn.Module, call: suites.Call, modes: list[str]):
        """Builds and warms every contender."""
        eager, self._first = partial(module, *call[0], **call[1]), pytree.tree_leaves(call)[0]
        self._contenders = {"anychip": ours, "eager": eager}
        if not isinstance(module, suites.Function):
            with torch._inductor.config.patch(freezing=True):
                for mode in modes:
                    compiled = torch.compile(module, mode=mode, dynamic=False)
                    self._contenders[mode] = partial(compiled, *call[0], **call[1])
                    medians({mode: self._contenders[mode]}, 0)
        elif self._first.ndim == 4 and self._first.is_cuda:
            self._contenders |= {f"SDPA by {name}": partial(_through, way, eager) for name, way in _BACKENDS.items()}
        medians(self._contenders, 0)
        with FlopCounterMode(display=False, custom_mapping=_ATTENTIONS) as counter:
            tensors = pytree.tree_leaves([call, list(module.parameters()), eager()])
        self._operations, self._dtype = counter.get_total_flops(), next(module.parameters(), self._first).dtype
        self._bytes = sum(x.nbytes for x in tensors if isinstance(x, torch.Tensor))

    def run(self) -> dict[str, Any]:
        ms, device = medians(self._contenders), self._first.device
        return {
            "shape": list(self._first.shape),
            "ms": ms,
            "share": self._operations / ms["anychip"] / _peak(device, self._dtype),
            "bandwidth": self._bytes / ms["anychip"] / bandwidth(device),
        }


def without_masks(model: hf.PreTrainedModel) -> None:
    """Under torch.compile, transformers builds a mask though none was given, which rules out the quickest SDPA."""
    hf.AttentionInterface.register("unmasked", sdpa_attention_forward)
    model.set_attn_implementation("unmasked")


def _attention_operations(names: list[str], *args: Any, **kwargs: Any) -> int:
    """PyTorch's own count refuses grouped heads, and includes the half that a causal mask hides."""
    given = dict(zip(names, args, strict=False)) | kwargs
    return 4 * given["query"].numel() * given["key"][-2] // (1 + given.get("is_causal", False))


_OPS = [getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention") for name in ("cudnn", "flash", "efficient")]
_ATTENTIONS = {op: partial(_attention_operations, [each.name for each in op.default._schema.arguments]) for op in _OPS}


def _through(backend: SDPBackend, contender: Contender) -> Any:
    with sdpa_kernel(backend):
        return contender()


def medians(contenders: dict[str, Contender], seconds: float = 1.0) -> dict[str, float]:
    """Milliseconds, taking turns, with the device synchronised inside the timed region."""

    def once(contender: Contender) -> float:
        start = time.perf_counter()
        contender()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    for contender in [*contenders.values()] * _WARM_UP:
        once(contender)
    turns, end = [], time.perf_counter() + seconds
    while len(turns) < 10 or time.perf_counter() < end:
        turns.append([once(contender) for contender in contenders.values()])
    return dict(zip(contenders, map(statistics.median, zip(*turns, strict=True)), strict=True))


@cache
def _peak(device: torch.device, dtype: torch.dtype) -> float:
    """Operations in a millisecond, for PyTorch's product of large matrices."""
    size = 8192 if device.type == "cuda" else 512
    x, y = torch.randn(2, size, size, device=device, dtype=dtype)
    return 2 * size**3 / medians({"product": partial(torch.matmul, x, y)}, 0.1)["product"]


@cache
def bandwidth(device: torch.device) -> float:
    """Bytes that a copy reads and writes in a millisecond."""
    x, y = torch.randn(2, 1 << (29 if device.type == "cuda" else 24), device=device)
    return 2 * x.nbytes / medians({"copy": partial(x.copy_, y)}, 0.05)["copy"]


def describe(result: dict[str, Any]) -> str:
    ours = result["ms"]["anychip"]
    peers = (f"; {name} {ms:.3f} ms, {ms / ours:.2f}x ours" for name, ms in result["ms"].items() if name != "anychip")
    shares = f"{result['share']:.0%} of the matmul rate, {result['bandwidth']:.0%} of the bandwidth"
    return f"{result['shape']}: {ours:.3f} ms, {shares}{''.join(peers)}"


def summary(results: list[dict[str, Any]]) -> str:
    """torch.compile counts at its faster mode."""
    times = [result["ms"] for result in results if any(mode in result["ms"] for mode in MODES)]
    ratios = [min(ms[mode] for mode in MODES if mode in ms) / ms["anychip"] for ms in times]
    if not ratios:
        return ""
    mean = statistics.geometric_mean(ratios)
    return f"torch.compile's time over ours: geometric mean {mean:.2f}, least {min(ratios):.2f}\n"
