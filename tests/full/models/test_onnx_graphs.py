"""Small ONNX graphs at sizes other than their example's, against ONNX Runtime."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers.harness import CPU, kernels
from unit.test_onnx_translation import noise, save

import anychip


def assert_as_onnx_runtime(path, nodes, calls, example=()):
    artifact = anychip.compile(path, example or None, targets=CPU, strict=True)
    model, session = anychip.load(artifact), onnxruntime.InferenceSession(path)
    for call in calls:
        expected = session.run(None, {each.name: x for each, x in zip(session.get_inputs(), call, strict=True)})
        for node, ours, theirs in zip(nodes, model(*call).values(), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, err_msg=f"{node} of {[x.shape for x in call]}")
    return artifact


def nearest(transformation, rounding, *given):
    attributes = f'mode = "nearest", coordinate_transformation_mode = "{transformation}", nearest_mode = "{rounding}"'
    return f"Resize<{attributes}>(x, , {', '.join(given)})"


def test_nearest_pixels_between_any_two_lengths(tmp_path):
    ways = [
        ("half_pixel", "round_prefer_floor"),
        ("pytorch_half_pixel", "round_prefer_ceil"),
        ("asymmetric", "floor"),
        ("half_pixel", "ceil"),
        ("align_corners", "round_prefer_floor"),
    ]
    nodes = [f"size$ = Shape(like) $ = {nearest(*way, '', 'size$')}" for way in ways]
    pairs = [*itertools.product(range(1, 41), repeat=2), (1080, 1917), (4001, 333)]
    calls = ((np.arange(old, dtype=np.float32), noise(new)) for old, new in pairs)
    assert_as_onnx_runtime(save(tmp_path, "float[h] x, float[k] like", nodes), nodes, calls, (noise(10), noise(23)))


def test_scales_that_f32_cannot_hold(tmp_path):
    """In f64, the f32 of 0.7 makes 10 rows 6. In f32, 1.3 makes 10 rows 13, but 90 rows 116."""
    constants = "float[1] a = {0.7}, float[1] b = {1.3}, float[1] c = {3.0}, float d = {0.9}"
    nodes = [
        nearest("half_pixel", "round_prefer_floor", "a"),
        nearest("asymmetric", "floor", "b"),
        nearest("half_pixel", "round_prefer_ceil", "c"),
        "n = Shape(x) f = Cast<to = 1>(n) p = Mul(f, d) w = Floor(p) size = Cast<to = 7>(w) $ = Resize(x, , , size)",
    ]
    calls = ((noise(length),) for length in (*range(3, 200), 1000))
    assert_as_onnx_runtime(save(tmp_path, "float[h] x", nodes, constants), nodes, calls)


def test_padding_and_rounding_that_depend_on_the_size(tmp_path):
    nodes = [
        'Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, k)',
        'Conv<auto_pad = "SAME_LOWER", strides = [3, 4]>(x, k)',
        'ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 3]>(x, k)',
        'MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [3, 2], strides = [2, 2]>(x)',
        'AveragePool<auto_pad = "SAME_LOWER", kernel_shape = [3, 4], strides = [2, 3]>(x)',
        "MaxPool<ceil_mode = 1, kernel_shape = [2, 3], strides = [2, 2], pads = [1, 0, 1, 1]>(x)",
        "AveragePool<ceil_mode = 1, kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1]>(x)",
    ]
    path = save(tmp_path, "float[1, 1, h, w] x", nodes, "float[1, 1, 3, 3] k = {1, 2, 3, 4, 5, 6, 7, 8, 9}")
    assert_as_onnx_runtime(path, nodes, ((noise(1, 1, h, w),) for h in range(8, 14) for w in range(9, 13)))


def test_attention_that_makes_nan_weights_zero(tmp_path):
    nodes = ["s = MatMul(q, k) p = Softmax(s) bad = IsNaN(p) w = Where(bad, zero, p) $ = MatMul(w, v)"]
    path = save(tmp_path, "float[1, 2, 5, 8] q, float[1, 2, 8, 6] k, float[1, 2, 6, 8] v", nodes, "float zero = {0}")
    calls = [[noise(1, 2, 5, 8), noise(1, 2, 8, 6), noise(1, 2, 6, 8)] for _ in range(6)]
    for call, (operand, value) in zip(calls, itertools.product(range(3), (np.nan, np.inf)), strict=True):
        call[operand][0, 1, 2, 3] = value
    assert kernels(assert_as_onnx_runtime(path, nodes, calls)) == ["vector.flash_attention"]


WATCHER = """
import os, sys

class Watcher:
    def find_spec(self, name, *_):
        if name == "onnxruntime":  # the process ends before it is loaded
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Watcher())
"""


@pytest.mark.parametrize(
    "code",
    [
        "import anychip; anychip.compile('graph.onnx')",
        "import anychip; anychip.compile('model.py:make')",
        "sys.path.insert(0, '{root}'); import benchmarks.cpu_peers",
        "sys.path.insert(0, '{root}/tests'); import conftest, onnxruntime",
    ],
    ids=["a file", "a user's script", "the benchmarks", "the tests"],
)
def test_telemetry_is_off_before_onnx_runtime_loads(tmp_path, code):
    save(tmp_path, "float[2] x", ["Neg(x)"])
    (tmp_path / "model.py").write_text("import onnxruntime")
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", WATCHER + code.format(root=Path(__file__).parents[3])]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout == "1\n", done.stderr
