"""Calls of models that each need a compile of their own: memory, state, sizes and written inputs."""

import ml_dtypes
import numpy as np
import pytest
import torch
from e2e.test_calls import loaded
from helpers.harness import CPU, Lambda, assert_agrees, assert_same, dynamic
from torch import nn, randn

import anychip


def test_running_out_of_memory_can_be_caught():
    model = loaded(Lambda(lambda x: x[:, None, None] * x[:, None] + x), (randn(3),), None, dynamic((0,)))
    with pytest.raises(anychip.DeviceError, match="Use smaller inputs"):
        model(np.ones(100_000))
    assert model([2]).tolist() == [[[6]]]


def test_results_share_no_memory_and_outlive_the_model():
    def function(x, weight):
        y = x + 1
        return x, y, y, weight, x.index_put((torch.tensor([0]),), y[1])

    module, x = Lambda(function, weight=nn.Parameter(randn(4))), randn(4)
    before = x.clone()
    with loaded(module, (x,)) as model:
        for result in model(x):
            result.add_(100)
        first = model(x)
        model(randn(4))
    assert x.equal(before)
    first[1].add_(1)
    assert_same(first, (x, x + 2, x + 1, module.weight.detach(), module(x)[4]))
    with pytest.raises(anychip.AnychipError, match="closed"):
        model(x)


def test_a_mutated_input_is_written_back():
    model, x = loaded(Lambda(lambda x: x.mul_(2).sum()), (randn(3),)), np.ones(3, np.float32)
    assert model(x) == 6 and x.tolist() == [2, 2, 2]


def test_dtype_converts_float_inputs_and_returns_bf16():
    module, x = nn.Linear(8, 4), randn(2, 8)
    model = loaded(module, (x,), dtype="bfloat16")
    assert model(x.numpy()).dtype == ml_dtypes.bfloat16
    assert_same(model(x), module(x).detach().bfloat16())


def test_sizes_that_the_model_relates_are_checked():
    module = Lambda(lambda x: x.view(-1, 4).sum(1))
    model = anychip.load(assert_agrees(module, (randn(12),), None, dynamic((0,)), [(randn(40),)]))
    with pytest.raises(anychip.InputError, match="= 10"):
        model(randn(10))


def test_a_size_of_one_is_refused_where_the_model_treats_it_specially():
    model = loaded(Lambda(lambda x: x.squeeze() * 2), (randn(3, 4),), None, dynamic((0,)))
    assert model(randn(2, 4)).shape == (2, 4)
    with pytest.raises(anychip.InputError, match=r"in 2\.\., called with 1"):
        model(randn(1, 4))


def test_a_large_input_is_read_in_place_and_left_alone():
    def function(x):
        return x, x[1:].flatten(), x.index_put((torch.tensor([0]),), x[-1:])

    x = torch.randn(64, 256)
    before, model = x.clone(), anychip.load(anychip.compile(Lambda(function), x, targets=CPU))
    results = model(x)
    assert x.equal(before)
    x.zero_()
    assert_same(results, function(before))


def test_state_does_not_keep_the_callers_memory():
    def change(x, held):
        difference = x - held.running_mean
        held.running_mean.copy_(x)
        return difference

    x = torch.zeros(16384)
    model = anychip.load(anychip.compile(Lambda(change, held=nn.BatchNorm1d(16384)), x, targets=CPU))
    assert [float(model(x.fill_(value))[0]) for value in (1, 3, 7)] == [1, 2, 4]


def test_a_mutated_input_must_be_its_own_tensor():
    model = anychip.load(anychip.compile(Lambda(lambda a, b: a.add_(1) + b), (randn(3), randn(3)), targets=CPU))
    for x in (torch.zeros(6), np.zeros(6, np.float32)):
        assert model(x[:3], x[3:]).tolist() == [1, 1, 1]
        with pytest.raises(anychip.InputError, match="shares memory"):
            model(x[:3], x[2:5])
    with pytest.raises(anychip.InputError, match="in a dict"):
        model.run([1])


def test_two_buffers_may_end_a_call_as_one_value():
    def mirror(x, norm):
        norm.running_mean += x
        before = norm.running_var * 1
        norm.running_var.copy_(norm.running_mean)
        return before

    module = Lambda(mirror, norm=nn.BatchNorm1d(3))
    assert_agrees(module, (torch.randn(3),), other_args=[(torch.randn(3),) for _ in range(3)])


def test_an_index_that_is_expanded_is_checked_without_leaving_the_kernels():
    def rows(table, ids):
        return table.gather(0, ids[:, None].expand(-1, table.shape[1]))

    example = torch.randn(9, 7), torch.tensor([8, 0, 3])
    artifact = assert_agrees(
        Lambda(rows), example, None, dynamic((0, 1), (0,)), [(torch.randn(2, 30), torch.tensor([1]))]
    )
    assert artifact.main.module(CPU).notes == ()
    with pytest.raises(anychip.InputError, match="outside 0 <= index"):
        anychip.load(artifact)(torch.randn(2, 3), torch.tensor([0, 2]))


def test_closing_frees_the_intermediate_values():
    artifact = anychip.compile(
        Lambda(lambda x: (x[:, None] + x).cumsum(1)[:, -1] + 0), (torch.randn(9),), None, dynamic((0,)), CPU
    )
    with anychip.load(artifact, threads=1) as model:
        allocator = model._executor.memory.opened.hal.allocator
        model(np.ones(2000))
        size, freed = model._executor.executable.workspace.size, allocator.statistics["device_bytes_freed"]
    assert allocator.statistics["device_bytes_freed"] - freed >= size > 16e6


def test_a_narrower_input_is_written_back_only_if_all_results_fit():
    model = loaded(Lambda(lambda x, n: (x.mul_(100).sum(), n.add_(100).sum())), (randn(1), torch.ones(1).long()))
    x, n = np.ones(1, np.float16), torch.ones(1, dtype=torch.int8)
    model(x, n)
    with pytest.raises(anychip.InputError, match="201, which int8 cannot hold"):
        model(x, n)
    assert (x.item(), n.item()) == (100, 101)
    with pytest.raises(anychip.InputError, match="which float16 cannot hold"):
        model(x * 10, n.long())
