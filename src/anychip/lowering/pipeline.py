"""The two stages of lowering: one that all targets share, and one for each."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from anychip.artifact.manifest import Binding, KernelCost, KernelSite, SiteChoice
from anychip.core.program import Origin, Program
from anychip.core.records import replace
from anychip.core.target import IreeTarget
from anychip.errors import AnychipError, CompileError, RefusalError
from anychip.kernels.launch import CodeObject, Launch, Ptx, ShaderCode, VectorCode
from anychip.kernels.loops import generators
from anychip.kernels.tuning_table import TuningTable
from anychip.lowering.custom.user_kernels import UserKernels
from anychip.lowering.fusion import Fusion
from anychip.lowering.ir import rewriter
from anychip.lowering.ir.graph import Module
from anychip.lowering.ir.rewriter import Pass
from anychip.lowering.passes.fuse.fuse_attention import fuse_attention
from anychip.lowering.passes.fuse.fuse_convolution import fuse_convolution
from anychip.lowering.passes.fuse.fuse_epilogue import fuse_epilogue
from anychip.lowering.passes.fuse.fuse_gates import fuse_gates
from anychip.lowering.passes.fuse.fuse_head_norm import fuse_head_norm
from anychip.lowering.passes.fuse.fuse_linear import fuse_linear
from anychip.lowering.passes.fuse.fuse_norm import fuse_norm
from anychip.lowering.passes.fuse.fuse_rotary import fuse_rotary
from anychip.lowering.passes.fuse.join_projections import join_projections
from anychip.lowering.passes.fuse.join_recurrent_weights import join_recurrent_weights
from anychip.lowering.passes.fuse.join_rotaries import join_rotaries
from anychip.lowering.passes.fuse.stack_experts import stack_experts
from anychip.lowering.passes.legalize.bind_weights import Binder
from anychip.lowering.passes.legalize.expand_activations import expand_activations
from anychip.lowering.passes.legalize.expand_ops import expand_ops
from anychip.lowering.passes.legalize.flatten_matmul import flatten_matmul
from anychip.lowering.passes.legalize.gather_from_codes import gather_from_codes
from anychip.lowering.passes.legalize.gather_from_panels import gather_from_panels
from anychip.lowering.passes.legalize.inline_calls import inline_calls
from anychip.lowering.passes.legalize.lower_bitcasts import lower_bitcasts
from anychip.lowering.passes.legalize.lower_dynamic_views import lower_dynamic_views
from anychip.lowering.passes.legalize.lower_while_loops import lower_while_loops
from anychip.lowering.passes.legalize.pack_gather_sources import pack_gather_sources
from anychip.lowering.passes.legalize.scale_tiny_constants import refuse_tiny_constants, scale_tiny_constants
from anychip.lowering.passes.legalize.separate_crossed_reads import separate_crossed_reads
from anychip.lowering.passes.legalize.separate_scattered_values import separate_scattered_values
from anychip.lowering.passes.legalize.shield_carried_tensors import shield_carried_tensors
from anychip.lowering.passes.legalize.shield_constants import shield_constants
from anychip.lowering.passes.legalize.widen_narrow_floats import widen_narrow_floats
from anychip.lowering.passes.precision.widen_norms import widen_norms
from anychip.lowering.passes.select.select_kernels import Selection
from anychip.lowering.passes.simplify.align_inputs import align_inputs
from anychip.lowering.passes.simplify.find_windows import find_windows
from anychip.lowering.passes.simplify.fold_scales import fold_scales
from anychip.lowering.passes.simplify.fold_score_scale import fold_score_scale
from anychip.lowering.passes.simplify.group_heads import group_heads
from anychip.lowering.passes.simplify.name_activations import name_activations
from anychip.lowering.passes.simplify.simplify_mask import simplify_mask
from anychip.lowering.passes.simplify.simplify_views import simplify_views
from anychip.lowering.passes.simplify.unflatten_batches import unflatten_batches
from anychip.ops.base import registry
from anychip.ops.custom import CUSTOM
from anychip.weights.layouts import Layout

SHARED = (
    simplify_views,
    unflatten_batches,
    simplify_views,
    fuse_attention,
    simplify_views,
    fold_score_scale,
    simplify_views,
    group_heads,
    simplify_mask,
    fuse_norm,
    name_activations,
    fuse_rotary,
    fuse_linear,
    join_recurrent_weights,
    stack_experts,
    fuse_convolution,
    fold_scales,
    fuse_epilogue,
    simplify_views,
    fuse_gates,
    join_projections,
    widen_norms,
)
# An adapter's term would need the scales that are folded into its layer, which a file does not keep.
SHARED_FOR_ADAPTERS = tuple(
    replace(each, roots=each.roots - {"anychip.linear"}) if each is fold_scales else each for each in SHARED
)
# Without its optimisations, the shared stage still has to take over the ops that torch-mlir lowers wrongly.
PLAIN = (
    replace(fuse_attention, roots=frozenset({"aten.scaled_dot_product_attention"})),
    replace(fuse_norm, roots=frozenset({"aten.layer_norm", "aten.rms_norm"})),
)
# Quantization and adapters need these, on the plain path too.
LAYERS = (fuse_linear, join_recurrent_weights, stack_experts, fuse_convolution)
EXPAND = (gather_from_codes, expand_ops, expand_activations)
BEFORE_FUSION = (gather_from_panels, *EXPAND, flatten_matmul)
LEGALISE = (
    widen_narrow_floats,
    simplify_views,
    separate_crossed_reads,
    separate_scattered_values,
    pack_gather_sources,
    shield_constants,
    lower_bitcasts,
    lower_dynamic_views,
    shield_carried_tensors,
    lower_while_loops,
)
_SUFFIXES = {VectorCode: "mlir", Ptx: "ptx", CodeObject: "s", ShaderCode: "mlir"}
OPS_FILE = "anychip-ops"
# After one of these a size may depend on a tensor's values, and the size of the workspace is not known in advance.
# Nor is it with a branch or a loop.
_READ_BACKS = ("aten.item", "aten._local_scalar_dense", "aten.Int.Tensor", "aten.Bool.Tensor", "aten.Float.Tensor")


@dataclass(frozen=True)
class LoweredProgram:
    """A program that has been lowered for one target: the IR that iree-compile takes, and its kernels."""

    target: IreeTarget
    mlir: str
    flags: tuple[str, ...]
    bindings: tuple[Binding, ...]
    sites: tuple[SiteChoice, ...]
    ops: list[tuple[str, Origin]]  # by line of OPS_FILE
    workspace: bool
    kernel_sites: tuple[KernelSite, ...]
    launches: Mapping[str, Launch] = field(default_factory=dict)  # by name
    results: int = 0  # how many the runtime reads
    donated: int = 0  # as in the signature
    overwritten: tuple[int, ...] = ()  # as in the signature
    costs: tuple[KernelCost, ...] = ()


def optimise(
    program: Program,
    passes: Iterable[Pass],
    dump: Path | None = None,
    kinds: Mapping[str, Hashable] | None = None,
    frozen: Collection[str] = (),
    verbatim: Collection[str] = (),
) -> Program:
    """The shared stage. It may change weights, and its result is the program that the file keeps.

    `kinds`, `frozen` and `verbatim` are as in `Module`.
    """
    module = _parse(program)
    module.kinds, module.frozen, module.verbatim = kinds or {}, frozen, verbatim
    _run(module, passes, dump)
    used = {op.attribute("key") for op in module.ops() if op.name == "anychip.weight"} | {*program.signature.state}
    weights = {name: derivation for name, derivation in module.weights.items() if name in used}
    needed = {name for derivation in weights.values() for name in derivation.source_names()}
    sources = {name: source for name, source in program.sources.items() if name in needed}
    return replace(program, mlir=module.text(), weights=weights, sources=sources)


def lower(
    program: Program,
    target: IreeTarget,
    dump: Path | None = None,
    tuning: TuningTable | None = None,
    operators: UserKernels | None = None,
    stored: Mapping[str, Layout] | None = None,
) -> LoweredProgram:
    """The per-target stage. It loses nothing: it picks kernels and layouts, and legalises the rest.

    `stored` has the layouts in which other entries read some of the weights.
    """
    module, binder = _parse(program), Binder()
    module.stored = stored or {}
    fusion = Fusion(*found, target.loops.translation) if (found := generators.find(target)) else None
    waiting = fusion.placeholders if fusion and fusion.generator.host else None
    tf32 = program.precision == "tf32"
    selection = Selection(target, tuning or TuningTable(), tf32, operators or UserKernels(), waiting)
    windows = (find_windows,) if not target.vectors and not target.plain else ()
    heads = (fuse_head_norm, join_rotaries) if target.triton and not target.plain else ()
    aligning = (align_inputs,) if target.triton and fusion else ()
    custom = selection.for_users_ops(), replace(expand_ops, roots=frozenset({CUSTOM.name}))

    def refuse_tiny(module: Module) -> None:
        refuse_tiny_constants(module, target.name)

    tiny = (widen_narrow_floats, scale_tiny_constants, refuse_tiny) if target.loops.relaxed else ()
    calls = (inline_calls,) if module.private else ()
    gemv = (selection.for_one_row(),) if target.triton and program.signature.donated else ()
    early = (*calls, *custom, *windows, *heads, *aligning, *gemv, selection.as_pass(), *BEFORE_FUSION, *tiny)
    _run(module, (*early, *(fusion.passes() if fusion else ()), *LEGALISE, binder.as_pass()), dump)
    launches = selection.launches | (fusion.launches if fusion else {})
    for name, launch in launches.items() if dump else ():
        _write(dump, f"kernels/{name}.{_SUFFIXES[type(launch.code)]}", launch.code.text)
    flags: tuple[str, ...] = (f"--iree-input-demote-f64-to-f32={str(not _needs_doubles(module, target)).lower()}",)
    # IREE 3.14 cannot compile a bf16 constant that it has inlined, and our loops read no inlined table.
    if program.precision == "bf16" or target.loops.takes != "gathers":
        flags += ("--iree-flow-inline-constants-max-byte-length=0",)
    workspace = target.workspace and not any(op.name in _READ_BACKS or op.has_blocks for op in module.ops())
    ops = rewriter.number_ops(module, OPS_FILE)
    bindings, sites = tuple(binder.bindings.values()), tuple(selection.choices)
    signature = program.signature
    results = len(signature.result_names) + bool(signature.faults)
    kernels = selection.kernel_sites, launches
    lowered = LoweredProgram(target, module.text(), flags, bindings, sites, ops, workspace, *kernels)
    costs = (*selection.costs, *(fusion.costs if fusion else ()))
    return replace(lowered, results=results, donated=signature.donated, overwritten=signature.overwritten, costs=costs)


def expand(
    program: Program, passes: Iterable[Pass] = (), dump: Path | None = None, keep: Collection[str] = ()
) -> Module:
    """The program as one function of PyTorch's ops and `anychip.weight`, for a backend with its own code generator.

    `passes` are the backend's. They see the fused ops, and may replace those that it has a better way to run.
    The ops that are named in `keep` stay whole.
    """
    module = _parse(program)
    calls = (inline_calls,) if module.private else ()
    expansions = (replace(each, roots=each.roots.difference(keep)) for each in EXPAND)
    _run(module, (*calls, *passes, *expansions), dump)
    return module


def _needs_doubles(module: Module, target: IreeTarget) -> bool:
    """Whether the module has f64 tensors.

    Python's floats are f64 too, but without f64 tensors they only ever meet narrower ones, and may be narrowed.
    """
    for op in module.ops():
        if any(value.is_tensor and value.dtype == "f64" for value in op.operands):
            if "f64" in target.lacks:
                raise CompileError(
                    f"{target.name} has no f64 arithmetic, which {op.name} needs {op.origin}.\n"
                    "Compile with dtype='f32', or leave that target out."
                )
            return True
    return False


def _parse(program: Program) -> Module:
    module = Module(program.mlir, program.weights)
    for op in module.ops():
        registry.verify(op)
    rewriter.remove_dead_ops(module)
    return module


def _run(module: Module, passes: Iterable[Pass | Callable[[Module], None]], dump: Path | None) -> None:
    """A pass that is a function edits the module as a whole."""
    if dump:
        _write(dump, "00-input.mlir", module.text(locations=False))
    for number, rewrite in enumerate(passes, 1):
        name, code = (rewrite.name, rewrite.rule) if isinstance(rewrite, Pass) else (rewrite.__name__, rewrite)
        try:
            rewriter.apply(module, rewrite) if isinstance(rewrite, Pass) else rewrite(module)
        except AnychipError:
            raise
        except Exception as error:  # a bug of ours, which the plain path may get round
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            if not code.__module__.startswith("anychip."):
                raise RefusalError(f"The pass {name} failed: {cause}\n--verbose shows where.") from error
            raise CompileError(f"The pass {name} failed: {cause}\nThis is a bug in anychip.") from error
        if dump:
            _write(dump, f"{number:02}-{name}.mlir", module.text(locations=False))


def _write(folder: Path | None, name: str, text: str) -> None:
    path = Path(folder or "", name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    except OSError as error:
        raise CompileError(f"Cannot write {path}: {error.strerror}.") from error
