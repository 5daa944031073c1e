"""The `Binary`: what Qualcomm's compiler made of a listing and its weights, and how to call that."""

import bisect
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from anychip_hexagon import qnn
from anychip_hexagon.graph import Graph, Guard, Node, Tensor
from anychip_hexagon.listing import NUMPY, Array, Listing, Type, refusal
from anychip_hexagon.onnx_model import serialize
from anychip_hexagon.translation import translate


class Result(Struct, frozen=True):
    """One of the function's results: an output of the context, or else a constant."""

    type: Type
    output: str = ""
    constant: bytes = b""


class Binary(Struct, frozen=True):
    """A compiled function. It holds a copy of the weights, and is part of a file's schema."""

    context: bytes  # an ONNX model whose one node holds the NPU's code. It is empty if all results are constants.
    results: list[Result]
    guards: dict[str, list[Guard]]  # by the output that has a number for each


def compile_binary(listing: Listing, target: str, weights: Callable[[str], Array], dump: Path | None = None) -> Binary:
    graph, tensors = translate(listing, target, weights)
    graph.source = "a result"
    results = [_result(graph, tensor) for tensor in tensors]
    guards = _gather_guards(graph)
    if not (outputs := [*(each.output for each in results if each.output), *guards]):
        return Binary(b"", results, guards)
    model = serialize(graph, graph.nodes, outputs)
    if dump:
        (dump / "graph.onnx").write_bytes(model)
    try:
        return Binary(qnn.compile_context(model, target), results, guards)
    except qnn.RejectedError as error:
        node = _first_rejected(graph, target)
        dtype, shape = graph.types[node.output]
        raise refusal(
            node.source, target, f"Qualcomm's compiler rejects its {node.op}, {dtype}{list(shape)}"
        ) from error


def _result(graph: Graph, x: Tensor) -> Result:
    kind = Type(x.dtype, x.shape)
    if x.value is not None:
        return Result(kind, constant=x.value.astype(NUMPY[x.dtype]).tobytes())
    x = x if x.masks == {-math.inf} else graph.finite(x)
    return Result(kind, graph.node("Identity", [x.view(*x.stored)], x.dtype, x.stored).name)


def _gather_guards(graph: Graph) -> dict[str, list[Guard]]:
    """Join the guards' numbers in one vector of floats and one of integers."""
    gathered = {}
    for dtype in ("f16", "i32"):
        if chosen := [pair for pair in graph.guards if pair[0].is_float == (dtype == "f16")]:
            numbers: Sequence[Tensor] = [number for number, _ in chosen]
            vector = graph.node("Concat", numbers, dtype, (len(numbers),), axis=0)
            gathered[vector.name] = [guard for _, guard in chosen]
    return gathered


def _first_rejected(graph: Graph, target: str) -> Node:
    """The node with which the compiler starts to fail. Its error names none."""

    def fails(count: int) -> bool:
        nodes = graph.nodes[: count + 1]
        read, made = {name for node in nodes for name in node.inputs}, [node.output for node in nodes]
        if read <= {*made, *graph.constants}:  # it takes no model without inputs
            return False
        try:
            qnn.compile_context(serialize(graph, nodes, [name for name in made if name not in read]), target)
        except qnn.RejectedError:
            return True
        return False

    return graph.nodes[bisect.bisect_left(range(len(graph.nodes) - 1), True, key=fails)]
