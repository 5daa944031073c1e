"""Which operators are refused, and whether each workaround is still needed."""

import math
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from helpers.harness import CPU, Lambda, assert_agrees, dynamic, without_fusion
from torch import randn, tensor

import anychip
from anychip.errors import CompileError, MismatchError
from anychip.frontend.decompositions import registry, scalars
from anychip.lowering import codegen, pipeline
from anychip.lowering.iree import aliasing, driver

aten = torch.ops.aten


def test_every_form_of_einsum():
    equations = ["ij->ji", "ij,jk", "ij,ij->ij", "i,j->ij", "ij,jk,kl->il", "ii->i", "ii", "...j->...", "ij,j->ij"]

    def each(x):
        terms = (equation.partition("->")[0].split(",") for equation in equations)
        return [
            torch.einsum(e, *(x[0] if len(t) == 1 else x for t in its)) for e, its in zip(equations, terms, strict=True)
        ]

    assert_agrees(Lambda(each), (randn(4, 4),))


def test_a_size_that_is_always_one_broadcasts_and_one_that_becomes_so_is_refused():
    def add(x, one, two):
        return x + one[max(0, 1 - x.shape[1]) :] + one[x.shape[1] // 200 :], x + two[max(0, 2 - x.shape[1]) :]

    rest = randn(1, 1), randn(2, 1)
    artifact = assert_agrees(Lambda(add), (randn(2, 7), *rest), None, dynamic((1,), (), ()), [(randn(2, 30), *rest)])
    with pytest.raises(anychip.InputError, match="s0 = 1"):
        anychip.load(artifact)(randn(2, 1), *rest)


def test_sizes_computed_with_floats_are_pythons():
    def sized(x):
        n = x.shape[0]
        sizes = math.floor(n * 0.7), torch.sym_int(n * 1.7), math.ceil(n / 3 + 0.25), torch.sym_int(n**0.5)
        return [torch.arange(size) * n**-0.5 for size in sizes], torch.isin(x, tensor([1.0, 5.0]))

    others = [(torch.arange(float(n)),) for n in range(4, 200)]  # at 90, Python's product is just under 63
    assert_agrees(Lambda(sized), (randn(17),), None, dynamic((0,)), others)


@pytest.mark.parametrize("factor", [0.7, 0.29, 1.1, 2.3])
def test_int_and_round_keep_a_size_dynamic(factor):
    def sized(x):
        n = len(x)
        assert isinstance(3, int) and int("7") == 7
        sizes = int(n * factor), math.ceil(factor * n), round(n * factor), round(n / 4), int(math.sqrt(n))
        return [torch.arange(size) for size in sizes]

    assert_agrees(Lambda(sized), (randn(40),), None, dynamic((0,)), [(randn(n),) for n in range(10, 1200, 5)])
    assert {"int", "len"}.isdisjoint(globals())


def test_a_chain_of_sizes_in_floats_is_pythons():
    def sized(x):
        n = len(x)
        sizes = int(n / 1.1), round(n / 0.4), int(n * (1 - 0.9)), math.ceil(n * (0.1 * 3)), int(n * (1.3 * 1.3))
        sizes += int(int(int(n * 0.7) / 0.7) * 0.7), int(n * 0.699999988079071)  # the last is 0.7 in f32
        return [torch.arange(size) for size in sizes]

    assert_agrees(Lambda(sized), (randn(41),), None, dynamic((0,)), [(randn(n),) for n in range(25, 400)])


def test_a_size_that_rounding_errors_decide_is_refused_by_name():
    def cut(x):
        return x[: int(len(x) * 0.7 * 0.7)] * 2, x[: int(len(x) * 0.1 * 3)] * 2

    model = anychip.load(assert_agrees(Lambda(cut), (randn(57),), None, dynamic((0,))))
    for x in map(randn, range(10, 1001)):
        try:
            torch.testing.assert_close(model(x), cut(x))
        except anychip.InputError as error:
            assert len(x) % 10 == 0 and "rounding errors decide" in str(error)
    with pytest.raises(anychip.InputError, match=r"s0 = 1000.* trunc\(0.7 \* \(0.7 \* s0\)\).* 489 or 490"):
        model(x)
    with pytest.raises(anychip.CompileError, match=r"depend on values.*Compute it with integers"):
        anychip.compile(Lambda(lambda x: torch.arange(int(x[x > 0].shape[0] * 0.7 * 0.7))), (x,))


def test_int_is_still_a_type_in_a_file_where_it_keeps_a_size_dynamic():
    def scaled(x):
        return x * (1 + (type(x.ndim) is int) + 2 * isinstance(x.ndim, int))

    def halved(x):
        n = int(len(x) * 0.5)
        facts = type(x.ndim) is int, type(n) is int, isinstance(n, int), issubclass(bool, int), isinstance(float, type)
        half = torch.cond(x[0] > 0, scaled, scaled, (x[:n],))
        return half, tensor([*facts, type(n / 2) is int, type(x.is_cuda) is int, isinstance(x, int)])

    assert_agrees(Lambda(halved), (randn(40),), None, dynamic((0,)), [(randn(9),)])


def test_a_root_of_a_size_is_rounded():
    module = Lambda(lambda x: torch.arange(round(math.sqrt(len(x)))))
    assert_agrees(module, (randn(40),), None, dynamic((0,)), [(randn(n),) for n in range(4, 200)])


def test_a_mask_of_bytes_selects():
    calls = [(randn(3, 2, n), tensor([[1, 0], [0, 7], [n % 2, 1]], dtype=torch.uint8)) for n in (6, 3)]
    assert_agrees(Lambda(lambda x, mask: x[mask, :4]), calls[0], None, dynamic((2,), ()), calls[1:])


def test_a_constant_that_is_subnormal_only_in_f32_is_not_refused_in_f64(vulkan):
    assert_agrees(Lambda(lambda x: (x.erf(), x * 1e-40)), (randn(50).double() * 3,), targets=["vulkan"])


def test_activations_in_doubles(vulkan):
    module = Lambda(lambda x: (x.sigmoid(), F.silu(x), F.gelu(x, approximate="tanh")))
    x = torch.cat([randn(50) * 3, tensor([0, 800, -800, inf, -inf, nan])]).double()
    assert_agrees(module, (x,), targets=[CPU, "vulkan"])


def test_attention_and_recurrences_in_doubles(vulkan):
    def run(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    q = randn(1, 2, 5, 8).double()
    assert_agrees(Lambda(run), (q, q.flip(2), q * 2), other_args=[(q * 40, q * -40, q)], targets=["vulkan"])
    assert_agrees(torch.nn.GRU(8, 4).double(), (q[0],), other_args=[(q[0] * 1e4,)], targets=["vulkan"])


def test_a_flag_that_is_read_from_a_tensor_is_a_number():
    calls = [(randn(3), tensor(flag)) for flag in (True, False)]
    assert_agrees(Lambda(lambda x, flag: x * flag.item() + flag.item()), calls[0], other_args=calls[1:])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.slow
def test_an_image_of_bytes_is_resized_exactly(mode, vulkan):
    def resized(x):
        options = [{"size": (17, 40)}, {"scale_factor": 1.5, "align_corners": True}]
        return [F.interpolate(x, mode=mode, antialias=smooth, **each) for each in options for smooth in (False, True)]

    sizes = [(30, 20), (17, 90), (5, 40), (61, 7)]
    first, *others = [(torch.randint(256, (1, 3, *size), dtype=torch.uint8),) for size in sizes]
    assert_agrees(Lambda(resized), first, None, dynamic((2, 3)), others, (CPU, "vulkan"))


def test_a_long_sequence_is_resized_by_a_fraction():
    module = Lambda(lambda x: F.interpolate(x, scale_factor=0.7))
    assert_agrees(module, (randn(1, 2, 10),), None, dynamic((2,)), [(randn(1, 2, 393_217),)])


def test_doubles_keep_all_their_bits(vulkan):
    def run(x, row):
        return x.exp(), x.log(), row.softmax(0), row.float().log_softmax(0, dtype=torch.float64)

    edges = tensor([0, 1, math.inf, -math.inf, math.nan, 709.7, -700]).double()
    inputs = torch.cat([edges, *(randn(99).double() * scale for scale in (1e-310, 1, 200, 1e100))]), randn(99).double()
    artifact = anychip.compile(Lambda(run), inputs, targets=[CPU, "vulkan"])
    for device in ("cpu", "vulkan"):
        found = anychip.load(artifact, device)(*inputs)
        torch.testing.assert_close(found, run(*inputs), rtol=1e-14, atol=1e-320, equal_nan=True)


def test_a_number_is_read_from_a_tensor_that_a_rule_made():
    assert_agrees(Lambda(lambda x: x * x.flip(0).amax().item()), (randn(5),))


def test_writes_into_tensors_that_fold_to_one_constant():
    module = Lambda(lambda x, i, m: [torch.where(m[n], 0.0, torch.zeros(3)).index_add(0, i[n], x[n]) for n in (0, 1)])
    assert_agrees(module, (randn(2, 4), torch.randint(3, (2, 4)), randn(2, 3) > 0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fill_values_that_16_bits_cannot_hold(dtype):
    def filled(x, y):
        return [(torch.nn.functional.pad(each, (2, 1), value=0.3), torch.full_like(each, 0.7)) for each in (x, y)]

    assert_agrees(Lambda(filled), (randn(3, 5, dtype=dtype), randn(4, 5, dtype=dtype)), None, dynamic((), (0,)))


def test_sizes_that_an_op_ties_or_fixes():
    def tied(x, index, rows, y):
        return x.index_add(0, index, rows), torch.nn.functional.layer_norm(y, (2, 3))

    def inputs(n):
        return randn(5, n), torch.arange(n) % 5, randn(n, n), randn(n, 2, 3)

    every = tuple(dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in inputs(4))
    model = anychip.load(assert_agrees(Lambda(tied), inputs(4), None, (every,), [inputs(7)]))
    with pytest.raises(anychip.InputError):
        model(*inputs(4)[:2], *inputs(6)[2:])


def test_integer_division_by_zero_is_an_error_and_not_a_crash():
    model = anychip.load(anychip.compile(Lambda(lambda a, b: a // b), (tensor([7]), tensor([2])), targets=CPU))
    with pytest.raises(anychip.AnychipError, match="zero"):
        model(tensor([7]), tensor([0]))


def test_functions_in_f64_keep_their_digits():
    names = "sin tan acos atan tanh erf erfc exp2 expm1 log1p log2"
    functions = [*(getattr(torch, name) for name in names.split()), lambda x: x.abs() ** 1.3, lambda x: x**2]
    sizes = [torch.linspace(0, 30, 2401, dtype=torch.float64), torch.logspace(-300, 308, 3000, dtype=torch.float64)]
    powers = 2.0 ** torch.arange(-1022, 1024, dtype=torch.float64)
    sizes += [torch.arange(99, dtype=torch.float64) * (math.pi / 2), tensor([inf, nan], dtype=torch.float64), powers]
    x = torch.cat([-torch.cat(sizes), *sizes])
    module = Lambda(lambda x: [*(function(x) for function in functions), torch.nn.functional.gelu(x.clamp(-2, 99))])
    found = anychip.load(anychip.compile(module, (x.nan_to_num(0, 0, 0).clamp(-1, 1),), targets=CPU))(x)
    for number, (ours, theirs) in enumerate(zip(found, module(x), strict=True)):
        torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=1e-300, equal_nan=True, msg=f"{number}: {{}}".format)
    assert found[0][0].signbit()  # sin(-0.0)
    assert found[names.split().index("log2")][-len(powers) :].tolist() == list(range(-1022, 1024))


def _three_writes(x):
    first = torch.zeros_like(x).index_put([x], x.flip(0))
    second = torch.zeros_like(x).index_put([first], x)
    return torch.zeros_like(x).index_put([second], first)


def _scatter_into_itself(x):
    y = x * 2
    return y.index_put([torch.arange(x.shape[0] - 1, -1, -1)], y)


def _scatter_of_own_rows(x):
    y = x.index_put([x[0, 0, :2].long()], x[:2])
    return y, y.roll(1, 2)


# What to switch off (an op's rules, or a pass by name), and a call that upstream then gets wrong or cannot compile.
FAULTS = {
    "squeeze": (aten.squeeze.dims, lambda x: x.squeeze((0,)), [[1.0, 2.0]]),
    "stable_sort": (aten.sort.stable, lambda x: x.sort(stable=True), [2.0, 1.0]),
    "negative_base": (aten.pow.Tensor_Tensor, lambda x: x**x, [-2.0, 2.0]),
    "maximum_of_nan": (aten.maximum.default, lambda x: torch.maximum(x, x.flip(0)), [nan, 1.0]),
    "fmod": (aten.fmod.Scalar, lambda x: x.fmod(3.0), [1e20, 2.0]),
    "sine": (aten.sin.default, lambda x: x.sin() / x, [-1e-7, 1.0]),
    "sinh": (aten.sinh.default, lambda x: x.sinh() / x, [1e-20, 1.0]),
    "atan2": (aten.atan2.default, lambda x: x.atan2(x), [inf, 0.0]),
    "log10": (aten.log10.default, lambda x: x.log10(), [2.0, 3.0]),
    "crossed_reads": ("separate_crossed_reads", lambda x: x.sum(1)[:, None] * x.sum(1), [[1.0] * 48] * 3),
    "shared_target": ("copies", _three_writes, [3, 0, 4, 1, 2]),
    "overlapping_write": ("copies", lambda x: x.slice_scatter(x[:, :-1], 1, 1), [[1.0, 2.0, 3.0, 4.0, 5.0] * 8] * 4),
    "scattered_into_itself": ("separate_scattered_values", _scatter_into_itself, [[1.0, 2.0, 3.0]] * 5),
    "scattered_slice": ("separate_scattered_values", _scatter_of_own_rows, [[[2.0, 0.0, 1.0]] * 3] * 5),
    "strided_gather": ("pack_gather_sources", lambda x: x[:, ::2].gather(1, x[:3, :16].long()), [[1.0, 2.0] * 10] * 4),
    "constant_bytes": ("shield_constants", lambda x: torch.full((2,), 200, dtype=torch.uint8), [1.0]),
    "constant_quotient": ("shield_constants", lambda x: torch.full((2,), 7, dtype=torch.int32) // -2, [1.0]),
    "bits_of_a_scalar": ("lower_bitcasts", lambda x: x.view(torch.int32), 1.5),
    "narrowed_constant": ("constants", lambda x: x == 0.1, [0.1, 0.2]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_workaround_is_still_needed(fault, monkeypatch):
    """When this fails after an upgrade, upstream has fixed the fault, and its workaround can go."""
    workaround, function, values = FAULTS[fault]
    if workaround == "constants":
        monkeypatch.setattr(scalars, "_round_constants", lambda node: None)
    elif workaround == "copies":
        monkeypatch.setattr(aliasing, "separate_writes", lambda module, donated: 0)
    elif isinstance(workaround, str):
        monkeypatch.setattr(pipeline, "LEGALISE", tuple(p for p in pipeline.LEGALISE if p.name != workaround))
    else:
        monkeypatch.setitem(registry.RULES, workaround, [])
    without_fusion(monkeypatch)
    monkeypatch.setattr(codegen, "_only_gathers", lambda function: False)  # IREE gets those that our loops decline
    shapes = {"shared_target": dynamic((0,)), "scattered_into_itself": dynamic((0, 1))}.get(fault)
    with pytest.raises((CompileError, MismatchError, AssertionError)):
        assert_agrees(Lambda(function), (tensor(values),), None, shapes)


def test_iree_still_never_ends_on_gathers_of_one_element(monkeypatch):
    """When this fails after an upgrade, the rule for a gather of one element can go."""

    def losses(x, i, weights, j):
        loss = torch.nn.functional.nll_loss
        return loss(x[0], i, weights[0], reduction="none"), loss(x[1], j, weights[1])

    without_fusion(monkeypatch)
    monkeypatch.setitem(registry.RULES, aten.gather.default, [])
    monkeypatch.setattr(driver, "_PATIENCE", (8, 0))
    with pytest.raises(CompileError, match="had not ended"):
        anychip.compile(Lambda(losses), (randn(2, 3), tensor(1), torch.rand(2, 3), tensor(2)), targets=CPU)
