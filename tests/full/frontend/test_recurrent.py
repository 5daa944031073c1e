"""LSTM, GRU and RNN layers, however they come in, become the recurrence op and agree with PyTorch."""

import copy

import pytest
import torch
from cases import recurrent
from cases.recurrent import BATCH, LENGTH
from e2e.test_dynamo import builds  # noqa: F401
from helpers.harness import CPU, Lambda, assert_agrees, assert_same, without_code
from torch import nn, randn
from torch.export._patches import register_lstm_while_loop_decomposition
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import anychip
from anychip.errors import CompileError, InputError
from anychip.kernels.launch import Declined
from anychip.ops.recurrence import RECURRENCE

AXES = {0: LENGTH, 1: BATCH}


def taken(artifact):
    """The kernel of each recurrence."""
    assert not any(module.notes for module in artifact.main.modules)
    return [site.kernel for site in artifact.main.modules[-1].sites if site.op == "recurrence"]


@pytest.mark.parametrize(
    ("name", "target", "kernels"),
    [
        ("cells", CPU, ["vector.recurrence"] * 5),
        ("large_layers", CPU, ["vector.recurrence"] * 2),
        ("packed", CPU, ["vector.recurrence"] * 2),
        ("projected", CPU, [None]),
        ("projected", "vulkan", [None]),
    ],
)
def test_any_length_and_batch(name, target, kernels, request, monkeypatch):
    """Without a kernel, there is a loop for each direction. The second is wrong without `shield_carried_tensors`."""
    if target == "vulkan":
        request.getfixturevalue("vulkan")
    if not any(kernels):
        monkeypatch.setattr(type(RECURRENCE), "requests", lambda *_: iter([Declined("it is being tested without")]))
    case = recurrent.CASES[name]()
    artifact = assert_agrees(case.module, case.args, None, case.dynamic_shapes, case.other_args, [target])
    assert taken(artifact) == kernels


def test_the_program_does_not_grow_with_the_length():
    short, long = (without_code(nn.GRU(3, 4, 2), (randn(length, 2, 3),)) for length in (2, 40))
    assert short.program(short.main).mlir.count("\n") == long.program(long.main).mlir.count("\n")


def test_a_shared_step_is_the_same_on_any_number_of_threads():
    torch.manual_seed(0)
    lstm, x = nn.LSTM(4, 512), randn(150, 1, 4)
    artifact = anychip.compile(lstm, (x[:3],), None, ({0: LENGTH},), CPU)
    assert_same(alone := anychip.load(artifact, threads=1)(x), lstm.requires_grad_(False)(x))
    for threads in (2, 5):
        with anychip.load(artifact, threads=threads) as model:
            assert all(model(x)[0].equal(alone[0]) for _ in range(10))


@pytest.mark.parametrize(("dtype", "target"), [("bf16", CPU), ("f16", "vulkan")])
def test_the_cell_state_stays_in_f32(dtype, target, request):
    """Each step adds about 2 ** -12 to a state of 1, which 16 bits would round away."""
    if target == "vulkan":
        request.getfixturevalue("vulkan")
    lstm = nn.LSTM(1, 4).requires_grad_(False)
    for parameter in lstm.parameters():
        parameter.zero_()
    lstm.bias_ih_l0.copy_(torch.tensor([20, 20, 2**-12, 0]).repeat_interleave(4))
    x, state = randn(512, 1, 1), (torch.ones(1, 1, 4), torch.ones(1, 1, 4))
    artifact = anychip.compile(lstm, (x[:3], state), None, ({0: LENGTH}, None), target, dtype)
    assert all(taken(artifact)) and (anychip.load(artifact)(x, state)[1][1] == 1.125).all()


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 5, 2)
        self.register_buffer("h", torch.zeros(2, 1, 5))
        self.register_buffer("c", torch.zeros(2, 1, 5))

    def forward(self, x):
        y, (self.h, self.c) = self.lstm(x, (self.h, self.c))
        return y


def test_state_is_kept_between_calls():
    first, *others = ((randn(length, 1, 3),) for length in (4, 1, 9))
    assert all(taken(assert_agrees(Streaming(), first, None, ({0: LENGTH},), others)))


def test_the_inputs_of_both_directions_are_quantized_as_one_layer():
    lstm, x = nn.LSTM(128, 32, bidirectional=True), randn(9, 2, 128)
    artifact = anychip.compile(lstm, (x,), None, (AXES,), CPU, quantize="int8")
    assert all(taken(artifact)) and artifact.program(artifact.main).mlir.count('"anychip.dequantize"') == 1
    assert (anychip.load(artifact)(x)[0] - lstm(x)[0]).abs().max() < 0.05


def test_a_while_loop_after_a_layer():
    """Without `branches.widen_arguments`, IREE 3.14 never ends this loop."""

    def run(x, count, lstm):
        first = torch.tensor(0), lstm(x)[0]
        return torch.while_loop(lambda n, _: n < count, lambda n, y: (n + 1, (y * 0.5 + 1).tanh()), first)[1]

    first, *others = ((randn(length, 2, 3), torch.tensor(count)) for length, count in ((5, 3), (2, 0), (1, 5)))
    assert all(taken(assert_agrees(Lambda(run, lstm=nn.LSTM(3, 4)), first, None, (({0: LENGTH}, None),), others)))


def test_f64_runs_as_a_loop():
    first, *others = ((randn(length, 2, 3).double() * scale,) for length, scale in ((5, 1), (1, 1), (4, 1e-9)))
    assert taken(assert_agrees(nn.GRU(3, 4, bias=False).double(), first, None, ({0: LENGTH},), others)) == [None]


@pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:_check_is_size")
def test_a_pt2_file(tmp_path):
    lstm = nn.LSTM(3, 5)
    with register_lstm_while_loop_decomposition():  # without which PyTorch exports no dynamic length
        program = torch.export.export(lstm, (randn(4, 2, 3),), dynamic_shapes=(AXES,))
    assert "aten.lstm.input" in str(program.graph)
    torch.export.save(program, tmp_path / "lstm.pt2")
    artifact = anychip.compile(tmp_path / "lstm.pt2", targets=CPU)
    assert taken(artifact) == ["vector.recurrence"]
    for x in (randn(9, 4, 3), randn(1, 1, 3)):
        assert_same(anychip.load(artifact)(x), lstm.requires_grad_(False)(x))


def test_torch_compile_builds_one_graph_for_every_length(builds):  # noqa: F811
    module = Lambda(lambda x, lstm: lstm(x * 2), lstm=nn.LSTM(3, 5)).eval()
    fast = torch.compile(copy.deepcopy(module), backend="anychip", dynamic=True, options={"fallback": False})
    with torch.no_grad():
        for x in (randn(4, 2, 3), randn(9, 7, 3), randn(2, 6, 3)):
            assert_same(fast(x), module(x))
    assert [taken(artifact) for artifact in builds] == [["vector.recurrence"]]


def test_sorted_lengths_decide_the_result_and_are_checked():
    def run(x, lengths, rnn):
        out, last = rnn(pack_padded_sequence(x, lengths))
        return pad_packed_sequence(out, batch_first=True), pad_packed_sequence(out, total_length=6), last

    first, *others = ((randn(8, len(each), 3), torch.tensor(each)) for each in ([5, 3, 3], [1], [6, 2]))
    module = Lambda(run, rnn=nn.RNN(3, 5, bidirectional=True))
    model = anychip.load(assert_agrees(module, first, None, ((AXES, {0: BATCH}),), others))
    faults = {
        "from 1 to": [[9, 1], [3, 0], [2, -(2**40)], [2**40, 1]],
        "decreasing": [[2, 3]],
        "total_length": [[7, 1]],
    }
    for message, lengths in ((message, each) for message, listed in faults.items() for each in listed):
        with pytest.raises(InputError, match=message):
            model(randn(8, 2, 3), torch.tensor(lengths))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda packed: packed.data.sum(0), "computes with the data"),
        (lambda packed: packed.batch_sizes, "returns the data or batch_sizes"),
        (lambda packed: pad_packed_sequence(packed._replace(data=packed.data * 2)), "data has been changed"),
    ],
)
def test_packed_data_is_never_taken_for_padded_data(use, message):
    module = Lambda(lambda x, lengths: use(pack_padded_sequence(x, lengths)))
    with pytest.raises(CompileError, match=message):
        without_code(module, (randn(4, 2, 3), torch.tensor([3, 2])))
