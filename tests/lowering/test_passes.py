"""Each pass runs alone on the cases in filecheck/<its name>.mlir, which are separated by `// -----`."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from anychip.core.lora import AdaptedLayer, Part
from anychip.core.program import Derivation
from anychip.lowering import passes
from anychip.lowering.ir import rewriter
from anychip.lowering.ir.graph import Module
from anychip.lowering.passes.adapt.add_lora import add_lora
from anychip.lowering.passes.legalize.bind_weights import Binder
from anychip.lowering.passes.precision.pad_channels import pad_channels
from anychip.lowering.passes.precision.quantize_weights import Replacement, quantize_weights
from anychip.lowering.passes.select.select_kernels import Selection
from anychip.targets import TARGETS
from anychip.weights.packing import Packing

FOLDERS = {path.stem: path.parent.name for path in Path(passes.__file__).parent.glob("*/[a-z]*.py")}
NAMES = sorted(FOLDERS)
WITH_STATE = {
    "add_lora": lambda: add_lora([AdaptedLayer(key, "f32", 6, (Part(2), Part(2))) for key in ("w", "q:codes")], 4, 1),
    "bind_weights": lambda: Binder().as_pass(),
    "pad_channels": lambda: pad_channels({"w"}),
    "quantize_weights": lambda: quantize_weights({"w": replacement(Packing("int8", rounds=True), (3, 6))}),
    "select_gemv": lambda: Selection(TARGETS["cuda:sm_90"]).for_one_row(),
    "select_kernels": lambda: Selection(TARGETS["cpu:x86-64-v3"]).as_pass(),
}


def replacement(packing, shape):
    return Replacement(packing, {part: Derivation("stored", *kind) for part, kind in packing.parts(shape).items()})


def run_pass(name, text):
    module = Module(text)
    for op in module.ops():
        if key := op.name == "anychip.weight" and op.attribute("key"):
            module.weights[key] = Derivation("source", op.result.dtype, op.result.shape, options={"name": key})
    found = importlib.import_module(f"{passes.__name__}.{FOLDERS[name]}.{name}")
    changed = rewriter.apply(module, WITH_STATE[name]() if name in WITH_STATE else getattr(found, name))
    return changed, module.text(locations=False)


@pytest.mark.parametrize("name", NAMES)
def test_pass(name):
    path = Path(__file__).parent / "filecheck" / f"{name}.mlir"
    results = [run_pass(name, case) for case in path.read_text().split("// -----\n")]
    assert {changed for changed, _ in results} == {True, False}, "needs a case that matches, and one that does not"
    output = "\n".join(text for _, text in results)
    check = subprocess.run([sys.executable, "-m", "filecheck", path], input=output, text=True, capture_output=True)
    assert check.returncode == 0, check.stdout + check.stderr + output
