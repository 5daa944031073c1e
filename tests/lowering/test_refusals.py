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
        (lambda x: x.nonzero(), "aten.nonzero.*py:[0-9]+.*torch.where"),
        (lambda x: x[x > 0], "aten.index.*depends on a tensor's values"),
        (lambda x: torch.complex(x, x).sin().real, "aten.sin.*view_as_real"),
        (
            lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
            "torch.cond decides .*test_refusals.*torch.where",
        ),
        (torch.cov, "depends on a tensor's values"),
        (lambda x: (torch.ops.aten._print("x"), x)[1], "aten._print.*test_refusals.*outside the model"),
    ],
)
def test_a_refusal_names_the_op_the_line_and_a_way_out(function, words):
    with pytest.raises(CompileError, match=f"(?s){words}"):
        anychip.compile(Lambda(function), (randn(3),), targets=CPU)
