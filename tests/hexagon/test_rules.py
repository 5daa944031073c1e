"""Each family of rules against PyTorch, result by result."""

from math import inf

import torch
import torch.nn.functional as F
from helpers.harness import Lambda
from helpers.hexagon import assert_agrees, loaded, rounded
from torch import nn, randint, tensor


def test_arithmetic():
    def run(x, y, row):
        positive = y.abs() + 0.5
        sums = x + y, x - row, torch.add(x, y, alpha=2), 3 - x, -x, x * y, x * 0.3, x / 7, x / positive, x**2, x**3
        functions = positive.sqrt(), positive.rsqrt(), positive.reciprocal(), positive.log(), positive.log2(), x.exp()
        return sums, functions, (x - 5000).exp() + y, x.clamp(-0.5, 1), torch.maximum(x, y), F.leaky_relu(x), F.elu(x)

    assert_agrees(Lambda(run), rounded(5, 33), rounded(5, 33), rounded(33))


def test_steps_of_every_number():
    everything = torch.arange(-(2**15), 2**15).short().view(torch.half).nan_to_num(0, 0, 0)

    def run(x):
        return x.floor(), x.ceil(), x.round(), x.int(), x.bool(), x < 1e-9, x >= -1e9, x <= 0.5, x == 3

    for ours, theirs in zip(loaded(Lambda(run), everything)(everything), run(everything.float()), strict=True):
        assert torch.equal(ours, theirs.to(ours.dtype))


def test_activations_after_a_matmul_keep_their_small_values():
    """There QNN's own are off by 4e-3, which cost MiniLM an error of 1.2e-2."""
    functions = F.gelu, lambda x: F.gelu(x, approximate="tanh"), F.silu, torch.sigmoid, torch.tanh, F.hardswish
    functions += F.relu6, lambda x: x * (1.702 * x).sigmoid()
    x = torch.cat([torch.linspace(-9, 9, 32 * 384 - 2), tensor([-6e4, 6e4])]).half().view(32, 384)
    module = Lambda(lambda *xs, eye: [f(F.linear(x, eye)) for f, x in zip(functions, xs, strict=True)])
    module.eye, module.names = nn.Parameter(torch.eye(384)), ["eye"]
    inputs = [x.clone() for _ in functions]
    for function, ours in zip(functions, loaded(module, *inputs)(*inputs), strict=True):
        torch.testing.assert_close(ours.float(), function(x.float()), rtol=1.5e-3, atol=3e-4)


def test_integers_are_exact():
    def run(a, b, small, flags, x):
        numbers = a + b, a - b, a * 3, -a, a.abs(), a // b, a % b, a.fmod(b), a.clamp(-9, 70001), a.relu(), b.cumsum(1)
        reduced = b.sum(1), a.amax(0), a.min(), a.argmax(1), flags.sum(), flags.any(0), flags.all(1)
        logic = a == a.flip(0), a > b, a.bool(), flags & (b > 0), flags | (b > 0), flags ^ (b > 0), flags == (b > 0)
        moved = (
            flags.T,
            flags[:, 1::2],
            torch.cat([flags, ~flags]),
            torch.where(flags, b > 0, a > 0),
            flags.expand(2, 4, 6),
        )
        return (
            numbers,
            reduced,
            logic,
            moved,
            small.int() + 1,
            x * small / 255,
            small > 127,
            a & 255,
            torch.where(flags, a, b),
        )

    a, b = randint(-(2**26), 2**26, (4, 6)), tensor([-70001, -3, -1, 1, 7, 2049]).repeat(4, 1)
    a[0, :2] = tensor([-1, 0])
    assert_agrees(Lambda(run), a, b, randint(256, (9,), dtype=torch.uint8), torch.rand(4, 6) < 0.6, rounded(9))


def test_movement_at_any_rank():
    def run(x, wide):
        written = x.clone()
        written[:, 1::2] = x[:, :2] * 2
        written[tensor([2, 0]), :, tensor([1, -1])] = x[0, :, 0]
        padded = (
            F.pad(x, (1, 2, -1, 1), value=0.5),
            F.pad(x, (2, 1), mode="reflect"),
            F.pad(x, (1, 1), mode="replicate"),
        )
        views = x.permute(2, 0, 1), x[1], x[..., -2], x[:, 1:-1, ::2], x.flip(0, 2), x[:, None].expand(3, 2, 4, 6)
        many = (
            wide.permute(6, 1, 5, 3, 0, 4, 2),
            wide + wide[:, :1, :, :1],
            wide.sum((1, 5)),
            F.pixel_shuffle(x[None, :2].repeat(1, 2, 1, 1), 2),
        )
        return written, padded, views, many, torch.cat([x, x[:, :0], -x], 1), x.roll(2, 2), x.triu(), x, x[0, 0, 0]

    assert_agrees(Lambda(run), rounded(3, 4, 6), rounded(2, 3, 2, 3, 2, 3, 2))


def test_indexing():
    def run(x, rows, columns, table):
        picked = x[rows], x[:, columns], x[rows[:, None], columns], x[rows, :, rows], x[:, tensor([-1, 0])]
        return picked, x.index_select(2, rows.abs()), x.gather(1, columns.expand(2, 5, 2).mT), table(columns * 9000)

    assert_agrees(Lambda(run, table=nn.Embedding(30000, 3)), rounded(3, 4, 6), tensor([2, -1, 0]), tensor([3, 1]))


def test_reductions():
    def run(x, long, keep):
        sums = x.sum(0), x.sum((0, 2), keepdim=True), x.mean(), x.var(-1), long.mean(1), (long / 64).cumsum(1)[:, :2000]
        masked = x.masked_fill(~keep, -inf).softmax(-1), x.masked_fill(~keep, -1e9).softmax(-1)
        pooled = (x * keep).sum(-1) / keep.sum().clamp(min=1e-9), F.normalize(x, dim=1), F.group_norm(x, 2)
        return (
            sums,
            masked,
            pooled,
            x.masked_fill(keep, -inf),
            x.amax(1),
            x.amin((1, 2)),
            x.argmax(-1),
            x.softmax(1),
            x.log_softmax(-1),
        )

    assert_agrees(Lambda(run), rounded(3, 4, 7), (rounded(2, 2048) + 100).half().float(), torch.arange(7) % 3 > 0)


def test_layers():
    def run(x, y, strided, grouped, up, line, linear, norm, rms):
        convolved = strided(x), grouped(x).relu() + x, (grouped(x) + x).relu(), up(x), line(x[:, :, 0])
        pooled = F.max_pool2d(x - 9, 3, 2, 1), F.max_pool2d(x - 9, 2, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1)
        resized = (
            F.adaptive_avg_pool2d(x, 2),
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, (5, 6), mode="bilinear"),
        )
        products = linear(x), x @ y, x @ y[0, 0, :, 0], x[:, :1] @ x[:1].mT, F.linear(x, y[0, 0].T, y[0, 0, 0])
        return convolved, pooled, resized, products, norm(x * 900), rms(x * 900), F.layer_norm(x, [9], *x[0, 0, :2])

    parts = {
        "strided": nn.Conv2d(4, 5, (3, 2), (2, 1), (1, 0), (1, 2)),
        "grouped": nn.Conv2d(4, 4, 3, padding=1, groups=2, bias=False),
        "up": nn.ConvTranspose2d(4, 3, 3, 2),
        "line": nn.Conv1d(4, 3, 3),
        "linear": nn.Linear(9, 5),
        "norm": nn.LayerNorm(9),
        "rms": nn.RMSNorm(9, 1e-6),
    }
    for name in ("norm", "rms"):
        nn.init.normal_(parts[name].weight)
    assert_agrees(Lambda(run, **parts), rounded(2, 4, 7, 9), rounded(1, 4, 9, 3))


def test_a_square_layer_between_two_views():
    def run(pooled, blocks, linear):
        return [linear(x.view(-1, 6)).view(x.shape).abs() for x in (pooled, blocks)], pooled.cumsum(1).abs()

    assert_agrees(Lambda(run, linear=nn.Linear(6, 6, bias=False)), rounded(2, 6, 1, 1), rounded(2, 4, 2, 3))


def test_an_outer_product():
    assert_agrees(Lambda(lambda *xs: [x[:, None] * x[..., None] for x in xs]), rounded(2, 8), randint(9, (2, 8)))


def test_a_norm_after_a_broadcast_sum():
    def run(x, positions):
        return (
            F.layer_norm(x + positions, [64]),
            F.rms_norm(x - positions, [64], eps=1e-6),
            (x + 2 * positions).softmax(-1),
        )

    assert_agrees(Lambda(run), rounded(2, 32, 64), rounded(1, 32, 64))


def test_attention_under_each_kind_of_mask():
    def run(q, k, v, keep, bias):
        def attend(mask=None, **options):
            return F.scaled_dot_product_attention(q, k, v, mask, **options)

        def filled(fill):
            return (q @ k.mT / 3).masked_fill(~keep, fill).softmax(-1) @ v

        grouped = F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True)
        biased = attend(bias), attend(bias.masked_fill(~keep, -inf)), attend(torch.where(keep, 0.0, -10000.0))
        return attend(), attend(is_causal=True), attend(keep), grouped, biased, filled(-1e9), filled(-2.0)

    keep = torch.rand(2, 1, 5, 7) < 0.6
    keep[0, 0, 0] = False  # a query that sees no key
    inputs = rounded(2, 4, 5, 8), rounded(2, 4, 7, 8), rounded(2, 4, 7, 6), keep, rounded(1, 4, 5, 7)
    assert_agrees(Lambda(run), *inputs)


def test_what_reads_no_input_is_computed_in_full_precision():
    def run(x):
        angles = torch.arange(5000, 5008) * 1.001
        return x * angles.sin(), torch.arange(3) + 2**40

    assert_agrees(Lambda(run), rounded(8))


def test_layers_of_constants_alone():
    def run(x, queries, linear):
        q = linear(queries).view(2, 5, 2, 32).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2)
        return x + F.layer_norm(linear(mixed) + queries, [64])

    assert_agrees(Lambda(run, queries=nn.Parameter(rounded(2, 5, 64)), linear=nn.Linear(64, 64)), rounded(64))


def test_an_input_may_be_mutated():
    model = loaded(Lambda(lambda x: x.add_(1).sum()), torch.zeros(4).half())
    assert model(x := torch.ones(4).half()).item() == 8 and x.tolist() == [2] * 4
