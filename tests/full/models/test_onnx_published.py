"""Quantized and fused ONNX graphs compile with no options, keep their codes, and reach our kernels."""

from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
import torch
from cases.onnx_graphs import codes, normal, onnx_runtime, quantized_classifier, save
from helpers.harness import CPU, kernels

import anychip
from anychip.models.onnx import elementwise, ort_check, subject
from anychip.models.onnx.checkable import checkable


def compiled(path, example=None):
    return anychip.compile(path, kwargs=example, targets=CPU, strict=True)


def assert_keeps_codes(artifact, packed):
    """No floats in the file outnumber a vector of scales, or the 256 values of an fp8 type."""
    weights = artifact.main.program.weights
    assert sum(name.endswith(":codes") and each.dtype == "i32" for name, each in weights.items()) == packed
    assert max(each.size for each in weights.values() if each.dtype == "f32") <= 256


def test_quantized_activations(tmp_path):
    artifact = compiled(path := quantized_classifier(tmp_path, "operators"))
    assert_keeps_codes(artifact, 3)
    assert {"vector.convolution", "vector.depthwise", "vector.matmul"} <= set(kernels(artifact))
    _, theirs = onnx_runtime(path, inputs := {"x": normal(5, 4, 8, 8)})
    assert np.abs(anychip.load(artifact)(**inputs)["o"] - theirs).max() <= 1.01 * np.ptp(theirs) / 255


def test_roundings_that_go_the_other_way_are_no_mismatch(tmp_path):
    """One sum in a hundred lies exactly between two codes, where the last bit of a float product decides."""
    inputs = {"x": codes(np.uint8, 120, 136, 30, 64)}
    constants = {"w": codes(np.int8, -60, 60, 64, 64), "s": np.float32(0.1), "t": np.float32(1)}
    path = save(
        tmp_path, "y = QLinearMatMul(x, s, z, w, s, n, t, z)", inputs, **constants, z=np.uint8(128), n=np.int8(0)
    )
    ours, (theirs,) = anychip.load(compiled(path, inputs))(**inputs)["y"], onnx_runtime(checkable(path, ()), inputs)
    assert np.abs(ours.astype(int) - theirs).max() <= 1
    assert (ours != theirs).mean() < 0.02


def test_weights_of_each_kind(tmp_path):
    """Three that our kernels read, and two that are dequantized at load."""
    body = """
        a = ms.MatMulNBits<K = 64, N = 64, block_size = 32>(x, blocks, grid)
        wb = DequantizeLinear(four, s) b = MatMul(a, wb) wc = DequantizeLinear(e4, s) c = MatMul(b, wc)
        wd = DequantizeLinear<axis = 0>(four, s) d = MatMul(c, wd) we = DequantizeLinear(e5, s) y = MatMul(d, we)
    """
    constants = {
        "blocks": codes(np.uint8, 0, 256, 64, 2, 16),
        "four": codes(ml_dtypes.int4, -8, 8, 64, 64),
        "e4": codes(ml_dtypes.float8_e4m3fn, -9, 9, 64, 64),
        "e5": codes(ml_dtypes.float8_e5m2, -900, 900, 64, 64),
    }
    path = save(tmp_path, body, {"x": (normal(3, 64), ["rows", 64])}, **constants, grid=normal(128), s=normal(64) / 30)
    artifact = compiled(path)
    assert_keeps_codes(artifact, 3)
    for rows in (1, 70):
        (theirs,) = onnx_runtime(path, inputs := {"x": normal(rows, 64)})
        np.testing.assert_allclose(anychip.load(artifact)(**inputs)["y"], theirs, 0, 1e-5 * np.abs(theirs).max())


def test_fused_ops_become_ours(tmp_path):
    body = """
        a = ms.Attention<num_heads = 2>(x, w, wb) n, , , total = ms.SkipLayerNormalization(a, x, g, g, g)
        p = MatMul(n, w) h = ms.BiasGelu(p, wb) r = SimplifiedLayerNormalization(h, wb)
        sx = Shape<start = 1, end = 2>(x) sp = Shape<start = 2, end = 3>(past) sum = Add(sx, sp)
        all = Cast<to = 6>(sum) last = Sub(all, one)
        y, k, v = ms.GroupQueryAttention<num_heads = 4, kv_num_heads = 1, do_rotary = 1>(
            r, , , past, past, last, all, cos, sin)
    """
    inputs = {"x": (normal(1, 5, 32), [1, "new", 32]), "past": (normal(1, 1, 3, 16), [1, 1, "old", 16])}
    weights = {"w": normal(32, 96) / 6, "wb": normal(96), "g": normal(32), "one": np.ones(1, np.int32)}
    path = save(tmp_path, body, inputs, "y k v", **weights, cos=np.cos(normal(4096, 8)), sin=np.sin(normal(4096, 8)))
    artifact = compiled(path)
    ours = [kernel.removeprefix("vector.") for kernel in kernels(artifact)]
    assert [ours.count(kind) for kind in ("flash_attention", "norm", "rotary", "matmul")] == [2, 2, 2, 2]
    for new, old in ((1, 9), (40, 2)):
        call = {"x": normal(1, new, 32), "past": normal(1, 1, old, 16)}
        for actual, expected in zip(anychip.load(artifact)(**call).values(), onnx_runtime(path, call), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-4)


def test_a_spectrogram_of_any_length(tmp_path):
    body = """
        w = HannWindow(size) z = STFT(x, step, w) p = ReduceSumSquare<keepdims = 0>(z, last)
        m = MelWeightMatrix(bands, size, rate, low, high) y = MatMul(p, m)
    """
    numbers = {"size": 100, "step": 40, "last": [-1], "bands": 8, "rate": 16000}
    inputs = {"x": (normal(1, 900, 1), [1, "samples", 1])}
    path = save(tmp_path, body, inputs, **numbers, low=np.float32(0), high=np.float32(8000))
    model = anychip.load(compiled(path, {"x": inputs["x"][0]}))
    (expected,) = onnx_runtime(path, call := {"x": normal(1, 1777, 1)})
    np.testing.assert_allclose(model(**call)["y"], expected, 1e-4, 1e-3)


PHASE = """
    w = HannWindow(size) z = STFT(x, step, w) real = Gather<axis = 3>(z, first) imaginary = Gather<axis = 3>(z, one)
    ratio = Div(imaginary, real) angle = Atan(ratio)
"""
FRAMES = {"size": 20, "step": 5, "first": 0, "one": 1}


def test_an_empty_bin_has_onnx_runtimes_phase(tmp_path):
    path = save(tmp_path, PHASE + "y = Identity(angle)", {"x": normal(1, 400, 1)}, **FRAMES)
    call = {"x": np.full((1, 400, 1), -0.0294, np.float32)}
    found, (expected,) = anychip.load(anychip.compile(path, targets=CPU))(**call)["y"], onnx_runtime(path, call)
    assert np.median(np.abs(found - expected)) < 0.15 < np.median(np.abs(expected))


@pytest.mark.parametrize("is_planted", [False, True])
def test_a_graph_that_amplifies_rounding_is_compared_in_pieces(tmp_path, monkeypatch, is_planted):
    body = "t = Tanh(v) turns = Mul(t, large) x = Sin(turns)" + PHASE + "y = Erf(angle)"
    path = save(tmp_path, body, {"v": normal(1, 400, 1)}, **FRAMES, large=np.float32(1e7))
    monkeypatch.setattr(ort_check, "_exact", lambda *_: None)  # as for any graph with an op that lacks f64
    if is_planted:
        monkeypatch.setitem(elementwise._UNARY, "Erf", torch.tanh)
    with pytest.raises(anychip.CompileError, match="disagrees") if is_planted else nullcontext():
        assert subject(path, "vocoder", (), {}, None, None).kwargs["v"].shape == (1, 400, 1)


def test_made_up_floats_do_not_blow_the_results_up(tmp_path):
    path = save(tmp_path, "t = Mul(x, gain) y = Exp(t)", {"x": normal(3, 50)}, gain=np.float32(30))
    assert 0 < subject(path, "steep", (), {}, None, None).kwargs["x"].abs().max() < 0.1
