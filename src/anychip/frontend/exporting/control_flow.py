"""PyTorch's `cond`, `while_loop`, `scan` and `map`, as the two kinds of region that the later steps know."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from anychip.errors import CompileError
from anychip.frontend.fx import origins, regions
from anychip.frontend.fx.editing import Editor, value_of
from anychip.frontend.fx.formulas import size_before
from anychip.frontend.fx.regions import Branch, Literal, Loop, parameters_of, results_of, set_results
from anychip.frontend.guards.bounds import IN_RANGE

aten = torch.ops.aten


@torch.library.custom_op("anychip_export::literal", mutates_args=())
def _literal(values: Sequence[torch.types.Number], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype).reshape(shape)


_literal.register_fake(lambda values, shape, dtype: torch.empty(shape, dtype=dtype))


def spell_out_constants(exported: ExportedProgram) -> None:
    """Turn each constant tensor in a body into an op. PyTorch 2.13 cannot decompose a body that holds one."""
    node: Any
    root = exported.graph_module
    for module in (each for each in root.modules() if isinstance(each, fx.GraphModule) and each is not root):
        for node in module.graph.find_nodes(op="get_attr"):
            if isinstance(value := getattr(module, node.target), Tensor):
                with module.graph.inserting_before(node):
                    operands = value.flatten().tolist(), list(value.shape), value.dtype
                    node.replace_all_uses_with(module.graph.call_function(_literal._opoverload, operands))
                module.graph.erase_node(node)
        module._buffers.clear()
        module.recompile()


def convert(graph: fx.Graph) -> None:
    node: Any
    for node in list(graph.nodes):
        if not isinstance(node.target, torch._ops.HigherOrderOperator):
            continue
        if (kind := node.target.name()) == "with_effects":
            raise CompileError(
                f"Cannot compile {node.args[1]} {origins.of_node(node)}: it prints, or raises errors by a"
                " tensor's values.\nDo that step outside the model."
            )
        if kind in _CONVERTERS:
            modules = [each for each in node.all_input_nodes if each.op == "get_attr"]
            _CONVERTERS[kind](node, *node.args)
            node.meta["val"] = tuple(value_of(node))
            for module in (each for each in modules if not each.users):
                graph.erase_node(module)


def _body(node: fx.Node, attribute: Any) -> fx.Graph:
    """A copy of a subgraph, which no longer needs its module. Where its nodes have no origin, they have `node`'s."""
    module, body = operator.attrgetter(attribute.target)(attribute.graph.owning_module), fx.Graph()
    convert(module.graph)
    body.output(tuple(pytree.tree_leaves(body.graph_copy(module.graph, {}))))
    for each in body.nodes:
        if not origins.of_node(each).line:
            each.meta = each.meta | origins.meta_of(node)
        if each.target is _literal._opoverload:
            each.target, each.args = Literal(each.target(*each.args)), ()
    return body


def _as_bool(edit: Editor, condition: Any) -> Any:
    if not isinstance(value_of(condition), Tensor):
        return condition
    flag = edit(aten._to_copy.default, edit(aten.ne.Scalar, condition, 0), dtype=torch.int32)
    return edit(operator.ne, edit(aten._local_scalar_dense.default, flag), 0)


def _cond(node: fx.Node, condition: Any, first: Any, second: Any, operands: Sequence[Any]) -> None:
    branch = Branch(_body(node, first), _body(node, second))
    node.target, node.args = branch, (_as_bool(Editor(node), condition), *operands)


def _while(node: fx.Node, test: Any, step: Any, carried: Sequence[Any], operands: Sequence[Any]) -> None:
    """Each turn tests the condition, and then takes the step if it holds."""
    turn, rest = _body(node, test), fx.Graph()
    given, end = parameters_of(turn), turn.output_node()
    rest.output(tuple(map(rest.node_copy, given))[: len(carried)])
    goes_on = _as_bool(Editor(end), *results_of(turn))
    with turn.inserting_before(end):
        branch = turn.call_function(Branch(_body(node, step), rest), (goes_on, *given))
    branch.meta = origins.meta_of(node) | {"val": tuple(value_of(node))}
    set_results(turn, [goes_on, *(regions.result_of(branch, n) for n in range(len(carried)))])
    node.target, node.args = Loop(turn), (regions.ENDLESS, *carried, *operands)


def _scan(node: fx.Node, step: Any, carried: Sequence[Any], inputs: Sequence[Any], operands: Sequence[Any]) -> None:
    """The loop also carries each output, of which a turn writes one row, and that row's number."""
    body, count, outside = _body(node, step), len(carried), Editor(node)
    rows = parameters_of(body)[count:][: len(inputs)]
    outputs = [outside(aten.full.default, _shape(node, each), 0, dtype=each.dtype) for each in value_of(node)[count:]]
    first = outside(aten.full.default, [1], 0, dtype=torch.int64)
    node.target, node.args = Loop(body), (size_before(node, value_of(inputs[0]).shape[0]), *carried, *inputs, *operands)
    *written, number = (regions.pass_in(node, x, count + n)[0] for n, x in enumerate([*outputs, first]))

    edit = Editor(next(each for each in body.nodes if each.op != "placeholder"))
    for row, whole in zip(rows, inputs, strict=True):
        readers, row.meta = list(row.users), {"val": value_of(whole)}
        taken = edit(aten.squeeze.dims, _in_range(edit(aten.index_select.default, row, 0, number)), [0])
        for reader in readers:
            reader.replace_input_with(row, taken)

    edit, results = Editor(body.output_node()), results_of(body)
    filled = [
        _in_range(edit(aten.index_put.default, whole, [number], edit(aten.unsqueeze.default, row, 0)))
        for whole, row in zip(written, results[count:], strict=True)
    ]
    set_results(body, [True, *results[:count], *filled, edit(aten.add.Scalar, number, 1)])
    node.meta["val"] = (*value_of(node), value_of(first))


def _shape(node: fx.Node, output: Tensor) -> list[Any]:
    if None in (shape := [size_before(node, size) for size in output.shape]):
        raise CompileError(
            f"The steps of a scan or a map give results whose shapes depend on values, {origins.of_node(node)}.\n"
            "Pad each result to a fixed shape."
        )
    return shape


def _in_range(node: fx.Node) -> fx.Node:
    node.meta[IN_RANGE] = True
    return node


def _map(node: fx.Node, step: Any, inputs: Sequence[Any], operands: Sequence[Any]) -> None:
    _scan(node, step, (), inputs, operands)


_CONVERTERS: dict[str, Any] = {"cond": _cond, "while_loop": _while, "scan": _scan, "map_impl": _map}
