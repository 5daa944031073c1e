"""Quantized ONNX graphs are translated with their codes, and give ONNX Runtime's answers."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from cases.onnx_graphs import (
    IMAGES,
    QUANTIZERS,
    codes,
    examples,
    normal,
    onnx_runtime,
    quantized_classifier,
    save,
    translate,
)

import anychip
from anychip.models.onnx import registry
from anychip.models.onnx.checkable import checkable

X = {"x": normal(3, 40)}


def assert_packed(subject, elements):
    """The codes that the compiler is given are exactly the weights that were checked."""
    assert [each.packing.element for each in subject.packed.values()] == elements
    for name, packed in subject.packed.items():
        weight = subject.model.get_parameter(name).numpy()
        np.testing.assert_array_equal(packed.values(weight.shape), weight)


def assert_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, 1e-5, 1e-5 * np.abs(b).max(), strict=True)


@pytest.mark.parametrize("way", QUANTIZERS)
def test_what_onnx_runtimes_quantizer_makes(tmp_path, way):
    path = quantized_classifier(tmp_path, way)
    subject, (_, ours) = translate(path, examples(IMAGES))
    assert_packed(subject, QUANTIZERS[way][1])
    _, theirs = onnx_runtime(path, examples(IMAGES))
    assert np.abs(ours - theirs).max() <= 1.01 * np.ptp(theirs) / 255  # a rounding may go the other way


@pytest.mark.parametrize("way", ["qdq", "operators", "dynamic"])
def test_rounding_does_not_hide_a_wrong_layer(tmp_path, monkeypatch, way):
    path, conv = quantized_classifier(tmp_path, way), registry.OPS["Conv"]
    monkeypatch.setitem(registry.OPS, "Conv", lambda *args: conv(*args) * 1.003)
    with pytest.raises(anychip.CompileError, match="disagrees with ONNX Runtime"):
        translate(path, examples(IMAGES))


@pytest.mark.parametrize(
    ("dtype", "low", "high", "attributes", "grid", "element"),
    [
        (np.int8, -128, 128, "", (), "int8"),
        (np.uint8, 0, 256, "<axis = 1>", (24,), "int8"),
        (np.uint8, 0, 256, "<axis = 0>", (40,), None),
        (ml_dtypes.int4, -8, 8, "<axis = 0, block_size = 16>", (3, 24), "int4"),
        (ml_dtypes.uint4, 0, 16, "<axis = 0, block_size = 8>", (5, 24), "int4"),
        (ml_dtypes.uint4, 0, 16, "<axis = 0, block_size = 4>", (10, 24), None),
        (ml_dtypes.int4, -8, 8, "<axis = 1, block_size = 8>", (40, 3), None),
        (np.uint16, 0, 65536, "", (), None),
        (ml_dtypes.float8_e4m3fn, -400, 400, "<axis = 1>", (24,), "fp8"),
        (ml_dtypes.float8_e5m2, -4000, 4000, "", (), None),
    ],
)
def test_dequantized_weights(tmp_path, dtype, low, high, attributes, grid, element):
    zero = np.zeros(grid, dtype) if "float" in dtype.__name__ else codes(dtype, low, high, *grid)
    constants = {"w": codes(dtype, low, high, 40, 24), "s": np.abs(normal(*grid)) + np.float32(0.1), "z": zero}
    path = save(tmp_path, f"f = DequantizeLinear{attributes}(w, s, z) y = MatMul(x, f)", X, **constants)
    subject, ours = translate(path, X)
    assert_close(ours, onnx_runtime(path, X))
    assert_packed(subject, [element] if element else [])


@pytest.mark.parametrize(
    "dtype",
    [np.int8, np.int16, np.uint16, ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2],
)
def test_rounding_to_each_type(tmp_path, dtype):
    inputs = {"x": np.concatenate([np.arange(-300, 300) / 4, *(normal(99) * 4.0**n for n in range(-7, 9))], dtype="f")}
    body = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
    path = save(tmp_path, body, inputs, s=np.float32(0.5), z=np.array(0 if "float" in dtype.__name__ else 3, dtype))
    np.testing.assert_array_equal(translate(path, inputs)[1], onnx_runtime(path, inputs))


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "real"), (8, "packed"), (2, "packed")])
def test_n_bits(tmp_path, bits, zeros):
    """The last block is short, and a row of packed zero points ends in the middle of a byte."""
    constants = {"w": codes(np.uint8, 0, 256, 24, 3, 2 * bits), "s": normal(72), "b": normal(24)}
    given = {"packed": codes(np.uint8, 0, 256, 24 * -(-3 * bits // 8)), "real": normal(24, 3) + 8}
    attributes = f"K = 40, N = 24, bits = {bits}, block_size = 16"
    body = f"y = ms.MatMulNBits<{attributes}>(x, w, s, {'z' if zeros else ''}, , b)"
    constants |= {"z": given[zeros]} if zeros else {}
    expected = onnx_runtime(save(tmp_path, body, X, **constants), X)
    subject, ours = translate(save(tmp_path, body.replace("K =", "accuracy_level = 4, K ="), X, **constants), X)
    assert_close(ours, expected)
    assert_packed(subject, [] if zeros == "real" else ["int8" if bits == 8 else "int4"])


SIGNED = {
    "w": codes(np.int8, -128, 128, 40, 24),
    "s": np.abs(normal(24)),
    "z": codes(np.int8, -9, 9, 24),
    "b": normal(24),
}
DYNAMIC = "q, qs, qz = DynamicQuantizeLinear(x)"
TABLE = {"i": np.array([[0, 5, -1]])}


@pytest.mark.parametrize(
    ("body", "inputs", "constants", "elements"),
    [
        ("y = ms.DynamicQuantizeMatMul(x, w, s, z, b)", X, SIGNED, ["int8"]),
        (f"{DYNAMIC} y = ms.MatMulIntegerToFloat(q, w, qs, s, qz, z, b)", X, SIGNED, ["int8"]),
        (f"{DYNAMIC} y = MatMulInteger(q, w, qz, z)", X, SIGNED, []),
        (
            f"{DYNAMIC} y = ms.QAttention<num_heads = 2>(q, w, b, qs, s, , qz, z)",
            {"x": normal(2, 5, 40) / 999},
            SIGNED,
            ["int8"],
        ),
        ("f = DequantizeLinear(w, s, z) y = Gather<axis = 1>(f, i)", TABLE, SIGNED, []),
        (
            "f = DequantizeLinear<axis = 0>(w, s) e = Gather(f, i) t = Transpose(f) y = MatMul(e, t)",
            TABLE,
            {"w": SIGNED["w"], "s": normal(40)},
            ["int8"],
        ),
        (
            "y = ms.GatherBlockQuantized<block_size = 16>(w, i, s, z)",
            TABLE,
            {"w": codes(np.uint8, 0, 256, 9, 24), "s": normal(9, 3), "z": codes(np.uint8, 0, 256, 9, 2)},
            ["int4"],
        ),
        (
            "y = ms.GatherBlockQuantized<block_size = 16>(w, i, s)",
            TABLE,
            {"w": codes(ml_dtypes.uint4, 0, 16, 9, 48), "s": normal(9, 3)},
            ["int4"],
        ),
    ],
)
def test_products_and_tables(tmp_path, body, inputs, constants, elements):
    path = save(tmp_path, body, inputs, **constants)
    subject, ours = translate(path, inputs)
    assert_close(ours, onnx_runtime(checkable(path, ()) or path, inputs))
    assert_packed(subject, elements)


def test_quantized_embeddings_with_their_norm(tmp_path):
    inputs = {"ids": codes(np.int32, 0, 40, 2, 5)}
    body = "y, n = ms.QEmbedLayerNormalization(ids, , w, w, , g, g, , s, s, , s, s, z, z, , z, z)"
    constants = {"w": codes(np.uint8, 0, 256, 40, 24), "g": codes(np.uint8, 0, 256, 24)}
    path = save(tmp_path, body, inputs, **constants, s=np.float32(0.01), z=np.uint8(100))
    subject, ours = translate(path, inputs)
    assert_close(ours, onnx_runtime(path, inputs))
    assert_packed(subject, ["int8", "int8"])


def test_a_choice_between_codes(tmp_path):
    inputs = {"c": normal(3, 40) > 0, "a": codes(np.uint8, 0, 256, 3, 40), "b": codes(np.uint8, 0, 256, 40)}
    constants = {"s": np.float32(0.1), "t": np.float32(0.173), "z": np.uint8(100)}
    path = save(tmp_path, "y = ms.QLinearWhere(c, a, s, z, b, t, z, t, z)", inputs, **constants)
    assert_close(translate(path, inputs)[1], onnx_runtime(path, inputs))


def test_a_quantized_branch(tmp_path):
    branch = "{} () => (float[3, 24] {}) {{ {} = ms.DynamicQuantizeMatMul(x, w, s, z) }}"
    branches = f"then_branch = {branch.format('yes', 'u', 'u')}, else_branch = {branch.format('no', 'v', 'v')}"
    path = save(tmp_path, f"y = If<{branches}>(flag)", X, **SIGNED, flag=True)
    subject, ours = translate(path, X)
    assert_close(ours, onnx_runtime(checkable(path, ()), X))
    assert_packed(subject, [])


def test_external_four_bit_codes(tmp_path):
    path = save(
        tmp_path, "f = DequantizeLinear(w, s) y = MatMul(x, f)", X, w=codes(ml_dtypes.int4, -8, 8, 40, 25), s=normal()
    )
    expected = onnx_runtime(path, X)
    onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=100)
    assert_close(translate(path, X)[1], expected)


def test_an_input_of_zeros_has_a_scale(tmp_path):
    path, inputs = save(tmp_path, DYNAMIC, X, "q qs qz"), {"x": 0 * X["x"]}
    assert_close(translate(path, inputs)[1], onnx_runtime(path, inputs))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = ms.MatMulNBits<K = 40, N = 24, block_size = 16>(x, w, s, , b)", "the input g_idx is not"),
        ("y = ms.MatMulNBits<K = 40, N = 24, block_size = 16, novel = 1>(x, w, s)", "the attribute novel is not"),
        ("y = Add(n, n)", "The type of n is INT4"),
        ("y = QuantizeLinear(x, s, n)", "The type of y is INT4"),
    ],
)
def test_refusals(tmp_path, body, message):
    with pytest.raises(anychip.CompileError, match=message):
        translate(save(tmp_path, body, X, **SIGNED, n=np.array(1, ml_dtypes.int4)), X)
