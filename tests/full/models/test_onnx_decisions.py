"""ONNX graphs with branches, loops, sizes from values and noise compile with no options, and equal ONNX Runtime."""

import numpy as np
import pytest
from cases.onnx_graphs import normal, onnx_runtime, save
from helpers.harness import CPU

import anychip

ROWS = {"x": (normal(5, 4), ["rows", 4])}
COUNTED = ROWS | {"n": np.array(3)}
CONSTANTS = {"w": normal(4, 4) / 2, "zero": np.float32(0), "first": np.array(0), "one": np.array(1), "axes": [0]}
GRAPHS = {
    "if": """
        s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero) shape = Shape(x)
        y = If(c) <then_branch = a () => (float[?, 4] p) { m = MatMul(x, w) p = Reshape(m, shape) },
                   else_branch = b () => (float[?, 4] q) { q = Concat<axis = 0>(x, x) }>
        z = Identity(n)
    """,
    "for": """
        y, z = Loop(n, , x) <body = b (int64 i, bool c, float[?, 4] v) => (bool d, float[?, 4] u, float[4] o) {
            d = Identity(c) m = MatMul(v, w) u = Tanh(m) o = ReduceSum<keepdims = 0>(u, axes) }>
    """,
    "while": """
        go = Greater(n, first)
        y, z = Loop(n, go, x) <body = b (int64 i, bool c, float[?, 4] v) => (bool d, float[?, 4] u, int64 o) {
            u = Add(v, x) s = ReduceSum<keepdims = 0>(u) d = Greater(s, zero) o = Add(i, n) }>
    """,
    "scan": """
        start = Gather(x, first)
        y, z = Scan(start, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
            body = b (float[4] h, float[4] v) => (float[4] g, float[4] o) { m = MatMul(h, w) g = Add(m, v) o = Neg(h) }>
    """,
    "sizes": """
        r = Range(first, n, one) k = Unsqueeze(n, axes) part = Slice(x, axes, k) filled = ConstantOfShape(k)
        t = Cast<to = 1>(r) y = Add(t, filled) c = Greater(part, zero) z = NonZero(c)
    """,
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graph(name, tmp_path):
    path = save(tmp_path, GRAPHS[name], COUNTED, "y z", **CONSTANTS)
    model = anychip.load(anychip.compile(path, targets=CPU, strict=True))
    for x, n in [(abs(normal(7, 4)), 4), (-abs(normal(2, 4)), 3), (normal(1, 4), 1), (normal(3, 4), 0)]:
        inputs = {"x": x, "n": np.array(n)}
        for ours, theirs in zip(model(**inputs).values(), onnx_runtime(path, inputs), strict=True):
            assert len(ours.flat) == len(theirs.flat) and (ours.shape == theirs.shape or not theirs.size)
            np.testing.assert_allclose(ours.ravel(), theirs.ravel(), 1e-4, 1e-5)


def test_boxes_are_suppressed_and_pooled(tmp_path):
    body = """
        y = NonMaxSuppression(boxes, scores, most, overlap, least) which = Gather<axis = 1>(y, two)
        all = Squeeze(boxes, axes) regions = Gather(all, which) images = Gather<axis = 1>(y, first)
        z = RoiAlign<output_height = 2, output_width = 3>(picture, regions, images)
    """

    def given(count, shift):
        corners = abs(normal(1, count, 2)) * 4
        return {"boxes": np.concatenate([corners, corners + 5], 2), "scores": normal(1, 2, count) + shift}

    inputs = {name: (x, [1, "n", 4] if name == "boxes" else [1, 2, "n"]) for name, x in given(9, 0).items()}
    settings = {"most": [6], "overlap": np.float32([0.4]), "least": np.float32([0]), "two": np.array(2)}
    path = save(tmp_path, body, inputs, "y z", **settings, first=np.array(0), axes=[0], picture=normal(1, 3, 12, 12))
    model = anychip.load(anychip.compile(path, kwargs=given(9, 0), targets=CPU, strict=True))
    for each in (given(300, 0), given(4, 0), given(5, -9)):
        for ours, theirs in zip(model(**each).values(), onnx_runtime(path, each), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5, strict=True)


def test_noise(tmp_path):
    body = "a = RandomNormalLike<mean = 3.0, scale = 2.0>(x) y = Add(a, x) z = RandomUniformLike<low = -2.0>(x)"
    model = anychip.load(anychip.compile(save(tmp_path, body, ROWS, "y z"), targets=CPU), seed=0)
    y, z = model(np.zeros((5000, 4), np.float32)).values()
    assert [y.mean(), y.std(), z.min(), z.max()] == pytest.approx([3, 2, -2, 1], abs=0.05)


def test_the_example_has_sizes_that_the_graph_takes(tmp_path):
    """The state's unnamed second axis is a batch, and the signal must be longer than the usual guess."""
    body = "u = Unsqueeze(x, axes) c = Conv(u, k) m = ReduceMean<keepdims = 0>(c, last) y = Add(m, state)"
    inputs = {"x": (normal(2, 400), [None, None]), "state": (normal(2, 2, 4), [2, None, 4])}
    path = save(tmp_path, body, inputs, axes=[1], last=[2], k=normal(4, 1, 300))
    given = {"x": normal(5, 300), "state": normal(2, 5, 4)}
    ours = anychip.load(anychip.compile(path, targets=CPU))(**given)["y"]
    np.testing.assert_allclose(ours, *onnx_runtime(path, given), 1e-4, 1e-4)
