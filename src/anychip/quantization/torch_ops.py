"""The PyTorch function for each op of a program. 16-bit floats are computed in f32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from anychip.core.dtypes import torch_dtype
from anychip.errors import CompileError
from anychip.lowering.ir.graph import Op
from anychip.lowering.ir.tensors import SCALAR_TYPES
from anychip.ops.base.registry import operators

_WIDENED = {SCALAR_TYPES[narrow]: SCALAR_TYPES["f32"] for narrow in ("f16", "bf16")}


def function_of(op: Op) -> Callable[..., Any]:
    """The PyTorch function for an op, which takes its operands."""
    name = op.name
    if name.startswith("anychip."):
        return partial(operators()[name].simulate, **operators()[name].attributes(op))
    if name == "aten.view":
        return torch.reshape
    if name == "aten.view.dtype":
        old, new = torch_dtype(op.operands[0].dtype), torch_dtype(op.result.dtype)
        return lambda x, _: x.to(old).view(new).to(_wide(new))
    if name == "prim.ListConstruct":
        return lambda *items: list(items)
    if name in ("derefine", "tensor_static_info_cast", "prim.ListUnpack"):
        return lambda value: value
    if name == "vtensor.literal":
        shape = [int(str(size)) for size in op.result.shape]
        literal = torch.full(shape, op.literal() or 0, dtype=_wide(torch_dtype(op.result.dtype)))
        return lambda: literal
    if name.startswith("constant."):
        value = torch.device("cpu") if name == "constant.device" else op.attribute("value")
        return lambda: value
    space, packet, overload, *_ = *name.split("."), "default", "default"
    found = getattr(getattr(getattr(torch.ops, space), packet, None), overload, None)
    if op.has_blocks:
        raise CompileError(
            f"A model that has a branch or a loop cannot be quantized. There is one {op.origin}.\n"
            "Compile it without quantize=, or quantize the part before that step as a model of its own."
        )
    if found is None or op.callee:
        raise CompileError(f"Cannot simulate {name} {op.origin}. Write that step with other ops.")
    return partial(_call, found)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _call(overload: Any, *operands: Any) -> Any:
    args, kwargs = [], {}
    for argument, value in zip(overload._schema.arguments, operands, strict=True):
        value = _WIDENED.get(value, value) if argument.name == "dtype" else value
        if argument.kwarg_only:
            kwargs[argument.name] = value
        else:
            args.append(value)
    return overload(*args, **kwargs)
