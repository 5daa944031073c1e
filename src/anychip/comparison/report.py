"""The outcome of a comparison, as plain values."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from anychip.artifact.manifest import Cost, SiteChoice
from anychip.comparison.language import Fluency
from anychip.core.tolerances import Difference
from anychip.support import codec

PYTORCH = "PyTorch"


@dataclass(frozen=True)
class Measure:
    """One output of one call, on one backend."""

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

    id: str
    module: str
    op: str
    error: float


@dataclass(frozen=True)
class Finding:
    """Where a backend starts to differ. `module` is `None` if that could not be found, and "" for the top module."""

    text: str
    module: str | None = None
    layer: str | None = None  # a `Layer.id`
    sites: tuple[SiteChoice, ...] = ()  # the heavy ops that computed the diverging value
    blamed: bool = False  # PyTorch's answers show that this side is the wrong one

    @property
    def kernels(self) -> list[str | None]:
        """`None` stands for IREE's own code."""
        return [site.kernel for site in self.sites]


@dataclass(frozen=True)
class Verdict:
    """One backend."""

    name: str  # unique in its report
    device: str
    description: str
    target: str
    status: Literal["agrees", "differs", "failed", "baseline", "not compared"]
    measures: tuple[Measure, ...] = ()
    failure: str | None = None
    layers: tuple[Layer, ...] = ()
    layers_against: str | None = None
    finding: Finding | None = None

    @property
    def wrong_by_pytorch(self) -> bool:
        return any(measure.against == PYTORCH and not measure.ok for measure in self.measures)


@dataclass(frozen=True)
class Report:
    model: str
    baseline: str | None  # "PyTorch" or a verdict's name
    why: str  # why that is the baseline
    verdicts: tuple[Verdict, ...]
    not_run: dict[str, str]  # the reason, by target
    layer_tolerance: float
    quantization: Cost | None = None
    fluency: Fluency | None = None

    @property
    def differs(self) -> bool:
        """Whether a backend gave other results, or none."""
        return any(verdict.status in ("differs", "failed") for verdict in self.verdicts)

    @property
    def ok(self) -> bool:
        """Something was compared, and everything that ran agrees."""
        return not self.differs and any(verdict.status == "agrees" for verdict in self.verdicts)

    def __bool__(self) -> bool:
        return self.ok

    def __getitem__(self, name: str) -> Verdict:
        """By its name, or else the first with that device, target or backend."""
        exact = [verdict for verdict in self.verdicts if verdict.name == name]
        loose = [v for v in self.verdicts if name in (v.device, v.target, v.target.partition(":")[0])]
        if not exact and not loose:
            raise KeyError(name)
        return (exact or loose)[0]

    def as_dict(self) -> dict[str, Any]:
        """Valid JSON: an error that is not finite becomes `None`."""
        plain = json.loads(codec.encode(self), parse_constant=lambda _: None)  # JSON has no NaN or infinity
        for verdict, entry in zip(self.verdicts, plain["verdicts"], strict=True):
            for measure, row in zip(verdict.measures, entry["measures"], strict=True):
                row.update(row.pop("difference"), ok=measure.ok)
        return {"ok": self.ok, **plain}

    def html(self) -> str:
        """One page that needs nothing else."""
        from anychip.comparison.page import render

        return render(self)

    def __str__(self) -> str:
        from anychip.comparison.text import render

        return render(self)
