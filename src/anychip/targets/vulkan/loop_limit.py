"""Refuse the calls in which lavapipe would silently cut a loop short."""

from anychip.errors import DeviceError
from anychip.runtime.device import Device

_LAVAPIPE_STEPS = 65_535  # that the loops of one thread may take together


def limits_loops(device: Device) -> bool:
    return "llvmpipe" in device.description


def check_steps(device: Device, steps: int) -> None:
    if steps > _LAVAPIPE_STEPS and limits_loops(device):
        raise DeviceError(
            f"{device} ends a thread's loops after {_LAVAPIPE_STEPS:,} steps, and this model needs"
            f" {steps:,} at these sizes. Use smaller inputs, or another device."
        )
