"""`torch.compile(backend="anychip")`, with graph breaks, mutation and what it cannot compile."""

import pytest
import torch
from e2e.test_dynamo import builds, compiled  # noqa: F401
from helpers.harness import assert_same
from torch import nn, randn

import anychip
from anychip.integrations.torch_compile import compiled_graph, weight_watch


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3)

    def forward(self, x):
        y = self.norm(self.first(x)).transpose(0, 1)
        if x.sum() > 0:
            return self.second(y.transpose(0, 1).view(x.shape[0] * x.shape[1], 8)), x.shape[1] * 2
        return y, None


@torch.no_grad()
def test_graph_breaks_and_changing_shapes(builds):  # noqa: F811
    module = Branching()
    model = compiled(module, dynamic=True)
    for shape, sign in [((2, 5), 1), ((4, 9), 1), ((3, 70), -1), ((6, 2), 1)]:
        x = torch.rand(*shape, 8) * sign
        assert_same(model(x), module(x))
    assert [[site.kernel for site in each.main.modules[0].sites] for each in builds] == [
        ["vector.matmul", "vector.norm"],
        ["vector.matmul"],
    ]


@torch.no_grad()
def test_mutation_and_shared_memory():
    def step(memory, x):
        memory.running_mean += 1
        y = x.mul_(2) + memory.running_mean
        return x[1:], y, y[0].expand(2, 3)

    memory, x = nn.BatchNorm1d(3), torch.ones(2, 3)
    call = compiled(step)
    call(memory, x)
    tail, y, first = call(memory, x)
    tail += 1
    y[0] = 9
    assert (x[:, 0].tolist(), y[:, 0].tolist(), first.sum(), memory.running_mean[0]) == ([4, 5], [9, 6], 54, 2)


def test_a_slice_is_not_taken_for_a_dense_tensor():
    whole = torch.zeros(2, 4)
    assert compiled(lambda x: x.contiguous().add_(1) * 2)(whole[:, :2]).sum() == 8 and not whole.any()
    with pytest.raises(anychip.CompileError, match="lies in memory"):
        compiled(lambda x: x.as_strided((2, 2), (4, 1)) + 1)(whole[:, :2])


def test_a_graph_without_inputs():
    assert compiled(lambda: torch.arange(3) * 2)().equal(torch.tensor([0, 2, 4]))


def test_errors_are_pytorchs_and_gradients_are_refused():
    module = nn.Embedding(4, 3)
    model = compiled(module)
    result = model(torch.tensor([1, 3])).add_(1)
    assert_same(result.detach(), module.weight.detach()[[1, 3]] + 1)
    with pytest.raises(anychip.AnychipError, match="no gradients"):
        result.sum().backward()
    with pytest.raises(IndexError):
        model(torch.tensor([1, 4]))


def test_what_cannot_be_compiled_runs_in_pytorch(caplog):
    assert compiled(lambda x: x + torch.rand(3) // 1, fallback=True)(torch.ones(3)).tolist() == [1, 1, 1]
    assert "runs in PyTorch" in caplog.text and "random numbers" in caplog.text
    with torch.autocast("cpu"), pytest.raises(anychip.CompileError, match="autocast"):
        compiled(nn.Linear(2, 2))(randn(1, 2))
    with pytest.raises(Exception, match="options are freeze"):
        compiled(torch.neg, speed=11)(randn(2))


def optimizer_step(layer, view):
    layer.weight.grad = torch.zeros_like(layer.weight)
    layer.weight.grad[37, 5] = 1
    torch.optim.SGD([layer.weight], lr=1).step()


CHANGES = [
    lambda layer, view: layer.weight.data[37, 5].add_(1),
    lambda layer, view: view[37, 5:6].fill(3),
    optimizer_step,
    lambda layer, view: layer.load_state_dict({"weight": layer.weight.index_fill(0, torch.tensor(37), 2)}, False),
    lambda layer, view: setattr(layer.weight, "data", layer.weight.index_fill(0, torch.tensor(37), 2)),
    lambda layer, view: layer.weight.share_memory_().data[37, 5].add_(1),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_change_to_a_weight_is_seen(mode, builds, monkeypatch):  # noqa: F811
    monkeypatch.setattr(compiled_graph, "_MAX_CHANGES", len(CHANGES))
    monkeypatch.setattr(weight_watch, "_PIECE", 1000)
    monkeypatch.setattr(weight_watch, "_WORTH_A_THREAD", 1000)
    call, ids = compiled(lambda table, layer, ids: layer(table(ids)), threads=2), torch.tensor([998, 3])
    with mode():
        table = nn.Embedding(1000, 16)
        for change in CHANGES:
            layer = nn.Linear(16, 64)
            view = layer.weight.detach().numpy()
            call(table, layer, ids)
            change(layer, view)
            table.weight.data[998, 1] += 1
            assert_same(call(table, layer, ids), layer(table(ids)))
    (built,) = builds
    assert len(built.main.signature.inputs) == 2  # the table is read in place


@torch.no_grad()
def test_a_weight_that_the_call_changes_through_an_input():
    layer, x = nn.Linear(4, 4), randn(2, 4)
    result = compiled(lambda layer, row, x: (row.add_(1), layer(x))[1])(layer, layer.weight.data[1], x)
    assert_same(result, layer(x))


@torch.no_grad()
def test_tensors_that_the_graph_holds_itself():
    layer, x = nn.Linear(4, 4), randn(2, 4)
    layer.total = torch.zeros(4)
    torch._dynamo.mark_static_address(layer.total, guard=True)
    call = compiled(lambda x: layer(x) + layer.total.add_(1))
    with torch._dynamo.config.patch(install_free_tensors=True):
        for calls in (1, 2):
            assert_same(call(x), layer(x) + calls)
            layer.weight.data[2, 1] += 1
    assert layer.total.tolist() == [2] * 4
