"""Race one site's configurations against the usual one, which is also their reference."""

import functools
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from anychip import kernels
from anychip.core.dtypes import Array
from anychip.core.target import Target
from anychip.core.tolerances import TOLERANCES, difference
from anychip.kernels.launch import Declined, Launch
from anychip.kernels.sites import Site
from anychip.kernels.timing import BoundKernel, KernelTimer
from anychip.runtime.device import Device
from anychip.tuning.operands import largest, operands

_GAIN = 0.96  # of the usual time, on average: a smaller gain may be noise
_NOISE = 1.02  # of the usual time, which a winner may take at a size that it was not tuned for
_ROUNDS = 5


@dataclass(frozen=True)
class Job:
    """The site, the device and the time for one race."""

    site: Site
    calls: Sequence[Mapping[str, int]]  # the site's sizes
    target: Target
    device: Device
    threads: int | None
    seconds: float
    nearby: Sequence[Mapping[str, int]] = ()  # other sizes, at which a winner must not lose


@dataclass
class Result:
    """The winner of a race, with the times."""

    config: str | None = None  # `None` if the usual one stays
    us: list[float] = field(default_factory=list)  # for each call
    usual_us: list[float] = field(default_factory=list)
    tried: dict[str, float] = field(default_factory=dict)  # each one's share of the usual time
    dropped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        verdict = f"{self.config}, {sum(self.usual_us) / sum(self.us):.2f}x" if self.config else "the usual one stays"
        return f"{verdict} ({len(self.tried)} tried)" + "".join(f"; {name} {why}" for name, why in self.dropped.items())


def race(job: Job, timer: KernelTimer, skipped: Collection[str], starting: Callable[[str], None]) -> Result:
    """Find a site's quickest configuration. `starting` is told each configuration's name before it runs."""
    deadline, result = time.monotonic() + job.seconds, Result()
    usual = kernels.offer(job.site, job.target)
    if isinstance(usual, Declined):
        return result
    bind, turn = timer.bind, timer.turn_seconds
    data = [operands(job.site, sizes) for sizes in job.calls]

    def bound(launch: Launch) -> list[BoundKernel]:
        return [bind(launch, buffers, sizes) for buffers, sizes in zip(data, job.calls, strict=True)]

    @functools.cache
    def elsewhere(number: int) -> Mapping[str, Array]:
        return operands(job.site, job.nearby[number], like=data[0])

    def loses_at(number: int, launch: Launch) -> bool:
        ours, theirs = ([bind(each, elsewhere(number), job.nearby[number])] for each in (launch, usual))
        return all(_share(*_times(ours, theirs, turn / 2)) > _NOISE for _ in range(2))

    maximum = max(timer.max_elements, *(largest(job.site, sizes) for sizes in job.calls))
    nearby = [number for number, sizes in enumerate(job.nearby) if largest(job.site, sizes) <= maximum]
    baseline, seen = bound(usual), {usual.name}
    expected, best = [run.result() for run in baseline], _GAIN
    for name, build in kernels.candidates(job.site, job.target).items():
        if name in skipped or (len(seen) > 1 and time.monotonic() > deadline):
            continue
        starting(name)
        launch = build()
        if launch is None or launch.name in seen:
            continue
        seen.add(launch.name)
        runs = bound(launch)
        gaps = (difference(run.result(), wanted) for run, wanted in zip(runs, expected, strict=True))
        if not all(
            gap.within(TOLERANCES["tf32" if getattr(job.site, "tf32", False) else job.site.dtype] / 4) for gap in gaps
        ):
            result.dropped[name] = "is wrong"
            continue
        times = _times(runs, baseline, turn)
        result.tried[name] = round(_share(*times), 3)
        result.usual_us = result.usual_us or [round(1e6 * seconds, 1) for seconds in times[1]]
        # The best of many measurements is partly luck, so one that would win has to win again.
        if _share(*times) < best and (share := _share(*(times := _times(runs, baseline, turn)))) < best:
            if any(loses_at(number, launch) for number in nearby):
                continue
            best, result.config = share, name
            result.us, result.usual_us = ([round(1e6 * seconds, 1) for seconds in side] for side in times)
    return result


def _times(ours: Sequence[BoundKernel], usual: Sequence[BoundKernel], turn: float) -> tuple[list[float], list[float]]:
    """Medians for each call, taking turns."""
    medians = []
    for pair in zip(ours, usual, strict=True):
        samples, end = list[tuple[float, float]](), time.monotonic() + turn
        while len(samples) < _ROUNDS or time.monotonic() < end:
            samples.append((pair[0].seconds(), pair[1].seconds()))
        medians.append([statistics.median(side) for side in zip(*samples, strict=True)])
    return [pair[0] for pair in medians], [pair[1] for pair in medians]


def _share(ours: Sequence[float], usual: Sequence[float]) -> float:
    """A configuration's share of the usual time. One that is slower in any call has no chance."""
    shares = [mine / theirs for mine, theirs in zip(ours, usual, strict=True)]
    return statistics.mean(shares) if max(shares) <= 1 else max(shares)
