"""One site for each kind of Triton kernel, for tests that only compile them."""

from anychip.kernels.sites import Linear, Norm, Size
from cases.triton_builders import attention
from cases.triton_kernels import CASES

ROWS = {"rows": Size()}
MATMUL = Linear("f16", ROWS, 4096, 4096)
ATTENTION = attention("f16", 2, 2, 9, 9, 128, layout="joined").site
NORM = Norm("f32", ROWS, 768, 1e-5)
SITES = {
    "matmul": MATMUL,
    "fused matmul": Linear("bf16", {"rows": Size(100)}, 67, 45, bias=True, activation="gelu", residual=True),
    "attention": ATTENTION,
    "largest attention": attention("bf16", 2, 2, 9, 9, 256, mask="f32", form="full", causal=True).site,
    "norm": NORM,
    "convolution": CASES["convolution"]("f16").site,
    "pointwise convolution": CASES["convolution, pointwise"]("f16").site,
    "pooling": CASES["max pooling"]("f16").site,
}
