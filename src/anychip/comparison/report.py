"""The outcome of a comparison, as plain values."""

import json
from dataclasses import dataclass
from typing import Any, Literal, get_args

from msgspec import structs

from anychip.artifact.manifest import QuantizationCost, SiteChoice
from anychip.comparison import page, text
from anychip.comparison.perplexity import PerplexityReport
from anychip.core.tolerances import Difference
from anychip.profiling.timing import Timing
from anychip.support import codec

PYTORCH = "PyTorch"
# A backend's status is the first of these that one of its entries has.
Status = Literal["failed", "differs", "baseline", "not compared", "agrees"]


@dataclass(frozen=True)
class Measure:
    """One output of one call, on one backend."""

    entry: str
    call: str
    output: str
    against: str
    difference: Difference
    tolerance: float
    sampled: bool

    @property
    def ok(self) -> bool:
        return self.difference.within(self.tolerance)


@dataclass(frozen=True)
class Layer:
    """The relative error of one value that leaves a PyTorch module."""

    entry: str
    id: str
    module: str
    op: str
    error: float


@dataclass(frozen=True)
class Finding:
    """The place where a backend starts to differ.

    `module` is `None` if that could not be found, and "" for the top module.
    """

    text: str
    module: str | None = None
    layer: str | None = None  # a `Layer.id`
    sites: tuple[SiteChoice, ...] = ()  # the heavy ops that computed the diverging value
    blamed: bool = False  # PyTorch's answers show that this side is the wrong one

    @property
    def kernels(self) -> list[str | None]:
        """The kernel at each site. `None` stands for the compiler's own code."""
        return [site.kernel for site in self.sites]


@dataclass(frozen=True)
class EntryVerdict:
    """One entry on one backend."""

    status: Status
    measures: tuple[Measure, ...] = ()
    failure: str | None = None  # why it gave no outputs, or what is wrong beside them
    timings: tuple[Timing, ...] = ()
    layers: tuple[Layer, ...] = ()
    layers_against: str | None = None
    finding: Finding | None = None

    @property
    def error(self) -> float | None:
        """The largest relative error of an output."""
        return max((measure.difference.relative for measure in self.measures), default=None)

    @property
    def wrong_by_pytorch(self) -> bool:
        return any(measure.against == PYTORCH and not measure.ok for measure in self.measures)


@dataclass(frozen=True)
class Verdict:
    """One backend. Its properties sum up its entries: they list those of all, or give that of the first to have one."""

    name: str  # unique in its report
    device: str
    description: str
    target: str
    entries: dict[str, EntryVerdict]

    @property
    def status(self) -> Status:
        found = {entry.status for entry in self.entries.values()}
        return min(found, key=get_args(Status).index, default="not compared")

    @property
    def measures(self) -> tuple[Measure, ...]:
        return tuple(measure for entry in self.entries.values() for measure in entry.measures)

    @property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(layer for entry in self.entries.values() for layer in entry.layers)

    @property
    def failure(self) -> str | None:
        return next(filter(None, (entry.failure for entry in self.entries.values())), None)

    @property
    def layers_against(self) -> str | None:
        return next(filter(None, (entry.layers_against for entry in self.entries.values())), None)

    @property
    def finding(self) -> Finding | None:
        return next(filter(None, (entry.finding for entry in self.entries.values())), None)


@dataclass(frozen=True)
class Report:
    """The result of `anychip.compare`: a verdict on each backend."""

    model: str
    entries: tuple[str, ...]  # that were compared
    baseline: str | None  # "PyTorch" or a verdict's name
    why: str  # why that is the baseline
    verdicts: tuple[Verdict, ...]
    not_run: dict[str, str]  # the reason, by target or by entry
    layer_tolerance: float
    quantization: QuantizationCost | None = None
    fluency: PerplexityReport | None = None

    @property
    def differs(self) -> bool:
        """Whether a backend gave other results, or none."""
        return any(verdict.status in ("differs", "failed") for verdict in self.verdicts)

    @property
    def ok(self) -> bool:
        """Whether something was compared, and everything that ran agrees."""
        return not self.differs and any(verdict.status == "agrees" for verdict in self.verdicts)

    def __bool__(self) -> bool:
        return self.ok

    def __getitem__(self, name: str) -> Verdict:
        """The verdict of that name, or else the first with that device, target or backend."""
        exact = [verdict for verdict in self.verdicts if verdict.name == name]
        loose = [v for v in self.verdicts if name in (v.device, v.target, v.target.partition(":")[0])]
        if not exact and not loose:
            raise KeyError(name)
        return (exact or loose)[0]

    def as_dict(self) -> dict[str, Any]:
        """The report as valid JSON: an error that is not finite becomes `None`."""
        whole = {"ok": self.ok, **vars(self), "verdicts": list(map(_plain, self.verdicts))}
        return dict(json.loads(codec.encode(whole), parse_constant=lambda _: None))  # JSON has no NaN or infinity

    def html(self) -> str:
        """One page that needs nothing else."""
        return page.render(self)

    def __str__(self) -> str:
        return text.render(self)


def _plain(verdict: Verdict) -> dict[str, Any]:
    plain = _fields(verdict, "name device description target status failure layers layers_against finding")
    plain["measures"] = [
        _fields(measure, "entry call output against tolerance sampled ok") | vars(measure.difference)
        for measure in verdict.measures
    ]
    plain["entries"] = {
        name: _fields(entry, "status error failure layers_against finding")
        | {"timings": [structs.asdict(each) | _fields(each, "tokens_per_second") for each in entry.timings]}
        for name, entry in verdict.entries.items()
    }
    return plain


def _fields(record: object, names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names.split()}
