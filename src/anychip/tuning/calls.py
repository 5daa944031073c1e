"""The sizes at which each site is timed."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from anychip.artifact.manifest import Entry
from anychip.core import sizes
from anychip.core.records import replace
from anychip.kernels import sites
from anychip.tuning.points import Point, around

_REACH = 0.65, 1.35  # times the least and the most work that is asked for


class Calls(NamedTuple):
    """A site, with the sizes that it is timed at."""

    site: sites.Site
    asked: list[dict[str, int]]
    nearby: list[dict[str, int]]  # other sizes that the same configuration would serve
    entries: list[str]  # that ask for it

    @property
    def reach(self) -> tuple[int, int] | None:
        """The range of work that a record serves.

        A band keeps its usual kernel further off, since small differences in a race can turn around in a model.
        """
        if not (isinstance(self.site, sites.Banded) and self.site.band):
            return None
        work = [sites.work(self.site, call) for call in self.asked]
        return max(int(_REACH[0] * min(work)), 1), min(math.ceil(_REACH[1] * max(work)), 2**31 - 1)

    def without_repeats(self) -> "Calls":
        asked, nearby = ({repr(call): call for call in calls} for calls in (self.asked, self.nearby))
        return self._replace(asked=[*asked.values()], nearby=[call for key, call in nearby.items() if key not in asked])

    def within_reach(self) -> "Calls":
        if not (isinstance(self.site, sites.Banded) and (reach := self.reach)):
            return self
        reached = replace(self.site, band=sites.Band(reach[0] - 1, reach[1]))
        return self._replace(nearby=[call for call in self.nearby if sites.serves(reached, call)])


def of_sites(
    entries: Sequence[Entry], target: str, at: Mapping[str, Sequence[Point]], wanted: Collection[str]
) -> list[Calls]:
    """The sites of the `wanted` entries, at each entry's points.

    A site has one configuration for all the entries that share it, so their calls are put together. Those of an entry
    that is not wanted count as nearby. A site is left out if its sizes are not products of the inputs', or if no point
    is in its band.
    """
    found = dict[str, Calls]()
    for entry in entries:
        own, near = at[entry.name], around(at[entry.name], entry.signature.symbols)
        own, near = (own, near) if entry.name in wanted else ([], [*own, *near])
        for taken in entry.module(target).kernel_sites:
            site = sites.decode(taken.site)
            names = {name for formula in taken.sizes.values() for name in sizes.symbols_in(formula)}
            if site is None or not names <= at[entry.name][0].keys():
                continue
            calls = found.setdefault(repr(site), Calls(site, [], [], []))
            asked = _calls(site, taken.sizes, own)
            calls.asked.extend(asked)
            calls.nearby.extend(_calls(site, taken.sizes, near))
            calls.entries.extend([entry.name] if asked and entry.name not in calls.entries else [])
    return [each.without_repeats().within_reach() for each in found.values() if each.asked]


def _calls(site: sites.Site, formulas: Mapping[str, str], points: Sequence[Point]) -> list[dict[str, int]]:
    calls = ({name: sizes.evaluate(formula, point) for name, formula in formulas.items()} for point in points)
    return [call for call in calls if sites.serves(site, call)]
