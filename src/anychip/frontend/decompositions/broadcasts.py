"""PyTorch broadcasts any size that is 1, and torch-mlir only one that is written as 1."""

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from anychip.frontend.fx.symbols import Symbols, expression_of


def settle(graph: fx.Graph, symbols: Symbols) -> None:
    """Write 1 for a size that is always 1, and refuse the calls in which another would broadcast."""
    for node in graph.nodes:
        if node.op != "call_function" or "val" not in node.meta:
            continue
        node.meta.pop("tensor_meta", None)  # which the importer would prefer
        node.meta["val"] = pytree.tree_map_only(Tensor, _with_literal_ones, node.meta["val"])
        if torch.Tag.pointwise in getattr(node.target, "tags", ()) and isinstance(result := node.meta["val"], Tensor):
            for operand in node.all_input_nodes:
                pairs = zip(getattr(operand.meta.get("val"), "shape", ())[::-1], result.shape[::-1], strict=False)
                for size, whole in (map(expression_of, pair) for pair in pairs):
                    if size != 1 and size != whole:
                        symbols.require(sympy.Eq(size, whole, evaluate=False))


def _with_literal_ones(x: Tensor) -> Tensor:
    ones = [
        isinstance(size, torch.SymInt) and size.node.hint == 1 and statically_known_true(size == 1) for size in x.shape
    ]
    return x.new_empty([1 if one else size for one, size in zip(ones, x.shape, strict=True)]) if any(ones) else x
