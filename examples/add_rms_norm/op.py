"""An op with two results, and a kernel for the CPU, for shaders and for Triton. In this folder, try

anychip compile op.py:model --extension op.py -t cpu,vulkan,cuda -o norm.anychip
"""

import cpu_kernel
import shader_kernel
import torch
import triton_kernel
from torch import Tensor

from anychip.extend import Operator


def definition(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """The RMS norm of `x + residual`, and that sum."""
    total = x.float() + residual.float()
    normed = total * torch.rsqrt((total * total).mean(-1, keepdim=True) + eps) * weight.float()
    return normed.to(x.dtype), total.to(x.dtype)


add_rms_norm = Operator(
    "demo::add_rms_norm", definition, kernels=[cpu_kernel.KERNEL, shader_kernel.KERNEL, triton_kernel.KERNEL]
)
EXTENSIONS = [add_rms_norm]


class Block(torch.nn.Module):
    def __init__(self, width=100):
        super().__init__()
        self.mix, self.weight = torch.nn.Linear(width, width), torch.nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        return add_rms_norm(self.mix(x), x, self.weight)


def model():
    return Block(), (torch.randn(5, 100),), None, ({0: torch.export.Dim("rows")},)
