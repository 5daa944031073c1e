"""The faults of Qualcomm's compiler that the rules avoid. A test fails once its fault is fixed."""

import numpy as np
import pytest
import torch
from helpers.hexagon import NPU


def result(build, x):
    """What the NPU makes of the nodes that `build(graph, x)` adds, with no guard."""
    from anychip_hexagon import qnn
    from anychip_hexagon.graph import Graph
    from anychip_hexagon.onnx_model import serialize

    graph = Graph()
    y = build(graph, graph.input("x", "f16" if x.dtype == np.float16 else "i32", x.shape))
    return qnn.session(serialize(graph, graph.nodes, [y.name]), NPU).run(None, {"x": x})[0]


def times(g, x, matrix):
    from anychip_hexagon.graph import constant

    return g.node("MatMul", [x, constant(matrix, "f16")], "f16", x.shape)


@pytest.mark.parametrize(("op", "function"), [("Gelu", torch.nn.functional.gelu), ("Sigmoid", torch.sigmoid)])
def test_an_activation_after_a_matmul_is_coarse(op, function):
    x = np.linspace(-4, 0, 32 * 384).astype(np.float16).reshape(32, 384)
    found = result(lambda g, x: g.pointwise(op, times(g, x, np.eye(384))), x)
    assert np.abs(found - function(torch.tensor(x).float()).numpy()).max() > 3e-3


def test_a_square_matrix_between_inverse_reshapes_is_lost():
    x = np.ones((2, 6, 1, 1), np.float16)
    found = result(lambda g, x: g.pointwise("Abs", times(g, x.view(2, 6), np.ones((6, 6))).view(*x.shape)), x)
    assert (found != 6).any()


def test_a_norm_after_a_broadcast_sum_is_wrong_in_later_batches():
    from anychip_hexagon.graph import constant

    def build(g, x):
        total = g.pointwise("Add", x, constant(np.random.default_rng(0).normal(size=(32, 64)), "f16"))
        return g.node("LayerNormalization", [total, constant(np.ones(64), "f16")], "f16", x.shape, axis=2)

    first, second = result(build, np.zeros((2, 32, 64), np.float16))
    assert (first != second).any()


def test_a_product_of_two_reshapes_is_not_broadcast():
    x = np.arange(8, dtype=np.float16).reshape(2, 4)
    assert (result(lambda g, x: g.node("Mul", [x.view(8, 1), x.view(1, 8)], "f16", (8, 8)), x) != np.outer(x, x)).any()


def test_exp_is_not_a_number_far_below_zero():
    assert np.isnan(result(lambda g, x: g.pointwise("Exp", x), -np.geomspace(20, 6e4, 999).astype(np.float16))).any()


def test_round_moves_large_odd_numbers():
    x = np.arange(1024, 2048).astype(np.float16)
    assert (result(lambda g, x: g.pointwise("Round", x), x) != x).any()


def test_a_cast_makes_minus_one_false():
    assert not result(lambda g, x: g.pointwise("Cast", x, dtype="bool", to=9), np.array([-1], np.int32)).any()


def test_a_scan_sums_in_f16():
    found = result(lambda g, x: g.node("CumSum", [x, np.array(0)], "f16", x.shape), np.full(4000, 0.25, np.float16))
    assert abs(found[-1] - 1000) > 10


def test_integers_are_summed_in_f32():
    found = result(lambda g, x: g.node("CumSum", [x, np.array(0)], "i32", x.shape), np.full(99, 2**22 + 1, np.int32))
    assert found[-1] != 99 * (2**22 + 1)
