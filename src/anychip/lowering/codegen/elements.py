"""Compute one element of a tensor in a dispatch, by inlining the ops that make it."""

import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

from iree.compiler import ir

from anychip.lowering.codegen.buffers import Buffer, Slice
from anychip.lowering.codegen.code import Code, Scalar, Size, Unsupported

LOAD, STORE = "iree_tensor_ext.dispatch.tensor.load", "iree_tensor_ext.dispatch.tensor.store"
ORDINAL = "iree_tensor_ext.dispatch.workload.ordinal"
_SLICE_PARTS = ("offsets", "sizes", "strides")
_SCALAR_DIALECTS = ("arith.", "math.", "complex.", "affine.", "index.", "hal.interface.constant.load")

# Gets a `linalg.generic` that has reduction loops, and the indices of its parallel ones. Returns its results there.
Reducer = Callable[[Any, dict[int, Size]], list[Scalar]]


def producer(value: Any) -> Any:
    return value.owner.operation if isinstance(value, ir.OpResult) else None


def segments(op: Any) -> list[list[Any]]:
    operands = iter(op.operands)
    return [[next(operands) for _ in range(count)] for count in op.attributes["operandSegmentSizes"]]


def maps(generic: Any) -> list[list[str]]:
    """For each operand, the expression over the loops d0, d1, ... that indexes each of its axes."""
    return [[str(result) for result in attribute.value.results] for attribute in generic.attributes["indexing_maps"]]


def loop_of(expression: str) -> int | None:
    return int(expression[1:]) if re.fullmatch(r"d\d+", expression) else None


def reduced_loops(generic: Any) -> list[int]:
    return [loop for loop, kind in enumerate(generic.attributes["iterator_types"]) if "reduction" in str(kind)]


def is_by_product(generic: Any, result: int) -> bool:
    """Whether a reduction's result has an element for each step: IREE fuses in values that are also needed whole."""
    position = len(segments(generic)[0]) + result
    if not {loop_of(expression) for expression in maps(generic)[position]} & {*reduced_loops(generic)}:
        return False
    if any(True for _ in generic.regions[0].blocks[0].arguments[position].uses):
        raise Unsupported("a result that is both reduced and indexed by a reduction's loop")
    return True


class Elements:
    """The generator of the code for single elements."""

    def __init__(self, code: Code, reducer: Reducer, workload: Mapping[Any, Scalar] | None = None):
        """With `workload`, the code is for the host, where only those values are known."""
        self.code, self._reducer = code, reducer
        self._scalars: dict[Any, Scalar] = dict(workload or {})
        self._on_host = workload is not None

    def scalar(self, value: Any) -> Scalar:
        """A value that is defined outside every `linalg.generic`."""
        if value not in self._scalars:
            if self._on_host and producer(value).name.startswith("hal."):
                raise Unsupported("a size that is not in the workload")
            self._run(producer(value), self._scalars, {})
        return self._scalars[value]

    def _run(self, op: Any, values: MutableMapping[Any, Scalar], loops: Mapping[int, Size]) -> None:
        def get(value: Any) -> Scalar:
            return values[value] if value in values else self.scalar(value)

        operands, results = list(op.operands), list[Size]()
        if op.name == "linalg.index":
            results = [loops[op.attributes["dim"].value]]
        elif op.name == "tensor.extract":
            results = [self.element(operands[0], [get(index) for index in operands[1:]])]
        elif op.name == "tensor.dim" and getattr(producer(operands[1]), "name", "") == "arith.constant":
            results = [self.shape(operands[0])[producer(operands[1]).attributes["value"].value]]
        elif op.name in (ORDINAL, "util.assume.int"):
            results = [get(operand) for operand in operands]
        elif op.name.startswith(_SCALAR_DIALECTS) and not any(isinstance(r.type, ir.ShapedType) for r in op.results):
            inputs, types = [get(operand) for operand in operands], [str(result.type) for result in op.results]
            signature = f"({', '.join(x.type for x in inputs)}) -> ({', '.join(types)})"
            text = f'"{op.name}"({", ".join(x.name for x in inputs)}) {{{_attributes(op, "")}}} : {signature}'
            results = [*self.code.emit(text, types, inputs)]
        elif op.name != "cf.assert":  # no GPU code generator keeps these
            raise Unsupported(op.name)
        values.update(zip(op.results, map(self.code.index, results), strict=True))

    def _mixed(self, static: Any, dynamic: Sequence[Any]) -> list[Size]:
        values = iter(dynamic)
        return [self.scalar(next(values)) if ir.ShapedType.is_dynamic_size(size) else size for size in static]

    def slice(self, op: Any, tensor: Any) -> Slice:
        """The part of a larger tensor that `op` reads `tensor` from, or writes it to."""
        offsets, sizes, strides = (self._part(op, name) for name in _SLICE_PARTS)
        return Slice(offsets, sizes, strides, _kept_axes(op, tensor))

    def sizes(self, op: Any, tensor: Any) -> list[Size]:
        """`slice(...).shape`, for where the offsets are not known."""
        sizes = self._part(op, "sizes")
        return [sizes[axis] for axis in _kept_axes(op, tensor)]

    def _part(self, op: Any, name: str) -> list[Size]:
        return self._mixed(op.attributes[f"static_{name}"], segments(op)[_SLICE_PARTS.index(name) - 3])

    def buffer(self, op: Any) -> Buffer:
        """The one that a load or a store names."""
        (binding,), dims = segments(op)[-5:-3]
        subspan = producer(binding)
        while subspan.name != "hal.interface.binding.subspan":  # shapes are tied to it
            subspan = producer(subspan.operands[0])
        tensor = ir.Type.parse(str(binding.type).partition(":")[2].removesuffix(">"))
        if not isinstance(tensor, ir.RankedTensorType) or tensor.encoding is not None:
            raise Unsupported(str(tensor))
        offset = next((self.scalar(value) for value in segments(subspan)[0]), 0)
        shape = self._mixed(tensor.shape, dims)
        return Buffer(self.code, _attributes(subspan, "operandSegmentSizes"), offset, shape, str(tensor.element_type))

    def shape(self, value: Any) -> list[Size]:
        op = producer(value)
        if value.type.has_static_shape:
            return list(value.type.shape)
        if op.name in (LOAD, "tensor.extract_slice"):
            return self.slice(op, value).shape
        if op.name == "tensor.empty":
            return self._mixed(value.type.shape, list(op.operands))
        if op.name == "linalg.generic":
            return self.shape(segments(op)[1][value.result_number])
        if op.name == "tensor.expand_shape":
            return self._mixed(op.attributes["static_output_shape"], list(op.operands)[1:])
        if op.name == "tensor.collapse_shape":
            inner = self.shape(op.operands[0])
            return [self.code.multiply(*(inner[axis] for axis in group)) for group in _groups(op)]
        if op.name in ("tensor.cast", "tensor.insert_slice"):
            return self.shape(op.operands[0 if op.name == "tensor.cast" else 1])
        raise Unsupported(op.name)

    def element(self, value: Any, indices: Sequence[Size]) -> Scalar:
        code, op, kind = self.code, producer(value), str(value.type.element_type)
        if op.name == LOAD:
            return self.buffer(op).load(self.slice(op, value).locate(code, indices))
        if op.name == "linalg.generic":
            return self._generic(op, value.result_number, indices)
        if op.name == "tensor.empty":
            return code.constant(0, kind)
        if op.name == "arith.constant" and getattr(op.attributes["value"], "is_splat", False) and "complex" not in kind:
            return code.emit(f"arith.constant {op.attributes['value'].get_splat_value()}", [kind], [])[0]
        if op.name in ("arith.extui", "arith.trunci"):  # bools, on their way to and from the bytes that store them
            return code.op(op.name, kind, self.element(op.operands[0], indices))
        if op.name == "tensor.cast":
            return self.element(op.operands[0], indices)
        if op.name == "tensor.extract_slice":
            return self.element(op.operands[0], self.slice(op, value).locate(code, indices))
        if op.name == "tensor.expand_shape":
            sizes = self.shape(value)
            joined = [code.join([indices[a] for a in group], [sizes[a] for a in group]) for group in _groups(op)]
            return self.element(op.operands[0], joined)
        if op.name == "tensor.collapse_shape":
            sizes, groups = self.shape(op.operands[0]), zip(indices, _groups(op), strict=True)
            parts = [part for index, group in groups for part in code.split(index, [sizes[a] for a in group])]
            return self.element(op.operands[0], parts or [0] * len(sizes))
        if op.name == "tensor.insert_slice":
            return self._inserted(op, indices)
        raise Unsupported(op.name)

    def _inserted(self, op: Any, indices: Sequence[Size]) -> Scalar:
        code, (source, destination) = self.code, list(op.operands)[:2]
        place, inside, inner = self.slice(op, source), code.constant(1, "i1"), []
        for index, offset, size, stride in zip(indices, place.offsets, place.sizes, place.strides, strict=True):
            distance = code.op("arith.subi", "index", index, offset)  # if negative, it is huge when unsigned
            inner.append(code.op("arith.divui", "index", distance, stride))
            on_step = code.compare("eq", code.op("arith.remui", "index", distance, stride), 0)
            inside = code.op(
                "arith.andi", "i1", inside, code.op("arith.andi", "i1", on_step, code.compare("ult", inner[-1], size))
            )
        safe = [code.select(inside, inner[axis], 0) for axis in place.kept]
        return code.select(inside, self.element(source, safe), self.element(destination, indices))

    def _generic(self, op: Any, result: int, indices: Sequence[Size]) -> Scalar:
        inputs, _ = segments(op)
        written = [loop_of(expression) for expression in maps(op)[len(inputs) + result]]
        loops = {loop: index for loop, index in zip(written, indices, strict=True) if loop is not None}
        reduced = [] if is_by_product(op, result) else reduced_loops(op)
        if len(loops) != len(written) or len(loops) + len(reduced) != len(op.attributes["iterator_types"]):
            raise Unsupported("a result that is not indexed by its loops")
        known, key = self.code.innermost(indices).known, _key(op, loops)
        if key not in known:
            known[key] = self._reducer(op, loops) if reduced else self.body(op, loops, None)
        return known[key][result]

    def remember(self, generic: Any, loops: Mapping[int, Size], results: list[Scalar]) -> None:
        self.code.innermost(loops.values()).known[_key(generic, loops)] = results

    def operand(self, generic: Any, position: int, loops: Mapping[int, Size]) -> Scalar:
        value = generic.operands[position]
        if not isinstance(value.type, ir.ShapedType):
            return self.scalar(value)
        return self.element(value, [self._index(expression, loops) for expression in maps(generic)[position]])

    def _index(self, expression: str, loops: Mapping[int, Size]) -> Size:
        if (loop := loop_of(expression)) is not None:
            return loops[loop]
        used = sorted(set(re.findall(r"d\d+", expression)))
        attributes = f"{{map = affine_map<({', '.join(used)}) -> ({expression})>}}"
        return self.code.op("affine.apply", "index", *(loops[int(name[1:])] for name in used), attributes=attributes)

    def body(self, generic: Any, loops: Mapping[int, Size], carried: Sequence[Scalar] | None) -> list[Scalar]:
        """One step of `generic`. In a reduction, `carried` are its results so far."""
        block = generic.regions[0].blocks[0]
        arguments = list(block.arguments)
        values = dict(zip(arguments[len(arguments) - len(carried) :], carried, strict=True)) if carried else {}
        for position, argument in enumerate(arguments):
            if argument not in values and any(True for _ in argument.uses):
                values[argument] = self.operand(generic, position, loops)
        return self._yielded(block, values, loops)

    def region(self, op: Any, arguments: Sequence[Scalar]) -> Scalar:
        """The result of a scan's or a scatter's region for `arguments`."""
        block = op.regions[0].blocks[0]
        return self._yielded(block, dict(zip(block.arguments, arguments, strict=True)), {})[0]

    def _yielded(self, block: Any, values: dict[Any, Scalar], loops: Mapping[int, Size]) -> list[Scalar]:
        *steps, last = (op.operation for op in block.operations)
        for op in steps:
            self._run(op, values, loops)
        return [values[value] if value in values else self.scalar(value) for value in last.operands]


def _key(generic: Any, loops: Mapping[int, Size]) -> object:
    return generic, *sorted(loops.items(), key=lambda item: item[0])


def _attributes(op: Any, without: str) -> str:
    return ", ".join(f"{name} = {op.attributes[name]}" for name in op.attributes if name != without)


def _kept_axes(op: Any, tensor: Any) -> list[int]:
    sizes, shape, kept = list(op.attributes["static_sizes"]), tensor.type.shape, list[int]()
    for axis, size in enumerate(sizes):
        spare = len(sizes) - axis > len(shape) - len(kept)
        if len(kept) < len(shape) and not (spare and size == 1 and shape[len(kept)] != 1):
            kept.append(axis)
    return kept


def _groups(reshape: Any) -> list[list[int]]:
    return [[axis.value for axis in group] for group in reshape.attributes["reassociation"]]
