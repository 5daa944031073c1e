"""transformers' recurrent layers become ops when they are traced, and only then."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from cases.hybrid_models import build
from torch._subclasses import FakeTensorMode
from transformers.models.qwen3_5 import modeling_qwen3_5

from anychip.errors import CompileError
from anychip.frontend.module.copying import private_copy
from anychip.models.huggingface import recurrent_layers

IDS = torch.arange(9)[None]


class Survey:
    def __init__(self):
        self.taken, self.returned = [], []

    def take(self, shape, dtype):
        self.taken.append((shape, dtype))
        return torch.empty(5, *shape, dtype=dtype), torch.empty(2, 3).int(), torch.empty(9).int()

    def put(self, states):
        self.returned.append((states.shape[1:], states.dtype))


def survey(model):
    recurrent_layers.install(model)
    with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True), recurrent_layers.using(states := Survey()):
        hollow = private_copy(model, lambda _, tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
        hollow(input_ids=torch.zeros_like(IDS), attention_mask=torch.ones_like(IDS), use_cache=False)
    return states


@pytest.mark.parametrize(
    ("name", "expected"),
    [("qwen3.5", [((3, 160), torch.bfloat16), ((4, 16, 24), torch.float32)]), ("lfm2", [((2, 64), torch.bfloat16)])],
)
def test_each_op_takes_and_returns_its_states(name, expected):
    states = survey(build(name).bfloat16())
    assert states.taken == states.returned == expected


def test_an_eager_call_is_the_models_own_and_nothing_stays_patched():
    model, before = build("qwen3.5"), dict(vars(modeling_qwen3_5))
    expected = model(IDS, use_cache=False).logits
    survey(model)
    with recurrent_layers.using(states := Survey()), ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(model, IDS, use_cache=False).result().logits.equal(expected)
    assert model(IDS, use_cache=False).logits.equal(expected)
    assert not states.taken and all(vars(modeling_qwen3_5)[name] is value for name, value in before.items())


def test_a_step_refuses_a_recurrence_that_is_no_op():
    model = hf.MambaForCausalLM(hf.MambaConfig(vocab_size=30, hidden_size=16, num_hidden_layers=1)).eval()
    with pytest.raises(CompileError, match="MambaMixer layers have a recurrence that a step lacks"):
        survey(model)
