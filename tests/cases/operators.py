"""Small models at the edges of each family of operators, as data, so that any target can run them.

Eager PyTorch gives the right values. Related ops share a case, since a compile costs more than an op.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from math import inf, nan
from typing import Any

import torch
import torch.nn.functional as F
from helpers.harness import Lambda, dynamic
from torch import fft, nn, randint, randn, tensor


@dataclass(frozen=True)
class Case:
    module: nn.Module
    args: tuple
    dynamic_shapes: Any = None
    other_args: tuple = ()


CASES: dict[str, Callable[[], Case]] = {}


def case(*shapes, inputs=None, axes=None, sizes=(), cases=CASES, **layers):
    """Inputs are normal floats of `shapes`, or come from `inputs()`; with dynamic `axes`, from each of `sizes`."""

    def register(function):
        def build():
            torch.manual_seed(0)
            make = inputs or (lambda: tuple(map(randn, shapes)))
            first, *others = [make(*its_sizes) for its_sizes in sizes or [()]]
            module = Lambda(function, **{name: layer() for name, layer in layers.items()}).eval()
            return Case(module, first, axes and dynamic(*axes), tuple(others))

        cases[function.__name__] = build

    return register


def grid(rows, columns=None, dtype=None):
    """Two inputs that broadcast to every pair of values."""
    return lambda: (tensor(rows, dtype=dtype)[:, None], tensor(columns or rows, dtype=dtype))


def with_nans(*shape):
    """Few distinct values, so that there are ties, and some that are not finite."""
    return tensor([nan, inf, -inf, -0.0, 0.0, 1, 1, 2, 2, -3, -3, 0.5])[randint(12, shape)]


def distinct(*shape):
    return (torch.randperm(torch.Size(shape).numel()).reshape(shape) - 999) / 64


EDGES = [nan, inf, -inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, -4.0, 20.0]


@case(inputs=grid([0, 3, 127, 128, 200, 255], [1, 7, 130, 255], torch.uint8))
def bytes_are_unsigned(a, b):
    same = [a + b, a - b, a * b, a // b, a % b, a**2, -a, ~a, a.abs(), a.sign(), a.relu(), torch.maximum(a, b)]
    widened = [a / 255, a * 0.5, a.sqrt(), a - b.to(torch.int8), a.long(), a.half(), torch.cat([b, b.short()])]
    reduced = [b.sum(), b.prod(), b.amax(), b.argmin(), b.cumsum(0), *b.sort(descending=True), a @ b[None]]
    made = [a.clamp(100, 220), torch.full_like(b, 250), F.pad(b, (1, 1), value=201), (a * 0.99).byte()]
    return same, widened, reduced, made, a > 100, a < b, torch.where(a > b, a, 1.5)


@case(inputs=grid([-(2**31), -9, -8, -1, 0, 9, 2**31 - 1], [-4, -2, 1, 3, 31, 40], torch.int32))
def integer_arithmetic(a, b):
    big = a.long() * 2**29 + 1
    divided = [a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a // -4, 7 % b, big // b, big % 1000, a / b]
    shifted = [a >> b, a << b, a >> 2, big << 1, 1 << b, a.byte() >> b.byte(), a.char() >> 9]
    return divided, shifted, a**b, 2 ** b.abs(), b**3, big.sum(), big > big - 1, (big + 1).amax()


@case(inputs=grid([False, True]))
def bool_arithmetic(a, b):
    same = [a + b, a * b, a ^ b, a & True, a + True, a > b, a <= b, torch.minimum(a, b), b.amax(), b.all(), b.flip(0)]
    return same, a + 1, a * 2.5, a / 2, b.sum(), b.cumsum(0), b.exp(), b.sort()[0], F.pad(b, (1, 0), value=True)


@case(inputs=lambda: (randint(-9, 9, (5,)), randn(5).half() / 100, tensor(1e5)))
def promotion(i, h, s):
    mixed = [i + h, h * s, h * 1e5, i * s, i.int() + i[0], i > 0.5, i.clamp(max=2.5), i**0.5, torch.cat([i, h])]
    return (
        mixed,
        i.add(h, alpha=3),
        (h * 300).bool(),
        (i * 3).bfloat16(),
        torch.arange(2040, 2060, 3).half(),
        torch.arange(0, 1, 0.3),
    )


@case(inputs=grid(EDGES))
def binary_edges(a, b):
    extrema = [torch.maximum(a, b), torch.minimum(a, b), torch.fmax(a, b), a.clamp(b), a.clamp(-1, 2), a.relu()]
    return extrema, a**b, a**3.0, a**-1.5, 2**a, a % b, a.fmod(b), a // b, a.atan2(b), a.copysign(b), a >= b, a != b


@case(inputs=grid([3e38, -1e20, 123456.789, 5.5, 1e-30], [0.1, -7.0, 3e-30, 2.0**100]))
def remainders_of_large_quotients(a, b):
    return a.fmod(b) / b, a % b / b


@case(inputs=lambda: (tensor([*EDGES, -100.0, 100.0, 1e4]), tensor([1e-20, -1e-7, 1e-4, -0.01])))
def elementary_functions(x, tiny):
    names = "exp expm1 log log2 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc"
    rounded = [x.sign(), x.round(), x.trunc(), x.frac(), x.sigmoid(), F.softplus(x), F.elu(x), F.leaky_relu(x)]
    rounded += [F.relu6(x), F.hardswish(x), F.gelu(x * 1e9, approximate="tanh").clamp(max=1)]
    slopes = [getattr(tiny, name)() / tiny for name in ("expm1", "log1p", "tanh", "erf", "sinh", "asinh", "atanh")]
    return [getattr(x, name)() for name in names.split()], rounded, slopes


@case(inputs=lambda: (with_nans(9, 4),))
def reductions_with_nans(x):
    found = [x.amax(1), x.amin(), *x.max(1), *x.min(0), x.argmax(), x.argmin(1), *x.cummax(0), x.median(1)[0]]
    return found, x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.any(0), *x.sort(), *x.sort(0, descending=True)


def _sums_in_sixteen_bits(x, conv):
    image = x.reshape(1, 4, 96, 96)
    sums = [x.mean(), (x / 64).sum(), x.var(), x.norm(), (x / 64).cumsum(0)[-9:], x.softmax(0), x.log_softmax(0)]
    norms = [F.instance_norm(image), F.group_norm(image, 2), F.layer_norm(x, x.shape)]
    pooled = [F.avg_pool2d(image * 9, 48), F.adaptive_avg_pool2d(image * 9, 1)]
    return sums, norms, pooled, conv(image), image[0].flatten(1)[None] @ image[0].flatten(1).T[None] / 64


def _sixteen_bit_case(name, dtype):
    def function(x, conv):
        return _sums_in_sixteen_bits(x, conv)

    function.__name__ = f"sums_in_{name}"
    case(inputs=lambda: ((randn(36864) + 2).to(dtype),), conv=lambda: nn.Conv2d(4, 2, 32, 32).to(dtype))(function)


_sixteen_bit_case("f16", torch.half)
_sixteen_bit_case("bf16", torch.bfloat16)

IMAGES = {"inputs": lambda n, h, w: (randn(n, 4, h, w),), "axes": [(0, 2, 3)], "sizes": [(2, 12, 14), (1, 9, 21)]}


@case(**IMAGES, batch=lambda: nn.BatchNorm2d(4), instance=lambda: nn.InstanceNorm2d(4, affine=True))
def dynamic_norms(x, batch, instance):
    last = F.group_norm(x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2), 2)
    return batch(x), instance(x), F.group_norm(x.flatten(2), 4), last, F.normalize(x), x.std((2, 3)), x.mean((0, 3))


@case(**IMAGES)
def dynamic_pooling(x):
    greatest = [*F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), F.adaptive_max_pool2d(x, (2, 3))]
    small = [F.max_pool2d(x, (2, 3), (1, 2), 1, (2, 1)), F.avg_pool2d(x, 2, 3, 1)]
    return greatest, small, F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), F.adaptive_avg_pool2d(x, (5, 4))


@case(inputs=lambda *size: (randn(size).half(),), axes=[(1, 2)], sizes=[(2, 5, 6, 4), (2, 70, 9, 4)])
def dynamic_slices_of_a_widened_tensor(x):
    wide = x.flip(0).float()
    return F.max_pool2d(x, 2), F.avg_pool2d(x * 2, 2), wide[..., ::2] * wide[..., 1::2]


@case(**IMAGES)
def dynamic_resizing(x):
    resized = [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")]
    padded = [F.pad(x, (1, 2, 2, 0), mode) for mode in ("constant", "reflect", "replicate", "circular")]
    return resized, padded, F.interpolate(x, (5, 7), mode="bicubic"), F.interpolate(x[:, :, :3], x.shape[2:])


@case(**IMAGES, down=lambda: nn.Conv2d(4, 4, 3, 2, 1, groups=4), up=lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1))
def dynamic_convolutions(x, down, up):
    return down(x), up(x), F.conv1d(x.flatten(2), down.weight[:2, :, 0].repeat(1, 2, 1), dilation=2, groups=2)


@case(inputs=lambda n, m: (distinct(n, m),), axes=[(0, 1)], sizes=[(3, 9), (1, 300), (4, 5)])
def dynamic_indexing(x):
    moved = [x.flip(1), x.roll(1, 1), x.repeat(2, 2), x.unfold(1, 3, 2), x.tril(), x.diagonal(), x[:, -2:], x[:, ::2]]
    written = x.scatter(1, x.argmax(1, keepdim=True), 0.0)
    return moved, written, *x.topk(3), *x.sort(), x.cumsum(1), F.pad(x, (0, -x.shape[1] % 4))


@case((2, 4, 7), (1, 4, 6, 5), (1, 4, 4, 5, 4), (4, 2, 3, 2, 2))
def convolutions(line, image, volume, w):
    results = []
    for rank, x in enumerate((line, image, volume), 1):
        plain, transposed = getattr(F, f"conv{rank}d"), getattr(F, f"conv_transpose{rank}d")
        weight, bias = w[(..., *[0] * (3 - rank))], w.flatten()[:4]
        results += [plain(x, weight, bias, 2, 1, groups=2), plain(x, weight[:, :1], None, 1, "same", 2, groups=4)]
        results += [transposed(x, weight, bias, 2, 3 if rank == 1 else 1, 1, groups=2, dilation=2)]
    return results


@case(inputs=lambda: (with_nans(1, 2, 7, 8), randn(1, 2, 5, 6, 7)))
def pooling(odd, x):
    greatest = [
        *F.max_pool2d(odd, 2, 2, 1, 2, True, True),
        *F.adaptive_max_pool3d(x, 3, True),
        F.max_pool1d(x[0, 0], 2),
        F.max_pool2d(odd, 3, 2, 1),
        *(F.max_pool2d(odd, *each, ceil_mode=True) for each in ((3, 2), (2, 3, 1), ((4, 2), 4, (2, 0), (1, 2)))),
        F.max_pool2d(odd[..., :2], 3, 2, ceil_mode=True),
    ]
    means = [F.avg_pool3d(x, 3, 2, 1, True), F.avg_pool2d(x[0], 2, divisor_override=3), F.adaptive_avg_pool2d(odd, 5)]
    return greatest, means, F.max_unpool2d(*F.max_pool2d(x[0], 2, return_indices=True), 2, output_size=(6, 7))


@case((1, 2, 5, 6), (1, 3, 4, 2))
def resampling(x, points):
    resized = [F.interpolate(x, (7, 11), mode=mode) for mode in ("nearest", "nearest-exact", "bicubic", "area")]
    smooth = [F.interpolate(x, (3, 4), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")]
    ranks = [F.interpolate(x[0], 9, mode="linear", align_corners=True), F.interpolate(x[None], 4, mode="trilinear")]
    modes = zip(("bilinear", "nearest", "bicubic"), ("zeros", "reflection", "border"), strict=True)
    sampled = [F.grid_sample(x, points, *mode, align_corners=False) for mode in modes]
    return resized, smooth, ranks, sampled, F.fold(F.unfold(x, 2), (5, 6), 2), F.pad(x, (-1, 2, 1, -2))


@case(inputs=lambda: (randn(5, 4), tensor([3, 0, 3, 1]), randn(4, 4)))
def scatters(x, index, rows):
    each = index[:, None].expand(4, 4)
    modes = itertools.product(("prod", "mean", "amax"), (False, True))
    reduced = [x.scatter_reduce(0, each, rows, mode, include_self=kept) for mode, kept in modes]
    put = [
        x.index_put([index - 4], rows, True),
        x.index_put([index[1:], index[1:]], rows[0, 0]),
        x.index_add(0, index, rows),
    ]
    masked = [
        x.index_put([x > 0], rows[0, 0]),
        x.index_put([x[:, 0] > 0], rows[0], True),
        x.masked_scatter(x > 1, rows),
    ]
    return reduced, put, masked, x.scatter_add(1, each, rows), (x > 0).scatter(0, each, True), F.one_hot(index, 5)


@case(inputs=lambda: (randn(4, 5, 6), tensor([[3, 0], [1, 1]])))
def gathers_and_views(x, i):
    picked = [x[i], x[:, -i], x[i, :, i[0]], x[i[0, 0]], x.gather(2, i[None]), F.embedding_bag(i, x[0], mode="max")]
    strided = [
        x.as_strided((3, 4), (7, 2), 5),
        x[1:].mT.as_strided((2, 2), (1, 9)),
        x.unfold(1, 3, 2),
        x.diagonal(1, 2, 0),
    ]
    parts = [*x.split([1, 4], 1), *x.chunk(2, -1), *x[:2].unbind(), x[:1, :1].squeeze()]
    return picked, strided, parts, torch.einsum("...id,...jd->...ji", x, x[:1]), torch.einsum("abc,dbe->eadc", x, x)


@case(inputs=lambda: (randn(2, 3), tensor(1), torch.rand(2, 3), tensor(2)))
def gathers_of_one_element(x, i, weights, j):
    losses = F.nll_loss(x[0], i, weights[0], reduction="none"), F.nll_loss(x[1], j, weights[1])
    return *losses, x.gather(0, i.view(1, 1)), x.gather(-1, j.view(1, 1)), x[1].gather(0, j)


@case(inputs=lambda: (distinct(2, 50257), randint(-99, 99, (1, 150001)).float()))
def whole_vocabulary(x, ties):
    ordered = ties.sort(descending=True, stable=True)
    best, places = x.topk(50)  # by value, since PyTorch does not define which of equal ones it picks
    running = x.softmax(-1).cumsum(-1), (ties > 0).cumsum(-1)
    return best, x.gather(-1, places), *ordered, ties.argmax(-1), ties.argmin(), running


@case(inputs=lambda n, m: (randn(n, m),), axes=[(0, 1)], sizes=[(3, 48), (70, 9)])
def shared_values(x):
    sums, products, best = x.sum(1), x @ x.T, x.argmax(1, keepdim=True)
    first = torch.zeros_like(x).scatter(1, best, x)
    second = torch.zeros_like(x).scatter(1, best // 2, first + 1)
    return sums[:, None] * sums, products - 2 * products.T, torch.zeros_like(x).scatter(1, best, second + first)


@case(inputs=lambda: (tensor([0.1, 0.3, 200.0]),))
def constants(x):
    two, whole = torch.full((), 2.0), torch.full((2,), 7, dtype=torch.int32)
    folded = [two < 0, two - -5, two * -3, two.add(two, alpha=-2), whole - -5, whole * -3, whole > -1, whole // -2]
    return (
        folded,
        whole.long() + 2**60,
        x == 0.1,
        x >= 0.3,
        (x * 0.99).int(),
        x.round(decimals=1),
        (2 ** x.ceil()).log2(),
    )


@case(inputs=lambda _: (randn(16, 8),), sizes=[(n,) for n in range(9)], layer=lambda: nn.Linear(8, 16))
def results_that_no_input_changes(x, layer):
    return x + layer.weight, layer.weight, layer.weight + 1, torch.arange(9.0)


@case((0, 3), (2, 3), ())
def empty_and_scalar(e, x, s):
    empty = [torch.cat([e, x]), e.sum(0), e.prod(), e.mean(), e.any(), e.T @ e, e.softmax(1), e.sort()[1], x[e.long()]]
    return empty, x[:, 3:].sum(1), s.sum(0), s.softmax(0), s.argmax(), s.cumsum(0), *s.sort(), s.flip(0), s.amax()


@case(
    inputs=lambda n: (randn(n, 3, 4),),
    axes=[(0,)],
    sizes=[(2,), (5,)],
    rnn=lambda: nn.RNN(4, 5, nonlinearity="relu", batch_first=True),
    gru=lambda: nn.GRU(4, 5, 2, batch_first=True),
    lstm=lambda: nn.LSTM(4, 5, bidirectional=True, batch_first=True),
)
def recurrent_layers(x, rnn, gru, lstm):
    return rnn(x), gru(x), lstm(x)


@case((2, 400), (3, 6, 7))
def fourier_transforms(x, y):
    spectra = [fft.rfft(x), fft.fft(x[:, :67], norm="ortho"), fft.rfft2(y), fft.ifftn(torch.complex(y, -y.flip(0)))]
    return [torch.view_as_real(z) for z in spectra], fft.irfft(spectra[0] * 2), fft.irfft2(spectra[2], (6, 7))


@case(inputs=lambda n, m: (randn(n, m),), axes=[(0, 1)], sizes=[(2, 64), (1, 203)])
def spectrogram(x):
    return torch.stft(x, 16, 4, window=torch.hann_window(16), return_complex=True).abs() ** 2


@case((3, 4, 2), (3, 4))
def complex_arithmetic(pairs, x):
    z, w = torch.view_as_complex(pairs), torch.polar(x.abs() + 1, x)
    results = [z * w, z / w, z - 2j, z.conj() * x, z.exp(), z @ w.mH, torch.cat([z, w])[1::2].sum(0), z.where(x > 0, w)]
    return [torch.view_as_real(result) for result in results], z.abs(), z.angle(), z.conj().imag + 0, z == w


@case(
    inputs=lambda n: (randn(n, 33),),
    axes=[(0,)],
    sizes=[(5,), (6,)],
    linear=lambda: nn.Linear(32, 8),
    norm=lambda: nn.LayerNorm(32),
)
def unaligned_slices(x, linear, norm):
    y = x.exp()
    return linear(y.flatten()[1:65].view(2, 32)), norm(y[-1, 1:]), linear(y[x.shape[0] // 2, :32])


@case(inputs=lambda n: (randn(n, 8),), axes=[(0,)], sizes=[(5,), (1,)], linear=lambda: nn.Linear(8, 4))
def empty_at_some_sizes(x, linear):
    rest = x[1:]
    made = [rest - x[:-1], linear(rest), rest.softmax(1), rest.cumsum(1), rest.sort(1)[0]]
    made += [(rest > 0).any(), (rest > 0).all(0)]
    return made, rest.exp().sum(0), linear(rest).sum(0), rest.T @ rest, torch.cat([x, rest * 2])
