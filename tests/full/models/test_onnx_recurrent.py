"""ONNX's recurrent layers take any length, and agree with ONNX Runtime or are refused by name."""

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers.harness import CPU
from onnx import TensorProto, helper, numpy_helper

import anychip

INPUTS, HIDDEN = 3, 5
NODES = [
    ("LSTM", {"direction": "bidirectional"}),
    ("GRU", {"direction": "reverse", "linear_before_reset": 1}),
    ("GRU", {"direction": "bidirectional"}),
    ("RNN", {"activations": ["Relu"]}),
]


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def save(path, nodes, more=()):
    """Each node reads `x`, `lengths` and a part of `state`. `more` are its last inputs."""
    made, weights, outputs = [], {}, []
    for n, (kind, attributes) in enumerate(nodes):
        sides = 1 + (attributes.get("direction") == "bidirectional")
        rows = HIDDEN * {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
        own = {f"w{n}": (sides, rows, INPUTS), f"r{n}": (sides, rows, HIDDEN), f"b{n}": (sides, 2 * rows)}
        weights |= {name: noise(*shape) / 2 for name, shape in own.items()}
        states = [f"state{sides}"] * (1 + (kind == "LSTM"))
        outputs += (results := [f"y{n}_{k}" for k in range(1 + len(states))])
        made.append(
            helper.make_node(kind, ["x", *own, "lengths", *states, *more], results, **attributes, hidden_size=5)
        )
    shapes = {"x": ["length", "batch", INPUTS], "state1": [1, "batch", HIDDEN], "state2": [2, "batch", HIDDEN]}
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    inputs.append(helper.make_tensor_value_info("lengths", TensorProto.INT32, ["batch"]))
    weights |= {name: noise(1, 3 * HIDDEN) for name in more}
    held = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph(made, "g", inputs, results, held)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)]), path)
    return path


def call(length, lengths):
    states = {f"state{sides}": noise(sides, len(lengths), HIDDEN) for sides in (1, 2)}
    return {"x": noise(length, len(lengths), INPUTS), **states, "lengths": np.array(lengths, np.int32)}


def test_any_length_with_sequence_lens(tmp_path):
    path = save(tmp_path / "layers.onnx", NODES)
    artifact = anychip.compile(path, targets=CPU)
    (module,) = artifact.main.modules
    assert [site.kernel for site in module.sites if site.op == "recurrence"] == ["vector.recurrence"] * len(NODES)
    model, session = anychip.load(artifact), onnxruntime.InferenceSession(path)
    for given in (call(1, [1]), call(9, [4, 9, 0, 1]), call(5, [2, 3])):
        for ours, theirs in zip(model(**given).values(), session.run(None, given), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)
    for lengths in ([6, 1], [2, -1]):
        with pytest.raises(anychip.InputError, match="sequence_lens must be"):
            model(**call(5, lengths))


@pytest.mark.parametrize(
    ("attributes", "more", "message"),
    [
        ({}, ["p"], "peepholes"),
        ({"clip": 1.0}, [], "clip"),
        ({"input_forget": 1}, [], "input_forget"),
        ({"activations": ["HardSigmoid", "Tanh", "Tanh"]}, [], "HardSigmoid"),
    ],
)
def test_refusals(attributes, more, message, tmp_path):
    with pytest.raises(anychip.CompileError, match=f"LSTM node .*{message}.* is not supported"):
        anychip.compile(save(tmp_path / "layer.onnx", [("LSTM", attributes)], more), targets=CPU)
