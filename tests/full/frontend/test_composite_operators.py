"""Operators beyond Core ATen, which have rules of their own."""

from math import inf, nan

import pytest
import torch
from helpers.harness import CPU, Lambda, assert_agrees, dynamic
from torch import linalg, randint, randn, tensor

import anychip
from anychip.errors import CompileError


def test_a_nan_is_not_finite_and_equals_nothing():
    module = Lambda(lambda x: (x.isfinite(), x.half().isfinite(), x == x, x == x.clone(), x.isclose(x)))
    assert_agrees(module, (randn(3),), None, dynamic((0,)), [(tensor([nan, 1.0, inf, -inf]),)])


def test_special_functions():
    def functions(x):
        return x.lgamma(), x.digamma(), x.erfinv(), x.i0()

    sizes = torch.cat([torch.arange(0, 30, 1 / 16), torch.logspace(-30, 30, 61), 1 - torch.logspace(-7, -1, 20)])
    x = torch.cat([sizes, -sizes, tensor([inf, -inf, nan])])
    model = anychip.load(anychip.compile(Lambda(functions), (torch.full_like(x, 0.5),), targets=CPU))
    for number, (ours, exact) in enumerate(zip(model(x), functions(x.double()), strict=True)):
        near_roots = 2e-6 if number < 2 else 0
        torch.testing.assert_close(
            ours, exact.float(), rtol=2e-5, atol=near_roots, equal_nan=True, msg=f"{number}: {{}}".format
        )


def test_two_scatters_into_zeros_do_not_share_them():
    def sums(x, index):
        return [torch.zeros(3).scatter_reduce(0, index[n], x[n], "sum", include_self=False) for n in (0, 1)]

    assert_agrees(Lambda(sums), (randn(2, 4), tensor([[0, 1, 1, 0], [2, 1, 0, 0]])))


def test_a_running_maximum_of_dynamic_length():
    assert_agrees(Lambda(lambda x: x.cummax(0)), (tensor([1, 3, 3, 2]),), None, dynamic((0,)), [(randint(9, (40,)),)])


def _counts(x, experts):
    return (
        [x.histc(5), experts.float().histc(7, 0, 7), torch.nonzero_static(x[:, 0] > 0, size=8)],
        x.new_ones(6, 4).index_reduce(0, experts, x, "amax"),
        x.new_ones(2, 3).put(experts, x[:, 0], accumulate=True),
        torch.dist(x, x[0]),
        (x * 60).masked_fill(x < -1, -inf).logcumsumexp(1),
    )


def test_counts_and_places():
    torch.manual_seed(0)
    first, *others = [(randn(n, 4), randint(6, (n,))) for n in (9, 1, 30)]
    assert_agrees(Lambda(_counts), first, None, dynamic((0,), (0,)), others)


def test_repeats_that_do_not_fit_are_an_error():
    module = Lambda(lambda x, counts: x.repeat_interleave(counts, output_size=3))
    model = anychip.load(anychip.compile(module, (randn(2), tensor([1, 2])), targets=CPU))
    assert model(tensor([5.0, 7.0]), tensor([0, 3])).tolist() == [7, 7, 7]
    for counts in ([1, 1], [2, 2], [4, -1]):
        with pytest.raises(anychip.AnychipError, match="outside"):
            model(randn(2), tensor(counts))


def _systems(a, b):
    return (
        [a[0].det(), a.inverse(), torch.bilinear(a, a[..., :2], b.expand(4, 3, 2).cumsum(0))],
        linalg.solve_triangular(a + 9, b.mT, upper=True, left=False),
    )


def test_linear_systems():
    torch.manual_seed(0)
    needs_pivots = torch.eye(3).roll(1, 0) * 5
    first, other = [((randn(n, 3, 3) + needs_pivots) * (1 - torch.eye(3)), randn(3, 2)) for n in (4, 1)]
    assert_agrees(Lambda(_systems), first, None, dynamic((0,), ()), [other])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.repeat(2, 1).mT[x > 0].unique(dim=1), "slices of a dynamic size"),
        (lambda x: x.repeat(22).diag().inverse(), "up to 64 rows"),
    ],
)
def test_refusals(function, words):
    with pytest.raises(CompileError, match=words):
        anychip.compile(Lambda(function), (torch.ones(3),), targets=CPU)


def test_a_write_through_unfold_is_right_or_refused():
    def doubled(x, step):
        x.unfold(0, 2, step).mul_(2)
        return x + 1

    assert_agrees(Lambda(lambda x: doubled(x, 2)), (torch.randn(6, 3),))
    with pytest.raises(anychip.CompileError, match="do not cover their axis"):
        anychip.compile(Lambda(lambda x: doubled(x, 3)), torch.randn(6, 3), targets=CPU)
