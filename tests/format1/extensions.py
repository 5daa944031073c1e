"""An operator with a Triton kernel, and a pass. Try them with

anychip compile examples/extensions.py:model --extension examples/extensions.py -t cpu,cuda -o capped.anychip
"""

import torch
import triton
import triton.language as tl

from anychip.extend import Configuration, Operator, product, rewrites, sole_producer, tensors


@torch.library.custom_op("example::softcap", mutates_args=())
def softcap(x: torch.Tensor, limit: float = 0.5) -> torch.Tensor:
    """PyTorch runs this on the CPU, for the reference that every target is checked against."""
    return torch.tanh(x / limit) * limit


@softcap.register_fake
def _(x, limit=0.5):
    return torch.empty_like(x)


@triton.jit
def softcap_kernel(x, out, count, limit: tl.constexpr, BLOCK: tl.constexpr):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + place, place < count).to(tl.float32)
    tl.store(out + place, (2 * tl.sigmoid(2 * value / limit) - 1) * limit, place < count)


def configure(x, limit):
    if x.dtype == "f64":
        return None  # the fallback is used
    return Configuration(
        arguments={"count": product(x.shape), "BLOCK": 1024},
        grid=lambda given: ((given["count"] + given["BLOCK"] - 1) // given["BLOCK"],),
    )


@rewrites("aten.div.Tensor")
def multiply_by_rsqrt(op, b):
    """`x / sqrt(y)` becomes `x * rsqrt(y)`."""
    x, divisor = op.args
    root = sole_producer(divisor, "aten.sqrt")
    if root is None or root.operands[0].dtype != x.dtype:
        return None
    return tensors.elementwise(b, "mul.Tensor", x, tensors.elementwise(b, "rsqrt", root.operands[0]))


EXTENSIONS = [
    Operator(softcap, lambda x, limit: torch.tanh(x / limit) * limit, softcap_kernel, configure),
    multiply_by_rsqrt,
]


class Capped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 48)

    def forward(self, x):
        y = torch.ops.example.softcap(self.layer(x))
        return y / torch.sqrt(y * y + 1)


def model():
    return Capped(), (torch.randn(5, 64),), None, ({0: torch.export.Dim("rows")},)
