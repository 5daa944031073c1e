"""Time one call beside PyTorch's ways of making it, and against the most that the device can multiply."""

import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import suites
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

MODES = ("reduce-overhead", "max-autotune")
_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
_WARM_UP = 5  # turns. torch.compile records its CUDA graph in the first three.
Contender = Callable[[], Any]


def race(ours: Contender, module: torch.nn.Module, call: suites.Call, modes: list[str]) -> dict[str, Any]:
    eager, first = partial(module, *call[0], **call[1]), pytree.tree_leaves(call)[0]
    contenders = {"anychip": ours, "eager": eager}
    if isinstance(module, suites.Function) and first.ndim == 4 and first.is_cuda:
        contenders |= {f"SDPA by {name}": partial(_through, backend, eager) for name, backend in _BACKENDS.items()}
    if not isinstance(module, suites.Function):
        contenders |= {
            mode: partial(torch.compile(module, mode=mode, dynamic=False), *call[0], **call[1]) for mode in modes
        }
    ms = _medians(contenders)
    with FlopCounterMode(display=False) as counter:
        eager()
    share = counter.get_total_flops() / ms["anychip"] / _peak(first.device, next(module.parameters(), first).dtype)
    return {"shape": list(first.shape), "ms": ms, "share": share}


def _through(backend: SDPBackend, contender: Contender) -> Any:
    with sdpa_kernel(backend):
        return contender()


def _medians(contenders: dict[str, Contender], seconds: float = 1.5) -> dict[str, float]:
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
    return 2 * size**3 / _medians({"product": partial(torch.matmul, x, y)}, 0.1)["product"]


def describe(result: dict[str, Any]) -> str:
    ours = result["ms"]["anychip"]
    peers = (f"; {name} {ms:.3f} ms, {ms / ours:.2f}x ours" for name, ms in result["ms"].items() if name != "anychip")
    return f"{result['shape']}: {ours:.3f} ms, {result['share']:.0%} of the matmul rate{''.join(peers)}"


def summary(results: list[dict[str, Any]]) -> str:
    """torch.compile counts at its faster mode."""
    times = [result["ms"] for result in results if any(mode in result["ms"] for mode in MODES)]
    ratios = [min(ms[mode] for mode in MODES if mode in ms) / ms["anychip"] for ms in times]
    if not ratios:
        return ""
    mean = statistics.geometric_mean(ratios)
    return f"torch.compile's time over ours: geometric mean {mean:.2f}, least {min(ratios):.2f}\n"
