"""The API for users' kernels. `anychip.extend` exports these names, and docs/extending.md describes them."""

from collections.abc import Callable

from anychip.core.sizes import ceil_div
from anychip.kernels.dsl import elementary, native
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Type, Value, at_least, at_most, log, sqrt, where
from anychip.kernels.launch import Declined
from anychip.kernels.registry import kernel
from anychip.kernels.triton.custom import Configuration, triton_kernel

__all__ = [
    "Configuration",
    "Declined",
    "Function",
    "Shader",
    "at_least",
    "at_most",
    "ceil_div",
    "erf",
    "exp",
    "kernel",
    "log",
    "sqrt",
    "tanh",
    "triton_kernel",
    "where",
]
_Unary = Callable[[Value], Value]


def _anywhere(on_cpu: _Unary, in_shader: _Unary) -> _Unary:
    """A function of a scalar or a vector, in either kind of kernel."""

    def apply(x: Value) -> Value:
        if isinstance(x.code, Shader):
            return in_shader(x)
        return on_cpu(x) if x.type.lanes else on_cpu(x.code.value(x, Type("f32", 1))).sum()

    return apply


exp = _anywhere(elementary.exp, native.exp)
erf = _anywhere(elementary.erf, native.erf)
tanh = _anywhere(elementary.tanh, native.tanh)
