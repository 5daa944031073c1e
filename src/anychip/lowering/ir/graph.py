"""A read-only view of torch-dialect IR, for passes to match on. `rewriter` makes every edit."""

import functools
import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

from iree.compiler import ir

from anychip.core.program import Derivation, Origin
from anychip.lowering.ir.shapes import Product, Shape, TensorType, parse_dim, parse_torch_type
from anychip.weights.layouts import Layout

SHAPE = "anychip.shape"


class Module:
    """One function, `main`, and the recipes of the weights that it names."""

    def __init__(self, text: str, weights: dict[str, Derivation] | None = None):
        self.context = ir.Context()
        self.context.enable_multithreading(False)
        self.raw = ir.Module.parse(text, self.context)
        self.function = next(op for op in self.raw.body.operations if op.operation.name == "func.func").operation
        self.block = self.function.regions[0].blocks[0]
        self.weights = dict(weights or {})
        self.kinds: Mapping[str, Hashable] = {}  # by source. Weights are joined only if they are of one kind,
        self.frozen: Collection[str] = ()  # and nothing is folded into these sources
        self.types: dict[Any, TensorType | None] = {}
        self.symbols: set[str] = set()  # of the module-level ops that passes added
        self._unnamed = itertools.count()

    @property
    def arguments(self) -> list["Value"]:
        return [Value(self, argument) for argument in self.block.arguments]

    @functools.cached_property
    def in_panels(self) -> dict[str, Layout]:
        """The weights that kernels read in panels. Ask only once the kernels have been chosen."""
        loads = (op for op in self.ops() if op.name == "anychip.weight" and op.attribute("panel"))
        return {op.attribute("key"): Layout(op.attribute("panel"), op.attribute("group") or 1) for op in loads}

    def ops(self) -> Iterator["Op"]:
        return (Op(self, op.operation) for op in self.block.operations)

    def text(self, locations: bool = True) -> str:
        return str(self.raw.operation.get_asm(enable_debug_info=locations))

    def fresh_size(self) -> Product:
        """Equal to no other size, here or after the module is printed and parsed again."""
        return Product(1, (f"?{next(self._unnamed)}",))


class Value:
    def __init__(self, module: Module, raw: Any):
        self.module, self.raw = module, raw

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and bool(self.raw == other.raw)

    def __hash__(self) -> int:
        return hash(self.raw)

    @property
    def op(self) -> "Op | None":
        """`None` for an argument of the function."""
        return None if isinstance(self.raw, ir.BlockArgument) else Op(self.module, self.raw.owner.operation)

    def made_by(self, *names: str) -> "Op | None":
        op = self.op
        return op if op is not None and op.name in names else None

    @property
    def users(self) -> list["Op"]:
        """The ops that read the elements, once for each use. Asking for a size does not count."""
        return [op for op in self.uses if op.name != "aten.size.int"]

    @property
    def uses(self) -> list["Op"]:
        return [Op(self.module, use.owner.operation) for use in self.raw.uses]

    @property
    def is_tensor(self) -> bool:
        return self._type() is not None

    @property
    def type(self) -> TensorType:
        found = self._type()
        assert found is not None, f"not a torch tensor: {self.raw}"
        return found

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def weight(self) -> str | None:
        """The weight's name, if this value is one."""
        op = self.made_by("anychip.weight")
        return op.attribute("key") if op else None

    def _type(self) -> TensorType | None:
        if self.raw not in self.module.types:
            self.module.types[self.raw] = self._read_type()
        return self.module.types[self.raw]

    def _read_type(self) -> TensorType | None:
        parsed = parse_torch_type(str(self.raw.type))
        if parsed is None:
            return None
        sizes, dtype = parsed
        if isinstance(self.raw, ir.BlockArgument):
            everyone = self.module.function.attributes
            attributes, key = everyone["arg_attrs"][self.raw.arg_number] if "arg_attrs" in everyone else {}, SHAPE
        else:
            attributes, key = self.raw.owner.attributes, f"{SHAPE}{self.raw.result_number or ''}"
        names = attributes[key].value.split(",") if "?" in sizes and key in attributes else ["?"] * len(sizes)
        dims = (
            int(size)
            if size != "?"
            else dim
            if isinstance(dim := parse_dim(name), Product) and "?" not in name
            else None
            for size, name in zip(sizes, names, strict=True)
        )
        return TensorType(tuple(self.module.fresh_size() if dim is None else dim for dim in dims), dtype)


class Op:
    def __init__(self, module: Module, raw: Any):
        self.module, self.raw = module, raw
        name = raw.name
        self.name: str = (raw.attributes["name"].value if name == "torch.operator" else name).removeprefix("torch.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and bool(self.raw == other.raw)

    def __hash__(self) -> int:
        """MLIR's own hash of an op changes with its operands."""
        return hash(self.raw.results[0] if len(self.raw.results) else self.name)

    @property
    def operands(self) -> list[Value]:
        return [Value(self.module, operand) for operand in self.raw.operands]

    @property
    def args(self) -> list[Any]:
        """The operands, with constants and lists as Python values."""
        return [_as_python(operand) for operand in self.operands]

    @property
    def results(self) -> list[Value]:
        return [Value(self.module, result) for result in self.raw.results]

    @property
    def result(self) -> Value:
        return Value(self.module, self.raw.results[0])

    def attribute(self, name: str) -> Any:
        """A string, number or bool, or `None` if the op has no such attribute."""
        return self.raw.attributes[name].value if name in self.raw.attributes else None

    @property
    def origin(self) -> Origin:
        location = self.raw.location
        if not isinstance(location, ir.NameLoc):
            return Origin()
        place = location.child_loc
        if not isinstance(place, ir.FileLineColLoc):
            return Origin(location.name_str)
        return Origin(location.name_str, place.filename, place.start_line)

    def literal(self) -> bool | int | float | None:
        """The one value that fills a `vtensor.literal`."""
        elements = self.raw.attributes["value"]
        if not isinstance(elements, ir.DenseElementsAttr) or not elements.is_splat:
            return None
        value: bool | int | float = elements.get_splat_value().value
        return value


def _as_python(value: Value) -> Any:
    op = value.op
    if op is None:
        return value
    if op.name == "prim.ListConstruct":
        return op.args
    return op.attribute("value") if op.name.startswith("constant.") else value
