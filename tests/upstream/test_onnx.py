"""Each node case of the onnx package is translated as its specification says, or refused."""

from contextlib import suppress

import pytest
from cases import onnx_nodes

import anychip

MIN_SHARE = 0.85


@pytest.mark.falls_back
@pytest.mark.parametrize("case", onnx_nodes.cases(), ids=lambda case: case.name.removeprefix("test_"))
def test_node(case, tmp_path, pytestconfig):
    """pytest counts the right ones as passed, and the refused ones as xfailed."""
    try:
        onnx_nodes.check(case, tmp_path, pytestconfig.option.compile_onnx)
    except anychip.CompileError as error:
        pytest.xfail(str(error).splitlines()[0])


def test_the_share_on_numeric_tensors(tmp_path, capsys):
    """A case counts against the share whatever the cause of its refusal, even a type that anychip lacks."""
    numeric, right = list(filter(onnx_nodes.is_numeric, onnx_nodes.cases())), 0
    for case in numeric:
        with suppress(anychip.CompileError):
            onnx_nodes.check(case, tmp_path)
            right += 1
    with capsys.disabled():
        print(f"\n{right} of the {len(numeric)} node cases on numeric tensors are right: {right / len(numeric):.1%}")
    assert right / len(numeric) >= MIN_SHARE
