"""Make IREE's in-place writes safe. This edits a module at IREE's flow level, where each such write is a tied result.

There a write still has the meaning of a new tensor, but IREE 3.14 then runs it in its target's memory without seeing
who else reads that. A dispatch overwrites what it is still reading, a result is computed straight into the tensor
that it is computed from, and two writes come to share one buffer.

The rule here is that a write keeps its target only if the function owns that memory, and the write's own operands are
computed from every other use of it. No schedule can put such a use after the write. Any other write gets a copy.
So does a write in a loop to a tensor from outside it, which the next turn reads again, and a write to what a branch,
a loop or a call passes on, which may be any tensor. If a loop carries a tensor only to write into it, as a scan does
its outputs, one copy before the loop is enough.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from anychip.lowering.iree.queueing import find

PHASE = "flow"
_DISPATCH, _UPDATE, _BARRIER = "flow.dispatch", "flow.tensor.update", "util.optimization_barrier"
_LOAD, _STORE = "iree_tensor_ext.dispatch.tensor.load", "iree_tensor_ext.dispatch.tensor.store"
_IMPORT, _EXPORT, _RESHAPE = "hal.tensor.import", "hal.tensor.export", "flow.tensor.reshape"
_TIE_SHAPE = "flow.dispatch.tie_shape"
# The result of one of these may end up in the memory of its first operand.
_VIEWS = (*(f"flow.tensor.{name}" for name in ("reshape", "bitcast", "tie_shape", "clone", "slice")), _BARRIER)
_CONTROL_FLOW = ("scf.", "util.call", "arith.select")
_FILLS = ("flow.tensor.empty", "flow.tensor.splat")
_OWNED = (_DISPATCH, _UPDATE, "flow.tensor.alloca", *_FILLS)


@dataclass(frozen=True)
class _Operand:
    """A tensor that an op takes, with its dynamic sizes."""

    op: Any
    position: int
    sizes: Sequence[Any]

    @property
    def value(self) -> Any:
        return self.op.operands[self.position]


def separate_writes(module: Any, donated: Collection[int]) -> int:
    """Give each in-place write memory that nothing else still reads, and return how many edits that took.

    `donated` has the positions of the arguments that may be overwritten.
    """
    _bind_reads_apart(module)
    edits, copiers = 0, set[str]()
    for write in find(module.operation, _DISPATCH, _UPDATE):
        for target in _targets(write):
            if first := _first_of_carried(target):
                _copy(first, module, copiers)
                _import_carried(target, first)
                edits += 1
            elif operand := _to_copy(target, donated):
                _copy(operand, module, copiers)
                edits += 1
            else:
                edits += _import_apart(target)
    return edits


def _first_of_carried(target: _Operand) -> _Operand | None:
    """A loop's first value of `target`, if nothing else in the loop reads that, and the write gives its next value."""
    write, carried = target.op, target.value
    if (loop := write.parent).name != "scf.for" or _maker(carried) is not None or carried.owner != write.block:
        return None
    *_, end = write.block.operations
    following = _views_back(end.operands[carried.arg_number - 1])[-1]
    if len(write.results) > 1 or following != write.results[0]:
        return None
    if any(sum(op.name != "tensor.dim" for op, _ in _uses(value)) != 1 for value in (carried, following)):
        return None
    first, index = loop.operands[carried.arg_number + 2], ir.IndexType.get()  # after the bounds and the step
    with ir.InsertionPoint(loop), loop.location:
        axes = (ir.IntegerAttr.get(index, axis) for axis, size in enumerate(first.type.shape) if size < 0)
        numbers = [ir.Operation.create("arith.constant", [index], [], {"value": axis}).result for axis in axes]
        while (maker := _maker(first)) is not None and maker.name == _BARRIER:  # which hides the sizes
            first = maker.operands[0]
        sizes = [ir.Operation.create("tensor.dim", [index], [first, number]).result for number in numbers]
    return _Operand(loop, carried.arg_number + 2, sizes)


def _import_carried(target: _Operand, first: _Operand) -> None:
    """Make each turn write into the memory of `first`. The host waits for a turn before it starts the next.

    IREE 3.14 copies a carried tensor before each write, but writes straight into one that it has just imported.
    """
    view, kind, sizes = ir.Type.parse("!hal.buffer_view"), target.value.type, first.sizes
    with ir.InsertionPoint(first.op), first.op.location:
        whole = {"source_encoding": ir.TypeAttr.get(kind)}
        given = ir.Operation.create(_EXPORT, [view], [first.value, *sizes], whole).result
        # The copy needs a barrier of its own, as `shield_carried_tensors` explains.
        first.op.operands[first.position] = ir.Operation.create(_BARRIER, [kind], [first.value]).result
    with ir.InsertionPoint.at_block_begin(target.op.block), target.op.location:
        hidden = ir.Operation.create(_BARRIER, [view], [given]).result
        segments = ir.DenseI32ArrayAttr.get([1, len(sizes), 0, 0])
        attributes = {"target_encoding": ir.TypeAttr.get(kind), "operandSegmentSizes": segments}
        target.op.operands[target.position] = ir.Operation.create(_IMPORT, [kind], [hidden, *sizes], attributes).result


def _import_apart(target: _Operand) -> bool:
    """Avoid a copy of an argument.

    IREE copies an argument that has other uses before it writes into it, even if those have all ended by then.

    So the write imports the argument anew, behind a barrier that keeps the two imports from being merged.
    """
    *views, given = _views_back(target.value)
    maker, kind = _maker(given), target.value.type
    if maker.name != _IMPORT or len(list(_uses(given))) == 1 or _dynamic_axes(given) or _dynamic_axes(target.value):
        return False
    if any(_maker(view).name != _RESHAPE for view in views):
        return False
    with ir.InsertionPoint(target.op), target.op.location:
        view, *others = maker.operands
        hidden = ir.Operation.create(_BARRIER, [view.type], [view]).result
        attributes = {name: maker.attributes[name] for name in maker.attributes}
        again = ir.Operation.create(_IMPORT, [given.type], [hidden, *others], attributes).result
        segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 0, 0])}
        target.op.operands[target.position] = ir.Operation.create(_RESHAPE, [kind], [again], segments).result
    return True


def _groups(op: Any) -> list[list[Any]]:
    operands = iter(op.operands)
    return [[next(operands) for _ in range(size)] for size in op.attributes["operandSegmentSizes"]]


def _is_tensor(value: Any) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def _dynamic_axes(value: Any) -> int:
    return sum(size < 0 for size in value.type.shape) if _is_tensor(value) else 0


def _ties(dispatch: Any) -> list[int]:
    """The arguments that it writes into."""
    ties = dispatch.attributes["tied_operands"] if "tied_operands" in dispatch.attributes else ()  # noqa: SIM401
    return [tie.value for tie in ties if tie.value >= 0]


def _argument(dispatch: Any, number: int) -> _Operand:
    workload, arguments, sizes, _ = _groups(dispatch)
    first = sum(map(_dynamic_axes, arguments[:number]))
    return _Operand(dispatch, len(workload) + number, sizes[first : first + _dynamic_axes(arguments[number])])


def _targets(write: Any) -> list[_Operand]:
    if write.name == _UPDATE:
        return [_Operand(write, 0, _groups(write)[1])]
    return [_argument(write, number) for number in _ties(write)]


def _source(update: Any) -> _Operand:
    sizes = _groups(update)[-1]
    return _Operand(update, len(update.operands) - len(sizes) - 1, sizes)


def _maker(value: Any) -> Any:
    return None if isinstance(value, ir.BlockArgument) else value.owner.operation


def _views_back(value: Any) -> list[Any]:
    """`value`, what it is a view of, and so on back to the tensor that has the memory."""
    chain = [value]
    while (op := _maker(chain[-1])) is not None and op.name in _VIEWS:
        chain.append(op.operands[0])
    return chain


def _uses(value: Any) -> Iterator[tuple[Any, int]]:
    """Each op that takes `value` or a view of it, and the operand's position."""
    for use in value.uses:
        if (op := use.owner.operation).name in _VIEWS:
            yield from _uses(op.results[0])
        else:
            yield op, use.operand_number


def _to_copy(target: _Operand, donated: Collection[int]) -> _Operand | None:
    write, chain = target.op, _views_back(target.value)
    maker = _maker(chain[-1])
    if not _is_owned(maker, donated) or _may_repeat(write, maker.block):
        return target
    others = [op for op, position in _uses(chain[-1]) if (op, position) != (write, target.position)]
    # IREE fills a tensor afresh for each write that it can see.
    if maker.name in _FILLS and not any(_maker(view).name == _BARRIER for view in chain):
        others = [op for op in others if op == write]
    if not others:
        return None
    if write.name != _UPDATE:
        return None if _all_precede(others, write) else target
    # IREE would move an update up into the dispatch that makes its source. A copy of the source, which is the smaller
    # tensor, keeps the update where it is.
    return _source(write) if _all_precede([op for op in others if op != write], write) else target


def _may_repeat(op: Any, block: Any) -> bool:
    """Whether `op` may run several times for one run of `block`, which has a value that it reads."""
    while op.block != block:
        if (op := op.parent).name != "scf.if":
            return True
    return False


def _is_owned(maker: Any, donated: Collection[int]) -> bool:
    """Whether the call may overwrite the tensor.

    Most state is not, since it may share a buffer with a weight or with other state.
    """
    if maker is not None and maker.name == _IMPORT:
        return isinstance(given := maker.operands[0], ir.BlockArgument) and given.arg_number in donated
    return maker is not None and maker.name in _OWNED


def _all_precede(readers: Sequence[Any], write: Any) -> bool:
    """Whether they are all dispatches from whose results `write`'s operands are computed."""
    if any(op.name != _DISPATCH for op in readers):
        return False
    missing, seen, pending = {op.results[0] for op in readers}, set(), [write]
    while pending and missing:
        for op in (_maker(value) for value in pending.pop().operands if _is_tensor(value)):
            # The result of a branch, a loop or a call need not be computed from all that it takes.
            if op is not None and not op.name.startswith(_CONTROL_FLOW) and op.results[0] not in seen:
                seen.add(op.results[0])
                missing.discard(op.results[0])
                pending.append(op)
    return not missing


def _copy(operand: _Operand, module: Any, copiers: set[str]) -> None:
    """Give an operand a copy of its own.

    IREE would drop a clone, and merge two equal dispatches. It keeps a dispatch into a buffer of its own.
    """
    kind, sizes, index = operand.value.type, list(operand.sizes), ir.IndexType.get()
    name = "copy_" + "".join(filter(str.isalnum, str(kind).removeprefix("tensor").replace("?", "D")))
    if name not in copiers:
        holder = ir.Module.parse(_copier(name, kind))
        holder.body.operations[0].move_before(module.body.operations[0])
        copiers.add(name)
    groups = [sizes, [operand.value, None, *sizes], sizes * 2, sizes]
    with ir.InsertionPoint(operand.op), operand.op.location:
        groups[1][1] = ir.Operation.create("flow.tensor.alloca", [kind], sizes).result
        attributes = {
            "entry_points": ir.ArrayAttr.get([ir.SymbolRefAttr.get([name, name])]),
            "tied_operands": ir.ArrayAttr.get([ir.IntegerAttr.get(index, 1)]),
        }
        operand.op.operands[operand.position] = _dispatch([kind], groups, attributes).result


def _dispatch(results: Sequence[Any], groups: Sequence[Sequence[Any]], attributes: dict[str, Any]) -> Any:
    segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(group) for group in groups])}
    return ir.Operation.create(
        _DISPATCH, results, [value for group in groups for value in group], attributes | segments
    )


def _copier(name: str, kind: Any) -> str:
    dynamic = [axis for axis, size in enumerate(kind.shape) if size < 0]
    given = [f"%given{axis}" for axis in dynamic]
    sizes = ", ".join(f"%size{axis}" if size < 0 else str(size) for axis, size in enumerate(kind.shape))
    shape = f"{{{', '.join(f'%size{axis}' for axis in dynamic)}}}" if dynamic else ""
    whole = f"offsets = {[0] * kind.rank}, sizes = [{sizes}], strides = {[1] * kind.rank}"
    source, target = (f"!iree_tensor_ext.dispatch.tensor<{access}:{kind}>" for access in ("readonly", "readwrite"))
    workload = [f"{size}: index" for size in given]
    return "\n".join([
        f"flow.executable private @{name} {{",
        f"flow.executable.export public @{name} workgroups({', '.join(workload)}) -> (index, index, index) {{",
        f"%x, %y, %z = iree_tensor_ext.dispatch.workgroup_count_from_slice({', '.join(given)})",
        "flow.return %x, %y, %z : index, index, index }",
        f"builtin.module {{ func.func @{name}({', '.join([f'%in: {source}', f'%out: {target}', *workload])}) {{",
        *(f"%size{axis} = iree_tensor_ext.dispatch.workload.ordinal %given{axis}, {number} : index"
          for number, axis in enumerate(dynamic)),
        f"%source = {_TIE_SHAPE} %in : {source}{shape}",
        f"%target = {_TIE_SHAPE} %out : {target}{shape}",
        f"%value = {_LOAD} %source, {whole} : {source}{shape} -> {kind}",
        f"{_STORE} %value, %target, {whole} : {kind} -> {target}{shape}",
        "return } } }",
    ])  # fmt: skip


def _bind_reads_apart(module: Any) -> None:
    """A dispatch that reads the tensor that it writes takes it a second time, to read. The rule then sees that use."""
    symbols = ir.SymbolTable(module.operation)
    doubled: dict[str, list[int]] = {}  # by executable, the arguments that it now takes again
    for dispatch in find(module.operation, _DISPATCH):
        name = dispatch.attributes["entry_points"][0].value[0]
        if not _ties(dispatch) or symbols[name].operation.name != "flow.executable":
            continue
        workload, arguments, sizes, result_sizes = _groups(dispatch)
        if name not in doubled:
            (function,) = find(symbols[name].operation, "func.func")
            doubled[name] = []
            for number in _ties(dispatch):
                if _read_from_new_argument(function, number, len(arguments) + len(doubled[name])):
                    doubled[name].append(number)
        if not doubled[name]:
            continue
        for again in (_argument(dispatch, number) for number in doubled[name]):
            arguments.append(again.value)
            sizes += again.sizes
        attributes = {key: dispatch.attributes[key] for key in dispatch.attributes}
        with ir.InsertionPoint(dispatch), dispatch.location:
            new = _dispatch([x.type for x in dispatch.results], [workload, arguments, sizes, result_sizes], attributes)
        for old, result in zip(dispatch.results, new.results, strict=True):
            old.replace_all_uses_with(result)
        dispatch.erase()


def _read_from_new_argument(function: Any, number: int, position: int) -> bool:
    """Move the reads of argument `number` to a new one at `position`. Returns whether there were any."""
    block = function.regions[0].blocks[0]
    written = block.arguments[number]
    bindings = [written, *(use.owner.results[0] for use in written.uses if use.owner.name == _TIE_SHAPE)]
    accesses = [use.owner.operation for binding in bindings for use in binding.uses]
    stored = [_region(op) for op in accesses if op.name == _STORE]
    reads = [
        (load, use.owner, use.operand_number)
        for load in accesses
        if load.name == _LOAD
        for use in load.result.uses
        if not (_region(load) in stored and _is_destination(use))
    ]
    if not reads:
        return False
    kind = ir.Type.parse(str(written.type).replace("readwrite:", "readonly:"))
    argument = block.add_argument(kind, function.location)
    for _ in range(position, len(block.arguments) - 1):  # the results go after it
        result = block.arguments[position]
        result.replace_all_uses_with(block.add_argument(result.type, function.location))
        block.erase_argument(position)
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(list(block.arguments.types), []))
    for load, user, operand in reads:
        with ir.InsertionPoint(load), load.location:
            tied = ir.Operation.create(_TIE_SHAPE, [kind], [argument, *_groups(load)[1]])
            again = load.clone()
        again.operands[0] = tied.result
        user.operands[operand] = again.result
    return True


def _region(access: Any) -> object:
    """The part of its binding that a load or a store covers."""
    return _groups(access)[-3:], [access.attributes[f"static_{part}"] for part in ("offsets", "sizes", "strides")]


def _is_destination(use: Any) -> bool:
    """Whether the use is a structured op's output. Such an op reads only the elements that it replaces."""
    op = use.owner
    structured = op.name.startswith(("linalg.", "iree_linalg_ext."))
    return bool(structured and use.operand_number >= len(op.operands) - len(op.results))
