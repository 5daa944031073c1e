"""The kernels' arithmetic against PyTorch, in Triton's interpreter. It has no bf16 arithmetic, so a GPU checks that."""

import json
import os
import subprocess
import sys
import traceback
from importlib import import_module
from importlib.metadata import version

import pytest
import torch
from cases.triton_step_kernels import EVERY_CASE as CASES
from helpers.triton_interpreter import hasten, mend_loop_bounds, narrow_products

from anychip.kernels.triton import planner
from anychip.kernels.triton.plan import source
from anychip.targets.cuda.targets import TARGETS

CHIPS = {target.name: target.triton for target in TARGETS}
CODES = {"fp8": torch.float8_e4m3fn}
VARIANTS = [("cuda:sm_80", "f16"), ("cuda:sm_90", "f16"), ("cuda:sm_80", "f32"), ("cuda:sm_90", "f32")]
# These are sized to reach the 16-bit tilings. In f32's small tiles they would take long and show nothing new.
LARGE = {"linear, 700 rows", "linear, 700 known rows", "linear, 60 known rows", "linear, many rows", "attention, long"}
LARGE |= {name for name in CASES if name.startswith("recurrence") and name.endswith("large")}
# These are to give a Gluon program many tiles, or to keep every processor busy, where a race may show.
FOR_A_CARD = {
    "linear, long",
    "convolution, long",
    "attention, many heads, causal",
    "int4, long",
    "int8, long",
    "fp8, long",
    "fp8 products, long",
    "sampling, many tokens",
}
_ERRORS: dict[str, float] = {}


def applies(name: str, target: str, dtype: str) -> bool:
    if name in FOR_A_CARD:
        return False
    return (name not in LARGE or dtype == "f16") and ("fp8 products" not in name or target == "cuda:sm_90")


def is_quick(name: str, target: str, dtype: str) -> bool:
    """The other variants differ in little but their tiles, and large cases are slow. full/kernels has those."""
    return (target, dtype) == ("cuda:sm_90", "f16") and "deep" not in name and name not in LARGE


EVERY_VARIANT = [(name, *variant) for name in CASES for variant in VARIANTS if applies(name, *variant)]


def plans(case, target: str) -> list:
    """The interpreter cannot run Gluon."""
    return [plan for plan in planner.plans(case.site, CHIPS[target]) if not plan.in_gluon]


def interpret(name: str, target: str, dtype: str, choice: int = 0) -> float:
    torch.manual_seed(0)
    case = CASES[name](dtype)
    plan = plans(case, target)[choice]
    key = repr([name, dtype, plan.kernel, plan.config, plan.buffers, plan.sizes, plan.constants, plan.layouts])
    if key not in _ERRORS:  # two chips often get one plan
        _ERRORS[key] = error_of(case, plan)
    return _ERRORS[key]


def error_of(case, plan) -> float:
    given = {"parts": torch.full((plan.second_bytes(case.sizes) // 2,), torch.nan)} | case.laid_out(plan.layouts)
    buffers = {name: kind and given[name] for name, kind in plan.buffers.items()}
    buffers |= {name: given[name].view(CODES[kind]) for name, kind in plan.buffers.items() if kind in CODES}
    sizes = {name: case.sizes[name] if size.value is None else size.value for name, size in plan.sizes.items()}
    waits = (plan.cluster > 1) * getattr(case.site, "phases", 1) * case.sizes.get("length", 1)
    for _ in range(1 + waits):  # programs run one by one, so one more pass stands in for each time that they wait
        source(plan.kernel)[(plan.count_programs(case.sizes),)](**buffers, **sizes, **plan.constants)
    return case.error(case.buffers["out"])


@pytest.fixture(scope="module")
def interpreter():
    """Triton chooses between interpreting and compiling as it is imported, hence a process of its own."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-W", "ignore", __file__], env=environment, text=True, **pipes) as process:

        def ask(*arguments: str) -> float | str:
            print(json.dumps(arguments), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def assert_matches_pytorch(interpreter, name, target, dtype):
    error = interpreter(name, target, dtype)
    assert isinstance(error, float), error
    assert error <= 1


@pytest.mark.parametrize(("name", "target", "dtype"), [each for each in EVERY_VARIANT if is_quick(*each)])
def test_matches_pytorch(interpreter, name, target, dtype):
    assert_matches_pytorch(interpreter, name, target, dtype)


def test_fp8_products_with_a_wide_result(interpreter):
    assert interpreter("fp8 products, aligned", "cuda:sm_90", "f32") <= 1


def unpack_pair(byte, zero, scale, words):
    return [(code - zero).to(scale.dtype) * scale for code in (byte << 4 >> 4, byte >> 4)]


def unpack_fp8_pair(pair, converts):
    import triton.language as tl

    from anychip.kernels.triton.sources.fp8_pages import numbers

    return [numbers(code.to(tl.int8), tl.float16, converts) for code in (pair, pair >> 8)]


if __name__ == "__main__":
    hasten()
    narrow_products()
    if version("triton").startswith("3.6."):
        mend_loop_bounds()
    # The interpreter has no assembly. With so few processors, each persistent program takes many tiles.
    machine = import_module("anychip.kernels.triton.sources.machine")
    machine.processors, machine.wait_for_cluster = lambda: 5, lambda: None
    machine.thread, machine.wait_for_previous = lambda: import_module("triton.language").program_id(0), lambda: None
    machine.prefetch = lambda *_: None
    machine.unpack_pair, machine.unpack_fp8_pair = unpack_pair, unpack_fp8_pair
    for line in sys.stdin:
        try:
            answer = interpret(*json.loads(line))
        except Exception:
            answer = traceback.format_exc()
        print(json.dumps(answer), flush=True)
