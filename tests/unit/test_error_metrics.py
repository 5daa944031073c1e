"""The tolerances of a quantized model's reference, from a simulation whose rounding noise is chosen."""

from types import SimpleNamespace

import numpy as np
import pytest

from anychip.artifact.reference import Answer, ReferenceCall
from anychip.ops.route import ROUTE
from anychip.quantization.error_metrics import reanswered
from anychip.quantization.simulation import SeededSimulation, Simulation

LOGITS = np.linspace(1, 2, 2000, dtype=np.float32)


def reference(kind, op, noise):
    """Of a model in bf16 with two outputs. Rounding moves only the first."""
    simulation = kind.__new__(kind)
    simulation.program = SimpleNamespace(precision="bf16", mlir=f'"{op}"', signature=SimpleNamespace(state=()))
    simulation.results = lambda calls: [[LOGITS * (1 + noise * bool(call.narrow)), LOGITS] for call in calls]
    answers = [Answer(name, LOGITS.shape, LOGITS, 0.04) for name in ("logits", "other")]
    return reanswered(simulation, {}, [ReferenceCall([], answers)], False)[0]


def test_a_seeded_mixture_is_checked_for_as_long_as_its_noise_allows():
    call = reference(SeededSimulation, ROUTE.name, 0.15)
    assert not call.mismatch([LOGITS * 1.3, LOGITS]) and call.mismatch([LOGITS * 1.5, LOGITS])
    call = reference(SeededSimulation, ROUTE.name, 0.35)
    assert [answer.is_void for answer in call.answers] == [True, False] and call.mismatch([LOGITS, LOGITS * 1.1])


@pytest.mark.parametrize(("kind", "op"), [(Simulation, ROUTE.name), (SeededSimulation, "aten.linear")])
def test_real_weights_and_dense_models_get_no_such_allowance(kind, op):
    assert reference(kind, op, 0.35).mismatch([LOGITS * 1.2, LOGITS])
