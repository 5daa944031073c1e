"""Keep an epsilon under 1.2e-38 alive in a shader, whose driver reads such subnormal floats as zero.

Where a value that holds one is tiny, the quotient, root or logarithm that reads it gets it magnified instead.
"""

import math
from typing import Any

from anychip.errors import RefusalError
from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import IF, LOOP, Module, Op, Value
from anychip.lowering.ir.matching import CASTS, uniform
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.ir.tensors import elementwise

_BITS = 64  # of magnification
_POWERS = {"aten.div.Tensor": -1.0, "aten.reciprocal": -1.0, "aten.rsqrt": -0.5, "aten.sqrt": 0.5}
_LOGARITHMS = {"aten.log": math.log(2), "aten.log2": 1.0}
_COMPARISONS = tuple(f"aten.{name}.{kind}" for name in ("lt", "le", "gt", "ge") for kind in ("Scalar", "Tensor"))
# For each op, the operands that may hold a constant. If all of them are multiplied by a factor, so is a float result.
_OPERANDS = {
    **dict.fromkeys(("aten.add.Scalar", "aten.add.Tensor", "aten.sub.Scalar", "aten.sub.Tensor"), (0, 1)),
    **dict.fromkeys((*_COMPARISONS, "aten.bitwise_or.Tensor", "aten.logical_or"), (0, 1)),
    **dict.fromkeys(("aten.expand", "aten.unsqueeze", "aten.view", "aten.abs", "aten.neg", *CASTS), (0,)),
    **dict.fromkeys(("aten.permute", "aten.select.int", "aten.slice.Tensor", "aten.squeeze.dim", "aten.clone"), (0,)),
    "aten.where.self": (0, 1, 2),
}
_MAX_DEPTH = 8  # ops between the constant and its reader


@rewrites(*_POWERS, *_LOGARITHMS)
def scale_tiny_constants(op: Op, b: Builder) -> Value | None:
    side = int(op.name == "aten.div.Tensor")
    if op.result.dtype != "f32" or not _holds_tiny(op.operands[side]):
        return None
    plain, large = (_times(b, op.operands[side], factor) for factor in (1.0, 2.0**_BITS))
    usual, scaled = (
        b.aten(op.name.removeprefix("aten."), *op.args[:side], x, *op.args[side + 1 :], result=op.result.type)
        for x in (plain, large)
    )
    if op.name in _LOGARITHMS:
        scaled = elementwise(b, "sub.Scalar", scaled, _BITS * _LOGARITHMS[op.name], 1)
    else:
        scaled = elementwise(b, "mul.Scalar", scaled, 2.0 ** (-_BITS * _POWERS[op.name]))
    is_tiny = elementwise(b, "lt.Scalar", elementwise(b, "abs", large), 2.0**-32, dtype="bool")
    return b.aten("where.self", is_tiny, scaled, usual, result=op.result.type)


def refuse_tiny_constants(module: Module, target: str) -> None:
    """Refuse the subnormal constants that the pass has left in arithmetic. One that is only copied keeps its bits.

    The pass does not follow a value out of a branch or round a loop, so one that goes there is refused too.
    """
    for op in module.ops():
        if op.name.startswith(("aten.add.", "aten.sub.", "aten.mul.", "aten.div.", IF, LOOP, *_COMPARISONS)):
            if {x.dtype for x in op.operands if x.is_tensor} == {"f64"}:  # in which it is a normal number
                continue
            for number in filter(_is_tiny, map(uniform, op.args)):
                raise RefusalError(
                    f"{target} would read the constant {number:.3g} as zero, {op.origin}.\n"
                    "Use one of at least 1.2e-38, or leave that target out."
                )


def _is_tiny(number: float | None) -> bool:
    return number is not None and 2.0**-150 < abs(number) < 2.0**-126


def _holds_tiny(value: Any, depth: int = _MAX_DEPTH) -> bool:
    if (number := uniform(value)) is not None:
        return _is_tiny(number)
    op = value.op
    if op is None or op.name not in _OPERANDS or not depth:
        return False
    operands = [op.args[position] for position in _OPERANDS[op.name]]
    scalable = all(x.is_tensor for x in operands if isinstance(x, Value))
    return scalable and any(_holds_tiny(x, depth - 1) for x in operands)


def _times(b: Builder, value: Any, factor: float) -> Any:
    """`value * factor`, in which no subnormal constant is left. A condition keeps its meaning."""
    is_condition = isinstance(value, Value) and value.dtype == "bool"
    if (number := uniform(value)) is not None and not is_condition:
        number = round(number * 2.0**149) * 2.0**-149 if _is_tiny(number) else number  # as f32 holds it
        number = 0.0 if _is_tiny(number * factor) else number * factor
        return tensors.full(b, value.type, number) if isinstance(value, Value) else number
    if not _holds_tiny(value):
        return value if is_condition else elementwise(b, "mul.Scalar", value, factor)
    op = value.op
    operands = [_times(b, x, factor) if n in _OPERANDS[op.name] else x for n, x in enumerate(op.args)]
    return b.aten(op.name.removeprefix("aten."), *operands, result=value.type)
