"""Trace an op's definition: its PyTorch code runs on stand-ins for tensors, which add aten ops through a `Builder`.

That takes microseconds for each op, keeps the names of dynamic sizes, and imports no PyTorch. The stand-ins have the
part of PyTorch that definitions use. They never promote types, so that a trace cannot differ from a run unnoticed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

from anychip.core.dtypes import FLOATS
from anychip.core.shapes import Dim, Shape, TensorType, total
from anychip.lowering.ir import packed, strides, tensors
from anychip.lowering.ir.graph import Value
from anychip.lowering.ir.rewriter import Builder
from anychip.ops.base.pytorch import TRACER
from anychip.ops.convolution import Pair, SlidingWindow
from anychip.ops.dequantize import QuantizedWeight

_LN2 = 0.693147180369123816490, 1.90821492927058770002e-10  # the first has few enough bits for exact multiples
_END = 2**63 - 1
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge")


class TracedTensor:
    """A stand-in for a `torch.Tensor`. Its `dtype` is a short name, such as "f32"."""

    device = None

    def __init__(self, b: Builder, value: Value, uncast: Value | None = None):
        self._b, self.value = b, value
        self.uncast = uncast or value  # before `to`
        self.shape, self.dtype, self.ndim = value.shape, value.dtype, value.rank

    def of(self, arg: Any) -> Any:
        """Another argument of an op of the program, with its tensors traced."""
        return wrap(self._b, arg)

    def window(self) -> tuple["TracedTensor", Dim, Shape]:
        """The dense tensor that this is a view of, and its offset and its strides in that."""
        found = strides.window(self.value)
        return self.of(found.base), found.offset, found.strides

    def _make(self, helper: Any, *args: Any) -> "TracedTensor":
        return TracedTensor(self._b, helper(self._b, self.value, *args))

    def aten(self, name: str, *args: Any, result: TensorType) -> "TracedTensor":
        return TracedTensor(self._b, self._b.aten(name, self.value, *unwrap(args), result=result))

    def elementwise(self, name: str, *args: Any, dtype: str | None = None) -> "TracedTensor":
        return TracedTensor(self._b, tensors.elementwise(self._b, name, self.value, *unwrap(args), dtype=dtype))

    def _binary(self, name: str, other: Any) -> "TracedTensor":
        is_tensor = isinstance(other, TracedTensor)
        makes_floats = name == "div" or isinstance(other, float)
        if (is_tensor and other.dtype != self.dtype) or (makes_floats and self.dtype not in FLOATS):
            raise TypeError(f"{name} would promote {self.dtype}: convert its operands first")
        alpha, dtype = [1] * (name in ("add", "sub")), "bool" if name in _TESTS else None
        return self.elementwise(f"{name}.{'Tensor' if is_tensor else 'Scalar'}", other, *alpha, dtype=dtype)

    __add__ = __radd__ = partialmethod(_binary, "add")
    __mul__ = __rmul__ = partialmethod(_binary, "mul")
    __sub__, __truediv__ = partialmethod(_binary, "sub"), partialmethod(_binary, "div")
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(partialmethod, [_binary] * 6, _TESTS)  # type: ignore[assignment]
    __and__, __or__ = partialmethod(elementwise, "logical_and"), partialmethod(elementwise, "logical_or")
    __neg__, abs, round = map(partialmethod, [elementwise] * 3, ("neg", "abs", "round"))
    rsqrt = partialmethod(elementwise, "rsqrt")

    def exp(self) -> "TracedTensor":
        """SPIR-V has none in f64. There it is a series times a power of two, which is made in two halves."""
        if self.dtype != "f64":
            return self.elementwise("exp")
        where = TorchProxy(self._b).where
        bounded = where(self > 720.0, 720.0, self.clamp(min=-760.0))
        whole = where(bounded != bounded, 0.0, bounded / math.log(2)).round()
        rest, half = bounded - whole * _LN2[0] - whole * _LN2[1], (whole * 0.5).round()
        result: TracedTensor = rest * (1 / math.factorial(13))
        for n in range(12, 0, -1):
            result = (result + 1 / math.factorial(n)) * rest
        low, high = (((n.long() + 1023) * (1 << 52))._bitcast("f64") for n in (half, whole - half))
        return (result + 1.0) * low * high  # type: ignore[no-any-return]

    def sigmoid(self) -> "TracedTensor":
        if self.dtype != "f64":
            return self.elementwise("sigmoid")
        return ((-self).exp() + 1.0).elementwise("reciprocal")  # type: ignore[no-any-return]

    def tanh(self) -> "TracedTensor":
        """IREE 3.14 has none in f64 for a CPU. Near zero the subtraction would cancel, so a series is used there."""
        if self.dtype != "f64":
            return self.elementwise("tanh")
        square = self * self
        series = self * ((square * (square * (-17 / 315) + 2 / 15) - 1 / 3) * square + 1.0)
        return TorchProxy(self._b).where(square < 1e-4, series, (self * 2.0).sigmoid() * 2.0 - 1.0)

    def __bool__(self) -> bool:
        raise TypeError("a definition cannot branch on a tensor's values")

    def __matmul__(self, other: "TracedTensor") -> "TracedTensor":
        return self._make(tensors.batched_matmul, other.value)

    def div(self, divisor: int, *, rounding_mode: str) -> "TracedTensor":
        return self.elementwise("div.Scalar_mode", divisor, rounding_mode)

    def clamp(self, *, min: float) -> "TracedTensor":
        return TorchProxy(self._b).where(self < min, min, self)

    def to(self, dtype: str) -> "TracedTensor":
        if dtype != TorchProxy.float8_e4m3fn:
            return TracedTensor(self._b, tensors.cast(self._b, self.value, dtype), self.value)
        # It stays in f32, which must be in range. The step is an eighth of the power of two below the number.
        exponent = TracedTensor(self._b, tensors.full(self._b, TensorType((), "i32"), 0xFF << 23))
        power = self._bitcast("i32")._binary("bitwise_and", exponent)._bitcast("f32")
        step = power.clamp(min=2.0**-6) * 0.125
        return (self / step).round() * step  # type: ignore[no-any-return]

    def _bitcast(self, dtype: str) -> "TracedTensor":
        return self.elementwise("view.dtype", tensors.SCALAR_TYPES[dtype], dtype=dtype)

    def _reduced(self, name: str, axes: int | Sequence[int], *, keepdim: bool) -> "TracedTensor":
        axes = [axis % self.ndim for axis in ([axes] if isinstance(axes, int) else axes)]
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape) if keepdim or axis not in axes]
        dtype = [None] * name.startswith("sum")
        return self.aten(name, axes, keepdim, *dtype, result=self.value.type.shaped(*shape))

    amax, sum = partialmethod(_reduced, "amax"), partialmethod(_reduced, "sum.dim_IntList")

    def mean(self, axis: int, *, keepdim: bool) -> "TracedTensor":
        return self.sum(axis, keepdim=keepdim)._binary("div", self.shape[axis])

    def reshape(self, *shape: Dim) -> "TracedTensor":
        return self._make(tensors.view, *shape)

    def expand(self, *shape: Dim) -> "TracedTensor":
        return self._make(tensors.expand, *shape)

    def permute(self, *order: int) -> "TracedTensor":
        return self._make(tensors.permute, *order)

    def unsqueeze(self, axis: int) -> "TracedTensor":
        return self._make(tensors.unsqueeze, axis % (self.ndim + 1))

    @property
    def mT(self) -> "TracedTensor":
        return self._make(tensors.transposed)

    def chunk(self, count: int, axis: int) -> list["TracedTensor"]:
        size = self.shape[axis]
        if not isinstance(size, int) or size % count:
            raise ValueError(f"{size} elements do not make {count} equal chunks")
        return [self._make(tensors.narrow, axis % self.ndim, n * size // count, size // count) for n in range(count)]

    def repeat_interleave(self, repeats: Dim, axis: int) -> "TracedTensor":
        before, size, after = self.shape[: axis % self.ndim], self.shape[axis], self.shape[axis % self.ndim + 1 :]
        repeated = self.unsqueeze(len(before) + 1).expand(*before, size, repeats, *after)
        return repeated.reshape(*before, size * repeats, *after)

    def __getitem__(self, slices: tuple[slice, ...]) -> "TracedTensor":
        x = self
        for axis, part in enumerate(slices):
            start, end, step = part.start or 0, _END if part.stop is None else part.stop, part.step or 1
            if (start, end, step) != (0, _END, 1):
                size = x.shape[axis]
                length = len(range(size)[part]) if isinstance(size, int) else self._b.module.fresh_size()
                kind = x.value.type.shaped(*x.shape[:axis], length, *x.shape[axis + 1 :])
                x = x.aten("slice.Tensor", axis, start, end, step, result=kind)
        return x

    def index_select(self, axis: int, indices: "TracedTensor") -> "TracedTensor":
        shape = list(self.shape)
        (shape[axis],) = indices.shape
        return self.aten("index_select", axis, indices, result=self.value.type.shaped(*shape))

    def index_put(self, indices: Sequence["TracedTensor"], values: "TracedTensor") -> "TracedTensor":
        return self.aten("index_put", indices, values, False, result=self.value.type)

    def new_zeros(self, *shape: Dim) -> "TracedTensor":
        return TracedTensor(self._b, tensors.full(self._b, self.value.type.shaped(*shape), 0))

    float, long = partialmethod(to, "f32"), partialmethod(to, "i64")


class TorchProxy:
    """A stand-in for the modules `torch` and `torch.nn.functional`."""

    def __init__(self, b: Builder):
        self._b = b

    def arange(self, length: Dim, device: None = None) -> TracedTensor:
        return TracedTensor(self._b, tensors.arange(self._b, length))

    def where(self, condition: TracedTensor, x: TracedTensor | float, y: TracedTensor | float) -> TracedTensor:
        (dtype,) = {side.dtype for side in (x, y) if isinstance(side, TracedTensor)}
        return TracedTensor(self._b, tensors.where(self._b, condition.value, unwrap(x), unwrap(y), dtype))

    def maximum(self, x: TracedTensor, y: TracedTensor) -> TracedTensor:
        """A maximum that keeps NaN. torch-mlir's own drops a NaN."""
        return self.where((y > x) | (y != y), y, x) if x.dtype in FLOATS else x.elementwise("maximum", y)

    def cat(self, parts: Sequence[TracedTensor], axis: int) -> TracedTensor:
        shape = list(parts[0].shape)
        for part in parts[1:]:
            length = total(shape[axis], part.shape[axis])
            shape[axis] = self._b.module.fresh_size() if length is None else length
        return TracedTensor(
            self._b, self._b.aten("cat", unwrap(parts), axis, result=parts[0].value.type.shaped(*shape))
        )

    def pad(self, x: TracedTensor, margins: Sequence[int], *, value: float) -> TracedTensor:
        pairs = list(zip(margins[::2], margins[1::2], strict=True))
        return TracedTensor(self._b, tensors.pad(self._b, x.value, pairs[::-1], value))

    def loop(self, step: Callable[..., Sequence[TracedTensor]], length: Dim, carried: Sequence[TracedTensor]) -> Any:
        b, origin = self._b, self.arange(1)

        def turn(counter: Value, *values: Value) -> Any:
            return unwrap(step(origin.elementwise("add.Scalar", counter, 1), *wrap(b, list(values))))

        return wrap(b, b.loop(length, unwrap(carried), turn))

    def scan(
        self, step: Callable[..., tuple[TracedTensor, TracedTensor]], state: TracedTensor, length: Dim, width: Dim,
        reverse: bool,
    ) -> Any:  # fmt: skip
        b, every = self._b, state.new_zeros(length, state.shape[0], width)
        last, origin = b.aten("sub.int", length, 1, result="!torch.int"), self.arange(1)

        def turn(counter: Value, old: Value, results: Value) -> list[Value]:
            number = b.aten("sub.int", last, counter, result="!torch.int") if reverse else counter
            position = origin.elementwise("add.Scalar", number, 1)
            new, result = step(wrap(b, old), position)
            return [new.value, wrap(b, results).index_put([position], result.unsqueeze(0)).value]

        return wrap(b, b.loop(length, [state.value, every.value], turn))

    def linear(self, x: TracedTensor, weight: TracedTensor) -> TracedTensor:
        if quantized := QuantizedWeight.of(weight.uncast):
            return TracedTensor(self._b, packed.linear(self._b, x.uncast, quantized))
        return x @ weight.mT

    def conv2d(
        self,
        x: TracedTensor,
        weight: TracedTensor,
        bias: TracedTensor | None,
        stride: Pair,
        padding: Pair,
        dilation: Pair,
        groups: int,
    ) -> TracedTensor:
        outputs, _, *taps = weight.shape
        sliding = SlidingWindow(tuple(taps), stride, dilation, padding, padding)  # type: ignore[arg-type]
        image = (self._places(sliding, axis, size) for axis, size in enumerate(x.shape[2:]))
        kind = x.value.type.shaped(x.shape[0], outputs, *image)
        if quantized := QuantizedWeight.of(weight.uncast):
            y = TracedTensor(self._b, packed.convolution(self._b, x.uncast, quantized, sliding, kind))
            return y if bias is None else y + bias.reshape(outputs, 1, 1)
        return x.aten("convolution", weight, bias, stride, padding, dilation, False, (0, 0), groups, result=kind)

    def _places(self, sliding: SlidingWindow, axis: int, size: Dim) -> Dim:
        if isinstance(size, int):
            return int(sliding.places(axis, size))
        return self._b.computed_size(sliding.places(axis, _Integer(self._b, self._b.operand(size))).value)

    def gelu(self, x: TracedTensor, approximate: str = "none") -> TracedTensor:
        return x.elementwise("gelu", approximate)

    def _activate(self, name: str, x: TracedTensor) -> TracedTensor:
        return TracedTensor(self._b, tensors.activate(self._b, name, x.value))

    relu, relu6, silu, hardswish = map(partialmethod, [_activate] * 4, ("relu", "relu6", "silu", "hardswish"))
    bool, int32, float32, float64, float8_e4m3fn = "bool", "i32", "f32", "f64", "fp8"


class _Integer:
    """A size at run time."""

    def __init__(self, b: Builder, value: Value):
        self._b, self.value = b, value

    def _with(self, name: str, other: int) -> "_Integer":
        return _Integer(self._b, self._b.aten(name, self.value, other, result="!torch.int"))

    __add__, __floordiv__ = partialmethod(_with, "add.int"), partialmethod(_with, "floordiv.int")


def wrap(b: Builder, arg: Any) -> Any:
    """`arg` with a `TracedTensor` for each tensor."""
    if isinstance(arg, list):
        return [wrap(b, item) for item in arg]
    return TracedTensor(b, arg) if isinstance(arg, Value) and arg.is_tensor else arg


def unwrap(arg: Any) -> Any:
    if isinstance(arg, list | tuple):
        return [unwrap(item) for item in arg]
    return arg.value if isinstance(arg, TracedTensor) else arg


@contextmanager
def tracing(b: Builder) -> Iterator[None]:
    """Inside, the `torch` and `functional` of definitions add ops through `b`."""
    token = TRACER.set(TorchProxy(b))
    try:
        yield
    finally:
        TRACER.reset(token)
