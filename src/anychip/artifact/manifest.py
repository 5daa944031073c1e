"""The manifest: the schema of a file's table of contents.

Each field has a wire name, which is fixed whatever it is called here. A field may be added, with a default.
"""

import re
from collections import Counter
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from anychip.artifact.launch_plan import NO_RECORDER
from anychip.artifact.metadata import Metadata
from anychip.core.lora import AdapterRoom
from anychip.core.paging import CacheGroup
from anychip.core.program import Derivation, Origin, Program, Signature, TensorSpec
from anychip.core.records import replace
from anychip.preprocessing.vision import VisionSettings
from anychip.weights.layouts import Layout

GENERATION_STEP = "generation-step"  # an entry. No method's name has a hyphen.

# What an entry is for: to be called by its name, to take one step of generation, to check each heavy op on its own, or
# to return the value that leaves each PyTorch module.
Kind = Literal["method", "step", "ops", "traced"]


class SiteChoice(Struct, frozen=True):
    """The kernel, or the fallback, that runs one heavy op."""

    op: str = field(name="op")
    module: str = field(name="module")  # its path in the PyTorch model
    kernel: str | None = field(name="kernel")  # `None` for IREE's own code
    detail: str = field(name="detail")  # the kernel's configuration, or why there is no kernel
    symbol: str = field(name="symbol", default="")  # the kernel's, in the code
    other_symbols: tuple[str, ...] = field(name="other_symbols", default=())  # of the kernels for smaller calls
    needs: tuple[str, ...] = field(name="needs", default=())  # from the runtime, since it has no kernel


def any_layer(module: str) -> str:
    """A module's path with its layers' numbers as `*`, so that the repeats of a layer have one name."""
    return re.sub(r"(?<=\.)\d+\b", "*", module) or "(top)"


class Binding(Struct, frozen=True):
    """The parameter `key` of a module is `weight` in `layout`."""

    key: str = field(name="key")
    weight: str = field(name="weight")
    layout: Layout = field(name="layout")


class KernelSite(Struct, frozen=True):
    """One distinct site that a kernel took, for tuning."""

    site: dict[str, Any] = field(name="site")  # `kernels.sites` has its schema, which loading does not need
    sizes: dict[str, str] = field(name="sizes")  # each of the site's sizes, as a product of the program's


class KernelCost(Struct, frozen=True):
    """The least that one launch must do, in terms of the program's sizes."""

    symbols: tuple[str, ...] = field(name="symbols")  # of its kernel, or of one for each band
    bytes: str = field(name="bytes")  # read and written
    operations: str = field(name="operations", default="0")  # of its products, which count two each
    arithmetic: str = field(name="arithmetic", default="")  # the type that those are multiplied in


class Module(Struct, frozen=True):
    """The code for one target."""

    target: str = field(name="target")
    requires: tuple[str, ...] = field(name="requires")
    rank: int = field(name="rank")
    toolchain: str = field(name="toolchain")  # the release that it is for, such as "IREE 3.14.0"
    bindings: tuple[Binding, ...] = field(name="bindings")
    sites: tuple[SiteChoice, ...] = field(name="sites")
    # The devices on which the compile saw it agree with PyTorch.
    checked_on: tuple[str, ...] = field(name="checked_on", default=())
    notes: tuple[str, ...] = field(name="notes", default=())
    plain: bool = field(name="plain", default=False)  # built on the plain path
    # `main` takes a buffer for its intermediate values, after its other arguments.
    workspace: bool = field(name="workspace", default=False)
    kernel_sites: tuple[KernelSite, ...] = field(name="kernel_sites", default=())
    costs: tuple[KernelCost, ...] = field(name="costs", default=())
    plan_version: int | None = field(name="plan_version", default=None)  # of its launch plan, if it has one
    no_plan: str = field(name="no_plan", default=NO_RECORDER)  # or else why not, for users

    def noted(self, note: str) -> "Module":
        return replace(self, notes=(*self.notes, note))

    @property
    def backend(self) -> str:
        return self.target.partition(":")[0]

    @property
    def compiler(self) -> str:
        """The name of what generated the code that no kernel covers, such as "IREE"."""
        return self.toolchain.partition(" ")[0] or self.backend

    @property
    def status(self) -> str:
        return f"agrees with PyTorch on {', '.join(self.checked_on)}" if self.checked_on else "compiled, not run"


class BuiltModule(NamedTuple):
    """The result of building a program for a target: a module, and the bytes of its sections."""

    module: Module
    code: bytes
    plan: bytes = b""
    baked: bytes = b""  # code that holds a copy of the file's weights, and so goes wherever those go


class ExpectedOutput(Struct, frozen=True):
    """One output of PyTorch. Its section holds the elements at `reference.sample_positions`."""

    spec: TensorSpec = field(name="spec")
    samples: int = field(name="samples")
    tolerance: float = field(name="tolerance")
    outliers: float = field(name="outliers", default=0.0)  # the share of elements that may be off by any amount


class Case(Struct, frozen=True):
    """One reference call. Each input's section holds a run of elements, which repeats to fill the input."""

    inputs: tuple[TensorSpec, ...] = field(name="inputs")
    outputs: tuple[ExpectedOutput, ...] | None = field(name="outputs")  # `None` if the compile had no weights
    continues: bool = field(name="continues", default=False)  # it starts from the state that the last call left
    # For a call far larger than the example, about how many operations it takes.
    work: int = field(name="work", default=0)
    # The state that it starts from, if not the model's first. It is stored as the inputs are.
    state: tuple[TensorSpec, ...] = field(name="state", default=())
    # The logits with the adapters of `weights.seeded_adapters`, for a step that has room for those.
    adapted: ExpectedOutput | None = field(name="adapted", default=None)
    gains: tuple[float, ...] = field(name="gains", default=())  # of those adapters, for each module


class LayerCost(Struct, frozen=True):
    """One quantized weight. The signal-to-noise ratios, in decibels, are of its product."""

    modules: tuple[str, ...] = field(name="modules")  # several, if they are joined
    scheme: str = field(name="scheme")
    bytes: int = field(name="bytes")
    alone: float | None = field(name="alone", default=None)  # given the float model's input
    so_far: float | None = field(name="so_far", default=None)  # given the quantized model's


class QuantizationCost(Struct, frozen=True):
    """The bytes that quantization saved and the accuracy that it lost, as the compile measured it in PyTorch."""

    scheme: str = field(name="scheme")
    calibrated: bool = field(name="calibrated")
    float_bytes: int = field(name="float_bytes")
    bytes: int = field(name="bytes")
    measured_on: str = field(name="measured_on")
    # Relative to the float model, by output. Empty if there were no weights.
    errors: dict[str, float] = field(name="errors")
    layers: tuple[LayerCost, ...] = field(name="layers")

    def __str__(self) -> str:
        counts = ", ".join(f"{n} in {scheme}" for scheme, n in Counter(layer.scheme for layer in self.layers).items())
        words = f"quantized {self.scheme}{', calibrated' * self.calibrated} (layers: {counts}): "
        words += f"{self.bytes / 1e6:.1f} MB of weights, {self.bytes / self.float_bytes:.2f} of the float model's"
        if not self.errors:
            return words
        worst = max(self.errors, key=self.errors.__getitem__)
        return f"{words}; relative error {self.errors[worst]:.2g} in {worst} against it, on {self.measured_on}"


class SiteIndex(Struct, frozen=True):
    """The `number`th of the `Module.sites` that are in `module`."""

    module: str = field(name="module")
    number: int = field(name="number")


class Probe(Struct, frozen=True):
    """One value that traced code returns. `id` is its place in the program, so it is the same on every machine."""

    id: str = field(name="id")
    op: str = field(name="op")
    origin: Origin = field(name="origin")
    dtype: str = field(name="dtype")
    feeds: tuple[str, ...] = field(name="feeds", default=())  # the nearest probes that it is computed from
    sites: tuple[SiteIndex, ...] = field(name="sites", default=())  # the heavy ops between those and this one


class Entry(Struct, frozen=True):
    """A named function in a file, with its program, signature, code and reference.

    Two entries that name the same weight read the same bytes. Only constants, and the made-up weights of an "ops"
    entry, are an entry's own.
    """

    name: str = field(name="name")
    kind: Kind = field(name="kind")
    program: Program = field(name="program")  # its MLIR is in a section
    modules: tuple[Module, ...] = field(name="modules", default=())
    of: str | None = field(name="of", default=None)  # the entry that it is made from, unless it is a method
    cases: tuple[Case, ...] = field(name="cases", default=())  # a step has none, and is checked against its method's
    # Of the weights that the cases were computed with.
    fingerprint: str | None = field(name="fingerprint", default=None)
    # With the weights of `weights.seeded`. Format 1 has `None`.
    seeded_cases: tuple[Case, ...] | None = field(name="seeded_cases", default=None)
    probes: tuple[Probe, ...] = field(name="probes", default=())  # what traced code also returns
    # For each of the file's targets that could not build a step, the reason.
    unbuilt: dict[str, str] = field(name="unbuilt", default_factory=dict)

    @property
    def signature(self) -> Signature:
        return self.program.signature

    @property
    def targets(self) -> list[str]:
        return [module.target for module in self.modules]

    @property
    def file_weights(self) -> dict[str, Derivation]:
        """The weights that it reads from the file's own, or from `weights=`."""
        weights = {} if self.kind == "ops" else self.program.weights
        return {name: derivation for name, derivation in weights.items() if not self.program.is_constant(name)}

    def module(self, target: str) -> Module:
        return next(module for module in self.modules if module.target == target)

    def with_module(self, module: Module) -> "Entry":
        """A copy with `module` in place of its target's, or else last."""
        modules = {each.target: each for each in (*self.modules, module)}
        unbuilt = {target: reason for target, reason in self.unbuilt.items() if target not in modules}
        return replace(self, modules=tuple(modules.values()), unbuilt=unbuilt)

    def section(self, name: str) -> str:
        """The file's name for one of this entry's own sections."""
        return f"entry/{self.name}/{name}"


class GenerationSettings(Struct, frozen=True):
    """A language model's settings for generating."""

    max_length: int | None = field(name="max_length", default=None)  # tokens
    defaults: dict[str, Any] = field(name="defaults", default_factory=dict)  # from its generation config
    chat_template: str | None = field(name="chat_template", default=None)
    response_template: dict[str, Any] | None = field(name="response_template", default=None)  # as transformers has it
    special_tokens: dict[str, str] = field(name="special_tokens", default_factory=dict)  # which the template may name
    groups: tuple[CacheGroup, ...] = field(name="groups", default=())  # if none, all layers have full attention
    encoder: str | None = field(name="encoder", default=None)  # the method that makes the step's embeddings
    languages: dict[str, str] = field(name="languages", default_factory=dict)  # Whisper's codes, by name
    vision: VisionSettings | None = field(name="vision", default=None)  # if its prompts may have images
    cannot_see: str = field(name="cannot_see", default="")  # why they may not, although it has a vision tower
    lora: AdapterRoom | None = field(name="lora", default=None)  # if requests may choose adapters


class Manifest(Struct, frozen=True):
    """The table of contents of a file: its entries, and the facts that they share."""

    name: str = field(name="name")
    anychip: str = field(name="anychip")  # the release that wrote it
    entries: dict[str, Entry] = field(name="entries", default_factory=dict)  # by name. The first is a method.
    layouts: dict[str, Layout] = field(name="layouts", default_factory=dict)  # how each weight is stored
    metadata: Metadata = field(name="metadata", default_factory=Metadata)
    quantization: QuantizationCost | None = field(name="quantization", default=None)
    generation: GenerationSettings | None = field(name="generation", default=None)  # if it has a step
    cannot_generate: str = field(name="cannot_generate", default="")  # why it has none

    @property
    def lora(self) -> AdapterRoom | None:
        return self.generation.lora if self.generation else None
