"""Find the quantized weights that our kernels can read as they are.

Such a weight becomes a float parameter, which the compiler replaces by its codes, as for a quantized checkpoint. Any
other stays in the graph as codes with their `DequantizeLinear`, which is computed when the file is loaded.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from onnx import helper
from torch import Tensor

from anychip.core.dtypes import Array, is_float, short_name, to_numpy, to_torch
from anychip.core.sizes import round_up
from anychip.models.onnx import editing, reading
from anychip.models.onnx.registry import OPS, Context
from anychip.weights.packing import PackedWeight, Packing

_CONSTANT = ("DequantizeLinear", "QuantizeLinear", "anychip.Unpack", "Reshape", "Transpose", "Identity", "Mul", "Cast")


@dataclass(frozen=True)
class Weight:
    """The values of a constant that was dequantized, and its codes if it is a layer's matrix."""

    values: Array
    packed: PackedWeight | None = None


class _Constants:
    """The values of a graph that are made from its constants by the ops in `_CONSTANT`."""

    def __init__(self, graph: Any, folder: Path, opset: int):
        self._tensors, self._folder, self._opset = reading.constants(graph), folder, opset
        self.makers: dict[str, Any] = {}
        for node in graph.node:
            if reading.kind(node) in (*_CONSTANT, "Constant") and all(map(self.has, node.input)):
                self.makers[node.output[0]] = node

    def has(self, name: str) -> bool:
        return not name or name in self._tensors or name in self.makers

    def __getitem__(self, name: str) -> Any:
        if not name:
            return None
        if name in self._tensors:
            return reading.array(self._tensors[name], self._folder, keep=True)
        node = self.makers[name]
        attributes = editing.attributes(node)
        if node.op_type == "Constant":
            ((kind, value),) = attributes.items()
            return np.asarray(value, np.float32 if "float" in kind else None)
        given = [self[each] for each in node.input]
        given = [x if x is None or (n and node.op_type == "Reshape") else to_torch(x) for n, x in enumerate(given)]
        made = OPS[reading.kind(node)](given, attributes, Context(self._opset, node.output, {}))
        return to_numpy(made) if isinstance(made, Tensor) else made


@torch.no_grad()
def extract(graph: Any, folder: Path, opset: int) -> dict[str, Weight]:
    """Take the weights out of a graph in QDQ form. Its layers then read them by the names that are returned."""
    if not any(node.op_type == "DequantizeLinear" for node in graph.node):
        return {}
    constants, reads, readers = _Constants(graph, folder, opset), Counter(editing.read_names(graph)), defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    simulates = sum(1 for _ in editing.graphs(graph)) == 1  # quantization's simulation follows no branch or loop
    before, weights = set(reads), dict[str, Weight]()
    for name, node in constants.makers.items():
        if node.op_type != "DequantizeLinear" or not reads[name]:
            continue
        try:
            codes, scale, zero = (constants[each] for each in [*node.input, ""][:3])
            values = constants[name]
        except (RuntimeError, ValueError, IndexError, NotImplementedError):  # running the node will name it
            continue
        if codes.dtype == np.int32 and codes.ndim == 1:
            weights[name] = Weight(values)  # a bias, which is no larger as floats
        elif simulates and (layers := _layers(name, codes.shape, readers, reads)):
            axes = {axis for _, axis in layers}
            if len(axes) == 1 and (packed := _packed(codes, scale, zero, editing.attributes(node), *axes)):
                weights[name] = Weight(np.ascontiguousarray(values.T if axes == {1} else values), packed)
                for layer, _ in layers:
                    _read_by_rows(layer, name)
    editing.set_nodes(graph, [node for node in graph.node if node.output[0] not in weights])
    editing.drop_unread(graph, (*_CONSTANT, "Constant"))
    spent = (before - set(editing.read_names(graph))) & {tensor.name for tensor in graph.initializer}
    for tensors in (graph.initializer, graph.input):
        for position in reversed(range(len(tensors))):
            if tensors[position].name in spent:
                del tensors[position]
    return weights


def _layers(name: str, shape: tuple[int, ...], readers: Any, reads: Counter[str]) -> list[tuple[Any, int]]:
    """The nodes that read a weight, each with the weight's axis of outputs. Empty unless all are layers."""
    found: list[tuple[Any, int]] = []
    if reads[name] != len(readers[name]) or min(shape[:2], default=0) < 2:
        return []
    for node in readers[name]:
        kind, given = reading.kind(node), editing.attributes(node)
        places = [n for n, each in enumerate(node.input) if each == name]
        if len(shape) == 4 and kind == "Conv" and places == [1] and given.get("group", 1) == 1:
            found.append((node, 0))
        elif len(shape) != 2:
            return []
        elif kind in ("MatMul", "Gemm") and places == [1]:
            found.append((node, 0 if given.get("transB") else 1))
        elif (
            kind == "Gather" and places == [0] and not given.get("axis")
        ) or kind == "com.microsoft.EmbedLayerNormalization":
            found.append((node, 0))
        elif kind == "Transpose" and given.get("perm", [1, 0]) == [1, 0]:
            turned = _layers(node.output[0], shape[::-1], readers, reads)
            if not turned or any(layer.op_type not in ("MatMul", "Gemm") for layer, _ in turned):
                return []
            found += [(layer, 1 - axis) for layer, axis in turned]
        else:
            return []
    return found


def _read_by_rows(layer: Any, name: str) -> None:
    """Make a layer read `name`, which has a row for each output, in the one way that the passes always match."""
    if layer.op_type == "Gather":
        layer.op_type, layer.domain, layer.input[0] = "Embedding", "anychip", name
        layer.ClearField("attribute")
    elif layer.op_type in ("MatMul", "Gemm"):
        given = editing.attributes(layer) | {"transB": 1}
        layer.op_type, layer.input[1] = "Gemm", name
        layer.ClearField("attribute")
        layer.attribute.extend(helper.make_attribute(*each) for each in given.items())


def _packed(codes: Array, scale: Array, zero: Array | None, attributes: Any, outputs: int) -> PackedWeight | None:
    """The codes in one of our packings, if one gives exactly the same values."""
    axis, block, rows = attributes.get("axis", 1) % codes.ndim, attributes.get("block_size", 0), codes.shape[outputs]
    is_matrix, zero = codes.ndim == 2, np.zeros((), codes.dtype) if zero is None else zero
    if block and is_matrix and axis != outputs and scale.size > 1:
        scale, zero = (part.T if outputs else part for part in (scale, zero))
    elif all(part.size == 1 or (part.ndim == 1 and axis == outputs and not block) for part in (scale, zero)):
        block, scale, zero = 0, np.broadcast_to(scale.reshape(-1, 1), (rows, 1)), zero.reshape(-1, 1)
    else:
        return None
    matrix = (codes.T if outputs else np.moveaxis(codes, 1, -1)).reshape(rows, -1)
    if is_float(codes.dtype):
        small = matrix.astype(ml_dtypes.float8_e4m3fn)
        fits = is_matrix and not block and not zero.any() and np.array_equal(small.astype(matrix.dtype), matrix)
        return PackedWeight.of(Packing("fp8"), small.view(np.int8), scale[:, 0]) if fits else None
    if codes.itemsize > 1 or is_float(zero.dtype) or block % 8:
        return None
    low, high = (int(extreme([extreme(matrix), extreme(zero)])) for extreme in (np.min, np.max))
    half = 8 if is_matrix and (-8 <= low <= high < 8 or 0 <= low <= high < 16) else 128
    middle = 0 if codes.dtype == np.int8 and high < half else half
    matrix, zero = ((part.astype(np.int16) - middle).astype(np.int8) for part in (matrix, zero))
    element: Any = "int4" if half == 8 else "int8"
    if element == "int8" and scale.shape[1] == 1 and not zero.any():  # the kernels for int4 need groups
        return PackedWeight.of(Packing(element), matrix, scale[:, 0])
    if not is_matrix:
        return None
    group = block if scale.shape[1] > 1 else round_up(matrix.shape[1], 8)
    zeros = np.broadcast_to(zero, scale.shape) if zero.any() else None
    return PackedWeight.of(
        Packing(element, group, str(short_name(scale.dtype)), zeros is not None), matrix, scale, zeros
    )
