"""What the NPU cannot do is refused by name: when compiling if that can tell, and otherwise by the call."""

from math import inf, nan

import pytest
import torch
from helpers.harness import Lambda, dynamic
from helpers.hexagon import NPU, loaded
from torch import nn, ones, tensor

import anychip


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.total.add_(x) * 2


MODELS = {
    "the input inputs.*no dynamic sizes.*\n.*--shape": (Lambda(torch.neg), ones(3), {"dynamic_shapes": dynamic([0])}),
    "a model in f32.*\n.*--dtype f16": (nn.Linear(3, 3), ones(3), {"dtype": None}),
    "a model in bf16": (nn.Linear(3, 3), ones(3), {"dtype": "bf16"}),
    "the state total": (Counter(), ones(3), {}),
    "an LSTM, GRU or RNN layer.*no loops.*\n.*nn.LSTMCell": (nn.GRU(3, 3), ones(2, 3), {}),
    "a quantized model": (nn.Linear(64, 64), torch.randn(2, 64), {"quantize": "int8"}),
    "the input inputs.*needs it in f32": (Lambda(lambda x: (x * 1000).sin()), ones(3), {}),
    r"aten.bitwise_and.* \(test_refusals.py:\d+\).* bits": (Lambda(lambda x: x & x.T), ones(2, 2).int(), {}),
    "aten.index_put .*only overwrites": (Lambda(lambda x: x.index_put([x], x * 2)), torch.arange(3), {}),
    "aten.erf .*no such op": (Lambda(lambda x: x.erf()), ones(3), {}),
    "no f64": (Lambda(lambda x: (x.double() / 3).long()), ones(3).long(), {}),
    "a constant does not fit": (Lambda(lambda x: x + 2**40), ones(3).long(), {}),
    "the factor 1e-07 is too small": (Lambda(lambda x: x * 1e-7), ones(3), {}),
    "aten._to_copy .*needs its operand in f32": (Lambda(lambda x: (x * 0.7).long()), ones(3).long(), {}),
}  # fmt: skip


@pytest.mark.parametrize("message", MODELS)
def test_a_model(message):
    module, example, options = MODELS[message]
    with pytest.raises(anychip.CompileError, match=f"^Cannot compile .*{message}"):
        anychip.compile(module, (example,), targets=NPU, **{"dtype": "f16"} | options)


def test_a_node_that_qualcomm_rejects_is_named_and_never_runs_on_the_cpu(monkeypatch):
    from anychip_hexagon.rules import RULES

    monkeypatch.setitem(RULES, "aten.erf", lambda g, kind, x: g.pointwise("Erf", x))  # which ONNX Runtime's CPU has
    with pytest.raises(anychip.CompileError, match=r"aten.erf in .*Qualcomm's compiler rejects its Erf, float16\[3\]"):
        loaded(Lambda(lambda x: (x + 1).erf() * 2), ones(3))


def hazards(product, total, power, divisor, logarithm, root, row, integer, count, ids, terms, linear, table):
    """Unguarded, the NPU gives a finite and wrong result for each of these at some input."""
    floats = linear(product).tanh(), (total + total) * 0.25, power.exp(), 1 / (divisor.abs() + 1)
    floats += (logarithm.abs() * 2).log(), root.abs().sqrt(), product[0].masked_fill(row < 0, -inf).softmax(0)
    return floats, integer * integer, (count * 0.5).half(), terms.sum(), table(ids)


@pytest.fixture(scope="module")
def guarded():
    linear = nn.Linear(4, 4, bias=False)
    nn.init.constant_(linear.weight, 0.5)
    example = [torch.ones(2, 4).half(), *(tensor([0.5, 0.25, 0.75, 1]).half() for _ in range(5))]
    example += [torch.arange(4) for _ in range(5)]
    return loaded(Lambda(hazards, linear=linear, table=nn.Embedding(5, 2)), *example), example


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, nan, "inputs.*0.* has an infinity or a NaN"),
        (0, -inf, "has an infinity or a NaN"),
        (0, -6e4, r"anychip.linear in linear .*too large for f16"),
        (1, 4e4, "aten.add.Tensor .*too large for f16"),
        (2, 12, "aten.exp .*too large for f16"),
        (3, 3e4, "a divisor's magnitude is outside"),
        (4, 0, "aten.log .*its operand is below"),
        (6, -1, "all of a row is masked"),
        (7, 2**16, "aten.mul.Tensor .*its result is outside"),
        (7, 2**40, "has a value outside -2147483646"),
        (8, 4097, "integers beyond 2048"),
        (10, 2**23 + 1, "a sum of integers may pass"),
        (9, 5, "has a value outside 0 <= index < 5"),
    ],
)
def test_a_call(guarded, position, value, message):
    model, example = guarded
    inputs = [torch.full_like(x, value) if number == position else x for number, x in enumerate(example)]
    with pytest.raises(anychip.InputError, match=message):
        model(*inputs)
    assert model(*example)[1].tolist() == [0, 1, 4, 9]
