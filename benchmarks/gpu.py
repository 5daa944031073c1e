"""Models and heavy ops in f16 on a card, beside PyTorch's ways of running them. The weights are seeded."""

import argparse
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._inductor.config
import transformers as hf
from cases import suites
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import anychip
from benchmarks import harness
from benchmarks.checkout import File
from benchmarks.run import OURS, Benchmark, Rows, Run

MODES, TOLERANCE = ("reduce-overhead", "max-autotune"), 1e-2
# For each case of the suite "race", a label for each of its timed calls.
MODEL_LABELS = {
    "bert-base": ["BERT-base, 1x128", "BERT-base, 32x128, padded"],
    "vit-base": ["ViT-base, 32 images"],
    "resnet-50": ["ResNet-50, 1 image", "ResNet-50, 64 images"],
    "whisper-small-encoder": ["Whisper-small's encoder"],
    "llama-1b": ["Llama-3.2-1B's shape, 2,048 tokens"],
}
OP_LABELS = {
    "attention": ["Attention 4x16x4096x128"],
    "attention-causal": ["The same, causal"],
    "matmul-4096": ["Matmul 4096³"],
    "matmul-8192": ["Matmul 8192³"],
}
_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def build(suite: str, name: str, targets: str) -> anychip.Artifact:
    case = suites.make(suites.recipes(suite)[name], "meta")
    args, kwargs = case.example or (None, None)
    return anychip.compile(case.module, args, kwargs, case.dynamic_shapes, targets, "f16", generate=False)


def files(name: str, options: argparse.Namespace) -> dict[str, File]:
    return {f"gpu.{name}": File(partial(build, "race", name, options.targets), weights=False)}


def seeded(suite: str, name: str) -> suites.Case:
    recipe = suites.recipes(suite)[name]
    return suites.make(recipe, suites.home(recipe))


def caller(path: Path, name: str, device: str) -> Callable[[int], Any]:
    """Makes the call at a position."""
    case = seeded("race", name)
    model = anychip.load(path, device, case.module.state_dict(), check=False)
    calls = [suites.moved(call, suites.place(device), torch.half) for call in case.calls]
    calls = [partial(model, *args, **kwargs) for args, kwargs in calls]
    return lambda position: calls[position]()


def sample(output: Any) -> np.ndarray:
    """Up to about four million elements from all over the first result."""
    flat = pytree.tree_leaves(output)[0].flatten()
    return flat[:: len(flat) >> 22 | 1].float().numpy(force=True)


def _through(backend: SDPBackend, call: Callable[[], Any]) -> Any:
    with sdpa_kernel(backend):
        return call()


def peers(module: torch.nn.Module, call: suites.Call, modes: Sequence[str]) -> dict[str, Callable[[], Any]]:
    """PyTorch's ways to make a call. torch.compile gets the exact shape and frozen weights, and is built here."""
    found, first = {"eager": partial(module, *call[0], **call[1])}, pytree.tree_leaves(call)[0]
    if isinstance(module, suites.Function):
        ways = _BACKENDS if first.ndim == 4 and first.is_cuda else {}
        return found | {f"SDPA by {name}": partial(_through, way, found["eager"]) for name, way in ways.items()}
    if isinstance(module, hf.PreTrainedModel) and "attention_mask" not in call[1]:
        # Under torch.compile, transformers builds a mask though none was given, which rules out the quickest SDPA.
        hf.AttentionInterface.register("unmasked", sdpa_attention_forward)
        module.set_attn_implementation("unmasked")
    for mode in modes:
        found[mode] = partial(torch.compile(module, mode=mode, dynamic=False), *call[0], **call[1])
        with torch._inductor.config.patch(freezing=True):
            found[mode]()
    return found


def _attention_operations(names: list[str], *args: Any, **kwargs: Any) -> int:
    """PyTorch's own count refuses grouped heads, and includes the half that a causal mask hides."""
    given = dict(zip(names, args, strict=False)) | kwargs
    return 4 * given["query"].numel() * given["key"][-2] // (1 + given.get("is_causal", False))


def operations(call: Callable[[], Any]) -> int:
    ops = [getattr(torch.ops.aten, f"_scaled_dot_product_{way}_attention") for way in ("cudnn", "flash", "efficient")]
    counts = {op: partial(_attention_operations, [each.name for each in op.default._schema.arguments]) for op in ops}
    with FlopCounterMode(display=False, custom_mapping=counts) as counter:
        call()
    return counter.get_total_flops()


def _rate(amount: int, call: Callable[[], Any]) -> float:
    return amount / harness.medians(harness.race({"": harness.timed(call)}, harness.Pace(5, 0.02, 0.02)))[""]


@cache
def matmul_rate(device: str) -> float:
    """Operations in a millisecond, for PyTorch's product of large matrices in f16."""
    size = 8192 if device == "cuda" else 256
    return _rate(2 * size**3, partial(torch.matmul, *torch.randn(2, size, size, device=device, dtype=torch.half)))


def bandwidth() -> float:
    """Bytes that a copy on the card reads and writes in a millisecond."""
    x, y = torch.randn(2, 1 << 29, device="cuda")
    return _rate(2 * x.nbytes, partial(x.copy_, y))


@torch.no_grad()
def measure(name: str, run: Run) -> Rows:
    """The error is against PyTorch in f32, on inputs that were rounded to f16."""
    case, place, rows = seeded("race", name), suites.place(run.options.device), {}
    workers = run.start(f"gpu.{name}", caller, name, run.options.device)
    twin = suites.narrowed(case.module.to(place), torch.half) if run.options.peers else None
    for position, label in zip(case.timed, (MODEL_LABELS | OP_LABELS)[name], strict=True):
        call = suites.moved(case.calls[position], place, torch.half)
        args, kwargs = suites.moved(call, place, torch.float32)
        expected = sample(case.module.to(place)(*args, **kwargs))
        others = peers(twin, call, MODES) if twin else {}
        found = {who: worker.call(position, then=sample) for who, worker in workers.items()}
        found |= {who: sample(other()) for who, other in others.items()}
        errors = {who: harness.checked_error(who, x, expected, TOLERANCE) for who, x in found.items()}
        contenders = {who: worker.timed(position) for who, worker in workers.items()}
        ms = run.race(label, contenders | {who: harness.timed(other) for who, other in others.items()}, harness.GPU)
        rows[label] = row = {"ms": ms[OURS], "error": errors[OURS]}
        if others:
            row |= {mode: ms[mode] / ms[OURS] for mode in MODES if mode in ms}
            row |= {"eager_ms": ms["eager"], "ratio": min(ms[who] for who in others) / ms[OURS]}
            row["share"] = operations(others["eager"]) / ms[OURS] / matmul_rate(place)
    return rows


_CARD = {"files": files, "device": "cuda", "packages": ("torch", "triton")}
MODELS = Benchmark(
    MODEL_LABELS,
    measure,
    "Model",
    {
        "anychip, ms": "{ms:#.3g}",
        "Eager, ms": "{eager_ms:#.3g}",
        "`reduce-overhead`": "{reduce-overhead:.2f}",
        "`max-autotune`": "{max-autotune:.2f}",
        "Our share of cuBLAS's rate": "{share:.0%}",
        "Error": "{error:.1e}",
    },
    **_CARD,
)
OPS = Benchmark(OP_LABELS, measure, "Op", {"A call, ms": "{ms:.3f}", "Ratio": "{ratio:.2f}"}, **_CARD)
