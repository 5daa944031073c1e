"""A tensor that serves as an index or a bound is checked on every call."""

import pytest
import torch
from helpers.harness import CPU, Lambda, assert_same, dynamic

import anychip


def placed(x, at, table):
    window = table.clone()
    torch._check((row := at[0].item()) >= 0)
    rows = table.select_scatter(x[0], 0, row)
    window[at[1] : at[1] + x.shape[0]].copy_(x)
    return table[at[2]], x + table[at[3] : at[4] : 2], rows, window


@pytest.fixture(scope="module")
def lookups():
    module = Lambda(placed, table=torch.randn(9, 4))
    args = torch.randn(3, 4), torch.tensor([1, 2, 3, 0, 6])
    return module, anychip.load(anychip.compile(module, args, None, dynamic((0,), ()), CPU, strict=True))


@pytest.mark.parametrize("at", [[8, 7, 0, 5, 99], [0, -5, -9, -4, -1], [0, 0, 0, 8, 12]])
def test_a_tensor_as_an_index_or_a_bound(lookups, at):
    module, model = lookups
    assert_same(model(x := torch.randn(2, 4), torch.tensor(at)), module(x, torch.tensor(at)))


@pytest.mark.parametrize(("position", "value"), [(0, 9), (1, 7), (2, 10**9), (2, -10), (3, 3), (4, 7)])
def test_one_that_is_out_of_range_is_refused(lookups, position, value):
    at = torch.tensor([1, 2, 3, 0, 6])
    at[position] = value
    for model, error in zip(lookups, ((IndexError, RuntimeError), anychip.InputError), strict=True):
        with pytest.raises(error):
            model(torch.ones(3, 4), at)
