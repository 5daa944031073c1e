"""Give the long f32 sums of a dispatch that stays with IREE's code generator an accumulator in f64."""

from typing import Any

from iree.compiler import ir

from anychip.lowering.codegen.elements import producer, segments
from anychip.lowering.codegen.sums import addition
from anychip.lowering.codegen.templates import insert


def widen(generic: Any, result: int) -> None:
    """Accumulate a sum in f64.

    The sum starts from zero in f64. It is rounded once, and only then added to what it used to start from.
    """
    merge, wide = addition(generic, result), ir.F64Type.get()
    position = len(segments(generic)[0]) + result
    total, start = generic.regions[0].blocks[0].arguments[position], generic.operands[position]
    side = 1 if merge.operands[0] == total else 0
    with generic.location:
        merge.operands[side] = ir.Operation.create(
            "arith.extf", [wide], [merge.operands[side]], ip=ir.InsertionPoint(merge)
        ).result
    total.set_type(wide)
    merge.result.set_type(wide)

    sums, narrow, rank = generic.results[result], start.type, start.type.rank
    readers = [(use.owner, use.operand_number) for use in sums.uses]
    sums.set_type(ir.RankedTensorType.get(narrow.shape, wide))
    dynamic = [axis for axis in range(rank) if narrow.is_dynamic_dim(axis)]
    sizes = "\n".join(f"%c{n} = arith.constant {n} : index\n%n{n} = tensor.dim %x0, %c{n} : {narrow}" for n in dynamic)
    empty = f"{sizes}\n%empty = tensor.empty({', '.join(f'%n{n}' for n in dynamic)})"
    zeros = f"""{empty} : {sums.type}
        %zero = arith.constant 0.0 : f64
        %result = linalg.fill ins(%zero : f64) outs(%empty : {sums.type}) -> {sums.type}"""
    generic.operands[position] = insert(zeros, [start], sums.type, generic)

    loops = ", ".join(f"d{n}" for n in range(rank))
    same = ", ".join([f"affine_map<({loops}) -> ({loops})>"] * 3)
    kinds = ", ".join(['"parallel"'] * rank)
    rounded = f"""{empty} : {narrow}
        %result = linalg.generic {{indexing_maps = [{same}], iterator_types = [{kinds}]}}
            ins(%x0, %x1 : {narrow}, {sums.type}) outs(%empty : {narrow}) {{
          ^bb0(%start: f32, %sum: f64, %unused: f32):
            %rounded = arith.truncf %sum : f64 to f32
            %whole = arith.addf %start, %rounded : f32
            linalg.yield {"%rounded" if _is_zero(start) else "%whole"} : f32
        }} -> {narrow}"""
    replacement = insert(rounded, [start, sums], narrow, ir.InsertionPoint.after(generic).ref_operation)
    for reader, operand in readers:
        reader.operands[operand] = replacement


def _is_zero(tensor: Any) -> bool:
    """Whether it is zeros, from a `linalg.fill` that has become a `linalg.generic`."""
    fill = producer(tensor)
    if fill.name != "linalg.generic" or len(fill.operands) != 2 or len(fill.regions[0].blocks[0].operations) != 1:
        return False
    source = producer(fill.operands[0])
    return source.name == "arith.constant" and getattr(source.attributes["value"], "value", None) == 0
