"""Moved to `anychip.targets.devices`."""

from anychip.targets import backend_names
from anychip.targets.devices import candidates, check_threads, usable

__all__ = ["BACKENDS", "candidates", "check_threads", "usable"]
BACKENDS = backend_names()
