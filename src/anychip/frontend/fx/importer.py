"""An FX graph to torch-dialect MLIR, through torch-mlir's importer.

Beyond what that importer writes, a weight is the op `anychip.weight`, a location names the PyTorch module and the
user's source line, and each tensor with a dynamic size has its sizes' names in the attribute `anychip.shape`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch_mlir import ir
from torch_mlir.dialects import func
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.extras.fx_importer import ContextCache, FxImporter, GraphNodeImporter

from anychip.errors import CompileError
from anychip.frontend.fx import origins
from anychip.frontend.fx.symbols import Symbols
from anychip.ops.base.registry import operators


class _Cache(ContextCache):  # type: ignore[misc]
    def get_node_location(self, node: fx.Node) -> Any:
        origin = origins.of_node(node)
        return ir.Location.name(origin.module, ir.Location.file(origin.file, origin.line, 0))


def import_graph(
    graph: fx.Graph,
    arguments: Sequence[fx.Node],
    results: Sequence[fx.Node],
    weights: Mapping[fx.Node, str],
    literals: Mapping[fx.Node, Any],
    symbols: Symbols,
) -> str:
    context = ir.Context()
    torch_dialect.register_dialect(context)
    with context, ir.Location.unknown():
        importer, cache = FxImporter(context=context), _Cache(context)
        types = [[cache.node_val_to_type(node) for node in nodes] for nodes in (arguments, results)]
        function = func.FuncOp("main", ir.FunctionType.get(*types), ip=ir.InsertionPoint(importer.module.body))
        function.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()
        function.arg_attrs = [ir.DictAttr.get(_shape(node.meta["val"], symbols)) for node in arguments]
        block = function.add_entry_block()
        nodes = GraphNodeImporter(importer, context, cache, block)
        for node, argument in zip(arguments, block.arguments, strict=True):
            nodes.bind_node_value(node, argument)
        for node, literal in literals.items():
            nodes.import_constant(ir.Location.unknown(), node, literal)
        with ir.InsertionPoint(block):
            for node, name in weights.items():
                attributes = {"name": ir.StringAttr.get("anychip.weight"), "key": ir.StringAttr.get(name)}
                load = ir.Operation.create("torch.operator", [cache.node_val_to_type(node)], attributes=attributes)
                nodes.bind_node_value(node, load.result)
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                _import_node(nodes, node, symbols)
        with ir.InsertionPoint(block):
            func.ReturnOp([nodes.resolve_node_value(node) for node in results])
        return str(importer.module.operation.get_asm(enable_debug_info=True, print_generic_op_form=True))


def _import_node(nodes: Any, node: fx.Node, symbols: Symbols) -> None:
    if isinstance(node.target, torch._ops.OpOverload) and _is_random(node):
        raise CompileError(
            f"{node.target} draws random numbers {origins.of_node(node)}, so its result could not be checked.\n"
            "Pass the random values in as an input. If it is a dropout that was left on, call eval() on the model."
        )
    if node.target is torch.ops.aten._local_scalar_dense.default:  # the importer looks for its dtype only there
        (tensor,) = node.all_input_nodes
        tensor.meta["tensor_meta"] = _extract_tensor_metadata(tensor.meta["val"], include_contiguity=False)
    try:
        nodes.import_nodes([node])
    except Exception as error:
        raise CompileError(
            f"{getattr(node.target, '__name__', node.target)} is not supported {origins.of_node(node)}:"
            f" {str(error)[:160]}\nWrite that step with other PyTorch ops."
        ) from error
    if getattr(node.target, "namespace", None) == "anychip":
        _describe_operator(nodes.resolve_node_value(node).owner, node, symbols)
    if shape := _shape(node.meta.get("val"), symbols):
        value = nodes.resolve_node_value(node)
        if isinstance(value, ir.OpResult):
            value.owner.attributes[f"anychip.shape{value.result_number or ''}"] = shape["anychip.shape"]


def _describe_operator(op: Any, node: Any, symbols: Symbols) -> None:
    """One of our ops is stored under its `Operator`'s name and version, with the sizes of unused results too."""
    operator = operators()[f"anychip.{node.target.overloadpacket.__name__}"]
    op.attributes["name"] = ir.StringAttr.get(operator.name)
    op.attributes["version"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), operator.version)
    for position, result in enumerate(node.meta["val"] if len(op.results) > 1 else ()):
        for key, names in _shape(result, symbols).items():
            op.attributes[f"{key}{position or ''}"] = names


def _is_random(node: Any) -> bool:
    if node.target is torch.ops.aten.scaled_dot_product_attention.default:
        return bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in node.target.tags


def _shape(value: Any, symbols: Symbols) -> dict[str, Any]:
    if not isinstance(value, Tensor) or all(isinstance(size, int) for size in value.shape):
        return {}
    return {"anychip.shape": ir.StringAttr.get(", ".join(map(symbols.product, value.shape)))}
