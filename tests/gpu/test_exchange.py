"""Tensors cross to and from a CUDA device without copies, in order, and without a change to the caller's."""

import pytest
import torch
from helpers.harness import DYNAMIC

import anychip

pytestmark = pytest.mark.backends("cuda")


class Probe(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = torch.nn.Embedding(10, 64), torch.nn.Linear(64, 64)

    def forward(self, x, ids):
        y = self.linear(x + self.table(ids))
        return y, y, x, x.index_put((ids[:1] * 0,), y[:1]), y > 0, ids.to(torch.uint8) + 200


class Exchange:
    """The loaded model, with one call's inputs on the host and on the card."""

    def __init__(self, built, device):
        module, x, ids = Probe().requires_grad_(False), torch.randn(37, 64), torch.randint(10, (37,))
        path = built("exchange", lambda to: anychip.compile(module, (x, ids), None, ({0: DYNAMIC},) * 2, to))
        self.model, self.expected = anychip.load(path, device, module.state_dict()), list(module(x, ids))
        self.x, self.ids, self.on_card = x, ids, (x.cuda(), ids.cuda())

    def assert_right(self, results):
        torch.testing.assert_close([torch.as_tensor(x).cpu() for x in results], self.expected, rtol=1e-4, atol=1e-4)


def test_results_are_on_the_card_and_apart(device, built):
    it = Exchange(built, device)
    it.assert_right(results := it.model(*it.on_card))
    assert all(result.is_cuda for result in results) and it.on_card[0].cpu().equal(it.x)
    assert len({tensor.data_ptr() for tensor in (*results, *it.on_card)}) == len(results) + 2
    it.model.close()
    it.assert_right(results)


def test_any_layout_type_and_mixture(device, built):
    it = Exchange(built, device)
    x, ids = it.on_card
    misaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for call in (it.x.numpy(), it.ids.numpy()), (misaligned, ids.int()), (x.T.contiguous().T, it.ids.numpy()):
        it.assert_right(it.model(*call))
    with pytest.raises(anychip.InputError):
        it.model(x, ids + 10**9)


def test_an_input_that_is_still_being_written(device, built):
    it = Exchange(built, device)
    for _ in range(3):  # the later calls are replayed
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            it.assert_right(it.model(it.on_card[0] + 0, it.on_card[1]))


def test_cupy(device, built):
    it = Exchange(built, device)
    import cupy

    results = it.model(cupy.asarray(it.x.numpy()), cupy.asarray(it.ids.numpy()))
    assert all(isinstance(result, cupy.ndarray) for result in results)
    it.assert_right([result.get() for result in results])


def test_nothing_is_uploaded(device, built):
    it = Exchange(built, device)
    for _ in range(3):
        it.model(*it.on_card)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        it.model(*it.on_card)
    assert not [event.key for event in profile.key_averages() if "HtoD" in event.key]
