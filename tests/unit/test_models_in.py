"""The inputs that `compile` infers, and the models that it refuses before it builds any code."""

import inspect

import pytest
import torch
import transformers as hf
from cases.families import sizes
from helpers.harness import CPU, DYNAMIC, Lambda, without_code
from torch import nn, randn

import anychip
from anychip.core.sizes import holds
from anychip.models.huggingface.inputs import invent


def test_remote_code_needs_the_flag(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}')
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(anychip.CompileError, match="--trust-remote-code"):
        anychip.compile(tmp_path)
    assert not (tmp_path / "ran").exists()


class Branching(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x
        return -x


def test_data_dependent_control_flow_names_the_module_and_the_line():
    with pytest.raises(anychip.CompileError) as caught:
        anychip.compile(nn.Sequential(nn.ReLU(), Branching()), (randn(3),), targets=[CPU])
    line = Branching.forward.__code__.co_firstlineno + 1
    assert f"in 1 ({__file__}:{line})" in str(caught.value) and "y = torch.cond(" in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 3


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.ReLU(), {}, "do not fit ReLU.forward"),
        (nn.ReLU(), {"args": (randn(2),), "dtype": "f8"}, "Use f32, tf32, f16 or bf16"),
        (nn.ReLU(), {"args": (randn(2),), "dynamic_shapes": {"x": {0: DYNAMIC}}}, "the inputs there are input"),
        (nn.ReLU(), {"args": (randn(2),), "dynamic_shapes": ({3: DYNAMIC},)}, r"has shape \[2\]"),
        (nn.Linear(3, 3), {"args": (randn(2),)}, "torch.export failed"),
        (Lambda(lambda x: torch.poisson(x.abs())), {"args": (randn(2),)}, "random"),
        (Lambda(lambda x: x * 2), {"args": (randn(2).double(),), "targets": "metal"}, "no f64 arithmetic"),
        (len, {}, "Cannot compile a builtin_function_or_method"),
        ("missing.py:make", {}, "There is no file missing.py"),
        ("./no/such/folder", {}, "as a Hugging Face id or folder"),
    ],
)
def test_bad_requests(model, options, message):
    with pytest.raises(anychip.CompileError, match=message):
        anychip.compile(model, **{"targets": [CPU], **options})


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: hf.XLNetModel(hf.XLNetConfig(vocab_size=9, d_model=8, n_layer=1, n_head=2, d_inner=8)), (2, 19)),
        (lambda: hf.VideoMAEModel(hf.VideoMAEConfig(**sizes(image_size=16, num_frames=4))), (2, 4, 3, 16, 16)),
        (lambda: hf.ASTModel(hf.ASTConfig(**sizes(max_length=40, num_mel_bins=32))), (2, 40, 32)),
    ],
)
def test_inputs_are_inferred_for_unlimited_text_video_and_spectrograms(make, shape):
    model = make()
    (example,) = invent(model, inspect.signature(model.forward).parameters).values()
    assert example.shape == shape and model(example).last_hidden_state.isfinite().all()


def test_a_size_is_not_taken_for_one_of_exports_that_has_its_name():
    """Export calls this width s0, which is our name for the height."""

    class Halves(nn.Module):
        def forward(self, x):
            return x.unflatten(2, (2, -1))

    axes = ({2: DYNAMIC, 3: torch.export.Dim("width")},)
    signature = without_code(Halves(), (randn(2, 3, 8, 5),), None, axes).main.signature
    assert signature.inputs[0].shape[2:] == ("s0", "width")
    for height, width in [(6, 7), (7, 6)]:
        assert all(holds(each, {"s0": height, "width": width}) for each in signature.conditions) == (height == 6)
