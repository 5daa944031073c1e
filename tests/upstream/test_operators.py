"""PyTorch's OpInfo samples for the Core ATen operators are right, or refused with a `CompileError`.

Each test saves its verdicts, from which operator_table.py writes the table in docs/operators.md.
"""

import json
from contextlib import suppress
from functools import partial
from typing import Any

import pytest
import torch
from helpers.isolation import Crash, forked
from helpers.on_demand import targets_for
from torch import Tensor, nn
from upstream.operator_samples import Sample, samples
from upstream.operator_table import RESULTS, core_operators

import anychip
from anychip.core.philox import GENERATOR
from anychip.core.records import replace
from anychip.errors import CompileError
from anychip.frontend.reference.draws import SameDraws

pytestmark = [pytest.mark.falls_back, pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("warm_compiler")]

_TOLERANCES = {torch.float32: 1e-4, torch.complex64: 1e-4, torch.float64: 1e-4, torch.half: 5e-3, torch.bfloat16: 3e-2}
_BATCH = 48

Verdict = tuple[str, str]  # and the reason


class Batch(nn.Module):
    """Its weight has no value. So the compile checks nothing, and every wrong value reaches our own comparison."""

    def __init__(self, batch: list[Sample]):
        super().__init__()
        self.batch, self.weight = batch, nn.Parameter(torch.empty(1, device="meta"))

    def forward(self, shift: Tensor, *tensors: Tensor) -> Any:
        feed = iter(tensors)
        return [sample(feed) for sample in self.batch], self.weight + shift


def _alike(x: Tensor, y: Tensor) -> bool:
    return x.is_floating_point() and (x.dtype, x.shape) == (y.dtype, y.shape)


def expected(sample: Sample, results: list[Tensor]) -> list[Tensor]:
    """PyTorch's result. Where its own rounding or overflow shows, as in gelu(inf), its result in f64 counts too."""
    eager = sample(iter(sample.inputs()))
    if sample.random:  # another call would be another draw
        return eager
    with suppress(RuntimeError, ValueError):
        wide = sample(x.double() if x.is_floating_point() else x for x in sample.inputs())
        return [
            torch.where(ours == exact.to(x.dtype), exact.to(x.dtype), x) if _alike(ours, x) else x
            for ours, x, exact in zip(results, eager, wide, strict=True)
        ]
    return eager


def judge(sample: Sample, results: list[Tensor], exact_near_zero: bool) -> Verdict:
    try:
        for ours, theirs in zip(results, expected(sample, results), strict=True):
            tolerance = _TOLERANCES.get(theirs.dtype, 0)
            # Terms of a sum cancel, so its error follows the size of the typical result and not its own.
            sizes = theirs[theirs.isfinite()].abs().double() if tolerance else torch.zeros(0)
            scale = 1e-2 if exact_near_zero or not sizes.numel() else max(float(sizes.median()), 0.1)
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    except (AssertionError, ValueError) as error:
        return "wrong", " ".join(str(error).split())[:300]
    return "right", ""


def attempt(batch: list[Sample], targets: list[str], device: str, pointwise: bool) -> list[Verdict]:
    """A verdict for each sample, or one for all if they cannot be compiled and called."""
    inputs = (torch.zeros(1), *(x for sample in batch for x in sample.inputs()))
    try:
        artifact = anychip.compile(Batch(batch), inputs, targets=targets)
        outputs, _ = anychip.load(artifact, device, {"weight": torch.zeros(1)}, 1, check=False, seed=0)(*inputs)
        if GENERATOR in artifact.state:  # PyTorch gets the same draws
            draws = SameDraws(torch.zeros(2, dtype=torch.int64))
            batch = [replace(sample, function=partial(draws, sample.function), random=True) for sample in batch]
        return [judge(sample, results, pointwise) for sample, results in zip(batch, outputs, strict=True)]
    except Exception as error:
        return [("refused" if isinstance(error, CompileError) else "wrong", repr(error)[:400])]


def settle(batch: list[Sample], run, timeout: float) -> list[Verdict]:
    """A batch that fails as a whole is halved. A crash is wrong."""
    try:
        verdicts = forked(partial(run, batch), timeout)
    except Crash as crash:
        verdicts = [("wrong", str(crash))]
    if len(verdicts) == len(batch):
        return verdicts
    half = len(batch) // 2
    return settle(batch[:half], run, timeout) + settle(batch[half:], run, timeout)


def pytest_generate_tests(metafunc):
    given = metafunc.config.option.operators
    metafunc.parametrize("operator", given.split(",") if given else core_operators())


def test_operator(operator, device, pytestconfig):
    options, few = pytestconfig.option, "backward" in operator
    chosen, packet = samples(operator, 2 if few else options.samples), getattr(torch.ops.aten, operator, None)
    assert chosen, f"PyTorch has no samples for {operator}."
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    pointwise = any(torch.Tag.pointwise in overload.tags for overload in overloads)
    run = partial(attempt, targets=targets_for(pytestconfig, [device]), device=device, pointwise=pointwise)
    batches = [chosen[start : start + _BATCH] for start in range(0, len(chosen), _BATCH)]
    verdicts = [verdict for batch in batches for verdict in settle(batch, run, options.case_timeout)]
    rows = [[sample.dtype, str(sample), *verdict] for sample, verdict in zip(chosen, verdicts, strict=True)]
    (RESULTS / device).mkdir(parents=True, exist_ok=True)
    (RESULTS / device / f"{operator}.json").write_text(json.dumps(rows))
    print(*(" ".join(row[1:]) for row in rows if row[2] != "right"), sep="\n")
    assert not [row for row in rows if row[2] == "wrong"]
