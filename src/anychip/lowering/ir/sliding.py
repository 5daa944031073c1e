"""How the window of a convolution or a pooling moves, read off its op."""

from dataclasses import dataclass

from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder

POOLINGS = ("aten.max_pool2d", "aten.avg_pool2d")


@dataclass(frozen=True)
class Sliding:
    """Each field is for the height, and then the width."""

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]  # padding
    after: tuple[int, ...]

    @staticmethod
    def of(op: Op) -> "Sliding":
        if op.name in POOLINGS:
            taps, stride, padding = op.args[1:4]
            dilation = op.args[4] if "max" in op.name else [1]
            return Sliding(*(tuple(pair * 2)[:2] for pair in (taps, stride or taps, dilation, padding, padding)))
        taps = tuple(size for size in op.operands[1].shape[2:] if isinstance(size, int))
        return Sliding(taps, *(tuple(map(int, op.attribute(name).split(","))) for name in _ATTRIBUTES))

    def attributes(self) -> dict[str, str]:
        """For an `anychip.convolution`."""
        return {name: ",".join(map(str, getattr(self, name))) for name in _ATTRIBUTES}

    def padded(self, b: Builder, x: Value, fill: float) -> Value:
        if not any(self.before + self.after):
            return x
        return tensors.pad(b, x, list(zip(self.before, self.after, strict=True)), fill)


_ATTRIBUTES = ("stride", "dilation", "before", "after")
