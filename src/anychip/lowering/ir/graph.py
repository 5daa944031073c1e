"""A read-only view of torch-dialect IR, for passes to match on. `rewriter` makes every edit.

An op may hold blocks, as a branch or a loop does, and their ops may read the values of the blocks around them.
The names of dynamic sizes are local to a function. A function or a loop names those of its block's arguments in
`arg_attrs`, and an op those of its results in `anychip.shape`, `anychip.shape1` and so on.
"""

import functools
import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

from iree.compiler import ir

from anychip.core.program import Derivation, Origin
from anychip.core.shapes import Product, Shape, TensorType, parse_dim, parse_torch_type
from anychip.errors import CompileError
from anychip.weights.layouts import Layout

SHAPE = "anychip.shape"
IF, LOOP, CALL = "prim.If", "prim.Loop", "func.call"
_FLAT = ("aten.", "constant.")  # most ops. They hold no blocks, and asking MLIR would be slower.


class Module:
    """A public function, the private ones that it calls, and the derivations of the weights that they name."""

    def __init__(self, text: str, weights: dict[str, Derivation] | None = None):
        self.context = ir.Context()
        self.context.enable_multithreading(False)
        self.raw = ir.Module.parse(text, self.context)
        functions = [op.operation for op in self.raw.body.operations if op.operation.name == "func.func"]
        self.function = next(op for op in functions if not _is_private(op))
        self.main = Block(self, self.function.regions[0].blocks[0])
        self.private = {  # by symbol. Those that passes declare are in IREE's dialects, and are not among them.
            op.attributes["sym_name"].value: Block(self, op.regions[0].blocks[0])
            for op in functions
            if _is_private(op) and len(op.regions[0].blocks)
        }
        self.weights = dict(weights or {})
        self.kinds: Mapping[str, Hashable] = {}  # by source. Weights are joined only if they are of one kind,
        self.frozen: Collection[str] = ()  # and nothing is folded into these sources
        self.verbatim: Collection[str] = ()  # these are not even transposed
        self.stored: Mapping[str, Layout] = {}  # the weights that other entries' kernels read in panels
        self.types: dict[Any, TensorType | None] = {}
        self.symbols: set[str] = set()  # of the module-level ops that passes added
        self._unnamed = itertools.count()

    @property
    def arguments(self) -> list["Value"]:
        return self.main.arguments

    @property
    def functions(self) -> list["Block"]:
        """The body of each, with the public one last."""
        return [*self.private.values(), self.main]

    @functools.cached_property
    def in_panels(self) -> dict[str, Layout]:
        """The weights that kernels read in panels. Ask only once the kernels have been chosen."""
        loads = (op for op in self.ops() if op.name == "anychip.weight" and op.attribute("panel"))
        own = {op.attribute("key"): Layout(op.attribute("panel"), op.attribute("group") or 1) for op in loads}
        return {**self.stored, **own}

    def ops(self) -> Iterator["Op"]:
        """Every op of every function, nested ones included."""
        return itertools.chain.from_iterable(body.walk() for body in self.functions)

    def text(self, locations: bool = True) -> str:
        return str(self.raw.operation.get_asm(enable_debug_info=locations))

    def fresh_size(self) -> Product:
        """A size that equals no other size, here or after the module is printed and parsed again."""
        return Product(1, (f"?{next(self._unnamed)}",))


def _is_private(function: Any) -> bool:
    return "sym_visibility" in function.attributes and function.attributes["sym_visibility"].value == "private"


class _Handle:
    """A wrapper of one of MLIR's objects, equal to any other of the same object."""

    def __init__(self, module: Module, raw: Any):
        self.module, self.raw = module, raw

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and bool(self.raw == other.raw)

    def __hash__(self) -> int:
        return hash(self.raw)


class Block(_Handle):
    """A straight line of ops: the body of a function or a loop, or one side of a branch."""

    @property
    def arguments(self) -> list["Value"]:
        return [Value(self.module, argument) for argument in self.raw.arguments]

    @property
    def owner(self) -> "Op":
        """The function, the loop or the branch."""
        return Op(self.module, self.raw.owner.operation)

    @property
    def terminator(self) -> "Op":
        """Its last op, whose operands leave the block."""
        operations = self.raw.operations
        return Op(self.module, operations[len(operations) - 1].operation)

    def ops(self) -> Iterator["Op"]:
        """Its own ops, without those nested in them."""
        return (Op(self.module, op.operation) for op in self.raw.operations)

    def walk(self) -> Iterator["Op"]:
        """Its ops in program order, each followed by those nested in it."""
        for view in self.raw.operations:
            yield (op := Op(self.module, view.operation))
            if op.has_blocks:
                yield from op.nested()


class Value(_Handle):
    """An SSA value: a tensor, a number or a list."""

    @property
    def op(self) -> "Op | None":
        """The op that made it, or `None` for an argument of a function or a loop."""
        return None if isinstance(self.raw, ir.BlockArgument) else Op(self.module, self.raw.owner.operation)

    @property
    def block(self) -> Block:
        return op.block if (op := self.op) else Block(self.module, self.raw.owner)

    def made_by(self, *names: str) -> "Op | None":
        op = self.op
        return op if op is not None and op.name in names else None

    @property
    def incoming(self) -> list["Value"]:
        """The values that it may be, if it is the result of a branch or a loop, or is carried by a loop."""
        op = (maker := self.op) or self.block.owner
        if op.name not in (IF, LOOP):
            return []
        position = self.raw.result_number if maker else self.raw.arg_number - 1  # after the loop's counter
        if op.name == IF:
            return [block.terminator.operands[position] for block in op.blocks]
        return [op.operands[position + 2], op.blocks[0].terminator.operands[position + 1]] if position >= 0 else []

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
            everyone = self.raw.owner.owner.attributes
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
    """One operation of a program."""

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

    @property
    def block(self) -> Block:
        return Block(self.module, self.raw.block)

    @property
    def scopes(self) -> list[Block]:
        """Its block, and the blocks around that. The last is its function's body."""
        blocks = [self.block]
        while (owner := blocks[-1].owner).name != "func.func":
            blocks.append(owner.block)
        return blocks

    @property
    def has_blocks(self) -> bool:
        return not self.name.startswith(_FLAT) and len(self.raw.regions) > 0

    @property
    def blocks(self) -> list[Block]:
        return [Block(self.module, block) for region in self.raw.regions for block in region.blocks]

    @property
    def callee(self) -> Block | None:
        """The body of the private function that it calls."""
        return self.module.private.get(self.attribute("callee")) if self.name == CALL else None

    def nested(self) -> Iterator["Op"]:
        """The ops in its blocks, at any depth."""
        return itertools.chain.from_iterable(block.walk() for block in self.blocks)

    def reached(self, _callers: tuple[Block, ...] = ()) -> Iterator["Op"]:
        """The ops that it may run: those nested in it, and those of a function once for each call of it."""
        if (callee := self.callee) in _callers:
            raise CompileError(f"The function called {self.origin} calls itself.\nWrite the recursion as a loop.")
        for block in [callee] if callee else self.blocks:
            for op in block.ops():
                yield op
                yield from op.reached((*_callers, callee) if callee else _callers)

    def precedes(self, other: "Op") -> bool:
        """Whether it has always run by the time that `other` starts, so that `other` may read its results."""
        block = self.raw.block
        while other.raw.block != block:
            if (other := other.block.owner).name == "func.func":
                return False
        return bool(self.raw.is_before_in_block(other.raw))

    def attribute(self, name: str) -> Any:
        """A string, number or bool, or `None` if the op has no such attribute."""
        return self.raw.attributes[name].value if name in self.raw.attributes else None

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes that one of our ops has besides its name, its version and the names of its sizes."""
        names = (name for name in self.raw.attributes if name not in ("name", "version") and not name.startswith(SHAPE))
        return {name: self.attribute(name) for name in names}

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
