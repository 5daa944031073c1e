"""ONNX Runtime's fused ops give its answers. What is not honoured is refused by name."""

import numpy as np
import pytest
from cases.onnx_graphs import codes, normal, onnx_runtime, save, translate

import anychip
from anychip.models.onnx.checkable import checkable


def ints(*values):
    return np.array(values, np.int32)


ANGLES = normal(32, 8)
VALUES = {
    "x": normal(2, 5, 32), "x2": normal(2, 5, 32)[::-1] * 2, "x3": normal(2, 5, 32)[:, ::-1] + 1, "m": normal(3, 32),
    "g": normal(32), "b": normal(32)[::-1], "b2": normal(32) ** 2, "w": normal(32, 96) / 6, "wb": normal(96),
    "image": normal(2, 4, 6, 4), "k": normal(4, 4, 3, 3), "kl": normal(4, 3, 3, 4), "c": normal(4),
    "ids": codes(np.int32, 0, 32, 2, 5), "types": codes(np.int32, 0, 2, 2, 5), "table": normal(32, 32),
    "mask": ints([1, 1, 1, 1, 1], [1, 1, 1, 0, 0]), "left": ints([1] * 8, [0, 0, *[1] * 6]),
    "bias": normal(1, 2, 5, 5), "ends": ints(5, 2), "spans": ints(5, 4, 0, 2),
    "square": codes(np.int32, 0, 2, 2, 5, 5) | np.eye(5, dtype=np.int32), "past": normal(2, 2, 2, 3, 16),
    "pk": normal(2, 2, 3, 16), "pv": normal(2, 2, 3, 16)[::-1], "cos": np.cos(ANGLES), "sin": np.sin(ANGLES),
    "at": codes(np.int64, 0, 32, 2, 5), "first": np.array([3]), "kv": normal(2, 5, 16), "kv2": normal(2, 5, 16)[::-1],
    "qkv": normal(2, 5, 64), "token": normal(2, 1, 64), "one": normal(1, 5, 64), "gk": normal(2, 1, 3, 16),
    "gv": normal(2, 1, 3, 16)[::-1], "ok": normal(1, 1, 3, 16), "four": ints(4, 4), "short": ints(4, 2),
    "lag": ints(3, 1), "seven": ints(7), "n4": ints(4), "n5": ints(5), "n8": ints(8),
}  # fmt: skip
GQA = "y, yk, yv = ms.GroupQueryAttention<num_heads = 2, kv_num_heads = 1"
CASES = [
    "y = ms.Gelu(x)",
    "y = ms.BiasGelu(x, b)",
    "y = ms.FastGelu(x, b)",
    "y = ms.QuickGelu(x)",
    "y = ms.QuickGelu<alpha = 1.0>(x)",
    "y = ms.BiasAdd(x, b, x2)",
    "y = ms.BiasSplitGelu(x, b)",
    "y = ms.GemmFastGelu(x, w, wb)",
    "y = ms.FusedMatMul<alpha = 0.5, transB = 1>(x, x2)",
    "y = ms.FusedMatMul<transA = 1, transBatchA = 1, transBatchB = 1>(x, x2)",
    'y = ms.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.2, beta = 2.0>(m, w, wb)',
    'y = ms.FusedConv<activation = "Clip", activation_params = [0.0, 6.0], pads = [1, 1, 1, 1]>(image, k, c, image)',
    'y = ms.FusedConv<activation = "HardSigmoid", activation_params = [0.1, 0.4]>(image, k)',
    "y = ms.NhwcConv<strides = [1, 2]>(image, kl, c)",
    "y = ms.GroupNorm<activation = 1, groups = 2>(image, c, c)",
    "y = ms.GroupNorm<activation = 0, groups = 2, channels_last = 0>(image, c, c)",
    "y, , , total = ms.SkipLayerNormalization<epsilon = 0.1>(x, x2, g, b, b2)",
    "y, , , total = ms.SkipSimplifiedLayerNormalization(x, x2, g, b)",
    "y = SimplifiedLayerNormalization<epsilon = 0.1>(x, g)",
    "y, lengths, total = ms.EmbedLayerNormalization(ids, types, table, table, m, g, b, mask)",
    "y, lengths = ms.EmbedLayerNormalization(ids, , table, table, , g, b, , types)",
    "y = ms.Attention<num_heads = 2>(x, w, wb, mask, , bias)",
    "y = ms.Attention<num_heads = 2, scale = 0.1, mask_filter_value = -2.0>(x, w, wb, ends)",
    "y = ms.Attention<num_heads = 2>(x, w, wb, spans)",
    "y = ms.Attention<num_heads = 2, qkv_hidden_sizes = [16, 16, 64]>(x, w, wb, square)",
    "y, present = ms.Attention<num_heads = 2, unidirectional = 1>(x, w, wb, left, past)",
    "y = ms.MultiHeadAttention<num_heads = 2>(x, x2, x3, wb, mask, bias)",
    "y = ms.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x2, x3)",
    "y = ms.MultiHeadAttention<num_heads = 2>(x, pk, pv, wb)",
    "y, yk, yv = ms.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x2, x3, , left, , pk, pv)",
    "y = ms.RotaryEmbedding(x, at, cos, sin)",
    "y = ms.RotaryEmbedding<interleaved = 1>(pk, first, cos, sin)",
    "y = ms.RotaryEmbedding<num_heads = 1, rotary_embedding_dim = 16>(x, at, cos, sin)",
    f"{GQA}>(x, kv, kv2, , , four, n5)",
    f"{GQA}, do_rotary = 1, local_window_size = 2, scale = 0.3>(qkv, , , , , four, n5, cos, sin, , bias)",
    f"{GQA}>(qkv, , , , , short, n5)",
    f"{GQA}, do_rotary = 1, rotary_interleaved = 1>(token, , , gk, gv, lag, n4, cos, sin)",
    f"{GQA}, do_rotary = 1>(one, , , ok, ok, seven, n8, cos, sin)",
]


def graph(folder, body):
    outputs, _, rest = body.partition(" = ")
    names = [name.strip() for name in rest.rpartition("(")[2].rstrip(")").split(",")]
    inputs = {name: np.ascontiguousarray(VALUES[name]) for name in names if name}
    return save(folder, body, inputs, outputs.replace(",", " ")), inputs


@pytest.mark.parametrize("body", CASES)
def test_as_onnx_runtime(tmp_path, body):
    path, inputs = graph(tmp_path, body)
    for ours, theirs in zip(translate(path, inputs)[1], onnx_runtime(checkable(path, ()) or path, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = ms.Gelu<novel = 1>(x)", "the attribute novel"),
        ("y, mean = ms.SkipLayerNormalization(x, x2, g)", "the output mean"),
        ('y = ms.FusedConv<activation = "Novel">(image, k)', "the activation Novel"),
        ("y = ms.Attention<num_heads = 2, do_rotary = 1>(x, w, wb)", "do_rotary=1"),
        ("y = ms.Attention<num_heads = 2, novel = 1>(x, w, wb)", "the attribute novel"),
        ("y = ms.MultiHeadAttention<num_heads = 2>(x, x2, x3, , , , pk, pv, n4)", "the input past_sequence_length"),
        (f"{GQA}, softcap = 30.0>(qkv, , , , , four, n5)", "softcap=30"),
        (f"{GQA}>(qkv, , , , , four, n5, , , , , c)", "the input head_sink"),
        (f"{GQA}>(token, , , gk, gv, lag, n8)", "total_sequence_length must be"),
    ],
)
def test_refusals(tmp_path, body, message):
    with pytest.raises(anychip.CompileError, match=message):
        translate(*graph(tmp_path, body))
