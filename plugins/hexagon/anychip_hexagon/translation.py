"""From a `Listing` and its weights to a `Graph`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from anychip_hexagon.folding import fold
from anychip_hexagon.graph import Graph, Tensor, UnsupportedError, constant
from anychip_hexagon.listing import NUMPY, Array, Instruction, Listing, refusal
from anychip_hexagon.rules import RULES

_DTYPES = {dtype: name for name, dtype in NUMPY.items()}


def input_name(position: int) -> str:
    return f"input{position}"


@np.errstate(all="ignore")  # as in PyTorch, a constant may overflow
def translate(listing: Listing, target: str, weights: Callable[[str], Array]) -> tuple[Graph, list[Tensor]]:
    """The graph and the function's results. Raises `RefusalError`."""
    graph = Graph()
    registers = {n: graph.input(input_name(n), each.dtype, each.shape) for n, each in enumerate(listing.inputs)}
    for register, name in listing.weights.items():
        registers[register] = constant(array := weights(name), _DTYPES[array.dtype])
    for instruction in listing.instructions:
        graph.source = f"{instruction.op} {instruction.origin}"
        try:
            registers[instruction.register] = _result(graph, instruction, registers)
        except UnsupportedError as error:
            raise refusal(graph.source, target, str(error)) from None
    return graph, [registers[register] for register in listing.results]


def _result(graph: Graph, instruction: Instruction, registers: dict[int, Tensor]) -> Tensor:
    read: list[Tensor] = []

    def decoded(argument: Any, as_array: bool = False) -> Any:
        if isinstance(argument, dict):
            read.append(tensor := registers[argument["register"]])
            return tensor.value if as_array else tensor
        return [decoded(item, as_array) for item in argument] if isinstance(argument, list) else argument

    kind, arrays = instruction.result, decoded(instruction.args, as_array=True)
    if 0 in kind.shape:
        return constant(np.zeros(kind.shape), kind.dtype)
    is_constant = all(each.value is not None for each in read)
    if is_constant and (folded := fold(instruction, arrays)) is not None:
        return constant(folded, kind.dtype)
    if instruction.op not in RULES:
        raise UnsupportedError("the NPU has no such op")
    first, *others = decoded(instruction.args)
    if is_constant and instruction.op.startswith("anychip."):
        first = graph.variable(first)
    result = RULES[instruction.op](graph, kind, first, *others, **instruction.attributes)
    return result.declared(kind.dtype).view(*kind.shape)
