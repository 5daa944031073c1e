"""What a file says about its contents. A field may be added, with a default, but not changed."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from anychip.core.program import Program, TensorSpec
from anychip.weights.layouts import Layout

REVISION = 2  # of the code that we generate. It rises when older code turns out to be wrong, which `Module.flaw` tells.


@dataclass(frozen=True)
class SiteChoice:
    """What runs one heavy op."""

    op: str
    module: str  # its path in the PyTorch model
    kernel: str | None  # `None` for IREE's own code
    detail: str  # the kernel's configuration, or why there is no kernel
    symbol: str = ""  # the kernel's, in the code
    other_symbols: tuple[str, ...] = ()  # of the kernels for smaller calls


def any_layer(module: str) -> str:
    """A module's path with its layers' numbers as `*`, so that the repeats of a layer have one name."""
    return re.sub(r"(?<=\.)\d+\b", "*", module) or "(top)"


@dataclass(frozen=True)
class Binding:
    """The parameter `key` of a module is `weight` in `layout`."""

    key: str
    weight: str
    layout: Layout


@dataclass(frozen=True)
class Module:
    """The code for one target."""

    target: str
    requires: tuple[str, ...]
    rank: int
    iree: str  # the release that built it
    bindings: tuple[Binding, ...]
    sites: tuple[SiteChoice, ...]
    checked_on: tuple[str, ...] = ()  # the devices on which the compile saw it agree with PyTorch
    notes: tuple[str, ...] = ()
    plain: bool = False  # built on the plain path
    workspace: bool = False  # `main` takes a buffer for its intermediate values, after its other arguments
    kernel_sites: str = "[]"  # for tuning, as JSON: each distinct site that a kernel took, and formulas for its sizes
    revision: int = 0  # the `REVISION` that built it

    def noted(self, note: str) -> "Module":
        return replace(self, notes=(*self.notes, note))

    @property
    def backend(self) -> str:
        return self.target.partition(":")[0]

    @property
    def flaw(self) -> str | None:
        unpacks = any(site.kernel == "triton.packed_matmul" for site in self.sites)
        if self.revision < 1 and self.target == "cuda:sm_90" and unpacks:
            return "has older kernels for quantized weights on cuda:sm_90, which can give wrong results on large inputs"
        return None

    @property
    def status(self) -> str:
        return f"agrees with PyTorch on {', '.join(self.checked_on)}" if self.checked_on else "compiled, not run"


@dataclass(frozen=True)
class Expected:
    """One output of PyTorch. Its section holds the elements at `reference.sample_positions`."""

    spec: TensorSpec
    samples: int
    tolerance: float
    outliers: float = 0.0  # the share of elements that may be off by any amount


@dataclass(frozen=True)
class Case:
    """One reference call. Each input's section holds a run of elements, which repeats to fill the input."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[Expected, ...] | None  # `None` if the compile had no weights
    continues: bool = False  # it starts from the state that the last call left
    work: int = 0  # for a call far larger than the example, about how many operations it takes


@dataclass(frozen=True)
class LayerCost:
    """One quantized weight. The signal-to-noise ratios, in decibels, are of its product."""

    modules: tuple[str, ...]  # several, if they are joined
    scheme: str
    bytes: int
    alone: float | None = None  # given the float model's input
    so_far: float | None = None  # given the quantized model's


@dataclass(frozen=True)
class Cost:
    """What quantization saved and lost, as the compile measured it in PyTorch."""

    scheme: str
    calibrated: bool
    float_bytes: int
    bytes: int
    measured_on: str
    errors: dict[str, float]  # relative to the float model, by output. Empty if there were no weights.
    layers: tuple[LayerCost, ...]

    def __str__(self) -> str:
        counts = ", ".join(f"{n} in {scheme}" for scheme, n in Counter(layer.scheme for layer in self.layers).items())
        words = f"quantized {self.scheme}{', calibrated' * self.calibrated} (layers: {counts}): "
        words += f"{self.bytes / 1e6:.1f} MB of weights, {self.bytes / self.float_bytes:.2f} of the float model's"
        if not self.errors:
            return words
        worst = max(self.errors, key=self.errors.__getitem__)
        return f"{words}; relative error {self.errors[worst]:.2g} in {worst} against it, on {self.measured_on}"


@dataclass(frozen=True)
class Manifest:
    name: str
    anychip: str  # the release that wrote it
    program: Program  # its MLIR is in a section
    modules: tuple[Module, ...]
    layouts: dict[str, Layout]  # how each weight is stored
    cases: tuple[Case, ...] = ()
    fingerprint: str | None = None  # of the weights that the cases were computed with
    metadata: dict[str, str] = field(default_factory=dict)
    quantization: Cost | None = None
    generation: "Generation | None" = None
    cannot_generate: str = ""  # why a file has no `generation`
    seeded_cases: tuple[Case, ...] | None = None  # with the weights of `weights.seeded`. Older files have `None`.
    ops: "Manifest | None" = None  # of the program of its isolated ops, whose weights and inputs are all seeded


@dataclass(frozen=True)
class Generation:
    """What a language model needs to generate."""

    step: Manifest  # of the program for one step. It reads the file's weights, and has no reference of its own.
    longest: int | None = None  # tokens
    defaults: dict[str, Any] = field(default_factory=dict)  # from its generation config
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # which the template may name
