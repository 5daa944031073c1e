"""Round-to-nearest gives the very bits of its plain formulation, since fingerprints depend on them."""

import ml_dtypes
import numpy as np
import pytest
from msgspec.structs import asdict

import anychip
from anychip.core.dtypes import NUMPY
from anychip.core.program import Derivation
from anychip.support import threads
from anychip.weights import layouts, minifloats
from anychip.weights import packing as module
from anychip.weights.derivations import WeightBuilder
from anychip.weights.packing import LARGEST, MIN_PEAK, MXFP4, PackedWeight, Packing, code_range, grid, nearest

MINIFLOATS = {"fp8": ml_dtypes.float8_e4m3fn, "fp4": ml_dtypes.float4_e2m1fn}
PACKINGS = [Packing("int4", group, "bf16", zeros=True) for group in (32, 8, 24, 1 << 20)]
PACKINGS += [MXFP4, Packing("int8"), Packing("int8", rounds=True), Packing("fp8", rounds=True)]
PACKINGS += [Packing("int8", 16, zeros=True, rounds=True)]
each_packing = pytest.mark.parametrize("packing", PACKINGS, ids=lambda x: f"{x.element}-{x.group}-{x.rounds}")


@pytest.fixture(autouse=True)
def small_blocks_on_three_cores(monkeypatch):
    monkeypatch.setattr(module, "_BLOCK", 1 << 13)
    monkeypatch.setattr(layouts, "_PIECE", 256)
    monkeypatch.setattr(threads, "usable_cores", lambda: 3)


@np.errstate(all="ignore")
def plain(weight, packing):
    x = np.moveaxis(weight, 1, -1).reshape(len(weight), -1).astype(np.float32)
    if not packing.group:
        scales = np.maximum(np.abs(x).max(1), np.float32(MIN_PEAK)) / np.float32(LARGEST[packing.element])
        x /= scales[:, None]
        codes = x.astype(MINIFLOATS["fp8"]) if packing.element == "fp8" else np.rint(x).astype(np.int8)
        return PackedWeight.of(packing, codes.view(np.int8), scales)
    starts, group = np.arange(0, x.shape[1], packing.group), np.arange(x.shape[1]) // packing.group
    if packing.element == "fp4":
        peaks = np.maximum(np.maximum.reduceat(np.abs(x), starts, 1), np.float32(MIN_PEAK))
        scales = np.ldexp(np.float32(1), np.frexp(peaks)[1] - 3)
        codes = (x / scales[:, group]).clip(-6, 6).astype(MINIFLOATS["fp4"])
        return PackedWeight.of(packing, codes.view(np.int8), scales)
    scales, zeros = grid(np.minimum.reduceat(x, starts, 1), np.maximum.reduceat(x, starts, 1), packing)
    codes = (np.rint(x / scales[:, group]) + zeros[:, group]).clip(*code_range(packing))
    return PackedWeight.of(packing, codes.astype(np.int8), scales, zeros)


def bits(parts):
    return {name: (part.dtype, part.shape, part.tobytes()) for name, part in parts.items()}


def awkward(dtype, inputs):
    rng, limits = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    normal, halves = rng.standard_normal((20, inputs)), rng.integers(-14, 15, (20, inputs)) / 2
    ties = [halves.copy() for _ in range(5)]  # with peaks that make each scale a power of two
    for rows, (low, high) in zip(ties, [(-7, 8), (-8, 7), (0, 127), (-448, 0), (-7, 7)], strict=True):
        rows[:, ::8], rows[:, 1::8] = low, high
    spread = normal * 2.0 ** rng.integers(-24, 2, normal.shape)
    sparse = normal * (np.arange(inputs) // 32 % 2)
    extremes = [halves * float(limits.smallest_subnormal), np.tanh(9 * normal) * float(limits.max), normal * MIN_PEAK]
    rows = [normal, abs(normal), -abs(normal), 0 * normal, *ties, ties[-1] / 2, spread, sparse, *extremes]
    return np.concatenate(rows).astype(dtype)


@each_packing
@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
def test_awkward_values(packing, dtype):
    weights = [awkward(NUMPY[dtype], inputs) for inputs in (96, 75, 33, 3, 1)]
    weights += [weights[1].reshape(-1, 5, 3, 5), weights[0].reshape(-1, 32, 3), weights[0].T, weights[0][::-2, ::3]]
    for weight in weights:
        before = weight.tobytes()
        assert bits(nearest(weight, packing).parts) == bits(plain(weight, packing).parts), weight.shape
        assert weight.tobytes() == before


@pytest.mark.parametrize(("element", "largest"), [("fp8", 448), ("fp4", 6)])
def test_minifloats_at_and_beside_every_tie(element, largest):
    upper = np.arange(1 << 16, dtype=np.uint32) << 16
    values = np.concatenate([upper, upper + 1, upper - 1]).view(np.float32)
    values = values[np.abs(values) <= largest * 1.001]
    codes = minifloats.encode(np.abs(values), np.signbit(values), element, np.empty_like(values))
    assert np.array_equal(codes, values.astype(MINIFLOATS[element]).view(np.int8))


def source(name, tensor):
    return Derivation("source", "f32", tensor.shape, (), {"name": name})


def made(matrix, packing, tensors):
    make = WeightBuilder(tensors.__getitem__)
    return {
        part: make(Derivation("quantize", dtype, shape, (matrix,), {**asdict(packing), "part": part}))
        for part, (dtype, shape) in packing.parts(matrix.shape).items()
    }


@each_packing
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_refused(packing, bad):
    weight = awkward(NUMPY["bf16"], 75)
    made(source("w", weight), packing, {"w": weight})
    weight[-1, -1] = bad
    with pytest.raises(anychip.WeightsError, match="w has NaN or infinite"):
        made(source("w", weight), packing, {"w": weight})


def test_moved_weights_round_as_their_wide_copy_would():
    tensors = {"a": awkward(NUMPY["bf16"], 64).reshape(3, 100, 64), "b": awkward(NUMPY["f16"], 64)}
    stacked = Derivation("reshape", "f32", (300, 64), (source("a", tensors["a"]),), {"shape": (300, 64)})
    joined = Derivation("concatenate", "f32", (600, 64), (stacked, source("b", tensors["b"])))
    for matrix in (stacked, joined, Derivation("swap_halves", "f32", (600, 64), (joined,))):
        wide = WeightBuilder(tensors.__getitem__)(matrix)
        assert bits(made(matrix, PACKINGS[0], tensors)) == bits(plain(wide, PACKINGS[0]).parts)


@pytest.mark.parametrize("layout", [layouts.PLAIN, layouts.PANELS, layouts.PAIRED_PANELS])
def test_a_layout_that_is_copied_in_pieces_loses_nothing(layout):
    weight = np.arange(83 * 6, dtype=np.int32).reshape(83, 6)
    assert np.array_equal(layout.unpack(layout.pack(weight), weight.shape), weight)
