"""The sizes at which each site is timed."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from anychip.artifact import Artifact
from anychip.artifact.manifest import Module
from anychip.core import sizes
from anychip.core.program import Symbol
from anychip.core.records import replace
from anychip.errors import InputError
from anychip.kernels import sites

_FACTORS = (2 / 3, 4 / 3, 1 / 2, 2, 1 / 4, 4, 1 / 8, 8, 1 / 16, 1 / 64)
_REACH = 0.65, 1.35  # times the least and the most work that is asked for


class Calls(NamedTuple):
    site: sites.Site
    asked: list[dict[str, int]]
    nearby: list[dict[str, int]]  # other sizes that the same configuration would serve

    @property
    def reach(self) -> tuple[int, int] | None:
        """A band keeps its usual kernel further off, since small differences in a race can turn around in a model."""
        if not (isinstance(self.site, sites.Banded) and self.site.band):
            return None
        work = [sites.work(self.site, call) for call in self.asked]
        return max(int(_REACH[0] * min(work)), 1), min(math.ceil(_REACH[1] * max(work)), 2**31 - 1)

    def within_reach(self) -> "Calls":
        if not (isinstance(self.site, sites.Banded) and (reach := self.reach)):
            return self
        reached = replace(self.site, band=sites.Band(reach[0] - 1, reach[1]))
        return self._replace(nearby=[call for call in self.nearby if sites.serves(reached, call)])


def of_sites(artifact: Artifact, module: Module, at: Sequence[Mapping[str, int]]) -> list[Calls]:
    """A site is left out if its sizes are not products of the inputs', or if no point is in its band."""
    points, found = _points(artifact, at), dict[str, Calls]()
    around = _around(points, artifact.main.signature.symbols)
    for taken in module.kernel_sites:
        decoded, formulas = sites.decode(taken.site), taken.sizes
        names = {name for formula in formulas.values() for name in formula.split("*") if not name.isdigit()}
        if decoded and names <= points[0].keys():
            site, asked, nearby = found.setdefault(repr(decoded), Calls(decoded, [], []))
            for calls, group in ((asked, points), (nearby, around)):
                for point in group:
                    call = {name: sizes.evaluate(formula, point) for name, formula in formulas.items()}
                    calls += [call] if call not in calls and sites.serves(site, call) else []
            nearby[:] = [call for call in nearby if call not in asked]
    return [each.within_reach() for each in found.values() if each.asked]


def _around(points: Sequence[Mapping[str, int]], symbols: Sequence[Symbol]) -> list[Mapping[str, int]]:
    """With one size scaled, within its range."""
    return [
        {**point, symbol.name: max(min(value, symbol.most or value), symbol.least, 1)}
        for factor in _FACTORS
        for point in points
        for symbol in symbols
        if symbol.name in point
        for value in [(math.ceil if factor < 1 else math.floor)(point[symbol.name] * factor)]
    ]


def _points(artifact: Artifact, given: Sequence[Mapping[str, int]]) -> list[Mapping[str, int]]:
    """Without any, those of the reference's calls."""
    signature, given = artifact.main.signature, [given] if isinstance(given, Mapping) else given
    if not isinstance(given, Sequence) or not all(isinstance(point, Mapping) for point in given):
        raise InputError(f'at= is a list of sizes by name, such as [{{"batch": 8}}], and not {given!r}.')
    known = [
        sizes.solve([(spec.shape, stored.shape) for spec, stored in zip(signature.inputs, case.inputs, strict=True)])  # type: ignore[misc]
        for case in artifact.main.cases
        if not case.work and not case.continues
    ]
    symbols = {symbol.name: symbol for symbol in signature.symbols}
    for name, value in (item for point in given for item in point.items()):
        if name not in symbols:
            raise InputError(f"{artifact} has no dynamic size {name!r}. It has: {', '.join(symbols) or 'none'}.")
        if not isinstance(value, int | np.integer) or not symbols[name].least <= value <= (symbols[name].most or value):
            raise InputError(f"{name} is in {symbols[name].least}..{symbols[name].most or ''}, so not {value!r}.")
    return [known[0] | {name: int(value) for name, value in point.items()} for point in given] or [*known]
