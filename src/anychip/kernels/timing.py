"""The protocol that a backend implements so that its kernels can be tuned: a way to run and time one launch."""

from collections.abc import Mapping
from typing import Protocol

from anychip.core.dtypes import Array
from anychip.kernels.launch import Launch

RESULT = "result"  # its name among the buffers


class BoundKernel(Protocol):
    """A launch that is bound to its buffers on a device."""

    def result(self) -> Array:
        """Run it, and fetch its result, or the same sample of that each time."""

    def seconds(self) -> float:
        """The time of one more call."""


class KernelTimer(Protocol):
    """One open device, on which launches are timed."""

    max_elements: int  # in a buffer, at sizes that the user did not ask for
    turn_seconds: float  # of calls that give a steady median

    def bind(self, launch: Launch, buffers: Mapping[str, Array], sizes: Mapping[str, int]) -> BoundKernel:
        """Bind a launch to its buffers.

        `buffers` has the inputs in their plain layouts, and an array like the result.
        """
