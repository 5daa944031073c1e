"""Find the values of a 16-bit graph that rounding would ruin, by where they come from and where they go.

A weight or an activation survives a relative error of 2 ** -8. These do not:

- arithmetic on positions, sizes and constants, such as `1 - 0.9999` or the distance between two late tokens;
- whatever leads to an angle, an index or a threshold, where the absolute error counts;
- a constant that the type cannot hold, such as 1e-12 or -1e9, until the op that it is there for.
"""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Any

import torch
from torch import Tensor, fx

from anychip.frontend.fx.editing import value_of


def op_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FILLS = op_names("full full_like scalar_tensor constant_pad_nd")
_LOOKUPS = op_names("embedding index index_select gather")
_VIEWS = op_names(
    "view _unsafe_view permute expand unsqueeze squeeze slice select clone alias repeat flip diagonal as_strided unfold"
    " split_with_sizes getitem _to_copy"
)
_EXACT = _VIEWS | _FILLS | _LOOKUPS
_EXACT |= op_names("cat where copy slice_scatter select_scatter index_put empty empty_strided triu tril neg abs")
_PRODUCTS = op_names("linear matmul mm bmm addmm")
_LAYERS = op_names("convolution scaled_dot_product_attention layer_norm rms_norm")
_COMPARISONS = op_names("eq ne lt le gt ge")
_BOUNDED = op_names("sin cos tanh sigmoid")
_STEPPED = op_names(
    "sin cos tan polar remainder fmod floor ceil round trunc grid_sampler_2d grid_sampler_3d _local_scalar_dense"
)
_AFFINE = _VIEWS | op_names("add sub mul div neg cat stack cumsum")
_SPREADS = op_names("pow sqrt abs mean sum var linalg_vector_norm amax")
_POLES = _COMPARISONS | op_names("log log2 log10 log1p logit atanh acos asin acosh erfinv atan2")
_SOFTMAXES = op_names("_softmax _log_softmax")
_SATURATING = _SOFTMAXES | _COMPARISONS | op_names("exp sigmoid tanh log log2 log10 log1p argmax argmin")

_THIN = 4  # terms in a product that is only a scaling, such as positions times frequencies
_SMALL = 1 << 16  # elements of a matrix of parameters that may stay wide
_TABLE = 1 << 22  # elements of a buffer that counts as a constant
_REACH = 16  # ops between a constant and the op that it is there for


class _Kind(IntEnum):
    CONSTANT = auto()  # from integers, sizes, numbers, buffers and vectors of parameters
    INPUT = auto()  # also from float inputs, but through no layer
    ACTIVATION = auto()


class _Hazard(Enum):
    TINY = auto()  # kept from zero, or from one, by less than the type resolves
    INVERSE = auto()  # of a tiny value
    HUGE = auto()
    POSITION = auto()  # it grows with the length, and its differences matter


@dataclass(frozen=True)
class Leaf:
    """The input or weight that a placeholder stands for.

    An input has no `value`, nor has a weight on the meta device.
    """

    is_input: bool
    is_parameter: bool
    is_wide: bool  # in the user's model
    value: Tensor | None = None
    stays_wide: bool = False  # it is state that another method needs in f32


def op_name(node: Any) -> str:
    """A node's op. It is empty for a placeholder, and for any op whose types we cannot change."""
    if node.target is operator.getitem:
        return "getitem" if op_name(node.args[0]) else ""
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace != "aten":
        return ""
    name: str = node.target.overloadpacket.__name__
    return "" if node.target is torch.ops.aten.view.dtype or "complex" in name else name


def _tensors(node: fx.Node) -> list[Tensor]:
    value = node.meta.get("val")
    return [x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, Tensor)]


def _is_float(node: fx.Node) -> bool:
    return any(x.is_floating_point() or x.is_complex() for x in _tensors(node))


def _operands(node: fx.Node) -> list[fx.Node]:
    """The float tensors whose values it reads."""
    reads_shape = op_name(node).endswith("_like") or op_name(node).startswith("sym_")
    return [] if reads_shape else [each for each in node.all_input_nodes if _is_float(each)]


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not op_name(user).startswith("sym_")]


def _is_light(node: Any) -> bool:
    """Whether computing it in f32 costs little."""
    name = op_name(node)
    if name == "getitem":
        return _is_light(node.args[0])
    if name in _PRODUCTS:
        terms = value_of(node.args[name == "addmm"]).shape[-1]
        return isinstance(terms, int) and terms <= _THIN
    return bool(name) and name not in _LAYERS and "_norm" not in name.replace("vector_norm", "")


def viewed(node: Any) -> Any:
    """The tensor that `node` is a view or a cast of."""
    while isinstance(node, fx.Node) and op_name(node) in _VIEWS:
        node = node.args[0]
    return node


class Sensitivity:
    """The analysis of which nodes need f32.

    `wanted` has nodes that a branch or a loop takes or gives in f32.

    `wide` has the nodes to compute in f32. `unrounded` has the edges from those to other nodes that take f32.
    """

    def __init__(
        self,
        graph: fx.Graph,
        narrow: torch.dtype,
        leaves: Mapping[fx.Node, Leaf],
        updates: Mapping[fx.Node, fx.Node],
        wanted: Iterable[fx.Node] = (),
    ):
        self._narrow, self._leaves, self._updates = narrow, leaves, updates
        self._nodes = [node for node in graph.nodes if node.op != "output"]
        self._kinds = self._classify()
        self._followed: dict[tuple[fx.Node, _Hazard, int], bool] = {}
        self.wide = {node for node, leaf in leaves.items() if leaf.stays_wide}
        self.unrounded: set[tuple[fx.Node, fx.Node]] = set()
        for node in self._nodes:
            if self._is_constant_arithmetic(node):
                self._trace_back(node)
        for node in wanted:
            if self._kinds[node] is not _Kind.ACTIVATION or op_name(node) in _AFFINE:
                self._trace_back(node)
        for node in filter(self._is_stepped, self._nodes):
            self._trace_back(node)
        for node, hazard in [*self._unfit_constants(), *self._positions()]:
            if self._follow(node, hazard, _REACH) and hazard is _Hazard.TINY:
                self._add_spread(node)
        while due := {new for old, new in updates.items() if old in self.wide and _is_light(new)} - self.wide:
            self._trace_back(min(due))
        for node in self._nodes:  # an op's results have one type
            if op_name(node) == "getitem" and node in self.wide:
                self._add(node.args[0])
        self.wide |= {node for node in self._nodes if op_name(node) == "getitem" and node.args[0] in self.wide}
        self.wide -= {node for node, leaf in leaves.items() if not leaf.is_wide}

    def _classify(self) -> dict[fx.Node, _Kind]:
        """The kind of each node. State is a constant, as a clock is, unless its next value is not."""
        kinds = {node: self._kind_of_leaf(node) for node in self._nodes if node.op == "placeholder"}
        while True:
            for node in self._nodes:
                if node.op != "placeholder":
                    inherited = max((kinds[each] for each in _operands(node)), default=_Kind.CONSTANT)
                    kinds[node] = inherited if _is_light(node) else _Kind.ACTIVATION
                    kinds[node] = kinds[node] if _is_float(node) else _Kind.CONSTANT
            fed = [old for old, new in self._updates.items() if kinds[old] is _Kind.CONSTANT < kinds[new]]
            if not fed:
                return kinds
            kinds |= dict.fromkeys(fed, _Kind.INPUT)

    def _kind_of_leaf(self, node: fx.Node) -> _Kind:
        if not _is_float(node):
            return _Kind.CONSTANT
        leaf, tensor = self._leaves[node], value_of(node)
        if leaf.is_input:
            return _Kind.INPUT
        if not leaf.is_parameter:
            return _Kind.CONSTANT if tensor.numel() <= _TABLE else _Kind.INPUT
        if tensor.numel() > _SMALL:
            return _Kind.ACTIVATION
        return _Kind.CONSTANT if sum(size > 1 for size in tensor.shape) <= 1 else _Kind.INPUT

    def _is_constant_arithmetic(self, node: fx.Node) -> bool:
        computes = _is_float(node) and _is_light(node) and op_name(node) not in _EXACT
        return computes and self._kinds[node] is _Kind.CONSTANT

    def _is_stepped(self, node: Any) -> bool:
        """Whether a small relative change in an operand can change its result altogether."""
        name, operands = op_name(node), _operands(node)
        if not operands:
            return False
        to_integer = name == "_to_copy" and not _is_float(node) and value_of(node).dtype != torch.bool
        if name in _STEPPED or to_integer or node.kwargs.get("rounding_mode"):
            return True
        if any(self._kinds[each] is _Kind.ACTIVATION for each in operands):
            return False
        if name == "sub":  # distances between an input's own elements
            return len(operands) == 2 and viewed(operands[0]) is viewed(operands[1])
        if name in _COMPARISONS:  # rounding keeps a value's sign, its infinity and its NaN
            return node.args[1] not in (0, math.inf, -math.inf, node.args[0])
        return name in ("searchsorted", "bucketize")

    def _trace_back(self, node: fx.Node) -> None:
        """Widens `node` and what leads to it: all before the first layer, and later only what nothing else reads."""
        pending, seen = [node], {node}
        while pending:
            self.wide.add(user := pending.pop())
            for each in _operands(user):
                early = self._kinds[each] is not _Kind.ACTIVATION
                private = op_name(each) in _AFFINE and all(reader in self.wide for reader in _readers(each))
                if each not in seen and ((early and each not in self.wide) or (not early and private)):
                    seen.add(each)
                    pending.append(each)

    def _add(self, node: Any) -> None:
        """Widens `node`, and the constants that it reads."""
        self.wide.add(node)
        for each in _operands(node):
            if self._kinds[each] is _Kind.CONSTANT and each not in self.wide:
                self._trace_back(each)

    def _add_spread(self, node: fx.Node) -> None:
        """Widens the norm or the variance that a tiny constant is added to, since squares leave the range first."""
        for each in _operands(node):
            name, operands = op_name(each), _operands(each)
            squares = name == "mul" and each.args[0] is each.args[1]
            centres = name == "sub" and op_name(operands[-1]) == "mean" if operands else False
            if (name in _SPREADS or squares or centres) and all(user in self.wide for user in _readers(each)):
                self.wide.add(each)
                self._add_spread(each)

    def _unfit_constants(self) -> Iterator[tuple[fx.Node, _Hazard]]:
        for node in self._nodes:
            name = op_name(node)
            for hazard in {self._hazard(number) for number in self._numbers(node)} - {None}:
                if hazard is _Hazard.HUGE or name in _COMPARISONS:
                    self._add(node)
                if _is_float(node) and not (hazard is _Hazard.HUGE and name in ("clamp", "hardtanh", "div")):
                    yield node, _Hazard(hazard)

    def _numbers(self, node: Any) -> list[float]:
        """The numbers in an op's arguments, or the extremes of a constant."""
        if leaf := self._leaves.get(node):
            value = leaf.value
            if value is None or not value.is_floating_point() or self._kinds[node] is not _Kind.CONSTANT:
                return []
            if not value.numel() or (leaf.is_parameter and value.numel() > 1):
                return []
            return [float(value.double().nan_to_num(0, 0, 0).abs().max())]
        name = op_name(node)
        if not name or not (name in _FILLS or torch.Tag.pointwise in getattr(node.target, "tags", ())):
            return []
        arguments = (*node.args, *node.kwargs.values())
        return [x for x in arguments if isinstance(x, int | float)] if _is_float(node) or _operands(node) else []

    def _hazard(self, number: float) -> _Hazard | None:
        size, limits = abs(number), torch.finfo(self._narrow)
        if limits.max < size < math.inf:
            return _Hazard.HUGE
        return _Hazard.TINY if 0 < size < limits.tiny or 0 < abs(size - 1) < limits.eps else None

    def _positions(self) -> Iterator[tuple[fx.Node, _Hazard]]:
        """Values that come from counting, where they meet activations."""
        counted: set[fx.Node] = set()
        for node in self._nodes:
            name = op_name(node)
            numeric = any(x.dtype != torch.bool for x in _tensors(node))
            if self._kinds[node] is not _Kind.CONSTANT or not numeric or name in _BOUNDED or name.endswith("_like"):
                continue
            sources = node.all_input_nodes[:1] if name in _LOOKUPS else node.all_input_nodes
            if name in ("arange", "cumsum") or counted.intersection(sources):
                counted.add(node)
                if any(self._kinds.get(user, _Kind.CONSTANT) is not _Kind.CONSTANT for user in node.users):
                    yield node, _Hazard.POSITION

    def _follow(self, node: fx.Node, hazard: _Hazard, reach: int) -> bool:
        """Widens each path from `node` to an op after which `hazard` is harmless. Returns whether there is one."""
        if (key := (node, hazard, reach)) not in self._followed:
            paths = [self._step(node, user, hazard, reach - 1) for user in _readers(node)]
            self._followed[key] = any(paths)
            if self._followed[key] and _is_float(node):
                self._add(node)
        return self._followed[key]

    def _step(self, node: fx.Node, user: Any, hazard: _Hazard, reach: int) -> bool:
        name = op_name(user)
        masks = name == "scaled_dot_product_attention" and node not in user.args[:3]
        if (masks and hazard in (_Hazard.HUGE, _Hazard.POSITION)) or (user.op == "output" and hazard is _Hazard.HUGE):
            self.unrounded.add((node, user))
            return True
        is_index = not _is_float(node) and name not in ("add", "sub", "mul", "div")
        if is_index or not _is_light(user) or not reach:
            return False
        divides = name == "div" and user.args[1] is node
        scales = name == "mul" and len(_operands(user)) == 2
        inverts = name in ("rsqrt", "reciprocal") or (name == "pow" and _is_negative(user.args[1]))
        if hazard is _Hazard.TINY and (inverts or (divides and _is_number(user.args[0]))):
            self._follow(user, _Hazard.INVERSE, _REACH)
            ends = True
        elif hazard is _Hazard.TINY:
            ends = divides or name in _POLES
        elif hazard is _Hazard.INVERSE:
            ends = scales
        elif hazard is _Hazard.HUGE:
            ends = divides or name in _SATURATING or (scales and not self._follow(user, hazard, reach))
        elif scales and self._kinds[user] is not _Kind.CONSTANT:
            return False
        else:
            ends = name in _SOFTMAXES or (divides and self._kinds[node] is _Kind.CONSTANT)
        if ends:
            self._add(user)
        return ends or (_is_float(user) and name not in _BOUNDED and self._follow(user, hazard, reach))


def _is_negative(exponent: Any) -> bool:
    return isinstance(exponent, int | float) and exponent < 0


def _is_number(operand: Any) -> bool:
    return not isinstance(operand, fx.Node) or op_name(viewed(operand)) in _FILLS
