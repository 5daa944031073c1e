"""Compile a plan with Triton, and describe the result as a launch."""

import functools
import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from anychip.core.target import TritonChip
from anychip.kernels.launch import CodeObject, Launch, Ptx, Sizes
from anychip.kernels.sites import STRIDES
from anychip.kernels.triton import hsaco, ptx
from anychip.kernels.triton.plan import Constant, KernelPlan, is_hopper, source

POINTERS = {
    "f16": "*fp16",
    "bf16": "*bf16",
    "f32": "*fp32",
    "bool": "*u8",
    "i8": "*i8",
    "u8": "*u8",
    "i16": "*i16",
    "i32": "*i32",
    "i64": "*i64",
    "f64": "*fp64",
    "fp8": "*fp8e4nv",
}
_KNOBS = threading.Lock()  # Triton's settings are global


@dataclass(frozen=True)
class _Parameter:
    name: str
    type: str
    multiple: int  # of bytes, for a pointer


@dataclass(frozen=True)
class _Compiled:
    name: str
    code: Ptx | CodeObject
    scratch: int  # bytes for each program


def compile_plan(plan: KernelPlan, chip: TritonChip) -> Launch | None:
    """The plan's launch, or `None` if the code needs more shared memory than `chip` has."""
    buffers = {name: dtype for name, dtype in plan.buffers.items() if dtype}
    passed = {name: size for name, size in plan.sizes.items() if size.value is None}
    parameters = [_Parameter(name, POINTERS[dtype], 16) for name, dtype in buffers.items()]
    for name, size in passed.items():
        multiple = next(step for step in (16, 8, 4, 2, 1) if size.divisible_by(step))
        unsigned = name.endswith(STRIDES) and (plan.generated or not plan.function)  # a stride needs all 32 bits
        parameters.append(_Parameter(name, "u32" if unsigned else "i32", multiple))
    constants = {
        **{name: None for name in plan.buffers if name not in buffers},
        **{name: size.value for name, size in plan.sizes.items() if name not in passed},
        **plan.constants,
    }
    options = plan.warps, plan.stages, plan.cluster, plan.registers, plan.keeps_card, plan.by_warp, plan.generated
    compiled = _compile(plan.function or plan.kernel, tuple(parameters), tuple(constants.items()), *options, chip)
    if compiled is None:
        return None

    def scratch(sizes: Sizes) -> object:
        return plan.count_programs(sizes) * compiled.scratch + 2 * ptx.SCRATCH_ALIGNMENT + plan.second_bytes(sizes)

    return Launch(
        kernel=f"triton.{plan.kernel}",
        config=plan.config,
        name=compiled.name,
        code=compiled.code,
        inputs=tuple(plan.reads.get(name, name) for name in buffers)[: list(buffers).index(plan.results[0])],
        sizes=tuple(passed),
        grid=lambda sizes: (plan.count_programs(sizes), 1, 1),
        scratch=scratch if compiled.scratch else plan.second_bytes if plan.second_result else None,
        layouts=plan.layouts,
        results=len(plan.results),
    )


@contextmanager
def _without_wgmma() -> Iterator[None]:
    """Compile without wgmma. Triton takes this setting from the environment alone."""
    name = "DISABLE_MMA_V3"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({name: before} if before else {})


def _unused_stages(chip: TritonChip) -> tuple[str, ...]:
    """The stages of Triton's compile to skip.

    The code has yet to be edited, so what Triton assembles is not used. Where we assemble none, it is a check.
    """
    return ("amdgcn", "hsaco") if chip.is_amd else ("cubin",) * (is_hopper(chip) and ptx.can_assemble())


@contextmanager
def _leaving_out(unused: tuple[str, ...]) -> Iterator[None]:
    """Skip those stages. Kernels that other threads compile meanwhile get them all."""
    from triton import knobs

    thread, theirs = threading.get_ident(), knobs.runtime.add_stages_inspection_hook

    def nothing(_: object, metadata: dict[str, Any]) -> bytes:
        metadata.setdefault("name", "")
        return b""

    def hook(*given: Any) -> Any:
        if threading.get_ident() != thread:
            return theirs(*given) if theirs else ("", "")
        if given:
            given[1].update(dict.fromkeys(unused, nothing))
        return repr(unused), repr(unused)  # releases after 3.6 add these to their cache's keys

    knobs.runtime.add_stages_inspection_hook = hook
    try:
        yield
    finally:
        knobs.runtime.add_stages_inspection_hook = theirs


@functools.cache
def _compile(
    kernel: Any,
    parameters: tuple[_Parameter, ...],
    constants: tuple[tuple[str, Constant], ...],
    warps: int,
    stages: int,
    cluster: int,
    registers: int | None,
    keeps_card: bool,
    by_warp: bool,
    generated: bool,
    chip: TritonChip,
) -> _Compiled | None:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.experimental.gluon._runtime import GluonASTSource

    function = source(kernel) if isinstance(kernel, str) else kernel
    names: list[str] = function.arg_names
    types = {parameter.name: parameter.type for parameter in parameters}
    signature = {name: types.get(name, "constexpr") for name in names}
    hints = {(names.index(p.name),): [["tt.divisibility", p.multiple]] for p in parameters if p.multiple > 1}
    target = GPUTarget(chip.backend, chip.arch, chip.warp_size)
    options: dict[str, object] = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": not generated}
    options |= {"enable_reflect_ftz": False} if generated and not chip.is_amd else {}
    options |= {"maxnreg": registers} if registers else {}
    # Triton's own assembly is at most a check, so it is not optimised.
    options |= {"ptx_version": ptx.version(chip), "ptx_options": "-O0"} if not chip.is_amd else {}
    language = GluonASTSource if function.is_gluon() else ASTSource
    # A user may also launch their own kernel through Triton, which would find our empty stages in its cache.
    is_ours = generated or isinstance(kernel, str)
    unused = _unused_stages(chip) if is_ours and not triton.knobs.compilation.dump_ir else ()
    with (
        _KNOBS,
        triton.knobs.compilation.scope(),
        _leaving_out(unused) if unused else nullcontext(),
        _without_wgmma() if by_warp else nullcontext(),
    ):
        triton.knobs.compilation.disable_line_info = True  # line info holds the source's path
        result = triton.compile(language(function, signature, dict(constants), hints), target, options)
    metadata = result.metadata
    if metadata.shared > chip.shared_memory:
        return None

    # Triton declares the kernel's own parameters in the source's order, and then its scratch pointer.
    declared = [name for name in names if name in types]
    order = [declared.index(parameter.name) for parameter in parameters]
    threads = metadata.num_warps * chip.warp_size

    def named(text: str) -> str:
        digest = hashlib.sha256(f"{threads} {metadata.shared} {text}".encode()).hexdigest()
        return f"triton_{function.__name__}_{digest[:12]}"

    if chip.is_amd:
        name = named(text := hsaco.pin_products(hsaco.edit(result.asm["llir"], order, metadata.shared)))
        return _Compiled(
            name, hsaco.assemble(text, name, make_backend(target).parse_options(options), metadata.shared), 0
        )
    text = ptx.strip_comments(result.asm["ptx"])
    if metadata.global_scratch_size:
        text = ptx.align_pointer(text, len(declared))
        if "parts" in declared:  # a launch has one scratch buffer
            text = ptx.redirect(text, len(declared), declared.index("parts"))
        else:
            order.insert(sum(parameter.type.startswith("*") for parameter in parameters), len(declared))
    text = ptx.keep_parameters(text, order)
    text = text if function.is_gluon() else ptx.drain_products(text)
    text = ptx.in_clusters(text, cluster) if cluster > 1 else text
    name = named(text := ptx.overlapping(text, keeps_card) if is_hopper(chip) else text)
    text = ptx.rename(text, name)
    code = Ptx(text, threads, metadata.shared, ptx.assemble(text) if is_hopper(chip) else b"", is_hopper(chip))
    return _Compiled(name, code, metadata.global_scratch_size)
