"""ONNX's ops are translated as its specification says, or refused."""

import copy
import re

import numpy as np
import pytest
from cases import onnx_nodes
from onnx import TensorProto, helper, numpy_helper

import anychip
from anychip.models.onnx.network import network

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters' own


def test_onnxs_own_cases(tmp_path):
    right = 0
    for case in onnx_nodes.cases():
        if not case.name.endswith("expanded") and "attention" not in case.name:  # the sweep has those too
            try:
                onnx_nodes.check(case, tmp_path)
                right += 1
            except anychip.CompileError:
                pass
    assert right >= 1050


def test_onnxs_own_cases_of_narrow_codes(tmp_path):
    """Such codes cannot enter or leave a graph. So the inputs are constants here, and the output is cast."""
    cases = [
        x
        for x in onnx_nodes.cases()
        if re.fullmatch(r"test_(de)?quantizelinear_(u?int[24]|uint16|e\d|float4).*", x.name)
    ]
    for case in cases:
        model, (given, (expected,)) = copy.deepcopy(case.model), case.data_sets[0]
        for value, array in zip(model.graph.input, given, strict=True):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(onnx_nodes.as_array(array)), value.name))
        model.graph.node.append(helper.make_node("Cast", [model.graph.output[0].name], ["z"], to=TensorProto.FLOAT))
        model.graph.output[0].CopyFrom(helper.make_tensor_value_info("z", TensorProto.FLOAT, None))
        actual = network(model, tmp_path)()["z"].numpy()
        np.testing.assert_array_equal(actual, onnx_nodes.as_array(expected).astype(np.float32), case.name)
    assert len(cases) >= 18


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (None, "Cannot read .* as ONNX"),
        ("ImageDecoder", "lacks: ImageDecoder"),
        ("DequantizePacked", "the float model, with --quantize"),
    ],
)
def test_refusals(tmp_path, op, message):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 2]) for name in "xy")
    graph = op and helper.make_graph([helper.make_node(op, ["x"], ["y"])], "graph", [x], [y])
    (path := tmp_path / "model.onnx").write_bytes(helper.make_model(graph).SerializeToString() if op else b"text")
    with pytest.raises(anychip.CompileError, match=message):
        anychip.compile(path)
