"""Where a call's time goes, by kernel and by PyTorch module."""

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anychip.artifact.manifest import SiteChoice, any_layer
from anychip.runtime.method import time_kernels
from anychip.runtime.model import Model

__all__ = ["Line", "Profile", "profile"]


class Dispatch(NamedTuple):
    symbol: str
    ms: float


@dataclass(frozen=True)
class Line:
    name: str
    calls: int  # dispatches in one call of the model
    ms: float
    share: float


@dataclass(frozen=True)
class Profile:
    """Each list has the slowest first. The layers of a model, which differ only in a number, share a line."""

    total_ms: float
    by_kernel: list[Line]
    by_module: list[Line]


def profile(model: Model, inputs: Mapping[str, Any], seconds: float = 1.0) -> Profile:
    calls = time_kernels(model.methods[model.artifact.main.name], inputs, seconds)
    typical = [Dispatch(runs[0][0], statistics.median(ms for _, ms in runs)) for runs in zip(*calls, strict=True)]
    kernels, modules = _attribute(typical, model.artifact.main.module(model.target).sites)
    total = sum(dispatch.ms for dispatch in typical)

    def lines(names: Sequence[str]) -> list[Line]:
        times = defaultdict(list)
        for name, dispatch in zip(names, typical, strict=True):
            times[name].append(dispatch.ms)
        found = (Line(name, len(each), sum(each), sum(each) / (total or 1)) for name, each in times.items())
        return sorted(found, key=lambda line: -line.ms)

    return Profile(total, lines(kernels), lines([any_layer(path) for path in modules]))


def _attribute(dispatches: Sequence[Dispatch], sites: Sequence[SiteChoice]) -> tuple[list[str], list[str]]:
    """IREE's own dispatches count towards the smallest module that holds the kernels on both sides of them."""
    waiting = list(sites)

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
        kernels.append(
            str(found.kernel) if found else ".".join(helper.groups()) if helper else f"IREE's {own_name or 'code'}"
        )
    return kernels, modules
