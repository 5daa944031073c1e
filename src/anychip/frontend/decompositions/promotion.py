"""Make type promotion explicit, and compute on bytes and bools as signed integers.

torch-mlir 20261001 promotes by rules of its own, and reads uint8 as signed in many ops.
"""

from typing import Any

import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND as Kind
from torch._prims_common import elementwise_dtypes

from anychip.frontend.decompositions.axes import NARROW, as_tensor
from anychip.frontend.decompositions.registry import RETYPED, RETYPING, aten, family, overloads, rule


def _named(names: str) -> frozenset[Any]:
    return frozenset(overloads(*(getattr(aten, name) for name in names.split())))


_COMPARING = _named("eq ne lt le gt ge")
_ON_BITS = _named("bitwise_and bitwise_or bitwise_xor bitwise_not")
_TO_FLOAT = _named(
    "acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp exp2 expm1 log log10 log1p log2 reciprocal rsqrt"
    " sigmoid sin sinh sqrt tan tanh copysign hypot lgamma digamma erfinv i0 special_erfcx special_i0e special_ndtri"
) | {aten.div.Tensor, aten.div.Scalar}
_SAME_TYPE = _named(
    "add sub mul div fmod remainder pow neg abs sign relu maximum minimum fmax fmin clamp hardtanh"
    " bitwise_left_shift bitwise_right_shift __lshift__ __rshift__"
)
_ALL = _COMPARING | _ON_BITS | _TO_FLOAT | _SAME_TYPE


def _promote(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op not in _ALL:
        return NotImplemented
    operands = [x for x in args if x is not None]
    kind = Kind.INT_TO_FLOAT if op in _TO_FLOAT else Kind.DEFAULT
    common = elementwise_dtypes(*operands, type_promotion_kind=kind)[1]
    tensors = [x for x in operands if isinstance(x, Tensor)]
    mixed = any(x.dtype != common for x in tensors)
    leading_number = not isinstance(args[0], Tensor)  # as in `size - x`
    working = common
    if common == torch.uint8 or (common == torch.bool and op not in _ON_BITS):
        working = torch.int32
    elif common in NARROW and (mixed or leading_number) and op not in _COMPARING:
        working = torch.float32  # a rank-0 f32 operand may be beyond the narrow range
    # torch-mlir's folder misreads an integer that meets a constant tensor of floats.
    numbers = (*args, *kwargs.values())
    unlike = int if common.is_floating_point and op is not aten.pow.Tensor_Scalar else bool
    if working == common and not mixed and not leading_number and not any(isinstance(x, unlike) for x in numbers):
        return NotImplemented

    def convert(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.to(working) if working.is_floating_point else x.to(common).to(working)
        if unlike is int and isinstance(x, int):
            return float(x)
        if common == torch.bool and op in _ON_BITS:
            return as_tensor(x, common)
        return int(x) % 256 if common == torch.uint8 and isinstance(x, int) else int(x) if isinstance(x, bool) else x

    kwargs = {name: convert(x) for name, x in kwargs.items()}
    first, *others = map(convert, args)
    result = op.overloadpacket(as_tensor(first, working), *others, **kwargs)
    return result if op in _COMPARING else result.to(common)


RETYPING.append(_promote)
RETYPED.update(_ALL)


@rule(aten.where.self)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Any:
    if x.dtype == y.dtype and condition.dtype == torch.bool:
        return NotImplemented
    common = torch.result_type(x, y)
    return torch.where(condition.bool(), x.to(common), y.to(common))


@family(aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not)
def logical(op: Any, *operands: Tensor) -> Any:
    return NotImplemented if all(x.dtype == torch.bool for x in operands) else op(*(x.bool() for x in operands))


@rule(aten._to_copy.default)
def cast(x: Tensor, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    if dtype is None or dtype == x.dtype:
        return x
    if dtype == torch.bool:
        return x != 0
    if x.dtype == torch.uint8:  # masked, so that it is right whichever way the byte is extended
        return cast(x.int() & 255, dtype=dtype) if dtype == torch.bfloat16 else (x.int() & 255).to(dtype)
    if x.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
        return x.int().to(dtype)  # wraps as PyTorch does, where a direct conversion is undefined
    if dtype == torch.bfloat16 and not x.is_floating_point():  # adding keeps IREE from merging the casts, for SPIR-V
        return (x.float() + 0.0).to(dtype)
    if x.dtype in NARROW and dtype in NARROW:
        return x.float().to(dtype)
    return aten._to_copy.default(x, dtype=dtype) if options else NotImplemented
