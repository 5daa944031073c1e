"""The CPU kernels against float64 references, on this machine's main instruction set. full/kernels has the rest."""

import ctypes
import functools
import mmap
from pathlib import Path

import iree.runtime as rt
import numpy as np
import pytest
import torch
from cases.vector_kernels import (
    ACTIVATIONS,
    Call,
    Case,
    attention,
    batched,
    convolution,
    elementwise,
    linear,
    norm,
    pooling,
    rotary,
)
from iree.compiler import compile_str

from anychip.core.dtypes import NUMPY, Array
from anychip.core.records import replace
from anychip.core.target import Target, VectorUnit
from anychip.kernels import offer
from anychip.kernels.dsl import elementary
from anychip.kernels.launch import Launch
from anychip.kernels.sites import Attention, Linear, Norm, Size
from anychip.lowering.iree.executables import declare, entry_point
from anychip.targets.cpu.device import WORKER_FLAGS
from anychip.targets.cpu.targets import TARGETS, architecture
from anychip.weights.layouts import ALIGNMENT, PLAIN

CPUINFO = Path("/proc/cpuinfo")
FEATURES = {architecture(), *(CPUINFO.read_text().split() if CPUINFO.exists() else ())}
RUNNABLE = [target for target in TARGETS if target.requires <= FEATURES]
# Code shaped for NEON is ordinary vector code, so any processor can check its logic.
NEON_SHAPED = replace(RUNNABLE[0], name="four lanes", kernels=(VectorUnit(4, 32),))
MAIN = next(target for target in RUNNABLE if not target.only_for)

rt.flags.parse_flags(*WORKER_FLAGS)
CONFIG = rt.Config(device=rt._binding.create_hal_driver("local-task").create_default_device())

ROUNDING = {"f32": 2.0**-24, "f16": 2.0**-11, "bf16": 2.0**-8}  # the relative error of one correct rounding
ARITHMETIC = 2e-6  # what f32 arithmetic may add, relative to the largest result
SLACK = 64  # elements after each result, which must not be written
UNWRITTEN = 77


ROWS = [1, 2, 3, 4, 5, 6, 17, 32, 203]  # 32 rows of any width end exactly at the fence
LENGTHS = [(1, 1), (1, 160), (3, 77), (17, 17), (64, 64), (131, 70), (70, 131), (96, 96)]
IMAGES = [(1, 1, 1), (2, 3, 2), (1, 8, 8), (3, 13, 35)]
JOINED = {"bias": True, "activation": "relu", "residual": True, "residual_first": True}
KERNELS = {
    "linear": linear("f32", 128, 128, ROWS),
    "linear tails": linear("f32", 531, 83, ROWS, bias=True, activation="gelu", residual=True),
    "linear tiny": linear("f32", 1, 1, [7], known=True, bias=True, activation="relu"),
    "linear narrow": linear("f32", 5, 35, [100], known=True, activation="gelu_tanh"),
    "linear deep": linear("f32", 8192, 24, [8], known=True, residual=True),
    "linear wide": linear("f32", 16, 49152, [1], known=True, activation="tanh"),
    "linear f16": linear("f16", 531, 83, ROWS, bias=True, activation="silu", residual=True),
    "linear bf16": linear("bf16", 67, 144, [103], known=True, bias=True, activation="gelu", residual=True),
    "linear paired": linear("bf16", 1100, 83, ROWS, bias=True, residual=True),
    "linear gated": linear("f32", 300, 80, [1, 50], gated=True, bias=True, activation="silu"),
    "linear gated bf16": linear("bf16", 64, 48, [9], known=True, gated=True, activation="gelu_tanh"),
    "batched": batched("f32", [(1, 1, 1), (5, 64, 16), (137, 131, 70)]),
    "batched transposed": batched("bf16", [(140, 133, 21)], transposed=True, known=True),
    "convolution stem": convolution("f32", 3, 20, (7, 2, 1, 3), IMAGES, bias=True, activation="relu"),
    "convolution pointwise": convolution("f32", 24, 144, (1,), [(2, 40, 41)], known=True, unpadded=True, **JOINED),
    "convolution padded point": convolution("f16", 5, 7, (1, 1, 1, 1), [(1, 3, 4)], known=True),
    "convolution long line": convolution("f32", 3, 32, (3, 2, 2, 1), [(2, 6, 251)], (3, 2, 1, 1), known=True, **JOINED),
    "convolution deep": convolution("f32", 200, 16, (3, 2, 1, 1), [(2, 6, 7)], known=True, residual=True),
    "convolution dilated": convolution("f32", 40, 9, (2, 1, 3, 2), [(1, 9, 11)], (5, 3, 2, 4), known=True),
    "convolution grouped": convolution("f32", 12, 24, (3, 1, 1, 1), [(2, 5, 9)], known=True, groups=2, bias=True),
    "convolution deep groups": convolution("f32", 600, 32, (2, 2, 1, 1), [(2, 5, 4)], groups=2),
    "convolution many taps": convolution("f32", 16, 512, (31, 1, 1, 15), [(1, 2, 3)], known=True),
    "convolution multiplier": convolution("bf16", 6, 9, (3, 2), [(1, 7, 7)], known=True, groups=3),
    "convolution bf16": convolution("bf16", 6, 40, (3, 1, 1, 1), IMAGES, activation="hardswish"),
    "convolution windows": convolution("bf16", 18, 16, (3, 2, 1, 1), IMAGES, bias=True),
    "convolution bf16 deep": convolution("bf16", 202, 32, (3, 1, 1, 1), [(1, 4, 5)], known=True, **JOINED),
    "convolution sparse taps": convolution("f32", 300, 16, (3, 1, 7, 7), [(1, 9, 8)], known=True, bias=True),
    "small groups": convolution("f32", 44, 44, (3, 1, 1, 1), IMAGES, groups=11, bias=True),
    "small groups known": convolution("bf16", 32, 32, (3, 2, 1, 1), [(2, 9, 41)], known=True, groups=16, **JOINED),
    "depthwise": convolution("f32", 19, 19, (3, 1, 1, 1), IMAGES, groups=19, bias=True, activation="relu6"),
    "depthwise known": convolution("bf16", 32, 32, (5, 2, 1, 2), [(2, 9, 61)], known=True, groups=32, **JOINED),
    "depthwise long": convolution("f32", 4, 4, (2, 1, 2), [(1, 5, 40)], (13, 1, 2, 9), known=True, groups=4),
    "winograd": convolution("f32", 48, 80, (3, 1, 1, 1), IMAGES, **JOINED),
    "winograd unpadded": convolution("f16", 64, 128, (3,), [(1, 16, 11)], known=True),
    "pooling max": pooling("f32", "max", 19, (3, 2, 1, 1), IMAGES),
    "pooling mean": pooling("f16", "mean", 16, (2, 2), [(1, 6, 37)], (3, 1, 1, 1), known=True),
    "attention": attention("f32", 64, LENGTHS),
    "attention padding": attention("f32", 32, LENGTHS, mask="bool"),
    "attention causal grouped": attention("f32", 80, LENGTHS, causal=True, heads=6, kv_heads=2, scale=-0.1),
    "attention float mask": attention("f32", 5, LENGTHS, value_size=19, mask="f32", mask_form="full"),
    "attention transposed mask": attention("f32", 8, LENGTHS, mask="bool", mask_form="transposed", empty_rows="nan"),
    "attention largest": attention("f32", 512, [(35, 40)], known=True, mask="f16", mask_form="full"),
    "attention one query": attention("f32", 24, [(1, 99)], known=True, mask="f32", empty_rows="nan"),
    "attention nan": attention("f32", 16, [(2, 9), (20, 90)], poison=True),
    "attention f16": attention("f16", 20, LENGTHS, mask="f32", causal=True, scale=0.0),
    "attention bf16": attention("bf16", 64, LENGTHS, value_size=32, mask="bf16"),
    "rotary": rotary("f32", 70, 99),
    "layer norm": norm("f32", 384, [1, 100]),
    "layer norm far from zero": norm("f32", 77, [3, 500], mean=1e4),
    "layer norm constant": norm("f32", 100, [2], mean=1234.567, spread=0),
    "layer norm of one": norm("f32", 1, [5]),
    "layer norm f16": norm("f16", 5, [9], weight=False, spread=1000),
    "rms norm": norm("f32", 20001, [3], centered=False, bias=False),
    "rms norm bf16": norm("bf16", 83, [9], centered=False, bias=False),
}

_MAGNITUDES = np.concatenate([np.linspace(0, 10, 20001), np.geomspace(1e-30, 3e38, 5001), [88.7, 88.8, np.inf, np.nan]])
POINTS = np.concatenate([_MAGNITUDES, -_MAGNITUDES]).astype(np.float32)
FUNCTIONS = {
    "exp": elementwise(elementary.exp, torch.exp, "f32", POINTS),
    "erf": elementwise(elementary.erf, torch.erf, "f32", POINTS),
    "tanh": elementwise(elementary.tanh, torch.tanh, "f32", POINTS),
}
ACTIVATED = {
    f"activation {name}": elementwise(function, ACTIVATIONS[name], "f32", POINTS)
    for name, function in elementary.ACTIVATIONS.items()
}
_TIES = np.array([0x3F808000, 0x3F818000, 0x3F801000, 0x3F803000, 0x7F800001, 0xFFFFFFFF, 0x7F7FFFFF], np.uint32)
STORED = {
    dtype: elementwise(lambda x: x, lambda x: x, dtype, np.concatenate([POINTS, _TIES.view(np.float32)]))
    for dtype in ("f16", "bf16")
}
CASES = KERNELS | FUNCTIONS | ACTIVATED | STORED


def cases_for(target: Target) -> dict[str, Case]:
    """A variant's extra instructions serve one type. For the others, its kernels are those of its base."""
    others = [name for name, case in KERNELS.items() if target.only_for not in (None, case.dtype)]
    return {name: case for name, case in CASES.items() if name not in others}


def entry(number: int, case: Case, launch: Launch) -> str:
    """A function from the grid, the sizes and the buffers, as bytes, to the result."""
    scalars, buffers = ("x", "y", "z", "bytes", *launch.sizes), launch.inputs
    arguments = [f"%n_{name}: index" for name in scalars] + [f"%{name}: tensor<?xi8>" for name in buffers]
    operands = [f"%{name}" for name in buffers] + ["%out"] + [f"%n_{name}" for name in launch.sizes]
    types = [f"tensor<?xi8>{{%{name}_bytes}}" for name in buffers] + ["tensor<?xi8>{%n_bytes}"]
    lengths = "\n".join(f"%{name}_bytes = tensor.dim %{name}, %zero : tensor<?xi8>" for name in buffers)
    return f"""func.func @case{number}({", ".join(arguments)}) -> tensor<?xi8> {{
      %zero = arith.constant 0 : index
      %unwritten = arith.constant {UNWRITTEN} : i8
      {lengths}
      %out = flow.tensor.splat %unwritten : tensor<?xi8>{{%n_bytes}}
      %result = flow.dispatch {entry_point(launch)}[%n_x, %n_y, %n_z]({", ".join(operands)})
        : ({", ".join(types + ["index"] * len(launch.sizes))}) -> %out{{%n_bytes}}
      return %result : tensor<?xi8>
    }}"""


def build(target: Target, cases: list[Case]) -> bytes:
    launches = [case.launch(target.vectors) for case in cases]
    source = [declare(launch) for launch in {launch.name: launch for launch in launches}.values()]
    source += [entry(number, *pair) for number, pair in enumerate(zip(cases, launches, strict=True))]
    return compile_str("\n".join(source), extra_args=list(target.flags))


@functools.cache
def loaded(target: Target):
    context = rt.SystemContext(config=CONFIG)
    context.add_vm_module(rt.VmModule.copy_buffer(context.instance, build(target, [*cases_for(target).values()])))
    return context.modules.module


def fenced(array: Array) -> Array:
    """`array`'s bytes, as close before an unreadable page as alignment allows."""
    pages = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.int8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + pages), mmap.PAGESIZE, 0) == 0
    placed = memory[(pages - array.nbytes) // ALIGNMENT * ALIGNMENT :][: array.nbytes]
    placed[:] = array.ravel().view(np.int8)
    return placed


def in_place(placed: Array) -> rt.DeviceArray:
    """The caller must keep `placed` alive: a buffer view does not."""
    memory_type = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
    buffer = CONFIG.device.allocator.import_host_allocation(placed, int(memory_type), int(rt.BufferUsage.DEFAULT))
    return rt.DeviceArray(CONFIG.device, rt.HalBufferView(buffer, placed.shape, rt.HalElementType.INT_8))


def run(target: Target, name: str, call: Call) -> Array:
    case = CASES[name]
    launch, dtype = case.launch(target.vectors), NUMPY[case.dtype]
    buffers = [fenced(launch.layouts.get(key, PLAIN).pack(call.buffers[key])) for key in launch.inputs]
    length = call.expected.size * dtype.itemsize
    scalars = [*launch.grid(call.sizes), length + SLACK * dtype.itemsize, *(call.sizes[key] for key in launch.sizes)]
    function = loaded(target)[f"case{list(cases_for(target)).index(name)}"]
    result = function(*map(int, scalars), *map(in_place, buffers)).to_host().copy()
    assert (result[length:] == UNWRITTEN).all()
    return result[:length].view(dtype).astype(np.float64).reshape(call.expected.shape)


@pytest.fixture
def target():
    return MAIN


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_matches_float64(target, name):
    if name not in cases_for(target):
        base = next(each for each in RUNNABLE if target.name.startswith(f"{each.name}-"))
        assert KERNELS[name].launch(target.vectors).code == KERNELS[name].launch(base.vectors).code
        return
    for call in KERNELS[name].calls:
        scale = np.abs(np.nan_to_num(call.expected)).max()
        rounding = ROUNDING[KERNELS[name].dtype]
        result, slack = run(target, name, call), ARITHMETIC * scale
        if name == "attention bf16" and target.vectors.bf16_dot:  # the softmax's weights are rounded once too
            slack += rounding / 2 * np.abs(call.buffers["v"].astype(np.float32)).max()
        np.testing.assert_allclose(result, call.expected, rounding, slack, err_msg=str(call.sizes))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_within_three_ulp(target, name):
    (call,) = FUNCTIONS[name].calls
    expected = np.where(call.expected > np.finfo(np.float32).max, np.inf, call.expected)
    np.testing.assert_allclose(run(target, name, call), expected, rtol=3 * 2.0**-23, atol=2e-38)


@pytest.mark.parametrize("name", ACTIVATED)
def test_activation_over_the_whole_range(target, name):
    (call,) = ACTIVATED[name].calls
    np.testing.assert_allclose(run(target, name, call), call.expected, rtol=3 * 2.0**-23, atol=2.0**-23)


@pytest.mark.parametrize("dtype", STORED)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_stores_round_to_nearest_even(target, dtype):
    (call,) = STORED[dtype].calls
    np.testing.assert_array_equal(run(target, dtype, call), call.buffers["x"].astype(NUMPY[dtype]).astype(np.float64))


def test_buffers_may_start_inside_an_allocation(target):
    """IREE packs intermediate results into one allocation, and gives each dispatch its offsets."""
    site = Linear("f32", {"rows": Size()}, 16, 16, residual=True)
    launch, tensor = offer(site, target.vectors), "tensor<256xf32>"
    operands = {"a": "%x, %w, %x", "b": "%a, %w, %x", "c": "%b, %w, %a", "d": "%c, %w, %b", "e": "%d, %w, %a"}
    grid = "\n".join(f"%g{axis} = arith.constant {n} : index" for axis, n in enumerate(launch.grid({"rows": 16})))
    chain = "\n".join(
        f"%{name} = flow.dispatch {entry_point(launch)}[%g0, %g1, %g2]({inputs}, %rows)"
        f" : ({tensor}, {tensor}, {tensor}, index) -> {tensor}"
        for name, inputs in operands.items()
    )
    source = f"""{declare(launch)}
    func.func @main(%x: {tensor}, %w: {tensor}, %rows: index) -> {tensor} {{
      {grid}
      {chain}
      return %e : {tensor}
    }}"""
    module = rt.load_vm_flatbuffer(compile_str(source, extra_args=list(target.flags)), driver="local-task")
    x, w = (np.random.default_rng(seed).integers(-2, 3, (16, 16)).astype(np.float32) for seed in (0, 1))
    a = x @ w.T + x
    b = a @ w.T + x
    expected = ((b @ w.T + a) @ w.T + b) @ w.T + a  # small integers, so exact
    result = module.main(x.ravel(), launch.layouts["weight"].pack(w).ravel(), 16).to_host()
    np.testing.assert_array_equal(result, expected.ravel())


def test_the_name_follows_the_code():
    site, unit = Linear("f32", {"rows": Size()}, 64, 64), VectorUnit(16, 32)
    assert offer(site, unit).code == offer(site, unit).code
    assert offer(site, unit).name != offer(replace(site, bias=True), unit).name


def test_a_kernel_that_outgrows_the_stack_declines(monkeypatch):
    monkeypatch.setattr("anychip.kernels.dsl.function.STACK_BYTES", 100)
    assert "bytes of stack" in offer(Linear("f32", {"rows": Size()}, 64, 64), VectorUnit(16, 32)).reason


def test_only_unknown_sizes_are_passed():
    site, unit = Linear("f32", {"rows": Size()}, 64, 64), VectorUnit(16, 32)
    assert offer(site, unit).sizes == ("rows",)
    assert offer(replace(site, sizes={"rows": Size(9)}), unit).sizes == ()


@pytest.mark.parametrize(
    ("site", "reason"),
    [
        (Linear("f64", {"rows": Size()}, 4, 4), "=f64"),
        (Linear("f32", {"rows": Size(0)}, 4, 4), "rows is 0"),
        (Linear("f32", {"rows": Size()}, 0, 4), "zero"),
        (Norm("f32", {"rows": Size()}, 0, 1e-5), "zero"),
        (Attention("f32", {}, 1, 1, 513, 64, 1.0), "not of 513"),
        (Attention("f32", {}, 3, 2, 64, 64, 1.0), "do not divide"),
        (Attention("f32", {}, 1, 1, 64, 64, 1.0, mask="f64"), "=f64"),
    ],
)
def test_declines_with_a_reason(site, reason):
    assert reason in offer(site, VectorUnit(16, 32)).reason
