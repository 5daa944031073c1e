"""An op that cannot be compiled is refused as the model is exported."""

import pytest
import torch
from helpers.harness import CPU, Lambda
from torch import randn

import anychip
from anychip.errors import CompileError


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: torch.complex(x, x).sin().real, "aten.sin.*view_as_real"),
        (
            lambda x: x.sin() if x.sum() > 0 else x,
            r"decides in Python .*test_refusals.py:\d+.*y = torch.cond\(condition",
        ),
        (lambda x: x[x > 0] if x[x > 0].numel() else x, "decides in Python by a tensor's values"),
        (lambda x: torch.cond(x[0] > 0, lambda y: y, torch.sin, (x,)), "body of a branch .*clone"),
        (lambda x: torch.poisson(x.abs()), "aten.poisson.* random numbers .*test_refusals.*torch.rand"),
        (lambda x: (torch.manual_seed(0), x + torch.rand(3))[1], "seeds PyTorch's generator .*seed="),
        (lambda x: (torch.ops.aten._print("x"), x)[1], "aten._print.*test_refusals.*outside the model"),
    ],
)
def test_a_refusal_names_the_op_the_line_and_a_way_out(function, words):
    with pytest.raises(CompileError, match=f"(?s){words}"):
        anychip.compile(Lambda(function), (randn(3),), targets=CPU)
