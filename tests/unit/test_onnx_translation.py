"""The translation of an ONNX graph is checked before it is compiled."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import anychip
from anychip.models import onnx as importing
from anychip.models.onnx import registry


def save(folder, inputs, nodes, constants=""):
    """Each of `nodes` is an expression, and an output."""
    outputs = [f"y{n}" for n in range(len(nodes))]
    body = "\n".join(
        node.replace("$", name) if "$" in node else f"{name} = {node}"
        for name, node in zip(outputs, nodes, strict=True)
    )
    kind = inputs.partition("[")[0]
    head = (
        f"g ({inputs}) => ({', '.join(f'{kind}[] {name}' for name in outputs)}) {f'<{constants}>' if constants else ''}"
    )
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> {head} {{ {body} }}')
    onnx.save(model, folder / "graph.onnx")
    return folder / "graph.onnx"


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def translate(path, *example):
    return importing.subject(path, path.name, example, {}, None, None)


# The mean of squares less the square of the mean, which loses most of its digits far from zero.
VARIANCE = "m = ReduceMean(c, last) mm = Mul(m, m) cc = Mul(c, c) e = ReduceMean(cc, last) $ = Sub(e, mm)"


@pytest.mark.parametrize("first", ["Identity(x)", "Conv(x, one)"], ids=["in ONNX Runtime's f64", "in the reference's"])
def test_noise_is_not_a_wrong_translation(tmp_path, monkeypatch, first):
    constants = "int64[1] last = {-1}, float[1, 1, 1] one = {1}"
    path, x = save(tmp_path, "float[64, 1, 500] x", [f"c = {first} {VARIANCE}"], constants), noise(64, 1, 500) + 100
    (ours,), (theirs,) = (
        translate(path, x).model(torch.tensor(x)).values(),
        onnxruntime.InferenceSession(path).run(None, {"x": x}),
    )
    assert np.linalg.norm(ours.numpy() - theirs) > 4e-4 * np.linalg.norm(theirs)
    monkeypatch.setitem(registry.OPS, "Sub", lambda given, *_: (given[0] - given[1]) * 1.001)  # no more than the noise
    with pytest.raises(anychip.CompileError, match="disagrees with ONNX Runtime"):
        translate(path, x)


def test_a_graph_that_onnx_runtime_cannot_run_is_checked_too(tmp_path, monkeypatch):
    path = save(tmp_path, "bfloat16[4] x", ["Tanh(x)"])
    translate(path)
    monkeypatch.setitem(registry.OPS, "Tanh", lambda given, *_: given[0].sin())
    with pytest.raises(anychip.CompileError, match="does not confirm its translation"):
        translate(path)


def test_small_probabilities_are_not_held_to_onnx_runtimes_sigmoid(tmp_path):
    """That is a multiple of 3e-8."""
    constants = "float[1, 1, 1] one = {1}, float shift = {-14}"
    path, x = (
        save(tmp_path, "float[4, 1, 50] x", ["c = Conv(x, one) s = Add(c, shift) $ = Sigmoid(s)"], constants),
        noise(4, 1, 50) / 9,
    )
    (ours,) = translate(path, x - 3).model(torch.tensor(x)).values()
    torch.testing.assert_close(ours, torch.tensor(x - 14).sigmoid(), rtol=1e-5, atol=0)
