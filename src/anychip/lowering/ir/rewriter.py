"""The one place that edits IR.

MLIR's Python bindings crash on a handle to an erased op, or on erasing an op that is still used, and they keep dead
torch ops alive. A pass sees none of that: it gets an op and a `Builder`, and returns the op's replacement or `None`.
An op with several results is replaced by as many values. Ops in branches, loops and functions are offered too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from anychip.core.program import Derivation, Origin
from anychip.core.shapes import Dim, Product, TensorType, parts, product, quotient
from anychip.lowering.ir.graph import CALL, SHAPE, Block, Module, Op, Value
from anychip.ops.base import registry

Rule = Callable[[Op, "Builder"], Value | Sequence[Value] | None]


@dataclass(frozen=True)
class Pass:
    """A rewrite rule, with the names of the ops that it is tried on."""

    name: str
    roots: frozenset[str]
    rule: Rule
    once: bool = False  # each op is offered a single time, not until nothing matches


def rewrites(*roots: str) -> Callable[[Rule], Pass]:
    """Make a pass of a rule for the ops named `roots`: "aten.view", "anychip.linear"."""
    return lambda rule: Pass(rule.__name__, frozenset(roots), rule)


@dataclass(frozen=True)
class Text:
    """An attribute in MLIR's syntax."""

    source: str


class Builder:
    """Creates ops just before the one being rewritten, with its location.

    It serves one rewrite, so whatever it remembers is in that op's block. `size_readers` may say how to get some sizes.
    With `like`, the new ops have that one's location.
    """

    def __init__(
        self, op: Op, size_readers: Mapping[str, Callable[["Builder"], Value]] | None = None, like: Op | None = None
    ):
        self.module, self._op, self._size_readers = op.module, op, size_readers or {}
        self._location = (like or op).raw.location
        self.created: list[Any] = []
        self.replaced: list[tuple[Op, Sequence[Value]]] = []
        self.indices: dict[Product, Value] = {}  # sizes that a rule has computed, as values of MLIR's index type
        self._sizes: dict[str, Value] = {}

    def create(
        self, name: str, operands: Sequence[Value], results: Sequence[TensorType | str], /, **attributes: Any
    ) -> list[Value]:
        types = [ir.Type.parse(result if isinstance(result, str) else result.torch()) for result in results]
        converted = {key: _attribute(value) for key, value in attributes.items() if value is not None}
        for position, result in enumerate(results):
            if isinstance(result, TensorType) and not result.is_static:
                converted[f"{SHAPE}{position or ''}"] = _size_names(result)
        raw = [operand.raw for operand in operands]
        where = {"loc": self._location, "ip": ir.InsertionPoint(self._op.raw)}
        op = ir.Operation.create(name, types, raw, converted, **where).operation
        self.created.append(op)
        for value, result in zip(op.results, results, strict=True):
            self.module.types[value] = result if isinstance(result, TensorType) else None
        return [Value(self.module, value) for value in op.results]

    def aten(self, name: str, *args: Any, result: TensorType | str) -> Value:
        """Create the op `aten.<name>`. Python constants, lists and sizes among `args` become torch values."""
        return self.create(f"torch.aten.{name}", [self.operand(arg) for arg in args], [result])[0]

    def anychip(self, name: str, *args: Any, result: TensorType, **attributes: Any) -> Value:
        return self.operator(name, args, [result], **attributes)[0]

    def operator(
        self, name: str, args: Sequence[Any], results: Sequence[TensorType], /, **attributes: Any
    ) -> list[Value]:
        """The op `anychip.<name>`, with any number of results. It is verified against its `Operator`."""
        operator = registry.operators().get(f"anychip.{name}")
        attributes |= {"name": f"anychip.{name}", "version": operator.version if operator else 1}
        return self._verified(args, results, attributes)

    def _verified(self, args: Sequence[Any], results: Sequence[TensorType], attributes: dict[str, Any]) -> list[Value]:
        values = self.create("torch.operator", [self.operand(arg) for arg in args], results, **attributes)
        registry.verify(Op(self.module, self.created[-1]))
        return values

    def amend(self, op: Op, *args: Any, result: TensorType | None = None, **changes: Any) -> Value:
        """A copy of the `anychip` op `op` with other operands, and some other attributes.

        `result` is the type of its first result, which is returned. Any others keep their types.
        """
        kept = {name: op.attribute(name) for name in op.raw.attributes if not name.startswith(SHAPE)}
        first, *others = op.results
        types = [result or first.type, *(other.type for other in others)]
        return self.credit(self._verified(args, types, kept | changes)[0], op)

    def copy(self, op: Op, operands: Sequence[Value]) -> Value:
        """The first result of a copy of `op`, on other operands of the same types."""
        twin = op.raw.clone(ip=ir.InsertionPoint(self._op.raw)).operation
        for position, operand in enumerate(operands):
            twin.operands[position] = operand.raw
        self.created.append(twin)
        return Value(self.module, twin.results[0])

    def inline(self, body: Block, arguments: Sequence[Value], results: Sequence[TensorType | None] = ()) -> list[Value]:
        """Copy a function's ops, on `arguments` of its own types, and give what it returns.

        Its sizes take the names that they have in `arguments` and in `results`, the types that the caller expects.
        """
        *ops, last = body.ops()
        given = [x.type if x.is_tensor else None for x in arguments]
        renamer = _Renamer(self.module, [*body.arguments, *last.operands], [*given, *results])
        copies = dict(zip(body.arguments, arguments, strict=True))
        for op in ops:
            twin = Op(self.module, op.raw.clone(ip=ir.InsertionPoint(self._op.raw)).operation)
            self.created.append(twin.raw)
            for old, new in [(op, twin), *zip(op.nested(), twin.nested(), strict=True)]:
                for position, operand in enumerate(new.operands):
                    new.raw.operands[position] = copies.get(operand, operand).raw
                renamer.rename(old, new)
            copies.update(zip(op.results, twin.results, strict=True))
        return [copies[value] for value in last.operands]

    def loop(self, count: Dim, carried: Sequence[Value], turn: Callable[..., Sequence[Value]]) -> list[Value]:
        """The tensors `carried` after `count` turns of a loop.

        `turn` gets the counter and those tensors, and gives the next ones. The ops that it creates are the loop's body.
        """
        kinds, always = [value.type for value in carried], self.operand(True)
        for name in (name for kind in kinds for dim in kind.shape for name in parts(dim)[1]):
            self._named_size(name)  # read once, before the loop
        operands = [value.raw for value in (self.operand(count), always, *carried)]
        attributes = {f"{SHAPE}{n or ''}": _size_names(kind) for n, kind in enumerate(kinds) if not kind.is_static}
        names = [ir.DictAttr.get({SHAPE: _size_names(kind)}) for kind in kinds]
        attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get({}), *names])
        types, where = [value.raw.type for value in carried], ir.InsertionPoint(self._op.raw)
        loop = ir.Operation.create(
            "torch.prim.Loop", types, operands, attributes, regions=1, loc=self._location, ip=where
        ).operation
        self.created.append(loop)
        body = loop.regions[0].blocks.append(operands[0].type, *types, arg_locs=[self._location] * (1 + len(types)))
        arguments = list(body.arguments)
        self.module.types |= zip([*arguments, *loop.results], [None, *kinds, *kinds], strict=True)
        end = ir.Operation.create(
            "torch.prim.Loop.condition",
            [],
            [always.raw, *arguments[1:]],
            loc=self._location,
            ip=ir.InsertionPoint(body),
        ).operation
        outside, self._op, self._sizes = (self._op, self._sizes), Op(self.module, end), dict(self._sizes)
        try:
            for position, value in enumerate(turn(*(Value(self.module, each) for each in arguments)), 1):
                end.operands[position] = value.raw
        finally:
            self._op, self._sizes = outside
        return [Value(self.module, result) for result in loop.results]

    def retyped(self, value: Value, kind: TensorType) -> Value:
        """`value` as `kind`, which may know its sizes better."""
        if value.type.torch() != kind.torch():
            return self.create("torch.tensor_static_info_cast", [value], [kind])[0]
        if value.type != kind and (op := value.op) and op.raw in self.created:
            op.raw.attributes[f"{SHAPE}{value.raw.result_number or ''}"] = _size_names(kind)
            self.module.types[value.raw] = kind
        return value

    def computed_size(self, size: Value) -> Product:
        """A name for `size`, which is a torch integer."""
        dim = self.module.fresh_size()
        self._sizes[dim.names[0]] = size
        return dim

    def learn_sizes(self, sizes: Mapping[str, Value]) -> None:
        """Use these torch integers for the sizes that they name."""
        self._sizes |= sizes

    def credit(self, value: Value, op: Op) -> Value:
        """Give the new `value` the origin of `op`, whose work it does, so that reports name the right module."""
        value.raw.owner.operation.location = op.raw.location
        return value

    def weight(self, name: str, derivation: Derivation) -> Value:
        """A new weight, which the runtime can make again from another checkpoint."""
        while self.module.weights.setdefault(name, derivation) != derivation:
            name += "'"
        return self.anychip("weight", result=TensorType(derivation.shape, derivation.dtype), key=name)

    def declare(self, symbol: str, text: str) -> None:
        """Add the module-level op `text`, unless `symbol` is there already."""
        if symbol not in self.module.symbols:
            self.module.symbols.add(symbol)
            holder = ir.Module.parse(text)  # ops moved out of a module that nothing holds lose their bodies
            for op in list(holder.body.operations):
                op.move_before(self.module.function)

    def replace(self, other: Op, *values: Value) -> None:
        """Also replace `other`. The op being rewritten must precede all that still reads its results."""
        self.replaced.append((other, values))

    def operand(self, arg: Any) -> Value:
        if isinstance(arg, Value):
            return arg
        if isinstance(arg, Product):
            return self._size(arg)
        if arg is None:
            return self.create("torch.constant.none", [], ["!torch.none"])[0]
        if isinstance(arg, list | tuple):
            items = [self.operand(item) for item in arg]
            kind = "vtensor" if items and items[0].is_tensor else "int"
            return self.create("torch.prim.ListConstruct", items, [f"!torch.list<{kind}>"])[0]
        kind = {bool: "bool", int: "int", float: "float", str: "str"}[type(arg)]
        return self.create(f"torch.constant.{kind}", [], [f"!torch.{kind}"], value=arg)[0]

    def _size(self, dim: Dim) -> Value:
        factor, names = parts(dim)
        factors = [self._named_size(name) for name in names] + [self.operand(factor)] * (factor != 1)
        size = factors[0]
        for other in factors[1:]:
            size = self.aten("mul.int", size, other, result="!torch.int")
        return size

    def _named_size(self, name: str) -> Value:
        if name not in self._sizes:
            reader = self._size_readers.get(name)
            self._sizes[name] = reader(self) if reader else self._find_size(name)
        return self._sizes[name]

    def _find_size(self, name: str) -> Value:
        """Read the size off the nearest tensor that has it, an argument if possible."""
        given = [argument for block in reversed(self._op.scopes) for argument in block.arguments]
        made = [Value(self.module, x) for op in self.created for x in op.results] if name.startswith("?") else []
        queue, seen = [*given, *self._op.operands, *made], set()
        for value in queue:
            for axis, dim in enumerate(value.shape if value.is_tensor else ()):
                factor, names = parts(dim)
                if names == (name,):
                    size = self.aten("size.int", value, axis, result="!torch.int")
                    return size if factor == 1 else self.aten("floordiv.int", size, factor, result="!torch.int")
            if (op := value.op) is not None and op not in seen:
                seen.add(op)
                queue += op.operands
        raise UnknownSize(name)


class UnknownSize(Exception):
    """No earlier tensor has the size that a rule asked for. The rule is treated as not matching."""


class _Renamer:
    """Gives the copies of a function's ops the caller's names for their sizes."""

    def __init__(self, module: Module, values: Sequence[Value], types: Sequence[TensorType | None]):
        self._module = module
        self._sizes: defaultdict[str, Dim] = defaultdict(module.fresh_size)
        for value, kind in zip(values, types, strict=False):
            for own, theirs in zip(value.shape, kind.shape, strict=True) if kind else ():
                factor, names = parts(own)
                if len(names) == 1 and (size := quotient(theirs, factor)) is not None:
                    self._sizes.setdefault(names[0], size)

    def rename(self, op: Op, twin: Op) -> None:
        for position, (old, new) in enumerate(zip(op.results, twin.results, strict=True)):
            if (kind := self._retype(old, new)) and not kind.is_static:
                twin.raw.attributes[f"{SHAPE}{position or ''}"] = _size_names(kind)
        for block, copy in zip(op.blocks, twin.blocks, strict=True):
            if kinds := list(map(self._retype, block.arguments, copy.arguments)):
                names = [ir.DictAttr.get({SHAPE: _size_names(kind)} if kind else {}) for kind in kinds]
                twin.raw.attributes["arg_attrs"] = ir.ArrayAttr.get(names)

    def _retype(self, old: Value, new: Value) -> TensorType | None:
        kind = old.type.shaped(*map(self._size, old.shape)) if old.is_tensor else None
        self._module.types[new.raw] = kind
        return kind

    def _size(self, dim: Dim) -> Dim:
        factor, names = parts(dim)
        return product([factor, *(self._sizes[name] for name in names)])


def _size_names(kind: TensorType) -> Any:
    return ir.StringAttr.get(", ".join("?" if "?" in str(dim) else str(dim) for dim in kind.shape))


def _attribute(value: Any) -> Any:
    if isinstance(value, Text):
        return ir.Attribute.parse(value.source)
    if isinstance(value, tuple):
        return ir.StringAttr.get(",".join(map(str, value)))
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    return ir.FloatAttr.get_f64(value) if isinstance(value, float) else ir.StringAttr.get(value)


@contextmanager
def editing(module: Module) -> Iterator[None]:
    """The MLIR context that a `Builder` works inside."""
    with module.context, ir.Location.unknown():
        yield


def apply(module: Module, rewrite: Pass) -> bool:
    """Rewrite until nothing matches, in program order. Returns whether anything did."""
    with editing(module):
        ops = list(module.ops())
        changed, patience = False, len(ops) + 100
        while _sweep(module, rewrite, ops):
            changed, patience = True, patience - 1
            if rewrite.once:
                break
            if not patience:
                raise RuntimeError("it keeps rewriting its own results")
            ops = list(module.ops())
        if changed:
            _remove_dead_functions(module)
            for body in module.functions:
                body.owner.raw.verify()
        return changed


def _sweep(module: Module, rewrite: Pass, ops: Sequence[Op]) -> bool:
    pending = dict.fromkeys(op for op in reversed(ops) if op.name in rewrite.roots)
    changed, flat = False, not (pending and (module.private or any(op.has_blocks for op in ops)))
    while pending:
        op, _ = pending.popitem()
        builder = Builder(op)
        try:
            replacement = rewrite.rule(op, builder)
        except UnknownSize:
            replacement = None
        unused = list(builder.created)
        if replacement is not None:
            changed = True
            replaced = [(op, [replacement] if isinstance(replacement, Value) else replacement), *builder.replaced]
            if not flat:
                made = [Op(module, raw) for raw in builder.created]
                _check_scopes([*replaced, *((each, each.operands) for each in made)])
            for old, values in replaced:
                for result, value in zip(old.results, values, strict=True):
                    assert result.raw.type == value.raw.type, (
                        f"{rewrite.name}: {result.raw.type} became {value.raw.type}"
                    )
                    result.raw.replace_all_uses_with(value.raw)
                unused.append(old.raw)
        _erase_dead(module, unused, pending, op if replacement is not None else None)
    return changed


def _check_scopes(reads: Sequence[tuple[Op, Sequence[Value]]]) -> None:
    """Check dominance.

    Each op must be inside the blocks of its values. Otherwise those could be erased while it reads them.
    """
    for op, values in reads:
        scopes = op.scopes
        if any(value.block not in scopes for value in values):
            raise RuntimeError(f"it gives {op.name} a value from another branch, loop or function")


def set_operand(op: Op, position: int, value: Value) -> None:
    """Change one use of a value, and leave the others."""
    assert op.raw.operands[position].type == value.raw.type
    op.raw.operands[position] = value.raw


def remove_dead_ops(module: Module) -> None:
    _erase_dead(module, [op.raw for op in module.ops()], {})
    _remove_dead_functions(module)


def _remove_dead_functions(module: Module) -> None:
    if not module.private:
        return
    called = {each.callee for op in module.main.ops() for each in (op, *op.reached())}
    for symbol, body in list(module.private.items()):
        if body not in called:
            _forget(body.owner, {})
            module.private.pop(symbol).owner.raw.erase()


def _erase_dead(module: Module, suspects: list[Any], pending: dict[Op, None], replaced: Op | None = None) -> None:
    """An op whose results are unused can go, and then perhaps its producers.

    Only an op with no results has an effect. Those of `replaced` are now its replacement's.
    """
    queue = dict.fromkeys(suspects)
    while queue:
        raw, _ = queue.popitem()
        results = raw.results
        if any(True for result in results for _ in result.uses):
            continue
        op = Op(module, raw)
        inside = list(op.nested()) if op.has_blocks else []
        if op == replaced:
            replaced = None  # its handle is about to be dead
        elif not len(results) or ((inside or op.name == CALL) and any(map(_has_effect, op.reached()))):
            continue
        for each in (op, *inside):
            queue |= dict.fromkeys(x.owner.operation for x in each.raw.operands if isinstance(x, ir.OpResult))
        for each in inside:
            queue.pop(each.raw, None)
        _forget(op, pending)
        raw.erase()


def _has_effect(op: Op) -> bool:
    """A branch, a loop or a call has only the effects of the ops that it reaches."""
    return not (op.results or op.has_blocks or op.callee or op == op.block.terminator)


def _forget(op: Op, pending: dict[Op, None]) -> None:
    """Drop every handle to an op that is about to be erased, since its address may be used again."""
    for result in op.raw.results:
        op.module.types.pop(result, None)
    pending.pop(op, None)
    for block in op.blocks if op.has_blocks else ():
        for argument in block.raw.arguments:
            op.module.types.pop(argument, None)
        for inner in block.ops():
            _forget(inner, pending)


def add_results(module: Module, position: int, values: Sequence[Value]) -> None:
    """Make the function also return `values`, before its result number `position`."""
    results = module.main.terminator.operands
    results[position:position] = values
    with module.context:
        _set_results(module, results)
        module.function.verify()


def add_argument(module: Module, kind: TensorType) -> Value:
    """A new last argument. The function is not valid again until `set_interface`."""
    raw = module.main.raw.add_argument(ir.Type.parse(kind.torch()), ir.Location.unknown())
    module.types[raw] = kind
    return Value(module, raw)


def insert_inputs(module: Module, position: int, kinds: Sequence[TensorType]) -> None:
    """Give the function more arguments, before its argument number `position`. It also returns them, last."""
    with editing(module):
        later, shapes = module.arguments[position:], list(module.function.attributes["arg_attrs"])
        added = [add_argument(module, kind) for kind in kinds]
        for old, new in [(x, add_argument(module, x.type)) for x in later]:  # MLIR's bindings only append arguments
            old.raw.replace_all_uses_with(new.raw)
            module.types.pop(old.raw, None)
            module.main.raw.erase_argument(position)
        shapes[position:position] = [ir.DictAttr.get({SHAPE: _size_names(kind)}) for kind in kinds]
        module.function.attributes["arg_attrs"] = ir.ArrayAttr.get(shapes)
        _set_results(module, [*module.main.terminator.operands, *added])
        module.function.verify()


def set_interface(module: Module, arguments: Sequence[Value], results: Sequence[Value]) -> None:
    """Make the function take only `arguments`, which are its last ones, and compute only `results`."""
    _set_results(module, results)
    for check in [op for op in module.ops() if op.name == "runtime.assert"]:  # it would keep old arguments in use
        check.raw.erase()
    remove_dead_ops(module)
    shapes = [ir.DictAttr.get({SHAPE: ir.StringAttr.get(", ".join(map(str, each.shape)))}) for each in arguments]
    for _ in range(len(module.arguments) - len(arguments)):
        module.types.pop(module.main.raw.arguments[0], None)
        module.main.raw.erase_argument(0)
    module.function.attributes["arg_attrs"] = ir.ArrayAttr.get(shapes)
    _set_results(module, results)
    module.function.verify()


def _set_results(module: Module, results: Sequence[Value]) -> None:
    old, raw = module.main.terminator.raw, [value.raw for value in results]
    ir.Operation.create("func.return", [], raw, loc=old.location, ip=ir.InsertionPoint(old))
    old.erase()
    types = [[value.type for value in side] for side in (module.main.raw.arguments, raw)]
    module.function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))


def number_ops(module: Module, file: str) -> list[tuple[str, Origin]]:
    """Move each op to its own line of the made-up `file`, so that a diagnostic names it. Returns them by line."""
    table = []
    with module.context:
        for op in module.ops():
            table.append((op.name, op.origin))
            op.raw.location = ir.Location.file(file, len(table) - 1, 0)
    return table
