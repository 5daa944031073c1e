"""Long sums and extreme values, in the form of `cases.operators`, so that any target can run them.

A case's example is small where its sizes are dynamic. Its next call is within lavapipe's limit on loops, and a third
is for real devices. PyTorch in f64 gives the right values, and we may be as far from them as PyTorch is.
"""

import copy
import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor
from torch.utils import _pytree as pytree

import anychip
from cases import operators

CASES, DTYPES = {}, ("f32",)
case = partial(operators.case, cases=CASES)
_ALWAYS_ALLOWED = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def _error(actual, exact):
    """The worst element's, relative to its own size and the usual one."""
    size = exact.abs().nan_to_num(0, 0)
    same = (actual == exact) | (actual.isnan() & exact.isnan())
    scale = size + size.flatten()[:: size.numel() // 9973 + 1].median()
    return float(torch.where(same, 0, (actual - exact).abs() / scale).nan_to_num(math.inf).max())


@torch.no_grad()
def mismatches(outputs, module, args):
    """A line for each of `outputs` that is further from the right values than is allowed."""
    doubles = [x.double() if x.is_floating_point() else x for x in args]
    eager, exact = (pytree.tree_leaves(f(*x)) for f, x in ((module, args), (copy.deepcopy(module).double(), doubles)))
    found = []
    for number, (ours, theirs, right) in enumerate(zip(pytree.tree_leaves(outputs), eager, exact, strict=True)):
        ours = ours.cpu()
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            found.append(f"output {number} is {ours.dtype} {list(ours.shape)}")
        elif not ours.is_floating_point():
            found += [] if ours.equal(theirs) else [f"output {number} has other integers"]
        elif (error := _error(ours, right)) > (allowed := max(2 * _error(theirs, right), _ALWAYS_ALLOWED[ours.dtype])):
            found.append(f"output {number} is off by {error:.1e}, where {allowed:.1e} is allowed")
    return found


def assert_accurate(name, target, longest=False):
    its = CASES[name]()
    artifact = anychip.compile(its.module, its.args, None, its.dynamic_shapes, target)
    model = anychip.load(artifact, target.partition(":")[0])
    for args in (its.args, *its.other_args[: 1 if its.dynamic_shapes and not longest else None]):
        assert not (found := mismatches(model(*args), its.module, args)), f"for {args[0].shape}: {found}"


def level(*shape):
    """Nearly equal terms round the same way at each step of a chain, so that its errors add up."""
    return randn(shape).mul_(1e-4).add_(0.7)


def two_levels(*shape, offset=0.0):
    """Likewise for the squared deviations from the mean."""
    return level(*shape).mul_(randn(shape).sign_()).add_(offset)


def in_each_type(x):
    return x, x.half(), x.bfloat16()


def positive(layer):
    nn.init.constant_(layer.weight, 0.3)
    return layer


def _reductions(x):
    return x.sum(), x.mean(), x.norm(), x.norm(1), x.square().mean().sqrt(), x.logsumexp(0), x @ x, F.mse_loss(x, -x)


@case(inputs=lambda n: (level(n),), axes=[(0,)], sizes=[(9,), (1_000_003,), (40_000_000,)])
def dynamic_sums(x):
    return _reductions(x)


@case(inputs=lambda: in_each_type(level(1_000_003) / 16))
def static_sums(x, half, brain):
    return _reductions(x), [(y.mean(), y.norm(), y.sum(), y @ y) for y in (half, brain)]


@case(inputs=lambda n: (level(3, n, 5),), axes=[(1,)], sizes=[(4,), (100_003,), (2_000_000,)])
def sums_along_any_axis(x):
    pooled = F.adaptive_avg_pool1d(x.mT, 1), F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (2, 5))
    return x.sum(1), x.mean((0, 1)), x.mean((1, 2)), x.sum((0, 2)), F.normalize(x, dim=1), pooled


@case(inputs=lambda n: (level(n, 1100),), axes=[(0,)], sizes=[(3,), (5000,), (30_000,)])
def sums_of_many_columns(x):
    return x.sum(0), x.softmax(0)[-1]


@case(
    inputs=lambda n: (two_levels(2, n, offset=1e4), two_levels(2, n, offset=50).half()),
    axes=[(1,)] * 2,
    sizes=[(5,), (300_001,), (10_000_000,)],
)
def variances_far_from_zero(x, half):
    return x.var(), x.std(1), torch.var_mean(x.mT, 0, correction=0), half.var(1)


@case(inputs=lambda n: (two_levels(2, n),), axes=[(1,)], sizes=[(5,), (300_001,), (5_000_000,)])
def dynamic_rows(x):
    norms = F.layer_norm(x + 3, x.shape[1:]), F.rms_norm(x, x.shape[1:], eps=1e-6), F.instance_norm(x[None])
    return norms, x.softmax(1), x.mT.softmax(0), x.log_softmax(1), F.cosine_similarity(x, x + 1)


@case(inputs=lambda: (two_levels(2, 600_001),))
def static_rows(x):
    return F.layer_norm(x + 3, x.shape[1:]), F.rms_norm(x, x.shape[1:], eps=1e-6), x.softmax(1), x.log_softmax(1)


@case(
    inputs=lambda *image: (two_levels(1, 4, *image, offset=5),),
    axes=[(2, 3)],
    sizes=[(5, 6), (301, 402), (2160, 3840)],
    group=lambda: nn.GroupNorm(2, 4),
    instance=lambda: nn.InstanceNorm2d(4),
    batch=lambda: nn.BatchNorm2d(4, track_running_stats=False),
)
def norms_of_images(x, group, instance, batch):
    return group(x), instance(x), batch(x), x.mean((2, 3))


@case(inputs=lambda n: in_each_type(level(2, n) / 64), axes=[(1,)] * 3, sizes=[(5,), (20_001,), (3_000_000,)])
def dynamic_running_sums(x, half, brain):
    return x.cumsum(1), x.mT.cumsum(0), half.cumsum(1), brain.cumsum(1)


@case(inputs=lambda n: in_each_type(level(9, n) / 16)[1:], axes=[(1,)] * 2, sizes=[(9,), (40_001,), (600_000,)])
def sixteen_bits(half, brain):
    return [(x.mean(), x.sum(1), x.mT.mean(0), x.norm(), x[0] @ x[1], x @ x[0], x @ x.T) for x in (half, brain)]


@case(inputs=lambda: (level(1_000_003), level(1000, 3)))
def static_running_sums(x, y):
    return x.cumsum(0), y.cumsum(0)


@case(inputs=lambda n: (level(2, 17, n), level(2, n, 19)), axes=[(2,), (1,)], sizes=[(9,), (50_001,), (1_000_000,)])
def dynamic_products(x, y):
    return x @ y, x[0] @ x[1].T, x[0] @ y[0, :, 0], x[:, :2] @ y[..., :3]


@case(
    inputs=lambda: (level(7, 150_000), level(1, 64, 40, 40) + randn(40, 40) / 8),
    linear=lambda: positive(nn.Linear(150_000, 20)),
    convolution=lambda: positive(nn.Conv2d(64, 16, 39)),
)
def static_products(x, image, linear, convolution):
    return linear(x), convolution(image)


def _keys(n):
    qkv = level(1, 2, 20, 16), two_levels(1, 2, n, 1).repeat(1, 1, 1, 16) / 8, level(1, 2, n, 16)
    return *qkv, *(x.half() for x in qkv)


@case(inputs=_keys, axes=[(), (2,), (2,)] * 2, sizes=[(9,), (20_001,), (500_000,)])
def attention_to_many_keys(q, k, v, *halves):
    attend = F.scaled_dot_product_attention
    return attend(q, k, v), attend(q[:, :, :1], k, v), attend(*halves)


@case(inputs=lambda: (tensor([[0.0] * 8, [1e-36] * 8, [0.5, 1.0] * 4]),))
def tiny_epsilons(x):
    total = x.sum(-1, keepdim=True)
    quotients = x / (total + 1e-38), x / total.clamp(min=1e-39), F.normalize(x[::2], eps=1e-40)
    norms = F.layer_norm(x[::2], (8,), eps=1e-40), F.rms_norm(x[::2], (8,), eps=1e-40)
    guarded = x + 2.0**-133
    return quotients, norms, guarded.log(), guarded.log2(), guarded.rsqrt(), guarded[0].sqrt(), guarded[0] ** -0.5


def _late_peak(n):
    x = torch.from_numpy(np.zeros(n, np.uint8))  # whose pages cost nothing until they are read
    x[-2] = 9
    return (x,)


@case(inputs=_late_peak, axes=[(0,)], sizes=[(9,), (1_000_003,), (2**31 + 4096,)])
def places_past_two_to_the_31(x):
    """Vulkan refuses the last size."""
    return x.argmax()


def _raster(value):
    x = randn(1, 32, 18, 18)
    x[0, 3, 9, 9] = value
    return (x,)


@case(
    inputs=_raster, sizes=[(0,), (-3.4e38,), (1e7,), (math.nan,), (math.inf,)], layer=lambda: nn.Conv2d(32, 32, 3, 1, 1)
)
def one_huge_pixel(x, layer):
    y = layer(x)
    return y[..., :8, :], y[..., 11:, :], y[..., :8], y[..., 11:]


def _hidden_key(value):
    k = randn(1, 2, 40, 8)
    k[:, 1, 3] = value
    return torch.rand(1, 2, 20, 8) + 1, k, randn(1, 2, 40, 8), torch.arange(40) % 3 == 0


@case(inputs=_hidden_key, sizes=[(0,), (math.nan,)])
def fills_replace_scores(q, k, v, hidden):
    """In the first, every score that is left is far below the fill."""
    scores = [q @ (k - 1e4).mT, q @ (k / 2).mT, q @ (k / 3).mT, q @ (k / 4).mT + v[0, 0, :, 0]]
    fills = zip(scores, (-1e4, -1e9, -0.5, -math.inf), strict=True)
    return [x.masked_fill(hidden, fill).softmax(-1) @ v for x, fill in fills]
