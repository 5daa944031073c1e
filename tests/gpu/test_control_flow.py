"""A program with a branch, a loop and a called function agrees with PyTorch."""

from cases import control_flow
from helpers.on_demand import backend_of

import anychip


def test_each_side_and_any_number_of_turns(device, built):
    weights, backend = control_flow.weights(), backend_of(device)

    def compile(targets):
        own = [target for target in targets if backend_of(target) == backend]
        return control_flow.build(weights, own[int(device.partition(":")[2] or 0) % len(own)])

    with anychip.load(built(f"control_flow.{device}", compile), device, weights, check=False) as model:
        control_flow.assert_agrees(model, weights)
