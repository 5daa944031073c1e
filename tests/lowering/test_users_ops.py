"""What the definition of a user's op may do, as far as the shared IR."""

import pytest
import torch
from helpers.harness import Lambda, assert_simulates, without_code
from torch import Tensor

import anychip
from anychip.extend import Declined, Operator, kernel

TABLE = torch.linspace(-1, 1, 4)
DECLINES = kernel("vector", supports=[])(lambda *_: Declined("never"))


def in_place(x: Tensor, bias: Tensor | None = None) -> Tensor:
    y = x * 2
    y[:, 0] = 3
    return y.relu_() if bias is None else y.add_(bias)


def constants(x: Tensor) -> list[Tensor]:
    return [x * TABLE, IN_PLACE(x, torch.tensor([1.0, 2.0, 3.0, 4.0]))]


def converted(x: Tensor, result_dtype: torch.dtype = torch.float32) -> Tensor:
    return (x * 8).to(result_dtype)


def mutating(x: Tensor) -> Tensor:
    return x.mul_(2)


IN_PLACE = Operator("definitions::in_place", in_place, kernels=[DECLINES])


def test_in_place_steps_constants_lists_and_other_ops():
    listed = Operator("definitions::constants", constants)
    module = Lambda(lambda x: (torch.ops.definitions.in_place(x), *listed(x)))
    artifact = without_code(module, torch.randn(3, 4), extensions=[IN_PLACE, listed])
    assert artifact.program(artifact.main).mlir.count("definitions::in_place") == 2
    assert_simulates(artifact, module)


def test_any_name_serves_for_a_parameter():
    op = Operator("definitions::converted", converted)
    for call in (op, op.torch_op):
        assert call(torch.tensor([0.3]), result_dtype=torch.int32).tolist() == [2]


def test_a_definition_that_changes_its_argument_is_refused():
    op = Operator("definitions::mutating", mutating)
    with pytest.raises(anychip.CompileError, match="definitions::mutating changes an argument"):
        without_code(Lambda(lambda x: op(x + 1)), torch.randn(3), extensions=[op])


def test_two_definitions_cannot_share_a_name():
    first, second = Operator("definitions::twice", in_place), Operator("definitions::twice", converted)
    with pytest.raises(anychip.CompileError, match="different definitions are called definitions::twice"):
        without_code(Lambda(first), torch.randn(3, 4), extensions=[first, second])
