"""Each node case of the onnx package is translated as its specification says, or refused."""

import pytest
from cases import onnx_nodes

import anychip


@pytest.mark.falls_back
@pytest.mark.parametrize("case", onnx_nodes.cases(), ids=lambda case: case.name.removeprefix("test_"))
def test_node(case, tmp_path, pytestconfig):
    """pytest counts the right ones as passed, and the refused ones as xfailed."""
    try:
        onnx_nodes.check(case, tmp_path, pytestconfig.option.compile_onnx)
    except anychip.CompileError as error:
        pytest.xfail(str(error).splitlines()[0])
