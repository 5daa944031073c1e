"""PyTorch's OpInfo samples for each Core ATen operator, as calls that a module can make."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from anychip.core.records import replace

DTYPES = {"f32": torch.float32, "f16": torch.half, "i64": torch.int64, "u8": torch.uint8, "bool": torch.bool}
_INF, _NAN = float("inf"), float("nan")
_SPECIAL = [_NAN, _INF, -_INF, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-6, -1e-20, 30.0, -100.0, 5e4, 1e30, -1e30]
_WHOLE = [0, 1, -1, 2, -3, 7, 64, 127, 130, 255, 2**40 + 3, -(2**62) - 5]

# Where an operator's OpInfo has another name. "F." stands for "nn.functional.".
_INFOS = {
    **{f"_adaptive_avg_pool{n}d": f"F.adaptive_avg_pool{n}d" for n in (2, 3)},
    **{f"max_pool{n}d_with_indices": f"F.max_pool{n}d" for n in (2, 3)},
    **{f"reflection_pad{n}d": "F.pad:reflect" for n in (1, 2, 3)},
    **{f"replication_pad{n}d": "F.pad:replicate F.pad:replicate_negative" for n in (2, 3)},
    "_adaptive_avg_pool2d_backward": "F.adaptive_avg_pool2d",
    "_cdist_forward": "cdist",
    "_embedding_bag": "F.embedding_bag",
    "_fft_c2r": "fft.irfft fft.irfftn",
    "_fft_r2c": "fft.rfft fft.rfftn fft.fft",
    "_log_softmax": "log_softmax",
    "_native_batch_norm_legit": "_native_batch_norm_legit F.instance_norm",
    "_native_batch_norm_legit_no_training": "F.batch_norm",
    "_pdist_forward": "F.pdist",
    "_softmax": "softmax",
    "_to_copy": "bool byte char int long half bfloat16 float",
    "avg_pool2d_backward": "F.avg_pool2d",
    "convolution": " ".join(f"F.conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
    "convolution_backward": "F.conv2d",
    "embedding_dense_backward": "F.embedding",
    "index": "__getitem__",
    "max_pool2d_with_indices_backward": "F.max_pool2d",
    "native_group_norm": "F.group_norm",
    "native_group_norm_backward": "F.group_norm",
    "native_layer_norm_backward": "native_layer_norm",
    "upsample_bilinear2d": "F.interpolate:bilinear",
    "upsample_nearest2d": "F.interpolate:nearest",
}
# Operators with no OpInfo that can be called, applied to the samples of `clone`.
_OWN: dict[str, Callable[[Tensor], Any]] = {
    "_local_scalar_dense": lambda x: x * x.flatten()[0].item(),
    "alias": lambda x: torch.ops.aten.alias(x),
    "col2im": lambda x: torch.nn.functional.fold(x.flatten()[:1].expand(2, 8, 6).cumsum(2), (3, 4), 2),
    "copy": lambda x: torch.ops.aten.copy(torch.zeros(2, *x.shape), x),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True),
    "rand": lambda x: torch.rand(x.shape),
    "randn": lambda x: torch.randn(x.shape),
    "randperm": lambda x: torch.randperm(x.numel()),
    "resize_": lambda x: x.clone().resize_(x.numel() // 2),
    "sym_is_contiguous": lambda x: x * torch.ops.aten.sym_is_contiguous(x),
    "sym_numel": lambda x: x * torch.ops.aten.sym_numel(x),
    "sym_size": lambda x: x * torch.ops.aten.sym_size(x, 0),
    "sym_storage_offset": lambda x: x * torch.ops.aten.sym_storage_offset(x[1:]),
    "sym_stride": lambda x: x * torch.ops.aten.sym_stride(x, 0),
}


@dataclass(frozen=True)
class Sample:
    dtype: str
    function: Callable[..., Any]
    arguments: tuple[Sequence[Any], dict[str, Any]]
    random: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in pytree.tree_leaves(self.arguments) if isinstance(leaf, Tensor)]

    def __call__(self, tensors: Iterator[Tensor]) -> list[Tensor]:
        args, kwargs = pytree.tree_map_only(Tensor, lambda _: next(tensors), self.arguments)
        return [leaf for leaf in pytree.tree_leaves(self.function(*args, **kwargs)) if isinstance(leaf, Tensor)]

    def inputs(self) -> list[Tensor]:
        return [x.detach().clone(memory_format=torch.contiguous_format) for x in self.tensors]

    def __str__(self) -> str:
        shown = pytree.tree_map_only(Tensor, lambda x: f"{str(x.dtype)[6:]}{list(x.shape)}", self.arguments)
        return f"{getattr(self.function, '__name__', '')}{shown}".replace("'", "")


def samples(operator: str, most: int) -> list[Sample]:
    """Up to `most` in f32 and a quarter as many in each other type, for each OpInfo. PyTorch accepts them all."""
    found = []
    with warnings.catch_warnings(action="ignore"):
        for info in _infos("clone" if operator in _OWN else operator):
            for name, dtype in DTYPES.items():
                if dtype in info.supported_dtypes("cpu"):
                    torch.manual_seed(0)
                    every = [sample for sample in _calls(operator, info, name) if _runs(sample)]
                    chosen = _spread(every, most if name == "f32" else max(most // 4, 1))
                    found += [*chosen, *filter(_runs, _at_the_edges(info, chosen))]
    return found


def _infos(operator: str) -> list[Any]:
    wanted = _INFOS.get(operator, operator).replace("F.", "nn.functional.").split()
    infos = [info for info in op_db if {info.name, f"{info.name}:{info.variant_test_name}"} & {*wanted}]
    return infos or [info for info in op_db if info.name == f"nn.functional.{operator}"]


def _calls(operator: str, info: Any, dtype: str) -> Iterator[Sample]:
    for given in info.sample_inputs("cpu", DTYPES[dtype]):
        sample = Sample(dtype, info.op, ((given.input, *given.args), given.kwargs))
        if operator in _OWN:
            yield Sample(dtype, _OWN[operator], ((given.input,), {}))
        elif operator.endswith("_backward"):
            yield from _backward_calls(operator, sample)
        elif operator.startswith("empty"):  # only the shape and the type are defined
            yield replace(sample, function=lambda *a, **k: info.op(*a, **k).isnan() & False)
        elif operator == "topk":  # which of equal values it picks is not defined
            yield replace(sample, function=_topk_by_value)
        else:
            yield sample


def _topk_by_value(x: Tensor, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    values, places = x.topk(k, dim, largest)
    return values, x.gather(dim, places)


def _backward_calls(operator: str, forward: Sample) -> list[Sample]:
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if op.overloadpacket.__name__ == operator:
                calls.append(Sample(forward.dtype, op, (args, kwargs or {})))
            return op(*args, **kwargs or {})

    with suppress(Exception):
        output = forward(x.requires_grad_(x.is_floating_point()) for x in forward.inputs())[0]
        with Recorder():
            output.backward(torch.randn_like(output))
    return calls


def _at_the_edges(info: Any, chosen: list[Sample]) -> Iterator[Sample]:
    """OpInfo's own values lie between -9 and 9, where NaNs, signs and overflow cannot show."""
    if not chosen or not chosen[0].tensors or chosen[0].dtype == "bool":
        return
    largest = max(chosen, key=lambda sample: sample.tensors[0].numel())
    dtype, (args, kwargs) = DTYPES[largest.dtype], largest.arguments
    values = torch.tensor(_SPECIAL if dtype.is_floating_point else _WHOLE).to(dtype)
    if isinstance(info, BinaryUfuncInfo):
        yield replace(
            largest, arguments=((values[:, None], values if dtype.is_floating_point else values[1:6]), kwargs)
        )
    elif isinstance(info, UnaryUfuncInfo):
        yield replace(largest, arguments=((values, *args[1:]), kwargs))
    elif isinstance(x := args[0], Tensor) and x.dtype == dtype and "fft" not in info.name:
        odd = values[:5] if dtype.is_floating_point else values[6:10]
        x = torch.where(torch.rand(x.shape) < 0.2, odd[torch.randint(len(odd), x.shape)], x)
        yield replace(largest, arguments=((x, *args[1:]), kwargs))


def _runs(sample: Sample) -> bool:
    try:
        with torch.no_grad():
            return bool(sample(iter(sample.inputs())))
    except Exception:
        return False


def _spread(items: list[Sample], most: int) -> list[Sample]:
    return items if len(items) <= most else [items[(2 * n + 1) * len(items) // (2 * most)] for n in range(most)]
