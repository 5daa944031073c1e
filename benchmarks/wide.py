"""Many architectures, beside the faster peer. The worst comes first, with its profile."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import anychip
from benchmarks import gpu, harness
from benchmarks.architectures import ARCHITECTURES
from benchmarks.checkout import File
from benchmarks.run import BASELINE, OURS, Benchmark, Rows, Run
from benchmarks.workloads import Workload

DTYPES = {"f16": torch.half, "f32": torch.float32}
_TOLERANCES = {"f16": 2e-2, "f32": 1e-4}  # a peer may be ten times as far off
_GPU_PACE = harness.Pace(5, 0.01, warm_up=1)
_QUEUE = 4
_LARGE = 50e6  # bytes that a generated kernel moves
_HEAVY = 3  # lines of a profile


def _batch(name: str, on_card: bool) -> int:
    return ARCHITECTURES[name].gpu_batch if on_card else ARCHITECTURES[name].cpu_batch


def build(name: str, dtype: str, targets: str, on_card: bool) -> anychip.Artifact:
    """From an example, and so for exact shapes, as the peers are. A card's file is built without its weights."""
    module = ARCHITECTURES[name].module()
    if on_card:
        module.load_state_dict({key: x.to("meta") for key, x in module.state_dict().items()}, assign=True)
    example = ARCHITECTURES[name].example(_batch(name, on_card))
    return anychip.compile(module, example, targets=targets, dtype=dtype, strict=True)


def _files(dtype: str, on_card: bool, name: str, options: argparse.Namespace) -> dict[str, File]:
    recipe = partial(build, name, dtype, options.targets, on_card)
    return {f"wide.{name}.{dtype}.{'gpu' if on_card else 'cpu'}": File(recipe, weights=not on_card)}


def _inputs(name: str, dtype: str, on_card: bool) -> list[torch.Tensor]:
    example = ARCHITECTURES[name].example(_batch(name, on_card))
    return [x.to("cuda" if on_card else "cpu", DTYPES[dtype] if x.is_floating_point() else None) for x in example]


def caller(path: Path, name: str, dtype: str, device: str, threads: int) -> Callable[..., Any]:
    """Makes the call, or with an argument its profile."""
    on_card = device != "cpu"
    weights = ARCHITECTURES[name].module().state_dict() if on_card else None
    model, inputs = anychip.load(path, device, weights, threads=threads, check=False), _inputs(name, dtype, on_card)

    def profile() -> dict[str, Any]:
        from anychip.profiling import profile

        arrays = {spec.name: x.numpy(force=True) for spec, x in zip(model.signature.inputs, inputs, strict=True)}
        found = profile(model, arrays, 0.05)
        heavy = (f"{line.name.partition('.')[2] or line.name} {line.share:.0%}" for line in found.by_kernel[:_HEAVY])
        large = [x.of_limit for x in found.by_symbol if "_fused_" in x.name and (x.bytes or 0) >= _LARGE * x.calls]
        return {"profile": ", ".join(heavy)} | ({"bandwidth": min(large)} if large else {})

    return lambda *profiled: profile() if profiled else model(*inputs)


def _torch_peers(module: torch.nn.Module, inputs: list[torch.Tensor]) -> dict[str, Callable[[], Any]]:
    compiled = torch.compile(module, mode="reduce-overhead", dynamic=False)
    with torch._inductor.config.patch(freezing=True):
        for _ in range(3):  # it records its CUDA graph meanwhile
            compiled(*inputs)
    return {"eager": partial(module, *inputs), "torch.compile": partial(compiled, *inputs)}


def _cpu_peers(name: str, module: torch.nn.Module, inputs: list[torch.Tensor], run: Run) -> dict[str, Callable]:
    from benchmarks.cpu_peers import Peers

    workload = Workload(module.model, dict(zip(module.names, inputs, strict=True)), "")
    peers = Peers(workload, run.options.files / "peers" / f"wide.{name}", run.options.threads, module)
    return {"OpenVINO": peers.openvino("f32"), "ONNX Runtime": peers.onnx_runtime()}


@torch.no_grad()
def _measure(dtype: str, on_card: bool, name: str, run: Run) -> Rows:
    """The error is against PyTorch in f32. No contender multiplies f32 in TF32, as cuDNN would by default."""
    options, torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = run.options, False, False
    torch.set_num_threads(options.threads)
    paths, settings = next(iter(run.paths.values())), (name, dtype, options.device, options.threads)
    ours = caller(paths[OURS], *settings)
    baseline = run.start({BASELINE: paths[BASELINE]}, caller, *settings) if BASELINE in paths else {}
    module, inputs = ARCHITECTURES[name].module().to("cuda" if on_card else "cpu"), _inputs(name, dtype, on_card)
    expected = gpu.sample(module(*(x.float() if x.is_floating_point() else x for x in inputs)))
    peers, torch.backends.cudnn.benchmark = {}, True
    if options.peers:
        peers = _torch_peers(module.to(DTYPES[dtype]), inputs) if on_card else _cpu_peers(name, module, inputs, run)
    for who, worker in baseline.items():
        harness.checked_error(who, worker.call(then=gpu.sample), expected, _TOLERANCES[dtype])
    for who, call in (peers | {OURS: ours}).items():
        found = gpu.sample(torch.as_tensor(call()))
        harness.checked_error(who, found, expected, _TOLERANCES[dtype] * (1 if who == OURS else 10))
    contenders = {who: harness.timed(call) for who, call in ({OURS: ours} | peers).items()}
    contenders |= {who: worker.timed() for who, worker in baseline.items()}
    contenders |= {"queued": partial(_queued, peers["torch.compile"])} if on_card and peers else {}
    with run.alone():
        ms = run.race(name, contenders, _GPU_PACE if on_card else harness.CPU)
        row = {"field": ARCHITECTURES[name].field, "ms": ms[OURS], **ours(True)}
    if peers:
        row |= {"peer": (peer := min(peers, key=ms.__getitem__)), "ratio": ms[peer] / ms[OURS]}
    return {name: row | ({"queued": min(ms["queued"] / ms[OURS], row["ratio"])} if "queued" in ms else {})}


def _queued(call: Callable[[], Any], seconds: float) -> list[float]:
    """Several calls before one wait for the card, which hides the host's share of each."""
    return [time / _QUEUE for time in harness.turn(lambda: [call() is None for _ in range(_QUEUE)], seconds)]


def _benchmark(dtype: str, on_card: bool) -> Benchmark:
    columns = {"Field": "{field}", "Ratio": "{ratio:.2f}", "Faster peer": "{peer}"}
    columns |= {"Against queued calls": "{queued:.2f}", "anychip, ms": "{ms:#.3g}"} if on_card else {}
    columns |= {"Bandwidth": "{bandwidth:.0%}"} if on_card else {}
    return Benchmark(
        ARCHITECTURES,
        partial(_measure, dtype, on_card),
        "Model",
        columns | {"Where our time goes": "{profile}"},
        partial(_files, dtype, on_card),
        "cuda" if on_card else "cpu",
        ("torch", "triton") if on_card else ("onnxruntime", "openvino"),
        mean=True,
        worst_first="ratio",
    )


CPU, GPU, GPU_F32 = _benchmark("f32", False), _benchmark("f16", True), _benchmark("f32", True)
