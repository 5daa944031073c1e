"""One of Dynamo's graphs, as a module that `anychip.compile` takes."""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from anychip.errors import CompileError
from anychip.targets import devices

_BY_LAYOUT = ("as_strided", "as_strided_", "as_strided_scatter", "stride", "storage_offset")
_STATIC = "_dynamo_static_input_type"  # marks parameters and buffers


def described(node: Any) -> Any:
    """A fake tensor or a symbolic number."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


class Graph:
    """One of Dynamo's graphs, with the positions of its inputs, weights and numbers, which are all arguments."""

    def __init__(self, module: fx.GraphModule):
        module, self.attributes = _lift_attributes(module)  # which are its last arguments
        self.module, self.nodes = module, list(module.graph.find_nodes(op="placeholder"))
        self.outputs: Any = module.graph.output_node().args[0]
        self.tensors, self.held, self.numbers = list[int](), list[int](), list[int]()
        self.sizes: dict[int, tuple[int, int]] = {}  # the tensor and the axis that each is the length of
        for position, node in enumerate(self.nodes):
            if node.users and isinstance(value := described(node), Tensor):
                # A Python float that may change is passed in a tensor.
                number = value.dtype == torch.float64 and all(user.target == "item" for user in node.users)
                (self.numbers if number else self.tensors).append(position)
                if not number and _STATIC in node.meta.get("tensor_dict", {}):
                    self.held += [] if self.dynamic_axes(position) else [position]
        # A tensor is passed with its axes in the order of its memory, since the graph's views count on that.
        self._orders = {n: order for n in self.tensors if (order := _memory_order(described(self.nodes[n])))}
        axes = {str(described(self.nodes[n]).shape[k]): (n, k) for n in self.tensors for k in self.dynamic_axes(n)}
        for position, node in enumerate(self.nodes):
            if node.users and not isinstance(value := described(node), Tensor):
                if isinstance(value, torch.SymInt) and str(value) in axes:
                    self.sizes[position] = axes[str(value)]
                else:
                    self.numbers.append(position)

    def worth_freezing(self) -> list[int]:
        """The weights to compile in. Every call reads the whole of a frozen weight, to see whether it has changed.

        That is wasted on a table of which it needs a few rows, and on a GPU, whose kernels read weights as they lie.
        """
        return [n for n in self.held if described(self.nodes[n]).is_cpu and not _is_table(self.nodes[n])]

    def dynamic_axes(self, position: int) -> list[int]:
        shape = described(self.nodes[position]).shape
        return [axis for axis, size in enumerate(shape) if not isinstance(size, int) and not size.node.expr.is_number]

    def inputs(self, arguments: Sequence[Any], frozen: Collection[int]) -> list[Tensor]:
        given = ((arguments[n], self._orders.get(n)) for n in self.tensors if n not in frozen)
        return [tensor.permute(order) if order else tensor for tensor, order in given]

    def dynamic_shapes(self, frozen: Collection[int]) -> list[dict[int, Any]]:
        given = ((self.dynamic_axes(n), self._orders.get(n)) for n in self.tensors if n not in frozen)
        return [{order.index(k) if order else k: torch.export.Dim.AUTO for k in axes} for axes, order in given]

    @functools.cached_property
    def device(self) -> torch.device:
        values = [described(node) for node in self.module.graph.nodes]
        found = {value.device for value in values if isinstance(value, Tensor) and (value.ndim or not value.is_cpu)}
        if len(found) > 1 or not all(devices.torch_backend(device.type) for device in found):
            raise CompileError(f"Its tensors are on {', '.join(sorted(map(str, found)))}, not on one CPU or GPU.")
        return found.pop() if found else torch.device("cpu")

    def fixed(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The numbers that are compiled in."""
        found = tuple(x.item() if isinstance(x := arguments[n], Tensor) else x for n in self.numbers)
        if not all(isinstance(value, int | float) for value in found):
            raise CompileError("It takes an object that is neither a tensor nor a number.")
        return found

    def as_module(self, arguments: Sequence[Any], frozen: Collection[int]) -> nn.Module:
        """The graph as a module on the CPU.

        It takes the tensors that are not `frozen`, and holds the others under their positions.
        """
        graph, holder = fx.Graph(), nn.Module()
        made: dict[fx.Node, Any] = {
            self.nodes[n]: graph.placeholder(self.nodes[n].name) for n in self.tensors if n not in frozen
        }
        for position, order in self._orders.items():
            if (node := self.nodes[position]) in made:
                made[node] = graph.call_method("permute", (made[node], [*map(order.index, sorted(order))]))
        for position in frozen:
            holder.register_parameter(name_of(position), nn.Parameter(arguments[position].detach(), False))
            made[self.nodes[position]] = graph.get_attr(name_of(position))
        for position, (tensor, axis) in self.sizes.items():
            made[self.nodes[position]] = graph.call_method("size", (made[self.nodes[tensor]], axis))
        for position, number in zip(self.numbers, self.fixed(arguments), strict=True):
            node = self.nodes[position]
            made |= dict.fromkeys(node.users if isinstance(described(node), Tensor) else [node], number)
        for node in self.module.graph.nodes:
            if getattr(node.target, "__name__", node.target) in _BY_LAYOUT:
                raise CompileError(f"It uses {node.target}, which depends on how a tensor lies in memory.")
            if node.op == "call_module":
                raise CompileError(f"It calls {node.target} whole, so a change to that module would not be seen.")
            if node.op == "get_attr":
                name = str(node.target).partition(".")[0]
                setattr(holder, name, getattr(self.module, name))
            if node.op != "placeholder" and node not in made and node.target is not torch._C._set_grad_enabled:
                made[node] = copy = graph.node_copy(node, made.__getitem__)
                copy.args, copy.kwargs = fx.node.map_aggregate((copy.args, copy.kwargs), _on_cpu)
        made_module = fx.GraphModule(holder, graph, "Graph")
        type(made_module).__call__ = nn.Module.__call__  # type: ignore[method-assign]  # FX's prints each error
        return made_module

    def grad_mode(self) -> bool | None:
        """The grad mode that the graph leaves, if it sets one."""
        sets = [node.args[0] for node in self.module.graph.nodes if node.target is torch._C._set_grad_enabled]
        return bool(sets[-1]) if sets else None


def _lift_attributes(module: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    """A module that takes the tensors which `module` holds, such as those with a static address, and those tensors."""
    held = [node for node in module.graph.find_nodes(op="get_attr") if isinstance(described(node), Tensor)]
    if not held:
        return module, []
    graph, lifted = fx.Graph(), dict[str, fx.Node]()
    made = {node: graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")}
    for node in held:
        if (name := str(node.target)) not in lifted:
            lifted[name] = graph.placeholder(node.name)
            lifted[name].meta = node.meta | {"tensor_dict": {_STATIC: "guarded"}}
        made[node] = lifted[name]
    graph.output(graph.graph_copy(module.graph, made))
    return fx.GraphModule(module, graph), [operator.attrgetter(name)(module) for name in lifted]


def _is_table(node: fx.Node) -> bool:
    return all(user.target is nn.functional.embedding for user in node.users)


def name_of(position: int) -> str:
    return f"argument_{position}"


def _memory_order(tensor: Any) -> list[int] | None:
    """The order of the axes in memory, or `None` for the usual one."""
    sizes, strides = (
        [n if isinstance(n, int) else n.node.hint or 0 for n in its] for its in (tensor.shape, tensor.stride())
    )
    telling = [axis for axis, size in enumerate(sizes) if size > 1 and strides[axis]]
    moved = dict(zip(telling, sorted(telling, key=lambda axis: -strides[axis]), strict=True))
    order = [moved.get(axis, axis) for axis in range(tensor.ndim)]
    return None if order == sorted(order) else order


def _on_cpu(value: Any) -> Any:
    backend = devices.torch_backend(value.partition(":")[0]) if isinstance(value, str) else None
    names_gpu = isinstance(value, torch.device) or (backend is not None and not backend.on_host)
    return torch.device("cpu") if names_gpu else value
