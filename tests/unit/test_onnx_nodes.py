"""ONNX's ops are translated as its specification says, or refused."""

import pytest
from cases import onnx_nodes
from onnx import TensorProto, helper

import anychip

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
    assert right >= 800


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
