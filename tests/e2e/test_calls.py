"""A loaded model is called like the module, and refuses what it was not compiled for."""

import collections
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers.harness import CPU, DYNAMIC, Lambda, assert_same
from torch import nn, randn

import anychip
from anychip.core.dtypes import NUMPY, to_numpy, torch_dtype
from anychip.runtime.interop.conversion import UnrepresentableError, convert, convert_on_device
from anychip.runtime.interop.dlpack import Capsule

Pair = collections.namedtuple("Pair", "low high")


def loaded(module, *example, **options):
    return anychip.load(anychip.compile(module, *example, targets=[CPU], **options))


class Nested(nn.Module):
    def forward(self, x, parts, scale=2, unused=None, *, shift, flag=True):
        y = x * scale + parts["a"][1] - parts["b"] + shift
        return {"z": y, "list": [None, Pair(y - 1, y + 1), 7], "rows": x.shape[0], "max": y.max(1)}


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.out = nn.Embedding(10, 8), nn.Embedding(6, 8), nn.Linear(8, 3)

    def forward(self, ids, gain):
        return self.out(self.words(ids) + self.places(torch.arange(ids.shape[1]))) * gain[:, None, None]


@pytest.fixture(scope="module")
def nested():
    example = (randn(2, 3), {"a": [randn(3), randn(3)], "b": randn(3)}, 5), {"shift": randn(3)}
    shapes = {"x": {0: DYNAMIC}, "parts": None, "scale": None, "shift": None}
    return loaded(Nested(), *example, shapes), *example


@pytest.fixture(scope="module")
def tokens():
    module, batch = Tokens(), torch.export.Dim("batch", max=9)
    shapes = {"ids": {0: batch, 1: DYNAMIC}, "gain": {0: batch}}
    return module, loaded(module, (torch.tensor([[1, 2, 3]]), randn(1)), None, shapes)


def test_structure_is_kept(nested):
    model, (_, parts, _), kwargs = nested
    x = randn(4, 3)
    out = model(x, scale=5, parts=parts, flag=True, **kwargs)
    assert list(out) == ["z", "list", "rows", "max"]
    assert out["rows"] == 4 and out["list"][1].high.shape == (4, 3) and out["max"].indices.dtype == torch.int64
    assert_same(out, Nested()(x, parts, 5, **kwargs))
    assert [spec.name for spec in model.signature.inputs] == ["x", "parts.a.0", "parts.a.1", "parts.b", "shift"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": 6}, "compiled for the constant 5, called with 6"),
        ({"flag": False}, "compiled for the constant True"),
        ({"unused": randn(1)}, "compiled for the constant None, called with a Tensor"),
        ({"other": 1}, "called with other"),
        ({"parts": {"a": [randn(3)], "b": randn(3)}}, "parts.a: compiled for a list of 2 items, called with 1"),
        ({"parts": {"b": randn(3)}}, "compiled for a dict of"),
        ({"shift": None}, "compiled for a tensor, called with None"),
    ],
)
def test_other_structure_is_refused(nested, change, message):
    model, (x, parts, scale), kwargs = nested
    with pytest.raises(anychip.InputError, match=message):
        model(**{"x": x, "parts": parts, "scale": scale, **kwargs, **change})


def test_a_constant_that_is_not_the_default_cannot_be_left_out(nested):
    model, (x, parts, _), kwargs = nested
    with pytest.raises(anychip.InputError, match="called without scale"):
        model(x, parts, **kwargs)


@pytest.mark.parametrize(
    ("ids", "gain", "message"),
    [
        (np.zeros(3, int), [1.0], r"compiled for i64\[batch, s0\], called with shape \[3\]"),
        (np.zeros((2, 3), int), [1.0], r"gain: compiled for f32\[batch\] with batch = 2, called with shape \[1\]"),
        (np.zeros((10, 3), int), np.ones(10), r"batch in 1\.\.9, called with 10"),
        (np.zeros((1, 7), int), [1.0], r"s0 in 1\.\.6, called with 7"),
        (np.zeros((1, 0), int), [1.0], "called with 0"),
        (np.zeros((1, 3)), [1.0], "called with f64"),
        (np.array([[2**63]], np.uint64), [1.0], "values that i64 cannot hold"),
        ("text", [1.0], "called with <U4"),
        ([[1, 2], [3]], [1.0], "called with a list"),
        ([[10]], [1.0], "ids has a value outside 0 <= index < 10, in words"),
        ([[-1]], [1.0], "ids has a value outside"),
        ([[2**40]], [1.0], "ids has a value outside"),
    ],
)
def test_bad_tensors_are_refused(tokens, ids, gain, message):
    with pytest.raises(anychip.InputError, match=message):
        tokens[1](ids, gain)


FORMS = {
    "list": np.ndarray.tolist,
    "Fortran": np.asfortranarray,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder()),
    "strided": lambda x: x.repeat(2, 0)[::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "unaligned": lambda x: np.frombuffer(b" " + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "DLPack": lambda x: Capsule(x.__dlpack__()),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_inputs_as_people_have_them(tokens, form):
    module, model = tokens
    ids, gain = torch.randint(10, (4, 6)), randn(4)
    out = model(form(ids.int().numpy()), form(gain.double().numpy()))
    assert isinstance(out, np.ndarray) and out.flags.writeable
    assert_same(torch.from_numpy(out), module(ids, gain).detach())


def test_calls_from_many_threads(tokens):
    module, model = tokens
    calls = [(torch.randint(10, (1 + n % 9, 1 + n % 6)), randn(1 + n % 9)) for n in range(200)]
    with ThreadPoolExecutor(16) as pool:
        assert_same(list(pool.map(lambda call: model(*call), calls)), [module(*call).detach() for call in calls])


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("slots", torch.zeros(3, 2))
        self.register_buffer("calls", torch.tensor(0), persistent=False)

    def forward(self, slot, value):
        self.slots[slot] += value
        self.calls += 1
        return self.slots, self.calls * 1


def test_mutated_buffers_carry_over_and_survive_a_bad_call():
    module, call = Memory(), (torch.tensor([1]), torch.ones(1, 2))
    model = loaded(module, call)
    assert not module.slots.any() and module.calls == 0
    first = model(*call)
    with pytest.raises(anychip.InputError, match="outside"):
        model(torch.tensor([3]), call[1])
    second = model(*call)
    assert (first[0].sum(), first[1], second[0].sum(), second[1]) == (2, 1, 4, 2)
    model.reset()
    assert_same(model(*call), first)


def test_an_input_that_overflows_is_refused():
    class Masked(nn.Module):
        def forward(self, x, attn_mask):
            return (x.tanh() + attn_mask).softmax(0)

    model = loaded(Masked(), (randn(2), randn(2)), dtype="f16")
    wide = torch.tensor([0.0, 250_000])
    for x in (wide, -wide.double(), wide.bfloat16(), wide.numpy(), wide.numpy().astype(">f8"), [1, 250_000]):
        with pytest.raises(anychip.InputError, match=r"f16 cannot hold, such as -?2[45]"):
            model(x, [0, 0])
    assert model([65_510.0, -np.inf], [-1e9, 0]).tolist() == [0, 1]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("old", "new"), [("f64", "f32"), ("f32", "bf16"), ("f32", "f16"), ("bf16", "f16")])
def test_only_a_mask_may_exceed_the_compiled_type(old, new, on_device):
    def converted(*values, is_mask=True):
        x = torch.tensor(values, dtype=torch_dtype(old))
        if on_device:
            return convert_on_device(x, torch_dtype(new), is_mask).tolist()
        return convert(to_numpy(x), NUMPY[new], is_mask).tolist()

    lowest, new_lowest = (torch.finfo(torch_dtype(name)).min for name in (old, new))
    assert converted(0.5, lowest, -np.inf) == [0.5, new_lowest, -np.inf]
    assert np.array_equal(converted(1, np.inf, np.nan, is_mask=False), [1, np.inf, np.nan], equal_nan=True)
    for value, is_mask in [(lowest, False), (-lowest, False), (-lowest, True)]:
        with pytest.raises(UnrepresentableError):
            converted(0, value, is_mask=is_mask)


def test_a_write_back_that_cannot_be_made_changes_nothing():
    def step(x, norm):
        norm.running_mean += 1
        return x.add_(norm.running_mean) * 1

    model = loaded(Lambda(step, norm=nn.BatchNorm1d(2)), (randn(2, 2),))
    with torch.inference_mode():
        inferred = torch.zeros(2, 2)
    unwritable = {
        "read-only": [np.frombuffer(bytes(16), np.float32).reshape(2, 2), np.broadcast_to(np.float32(0), (2, 2))],
        "broadcast": [
            torch.zeros(2).expand(2, 2),
            torch.zeros(3).unfold(0, 2, 1),
            torch.zeros(3).unfold(0, 2, 1).numpy(),
        ],
        "a list": [[[0.0, 0.0], [0.0, 0.0]]],
        "float16 may not hold": [torch.zeros(2, 2).half(), np.zeros((2, 2), np.float16)],
        "inference tensor": [inferred],
    }
    for message, targets in unwritable.items():
        for target in targets:
            with pytest.raises(anychip.InputError, match=message):
                model(target)
    targets = np.zeros((2, 2)).T, np.zeros((4, 4), np.float32)[::-2, ::2], torch.zeros(2, 4)[:, ::3]
    for calls, target in enumerate(targets, 1):
        assert model(target).tolist() == target.tolist() == [[calls] * 2] * 2
