"""The profile of a call: its time by kernel and by PyTorch module."""

import itertools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anychip.artifact import selection
from anychip.artifact.manifest import Module, SiteChoice, any_layer
from anychip.core.sizes import evaluate, symbols_in
from anychip.runtime.device import Limits, Timings
from anychip.runtime.method import limits_of, sizes_of, time_kernels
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
    bytes: int | None = None  # that its dispatches must move, if that is known
    of_limit: float | None = None  # the least time that the device could take, over this one
    limit: str | None = None  # "memory" or "arithmetic", whichever decides most of that time


class _Least(NamedTuple):
    """The least that one dispatch can take. Its time is in the one of the last two that decides it."""

    bytes: float
    moving_ms: float
    computing_ms: float


@dataclass(frozen=True)
class Profile:
    """A call's time by kernel and by module.

    Each list has the slowest first. The layers of a model, which differ only in a number, share a line.
    """

    total_ms: float
    by_kernel: list[Line]
    by_module: list[Line]
    by_symbol: list[Line] = field(default_factory=list)  # a line for each distinct piece of code

    @staticmethod
    def of(
        calls: Sequence[Timings], module: Module, limits: Limits | None = None, sizes: Mapping[str, int] | None = None
    ) -> "Profile":
        """The profile from the kernels' times in several like calls of `module`, whose dynamic sizes were `sizes`."""
        typical = [Dispatch(runs[0][0], statistics.median(ms for _, ms in runs)) for runs in zip(*calls, strict=True)]
        kernels, paths = _attribute(typical, module)
        total = sum(dispatch.ms for dispatch in typical)
        least = _least(typical, module, limits, sizes or {}) if limits else {}

        def line(name: str, its: Sequence[Dispatch]) -> Line:
            ms = sum(dispatch.ms for dispatch in its)
            if not ms or any(dispatch.symbol not in least for dispatch in its):
                return Line(name, len(its), ms, ms / (total or 1))
            moved, moving, computing = map(sum, zip(*(least[dispatch.symbol] for dispatch in its), strict=True))
            limit = "memory" if moving >= computing else "arithmetic"
            return Line(name, len(its), ms, ms / total, round(moved), (moving + computing) / ms, limit)

        def lines(names: Iterable[str]) -> list[Line]:
            groups = defaultdict(list)
            for name, dispatch in zip(names, typical, strict=True):
                groups[name].append(dispatch)
            return sorted(itertools.starmap(line, groups.items()), key=lambda each: -each.ms)

        return Profile(total, lines(kernels), lines(map(any_layer, paths)), lines(each.symbol for each in typical))


def profile(model: Model, inputs: Mapping[str, Any], seconds: float = 1.0, entry: str | None = None) -> Profile:
    """Profile the method `entry`, or else of `forward`."""
    method = model.methods[selection.method(model.artifact, entry).name]
    calls, module = time_kernels(method, inputs, seconds), method.entry.module(method.target)
    return Profile.of(calls, module, limits_of(method), sizes_of(method, inputs))


def _least(
    dispatches: Sequence[Dispatch], module: Module, limits: Limits, sizes: Mapping[str, int]
) -> dict[str, _Least]:
    """By symbol, the mean over its dispatches.

    A symbol is left out if a size does not follow from the inputs' by multiplying, or if a loop or a branch hides how
    often each of its launches ran.
    """
    counts, found = Counter(each.symbol for each in dispatches), defaultdict[str, list[_Least | None]](list)
    for cost in module.costs:
        least = None
        if {*symbols_in(cost.bytes), *symbols_in(cost.operations)} <= sizes.keys():
            moved, operations = evaluate(cost.bytes, sizes), evaluate(cost.operations, sizes)
            if rate := limits.rates.get(cost.arithmetic) if operations else 1:
                moving, computing = 1e3 * moved / limits.bandwidth, 1e3 * operations / rate
                least = _Least(moved, moving, 0) if moving >= computing else _Least(moved, 0, computing)
        for symbol in counts.keys() & cost.symbols:
            found[symbol].append(least)
    return {
        symbol: _Least(*map(statistics.fmean, zip(*filter(None, each), strict=True)))
        for symbol, each in found.items()
        if None not in each and (len(each) == counts[symbol] or len({*each}) == 1)
    }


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
        helper = re.fullmatch(
            r"(vector|triton|shader)_(\w+)_[0-9a-f]{12}", dispatch.symbol
        )  # for another kernel's input
        own = ".".join(helper.groups()) if helper else f"{module.compiler}'s {own_name or 'code'}"
        kernels.append(str(found.kernel) if found else own)
    return kernels, modules
