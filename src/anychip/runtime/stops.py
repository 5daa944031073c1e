"""The checks with which the host's code ends a call, as errors for the caller."""

import re

from anychip.core.program import STOP, Signature
from anychip.errors import InputError


def raise_stop(error: Exception, signature: Signature) -> None:
    """Raise the fault that IREE's `error` stands for, if it is a stop."""
    if stop := re.search(rf"{STOP}(\d+)", str(error)):
        raise InputError(f"{signature.faults[int(stop[1])]}.") from None
