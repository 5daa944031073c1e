"""Calls that repeat a shape, and so are replayed on CUDA, are right: with state, mutated inputs and two methods."""

import copy
from unittest import mock

import pytest
import torch
from cases import suites
from helpers.device_memory import held
from torch import Tensor, nn

import anychip
from anychip.runtime.replay.runner import Runner

WIDTH, ROWS = 64, {0: torch.export.Dim("rows")}
SIZES = (3, 3, 3, 3, 40, 3, 40, 40, 1, 1, 3)  # so that replays follow replays, and ordinary calls


class Awkward(nn.Module):
    """Its results are equal to each other, empty, and its input itself."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        y = self.layer(x)
        return y, y, y[:0], x, torch.cat([y, y.new_full((3, WIDTH), 2)])


class Stateful(nn.Module):
    """It has state that is summed, swapped and written in part, a mutated input, and indices that may be wrong."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(10, WIDTH)
        for name in ("total", "one", "other", "last"):
            self.register_buffer(name, torch.randn(WIDTH))
        self.register_buffer("cache", torch.zeros(16, WIDTH))
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

    def forward(self, ids: Tensor, tally: Tensor) -> tuple[Tensor, ...]:
        x, one, last = self.table(ids), self.one.clone(), self.last.clone()
        self.total += x.mean(0)
        self.one.copy_(self.other)
        self.other.copy_(one)
        self.last.copy_(tally)
        self.cache.index_copy_(0, self.count % 16, x[:1])
        self.count += 1
        tally.add_(1)
        return x + self.cache.sum(0), self.total, one, last


class TwoMethods(nn.Module):
    """Both read one large weight, and change each other's state."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(1 << 20, WIDTH)
        self.register_buffer("total", torch.zeros(WIDTH))
        self.register_buffer("kept", torch.zeros(WIDTH))

    def forward(self, ids: Tensor) -> Tensor:
        self.total += self.table(ids).mean(0)
        return self.total + self.kept

    def keep(self, ids: Tensor) -> Tensor:
        self.kept.copy_(self.total)
        return self.table(ids) * self.total


class Cached(nn.Module):
    """Its caches are large enough to be written in place, and another method changes them whole."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(10, WIDTH)
        self.register_buffer("keys", torch.zeros(256, WIDTH))
        self.register_buffer("values", torch.zeros(256, WIDTH))
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.table(ids)
        self.keys.index_copy_(0, self.count % 256, x[:1])
        self.values[self.count % 256] = x[-1:]
        self.count += 1
        return (x @ self.keys.T).softmax(-1) @ self.values

    def fade(self, ids: Tensor) -> Tensor:
        self.values.copy_(self.keys * 0.5)
        return self.table(ids) + self.values.sum(0)


def floats(rows):
    return [torch.randn(rows, WIDTH)]


def ids(rows):
    return [torch.randint(1 << 20, (rows,))]


def ids_and_tally(rows):
    return [torch.randint(10, (rows,)), torch.randn(WIDTH)]


@torch.no_grad()
def assert_same_calls(model, module, inputs, place, tolerance):
    """The same calls of each method in both, with a refused one now and then."""
    model.reset()
    twin, results = copy.deepcopy(module), []
    for turn, rows in enumerate(SIZES):
        for entry in model.artifact.methods:
            ours, theirs = model if entry.name == "forward" else getattr(model, entry.name), inputs(rows)
            given = [x.to(place, copy=True) for x in theirs]
            if entry.signature.faults and turn % 3 == 2:
                with pytest.raises(anychip.InputError):
                    ours(given[0] - (1 << 30), *given[1:])
            wanted, found = copy.deepcopy(getattr(twin, entry.name)(*theirs)), ours(*given)
            state = {name: torch.as_tensor(value) for name, value in model.state_dict().items()}
            results.append(([found, given, state], [wanted, theirs, {n: twin.get_buffer(n).clone() for n in state}]))
    for found, wanted in results:  # no later call has changed an earlier result
        torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance, check_device=False, check_dtype=False)


def assert_agrees(model, module, inputs, tolerance=1e-4):
    """With tensors on the host, and on CUDA with tensors on the card too."""
    with mock.patch.object(Runner, "launch", autospec=True, side_effect=Runner.launch) as launch:
        for place in dict.fromkeys(["cpu", suites.place(model.device)]):
            assert_same_calls(model, module, inputs, place, tolerance)
    if place == "cuda":
        assert launch.call_count >= (2 * len(SIZES) - len({*SIZES})) * len(model.artifact.methods)


def test_results_that_are_equal_empty_or_an_input(device, built):
    module = Awkward()
    path = built("awkward", lambda targets: anychip.compile(module, *floats(5), None, (ROWS,), targets))
    assert_agrees(anychip.load(path, device, module.state_dict()), module, floats)


def test_quantized_weights(device, built):
    module = nn.Linear(WIDTH, WIDTH)
    path = built("int8", lambda targets: anychip.compile(module, *floats(5), None, (ROWS,), targets, "f16", "int8"))
    assert_agrees(anychip.load(path, device, module.state_dict()), module, floats, 2e-2)


def test_state(device, built):
    module = Stateful()
    path = built("stateful", lambda to: anychip.compile(module, tuple(ids_and_tally(5)), None, (ROWS, None), to))
    assert_agrees(anychip.load(path, device, module.state_dict()), module, ids_and_tally)


def test_state_that_is_written_in_place(device, built):
    def tokens(rows):
        return ids_and_tally(rows)[:1]

    module, methods = Cached(), {"fade": (tuple(tokens(5)), {}, (ROWS,))}
    path = built("cached", lambda to: anychip.compile(module, *tokens(5), None, (ROWS,), to, methods=methods))
    model = anychip.load(path, device, module.state_dict())
    assert model.signature.in_place == ("keys", "values")
    assert_agrees(model, module, tokens)


def test_two_methods_share_weights_and_state(device, built):
    def compile(targets):
        with torch.device("meta"):
            bare = TwoMethods()
        return anychip.compile(bare, *ids(5), None, (ROWS,), targets, methods={"keep": (tuple(ids(5)), {}, (ROWS,))})

    path, module = built("two_methods", compile), TwoMethods()
    with anychip.load(path, device, module.state_dict(), check=False) as first:
        assert_agrees(first, module, ids)
        before = held(device)  # with the driver's own memory
        with anychip.load(path, device, module.state_dict(), check=False) as second:
            second(*ids(3)), second.keep(*ids(3))
            assert held(device) - before < 1.5 * module.table.weight.nbytes
