"""What a model asserts about its values is checked on every call."""

import pytest
import torch
from helpers.harness import CPU, Lambda, assert_same, dynamic

import anychip


def checked(x, counts):
    torch._check((x[0] >= 0).all().item())
    torch._assert((x[1] >= 0).all(), "The second row is negative")
    torch._assert_async((x[2] >= 0).all())
    torch._check(x[3].max().item() < 1.5)
    torch._check_tensor_all(x[4] >= 0)
    torch._check(counts[0].item() < x.shape[1])
    torch._check_value(counts[1].item() % 3 != 2)
    torch._check(x[5][x[5] > 1].numel() == 0)
    return x.abs().sqrt(), torch.nn.functional.one_hot(counts[2:], 4)


def inputs(width=4):
    return torch.full((6, width), 0.5), torch.tensor([3, 1, 2])


@pytest.fixture(scope="module")
def model():
    return anychip.load(anychip.compile(Lambda(checked), inputs(), None, dynamic((1,), ()), CPU, strict=True))


def test_a_call_that_meets_them_is_answered(model):
    assert_same(model(*inputs(9)), checked(*inputs(9)))


@pytest.mark.parametrize(
    ("position", "index", "value", "message"),
    [
        (0, (0, 1), -1, r"values fails, in the top module \(.*test_assertions.py:\d+"),
        (0, (1, 1), -1, "The second row is negative"),
        (0, (2, 1), -1, "An assertion fails"),
        (0, (3, 1), 2, "values fails"),
        (0, (3, 1), torch.nan, "values fails"),
        (0, (4, 1), -1, "values fails"),
        (1, 0, 4, "values fails"),
        (1, 1, 5, "values fails"),
        (0, (5, 1), 2, "values fails"),
        (1, 2, 4, "smaller than num_classes"),
    ],
)
def test_a_call_that_pytorch_refuses_is_refused(model, position, index, value, message):
    args = inputs()
    args[position][index] = value
    with pytest.raises((RuntimeError, AssertionError, ValueError)):
        checked(*args)
    with pytest.raises(anychip.InputError, match=message):
        model(*args)
