"""What it means for two runs of a graph to agree, if it rounds its activations to codes.

A difference in the last bit turns a rounding the other way, and a few layers later most roundings differ.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from anychip.core.dtypes import Array, to_numpy, to_torch
from anychip.core.tolerances import SIXTEEN_BITS, difference
from anychip.models.onnx.quantized_ops import ROUNDING_OPS, nudged

_FEW = 1000  # elements, whose error varies much by chance


def rounding_nodes(module: Any) -> list[Any]:
    return [node for node in module.modules() if getattr(node, "kind", None) in ROUNDING_OPS]


def _nudge(precision: str) -> float:
    """The part of a step by which arithmetic in this type may misplace a value, with room to spare."""
    return 0.02 if precision not in (*SIXTEEN_BITS, "tf32") else 0.45


@torch.no_grad()
def extra_tolerances(module: Any, inputs: Sequence[Array], precision: str) -> list[float]:
    """For each output, how far it may move when the values that are near the middle of two codes go the other way."""
    tensors = [to_torch(array.copy()) for array in inputs]
    tensors = [x.to(dtype) for x, dtype in zip(tensors, module.input_types, strict=True)]
    runs = []
    for steps in (0, _nudge(precision), -_nudge(precision)):
        with nudged(steps):
            runs.append([to_numpy(value) for value in module(*tensors).values()])
    return [
        max(_distance(other, exact) for other in others) * (3 if exact.size < _FEW else 1.5)
        for exact, *others in zip(*runs, strict=True)
    ]


def _distance(moved: Array, exact: Array) -> float:
    return difference(moved, exact).relative if moved.shape == exact.shape else 0.0


@contextmanager
def pinned(module: Any, theirs: Mapping[str, Array], tolerance: float, precision: str) -> Iterator[list[str]]:
    """While the module runs, check what each rounding reads and makes against `theirs`, and go on from their values.

    So no difference spreads, and every layer is held to `tolerance`. Yields a list, which gets words for each fault.
    """
    faults: list[str] = []

    def before(node: Any, args: tuple[Any, ...]) -> Any:
        (ours, *rest), name = args[0], node.reads[0]
        if name not in theirs or not isinstance(ours, Tensor):
            return None
        if not (found := difference(to_numpy(ours), theirs[name])).within(tolerance):
            faults.append(f"{name} has {found}")
            return None
        return [to_torch(theirs[name]), *rest], *args[1:]

    def after(node: Any, args: tuple[Any, ...], results: list[Any]) -> Any:
        if (codes := theirs.get(node.writes[0])) is None:
            return None
        low, high = (_codes(node, args, sign * _nudge(precision) * 256 ** (codes.itemsize - 1)) for sign in (-1, 1))
        if codes.shape != low.shape or ((codes < low) | (codes > high)).any():
            faults.append(f"{node.writes[0]} has other codes")
            return None
        return [to_torch(codes), *results[1:]]

    with ExitStack() as hooks:
        for node in rounding_nodes(module):
            hooks.enter_context(node.register_forward_pre_hook(before))
            if node.kind == "QuantizeLinear" and node.reads[0] not in theirs:  # it ends one of their quantized ops
                hooks.enter_context(node.register_forward_hook(after))
        yield faults


def _codes(node: Any, args: tuple[Any, ...], steps: float) -> Array:
    with nudged(steps):
        return to_numpy(node.forward(*args)[0])
