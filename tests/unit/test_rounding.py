"""Codes, the ways of choosing them, and recipes. Nothing is compiled."""

import json

import numpy as np
import pytest
import torch
from cases.quantized import decibels
from msgspec.structs import asdict

import anychip
from anychip import Quantization
from anychip.core.dtypes import NUMPY
from anychip.core.program import Derivation
from anychip.preprocessing import clean, read_text
from anychip.quantization.gptq import gptq_quantize
from anychip.quantization.layers import Layer
from anychip.quantization.smoothquant import smoothquant_quantize
from anychip.weights.derivations import WeightBuilder
from anychip.weights.packing import PackedWeight, Packing, nearest

INT4, W8A8, LINEAR = Packing("int4", 32, "bf16", zeros=True), Packing("int8", rounds=True), Layer("linear", "w", "")


def test_the_stored_order_of_codes():
    codes = np.array([[1, 2, 3, 4, 5, 6, 7, -8, -1]], np.int8)
    words = {
        element: PackedWeight.of(Packing(element), codes, np.ones(1)).parts["codes"] for element in ("int4", "int8")
    }
    assert words["int4"].view(np.uint32).tolist() == [[0x87654321, 0xF]]
    assert words["int8"].view(np.uint32).tolist() == [[0x04030201, 0xF8070605, 0xFF]]


@pytest.mark.parametrize(("packing", "steps"), [(INT4, 7), (W8A8, 127), (Packing("fp8"), 8)])
def test_each_weight_is_within_half_a_step(packing, steps):
    weight = torch.randn(6, 75) * torch.tensor([1, 0, 1e-20, 1e30, 1, 1])[:, None]
    weight[4], weight[5] = weight[4].abs(), -3
    values = torch.from_numpy(nearest(weight.numpy(), packing).values(weight.shape))
    assert ((values - weight).abs() <= weight.abs().amax(1, True) / steps / 2 * 1.001).all()
    assert (values[1] == 0).all()


def score(packed, weight, x):
    return decibels(LINEAR.inputs(x, packed) @ torch.from_numpy(packed.values(weight.shape)).T, x @ weight.T)


def test_joined_weights_round_as_their_wide_copy_would():
    sizes = ("q", 5), ("k", 3)
    tensors = {name: np.random.default_rng(n).standard_normal((n, 64)).astype(NUMPY["bf16"]) for name, n in sizes}
    sources = tuple(Derivation("source", "f32", (n, 64), (), {"name": name}) for name, n in sizes)
    packing, maker = Packing("int4", 32, "bf16", zeros=True), WeightBuilder(tensors.__getitem__)
    whole = nearest(np.concatenate([*tensors.values()]).astype(np.float32), packing)
    for part, (dtype, shape) in packing.parts((8, 64)).items():
        joined, options = Derivation("concatenate", "f32", (8, 64), sources), {**asdict(packing), "part": part}
        assert np.array_equal(maker(Derivation("quantize", dtype, shape, (joined,), options)), whole.parts[part])


def test_compensation_beats_rounding_on_inputs_that_it_has_not_seen():
    weight, mixing = torch.randn(24, 150), torch.randn(20, 150)
    seen, unseen = (torch.randn(600, 20) @ mixing + 0.1 * torch.randn(600, 150) for _ in range(2))
    seen[:, 3], weight[2] = 0, 0
    fitted = gptq_quantize(weight, seen.split(100), INT4)
    assert score(fitted, weight, unseen) > score(nearest(weight.numpy(), INT4), weight, unseen) + 5
    assert not fitted.values(weight.shape)[2].any()


def test_smoothing_tames_an_outlier():
    weight, sizes = torch.randn(24, 64), torch.tensor([200.0] + [1] * 63)
    weight[:, 0] /= 200
    seen, unseen = torch.randn(2, 300, 64) * sizes
    seen[:, 3] = 0
    fitted = smoothquant_quantize(LINEAR, weight, seen.split(100), W8A8)
    assert score(fitted, weight, unseen) > score(nearest(weight.numpy(), W8A8), weight, unseen) + 15


@pytest.mark.parametrize(
    "fit", [lambda w, x: gptq_quantize(w, [x], INT4), lambda w, x: smoothquant_quantize(LINEAR, w, [x], W8A8)]
)
def test_inputs_that_are_all_zero_do_no_harm(fit):
    weight = torch.randn(8, 40)
    assert score(fit(weight, torch.zeros(5, 40)), weight, torch.randn(9, 40)) > 18


def test_a_text_reads_the_same_however_it_was_saved_or_names_its_encoding_as_the_cause(tmp_path):
    path, text = tmp_path / "text", "\r\nfirst é\r\n \r\n\r\n  second \r\n\r\n"
    path.write_bytes(text.encode("utf-8-sig"))
    assert clean(read_text(path)) == "first é\n  second"
    for encoding in ("utf-16", "cp1252"):
        path.write_bytes(text.encode(encoding))
        with pytest.raises(anychip.InputError, match="is not UTF-8 text"):
            read_text(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, encoding):
    fields = {"scheme": "INT4", "group_size": 64, "skip": "head", "wider": {"*.v_proj": "int8"}}
    (tmp_path / "r.json").write_bytes(json.dumps(fields, indent=1).replace("\n", "\r\n").encode(encoding))
    assert Quantization.of(str(tmp_path / "r.json")) == Quantization("int4", 64, ["head"], {"*.v_proj": "int8"})


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("int3", "int8, w8a8, int4, fp8"),
        ({"scheme": "int4", "group_size": 12}, "multiple of 8"),
        ({"scheme": "int4", "groups": 32}, "group_size"),
        ({"scheme": "int4", "wider": ["a"]}, "a scheme by pattern"),
        ({"scheme": "int4", "max_error": float("nan")}, "above 0"),
        ({"scheme": "int4", "samples": True}, "samples must be a whole number"),
        ({"scheme": "int4", "skip": [1]}, "patterns of module names"),
        ({"group_size": 32}, "needs a scheme"),
        ("absent.json", "Cannot read"),
    ],
)
def test_a_bad_recipe_is_refused(recipe, words):
    with pytest.raises(anychip.CompileError, match=words):
        Quantization.of(recipe)


def test_a_pattern_covers_whole_names_and_what_is_inside_them():
    recipe = Quantization("int4", skip=["layers.1", "head"], wider={"*_proj": "int8"})
    names = ["m.layers.1.q_proj.weight", "m.layers.11.q_proj.weight", "head.weight", "lm_head.weight"]
    assert [recipe.named_scheme([name]) for name in names] == ["float", "int8", "float", None]
