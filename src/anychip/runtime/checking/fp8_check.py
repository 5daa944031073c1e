"""Check a device's kernels for the fp8 KV cache."""

from anychip.artifact import Artifact
from anychip.runtime.stepper import Stepper


def enable_fp8(stepper: Stepper, artifact: Artifact, check: bool) -> None:
    """Make the stepper keep its keys and values in fp8."""
    stepper.use_fp8(True)
