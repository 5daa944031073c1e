"""A loaded model is called like the module, and refuses what it was not compiled for."""

import collections
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers.harness import CPU, DYNAMIC, Lambda, assert_agrees, assert_same, dynamic
from torch import nn, randn

import anychip
from anychip.core.dtypes import NUMPY, to_numpy, torch_dtype
from anychip.runtime.conversion import Unrepresentable, convert, convert_on_device
from anychip.runtime.dlpack import Capsule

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
        with pytest.raises(Unrepresentable):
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


def test_a_narrower_input_is_written_back_only_if_all_results_fit():
    model = loaded(Lambda(lambda x, n: (x.mul_(100).sum(), n.add_(100).sum())), (randn(1), torch.ones(1).long()))
    x, n = np.ones(1, np.float16), torch.ones(1, dtype=torch.int8)
    model(x, n)
    with pytest.raises(anychip.InputError, match="201, which int8 cannot hold"):
        model(x, n)
    assert (x.item(), n.item()) == (100, 101)
    with pytest.raises(anychip.InputError, match="which float16 cannot hold"):
        model(x * 10, n.long())
