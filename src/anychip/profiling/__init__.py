"""The profile of a call: its time by kernel and by PyTorch module."""

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anychip.artifact import selection
from anychip.artifact.manifest import Module, SiteChoice, any_layer
from anychip.runtime.device import Timings
from anychip.runtime.method import time_kernels
from anychip.runtime.model import Model

__all__ = ["Line", "Profile", "profile"]


class Dispatch(NamedTuple):
    """One kernel launch and its time."""

    symbol: str
    ms: float


@dataclass(frozen=True)
class Line:
    """One row of a profile."""

    name: str
    calls: int  # dispatches in one call of the model
    ms: float
    share: float


@dataclass(frozen=True)
class Profile:
    """A call's time by kernel and by module.

    Each list has the slowest first. The layers of a model, which differ only in a number, share a line.
    """

    total_ms: float
    by_kernel: list[Line]
    by_module: list[Line]

    @staticmethod
    def of(calls: Sequence[Timings], module: Module) -> "Profile":
        """The profile from the kernels' times in several like calls of `module`."""
        typical = [Dispatch(runs[0][0], statistics.median(ms for _, ms in runs)) for runs in zip(*calls, strict=True)]
        kernels, paths = _attribute(typical, module)
        total = sum(dispatch.ms for dispatch in typical)

        def lines(names: Sequence[str]) -> list[Line]:
            times = defaultdict(list)
            for name, dispatch in zip(names, typical, strict=True):
                times[name].append(dispatch.ms)
            found = (Line(name, len(each), sum(each), sum(each) / (total or 1)) for name, each in times.items())
            return sorted(found, key=lambda line: -line.ms)

        return Profile(total, lines(kernels), lines([any_layer(path) for path in paths]))


def profile(model: Model, inputs: Mapping[str, Any], seconds: float = 1.0, entry: str | None = None) -> Profile:
    """Profile the method `entry`, or else of `forward`."""
    method = model.methods[selection.method(model.artifact, entry).name]
    return Profile.of(time_kernels(method, inputs, seconds), method.entry.module(method.target))


def _attribute(dispatches: Sequence[Dispatch], module: Module) -> tuple[list[str], list[str]]:
    """The kernel and the module of each dispatch.

    The compiler's own dispatches count towards the smallest module that holds the kernels on both sides of them.
    """
    waiting = list(module.sites)

    def claim(symbol: str) -> SiteChoice | None:
        found = (n for n, site in enumerate(waiting) if symbol in (site.symbol, *site.other_symbols))
        return None if (position := next(found, None)) is None else waiting.pop(position)

    matched = [claim(each.symbol) for each in dispatches]
    kernels, modules = [], []
    for position, (dispatch, found) in enumerate(zip(dispatches, matched, strict=True)):
        sides = (next(filter(None, side), None) for side in (matched[position::-1], matched[position:]))
        parts = zip(*(side.module.split(".") if side else [] for side in sides), strict=False)
        modules.append(".".join(name for name, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], parts)))
        own_name = re.sub(r"^.*?dispatch_\d+_?", "", dispatch.symbol)
        helper = re.fullmatch(r"(vector|triton)_(\w+)_[0-9a-f]{12}", dispatch.symbol)  # for another kernel's input
        own = ".".join(helper.groups()) if helper else f"{module.compiler}'s {own_name or 'code'}"
        kernels.append(str(found.kernel) if found else own)
    return kernels, modules
