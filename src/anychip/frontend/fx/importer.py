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
from anychip.frontend.fx.editing import value_of
from anychip.frontend.fx.regions import Literal, Loop, Region, carried_count, parameters_of, results_of
from anychip.frontend.fx.symbols import Symbols
from anychip.frontend.guards.faults import stop_unless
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
        _import_nodes(nodes, graph, symbols)
        with ir.InsertionPoint(block):
            func.ReturnOp([nodes.resolve_node_value(node) for node in results])
        return str(importer.module.operation.get_asm(enable_debug_info=True, print_generic_op_form=True))


def _import_nodes(nodes: Any, graph: fx.Graph, symbols: Symbols) -> None:
    for node in graph.nodes:
        with nodes._cc.get_node_location(node), ir.InsertionPoint(nodes._b):
            if isinstance(node.target, Region):
                _import_region(nodes, node, symbols)
            elif isinstance(node.target, Literal):
                nodes.import_constant(ir.Location.current, node, node.target.value)
            elif node.target is stop_unless:
                holds, message = _value(nodes, node.args[0]), ir.StringAttr.get(node.args[1])
                ir.Operation.create("torch.runtime.assert", [], [holds], {"message": message})
            elif node.op not in ("placeholder", "output"):
                _import_node(nodes, node, symbols)


def _value(nodes: Any, arg: Any, kind: Any = None) -> Any:
    """The IR's value for a node or a constant. `kind` is a type that may know less of its sizes, or more."""
    value = nodes.resolve_node_value(arg) if isinstance(arg, fx.Node) else nodes._import_literal(arg)
    if kind is None or value.type == kind:
        return value
    return ir.Operation.create("torch.tensor_static_info_cast", [kind], [value]).result


def _import_region(nodes: Any, node: Any, symbols: Symbols) -> None:
    """A body reads its other operands straight from the block around it, so that passes see which are weights."""
    values, is_loop, count = value_of(node), isinstance(node.target, Loop), carried_count(node)
    types = [nodes._cc.value_info_to_type(value) for value in values]
    first, *given = (_value(nodes, arg) for arg in node.args)
    carried = [_value(nodes, arg, kind) for arg, kind in zip(node.args[1:], types[:count], strict=False)]
    operands = [first, _value(nodes, True), *carried] if is_loop else [first]
    name, end = ("torch.prim.Loop", "condition") if is_loop else ("torch.prim.If", "yield")
    op = ir.Operation.create(name, types, operands, regions=len(node.target.bodies))
    for region, body in zip(op.regions, node.target.bodies, strict=True):
        block = region.blocks.append(*[first.type, *types] if is_loop else [])
        inner = GraphNodeImporter(nodes.fx_importer, nodes._c, nodes._cc, block)
        for parameter, value in zip(parameters_of(body), [*list(block.arguments)[1:], *given[count:]], strict=True):
            inner.bind_node_value(parameter, value)
        _import_nodes(inner, body, symbols)
        with ir.InsertionPoint(block):
            pairs = zip(results_of(body), [None, *types] if is_loop else types, strict=True)
            ir.Operation.create(f"{name}.{end}", [], [_value(inner, result, kind) for result, kind in pairs])
    if is_loop:
        op.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(_shape(x, symbols)) for x in (None, *values)])
    for position, (value, result) in enumerate(zip(values, op.results, strict=True)):
        nodes.bind_node_value(node, result, position)
        for key, names in _shape(value, symbols).items():
            op.attributes[f"{key}{position or ''}"] = names
    nodes._multi_result_nodes.add(node)


def _import_node(nodes: Any, node: fx.Node, symbols: Symbols) -> None:
    if isinstance(node.target, torch._ops.OpOverload) and _is_random(node):
        raise CompileError(
            f"{node.target} draws random numbers in a way that anychip lacks, {origins.of_node(node)}.\n"
            "Make them from torch.rand or torch.randn. If it is a dropout that was left on, call eval() on the model."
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
