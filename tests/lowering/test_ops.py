"""Each op's one definition, as PyTorch's answer, as a simulation, as a gradient and as the traced fallback."""

import math
import runpy
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import format1, step_ops

import anychip
from anychip.artifact import migrations
from anychip.core import lora, paging, sampling
from anychip.core.dtypes import short_name, to_numpy, to_torch
from anychip.core.program import Program, Signature, Tree
from anychip.core.records import replace
from anychip.core.shapes import Product, TensorType
from anychip.errors import CompileError
from anychip.lowering import pipeline
from anychip.lowering.ir import rewriter
from anychip.lowering.ir.graph import Module
from anychip.lowering.passes.legalize.expand_ops import expand_ops
from anychip.lowering.passes.select.select_kernels import Selection
from anychip.ops.attention import ATTENTION
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor
from anychip.ops.base.registry import operators
from anychip.ops.causal_convolution import CAUSAL_CONVOLUTION
from anychip.ops.convolution import CONVOLUTION
from anychip.ops.dequantize import DEQUANTIZE, PARTS
from anychip.ops.gated_delta_rule import GATED_DELTA_RULE
from anychip.ops.grouped_linear import GROUPED_LINEAR, UNGATED
from anychip.ops.linear import LINEAR
from anychip.ops.lora import LORA
from anychip.ops.norm import NORM
from anychip.ops.normed_rotary import NORMED_ROTARY
from anychip.ops.paged_attention import PAGED_ATTENTION
from anychip.ops.pooling import MAX_POOL, MEAN_POOL
from anychip.ops.quick_gelu import QUICK_GELU
from anychip.ops.recurrence import RECURRENCE
from anychip.ops.rotary import ROTARY
from anychip.ops.round import ROUND
from anychip.ops.route import ROUTE
from anychip.ops.sample import SAMPLE
from anychip.ops.store_pages import STORE_PAGES
from anychip.quantization.simulation import SimulatedCall, Simulation
from anychip.targets import TARGETS
from anychip.weights.packing import MXFP4, Packing, nearest

DYNAMIC = (7, 9, 11)  # these sizes are dynamic in the traced programs
_RANDOM = torch.Generator().manual_seed(0)


def randn(*shape):
    return torch.randn(shape, generator=_RANDOM)


@dataclass
class Case:
    operator: object
    operands: tuple
    expected: torch.Tensor  # from other code than the definition
    attributes: dict = field(default_factory=dict)


def layers():
    x, weight, bias, residual = randn(2, 7, 8), randn(6, 8), randn(6), randn(2, 7, 6)
    y = F.linear(x, weight, bias)
    activations = {name: getattr(F, name)(y) for name in ("relu", "gelu", "silu", "tanh", "relu6", "hardswish")}
    activations |= {"gelu_tanh": F.gelu(y, approximate="tanh"), "quick_gelu": y / (1 + torch.exp(-1.702 * y))}
    for name, activated in activations.items():
        yield f"linear {name}", Case(LINEAR, (x, weight, bias, residual), activated + residual, {"activation": name})
    gated = F.silu(x @ weight[:3].T) * (x @ weight[3:].T)
    yield "linear gated", Case(LINEAR, (x, weight, None, None), gated, {"activation": "silu", "gated": True})
    yield "quick_gelu", Case(QUICK_GELU, (y,), activations["quick_gelu"])
    x, weight, residual = randn(2, 4, 7, 9), randn(6, 2, 3, 2), randn(2, 6, 4, 8)
    y = F.conv2d(F.pad(x, (0, 1, 1, 1)), weight, bias, (2, 1), 0, (1, 2), 2)
    window = {"stride": (2, 1), "dilation": (1, 2), "before": (1, 0), "after": (1, 1), "groups": 2}
    last = window | {"activation": "relu", "residual_first": True}
    yield "convolution", Case(CONVOLUTION, (x, weight, bias, residual), (y + residual).relu(), last)
    same = {"before": (1, 1), "after": (1, 1), "groups": 2}
    yield "convolution padded", Case(CONVOLUTION, (x, weight, None, None), F.conv2d(x, weight, None, 1, 1, 1, 2), same)
    settings = [3, 2], [2, 1], [1], [1, 2], False
    yield "max_pool", Case(MAX_POOL, (x, *settings), F.max_pool2d(x, *settings))
    settings = [3], [], [1, 0], False, True, None
    yield "mean_pool", Case(MEAN_POOL, (x, *settings), F.avg_pool2d(x, *settings))


def rows():
    x, weight, bias = randn(2, 4, 7, 8), randn(8), randn(8)
    layer_norm, rms_norm = F.layer_norm(x, (8,), weight, bias, 0.1), F.rms_norm(x, (8,), None, 0.1)
    yield "layer norm", Case(NORM, (x, weight, bias), layer_norm, {"epsilon": 0.1, "centered": True})
    yield "rms norm", Case(NORM, (x, None, None), rms_norm, {"epsilon": 0.1, "centered": False})
    angles = randn(1, 1, 7, 4)
    turned = torch.complex(x[..., :4], x[..., 4:]) * torch.polar(torch.ones(()), angles)
    tables = (torch.cat([table, table], -1) for table in (angles.cos(), angles.sin()))
    yield "rotary", Case(ROTARY, (x, *tables), torch.cat([turned.real, turned.imag], -1))
    tables = [randn(1, 1, 7, 8) for _ in range(2)]
    yield (
        "normed rotary",
        Case(NORMED_ROTARY, (x, *tables, weight), ROTARY(rms_norm * weight, *tables), {"epsilon": 0.1}),
    )


def experts():
    x, weight, bias, shares = randn(7, 2, 8), randn(3, 6, 8), randn(3, 6), randn(7, 2)
    chosen = torch.randint(3, (7, 2), generator=_RANDOM, dtype=torch.int32)
    each, shared = (torch.einsum("tsoi,tsi->tso", weight[chosen], y.expand(x.shape)) for y in (x, x[:, :1]))
    operands = x, weight.flatten(0, 1), bias, chosen, shares, 3, *UNGATED
    yield "experts combined", Case(GROUPED_LINEAR, operands, shares[:, None] @ (each + bias[chosen]))
    operands = x[:, :1], weight.flatten(0, 1), None, chosen, None, 3, "pairs", "silu", 2.0, 1.0
    gated = F.silu(shared[..., ::2].clamp(max=2)) * (shared[..., 1::2].clamp(-2, 2) + 1)
    yield "experts gated", Case(GROUPED_LINEAR, operands, gated)


def attentions():
    q, k, v = randn(2, 4, 7, 8), randn(2, 2, 9, 8), randn(2, 2, 9, 6)
    keep, lower = randn(2, 1, 7, 9) > -1, torch.ones(7, 9, dtype=torch.bool).tril()
    keep[0, 0, 3] = False
    added = randn(1, 4, 7, 9).masked_fill(~keep, -math.inf)
    scores = q @ k.repeat_interleave(2, 1).mT * 0.3

    def case(mask, scores, **attributes):
        weights = scores.softmax(-1)
        weights = weights if attributes.get("empty_rows") == "nan" else weights.nan_to_num()
        return Case(ATTENTION, (q, k, v, mask), weights @ v.repeat_interleave(2, 1), {"scale": 0.3, **attributes})

    yield "attention", case(None, scores)
    yield "attention causal", case(None, scores.masked_fill(~lower, -math.inf), causal=True)
    yield "attention masked", case(keep, scores.masked_fill(~(keep & lower), -math.inf), causal=True)
    yield "attention nan", case(added, scores + added, empty_rows="nan")
    yield (
        "attention fill",
        case(added.masked_fill(~keep, math.inf), (scores + added).masked_fill(~keep, -3.0), fill=-3.0),
    )
    near = lower.triu(-2)
    capped = (torch.tanh(scores / 2) * 2).masked_fill(~near, -math.inf)
    yield "attention window", case(None, capped, causal=True, window=3, softcap=2.0)


def steps():
    """A sequence with 17 earlier tokens gets 3 more, and another gets its first 4."""
    runs = [
        paging.SequenceChunk([0] * 3, 17, [paging.Pages([4, 2])], 1),
        paging.SequenceChunk([0] * 4, 0, [paging.Pages([1])], 1),
    ]
    batch = paging.make_batch(runs, [])
    indices = [torch.tensor(each) for each in (batch.positions, batch.starts, batch.table)]
    q, k, v, cache = randn(1, 4, 7, 8), randn(1, 2, 7, 8), randn(1, 2, 7, 8), randn(9, 2, 2, 16, 8)
    stored, both = cache.clone(), torch.cat([k, v])
    stored[2, :, :, 1:4], stored[1, :, :, :4] = both[:, :, :3], both[:, :, 3:]
    yield "store_pages", Case(STORE_PAGES, (k, v, cache, *indices, None), stored)
    yield "store_pages with fp8", Case(STORE_PAGES, (k, v, cache, *indices, step_ops.integers([0])), stored)
    sequences = [(q[0, :, :3], torch.cat([stored[4], stored[2, :, :, :4]], 2)), (q[0, :, 3:], stored[1, :, :, :4])]
    for window in (0, 5):
        parts = []
        for queries, (keys, values) in sequences:
            seen = torch.ones(keys.shape[1], keys.shape[1], dtype=torch.bool).tril().triu(1 - (window or 99))
            mask = seen[-queries.shape[1] :]
            parts.append(F.scaled_dot_product_attention(queries, keys, values, mask, scale=0.3, enable_gqa=True))
        operands = q, stored, *indices, torch.tensor(batch.spans), 0.3, window, 0.0, None, None, None, None
        yield f"paged_attention {window}", Case(PAGED_ATTENTION, operands, torch.cat(parts, 1).transpose(0, 1)[None])


def paged_features():
    for name, form in step_ops.ATTENTIONS.items():
        if name in ("ends", "cross", "sinks and dropped pages", "bias"):
            operands = step_ops.attention_operands(form, torch.float32, unwritten=0.0)
            expected, in_floats = step_ops.attended(*operands).float(), step_ops.integers([0])
            yield f"paged_attention {name}", Case(PAGED_ATTENTION, (*operands, in_floats), expected)


def roundings():
    x, multipliers = randn(2, 8, 7, 8) * torch.logspace(-5, 0, 8), randn(8).exp()
    for over, axes, factors in ("row", [3], multipliers), ("image", [1, 2, 3], multipliers[:, None, None]):
        for element, largest in ("int8", 127), ("fp8", 448):
            scale = (x * factors).abs().amax(axes, True) / largest
            levels = x * factors / scale
            codes = levels.to(torch.float8_e4m3fn).float() if element == "fp8" else levels.round()
            yield (
                f"round {over} {element}",
                Case(ROUND, (x, multipliers), codes * scale, {"element": element, "over": over}),
            )


def low_rank_terms():
    """The pool has an adapter of rank 1, and then one of rank 2."""
    x, sums, a, b = randn(1, 7, 8), randn(1, 7, 8), randn(3, 2, 8), randn(3, 2, 4)
    numbers, own = np.array([2, 0, 1, 2, 2, 0, 1]), [slice(0, 0), slice(0, 1), slice(1, 3)]
    terms = [torch.einsum("i,rpi,rpo->po", row, a[own[n]], b[own[n]]) for row, n in zip(x[0], numbers, strict=True)]
    y, lists = sums + torch.stack(terms).flatten(1), lora.index(numbers, np.array([[0, 0], [0, 1], [1, 2]], np.int32))
    operands = sums, x, torch.cat([a.flatten(1), b.flatten(1)], 1), *map(torch.tensor, lists.values())
    shape, gate = {"widths": (4, 4), "max_rank": 2}, {"activation": "silu", "gated": True}
    yield "lora", Case(LORA, operands, y, shape)
    yield "lora gated", Case(LORA, operands, F.silu(y[..., :4]) * y[..., 4:], shape | gate)


CASES = {
    name: case
    for family in (layers, rows, experts, attentions, steps, paged_features, roundings, low_rank_terms)
    for name, case in family()
}
_SIGNATURE = Signature((), Tree("tuple", None, ()), (), (), ())


def type_of(tensor):
    shape = (Product(1, (f"s{size}",)) if size in DYNAMIC else size for size in tensor.shape)
    return TensorType(tuple(shape), short_name(tensor.dtype))


def module_of(name, operands, results, **attributes):
    """A function of the tensors among `operands` that returns the results of one op."""
    module = Module("func.func @main() { return }")
    with rewriter.editing(module):
        args = [rewriter.add_argument(module, type_of(x)) if torch.is_tensor(x) else x for x in operands]
        b, (space, _, name) = rewriter.Builder(module.main.terminator), name.partition(".")
        made = (
            [b.aten(name, *args, result=results[0])]
            if space == "aten"
            else b.operator(name, args, results, **attributes)
        )
        rewriter.set_interface(module, module.arguments, made)
    return module


def module_for(case):
    result = type_of(case.expected)
    if case.operator.channels_last:  # the size of an image follows from a dynamic one
        result = result.shaped(*result.shape[:2], Product(1, ("height",)), Product(1, ("width",)))
    return module_of(case.operator.name, case.operands, [result], **case.attributes)


def simulated(module, case):
    inputs = [to_numpy(x) for x in case.operands if torch.is_tensor(x)]
    ((result,),) = Simulation(Program(module.text(), _SIGNATURE, {}, {}), {}).results([SimulatedCall(inputs)], [0])
    return torch.from_numpy(result)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=True)


def test_every_op_has_a_case():
    elsewhere = {DEQUANTIZE.name, ROUTE.name, SAMPLE.name, RECURRENCE.name, "anychip.custom"}
    elsewhere |= {GATED_DELTA_RULE.name, CAUSAL_CONVOLUTION.name}
    compiled_by_iree = {"aten.matmul", "aten.bmm", "aten.mm", "aten.convolution"}
    assert {case.operator.name for case in CASES.values()} == operators().keys() - elsewhere - compiled_by_iree


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_called_simulated_and_traced(case):
    assert_close(case.operator(*case.operands, **case.attributes), case.expected)
    module = module_for(case)
    declared = module.main.terminator.operands[0].type
    assert_close(simulated(module, case), case.expected)
    assert rewriter.apply(module, expand_ops) and not {op.name for op in module.ops()} & {case.operator.name}
    assert_close(simulated(module, case), case.expected)
    assert Module(module.text()).main.terminator.operands[0].type == declared


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(("round", "attention nan"))])
def test_autograd_gives_the_gradient(name):
    """Also for a query that sees no key."""
    case = CASES[name]
    floats = [torch.is_tensor(x) and x.is_floating_point() and x.isfinite().all() for x in case.operands]
    operands = [x.double().requires_grad_() if wanted else x for x, wanted in zip(case.operands, floats, strict=True)]
    assert torch.autograd.gradcheck(lambda *given: case.operator(*given, **case.attributes), operands, fast_mode=True)


def test_a_recurrence_is_called_and_simulated_and_traced_as_a_loop():
    """No simulation follows a loop, so full/frontend/test_recurrent.py runs that."""
    lstm, x, h, c = torch.nn.LSTM(8, 4, proj_size=2), randn(7, 9, 8), randn(1, 9, 2), randn(1, 9, 4)
    first, weight, first_bias, bias, projection = (each.detach() for each in lstm.parameters())
    tensors = F.linear(x, first, first_bias), weight, bias, torch.cat([h, c], 2), None, projection
    expected, last = lstm.requires_grad_(False)(x, (h, c))
    case = Case(RECURRENCE, (*tensors, "lstm", "pytorch", False, False), expected)
    assert_close(RECURRENCE(*case.operands), (expected, torch.cat(last, 2)))
    module = module_of(RECURRENCE.name, case.operands, [type_of(expected), type_of(tensors[3])])
    assert_close(simulated(module, case), expected)
    assert rewriter.apply(module, expand_ops)
    assert [op.operands[0].op.name for op in Module(module.text()).ops() if op.has_blocks] == ["aten.size.int"]


@pytest.mark.parametrize("name", step_ops.RECURRENT)
def test_an_op_along_runs_is_defined_and_simulated_as_transformers_computes(name):
    """full/kernels/test_steps.py runs the traced definitions."""
    operator, operands = step_ops.recurrent_operands(name, torch.float32)
    expected = step_ops.by_transformers(operator, *operands)
    assert_close(operator.fallback(*operands), expected)
    assert_close(operator.simulate(*operands), expected)


@pytest.mark.parametrize("weighing", ["scores", "softmax", "top_softmax"])
def test_a_router_is_called_and_traced(weighing):
    scores = randn(7, 6)
    values, chosen = (scores.softmax(1) if weighing == "softmax" else scores).topk(2)
    case = Case(ROUTE, (scores, 2, weighing), values.softmax(1) if weighing == "top_softmax" else values)
    assert_close(ROUTE(*case.operands), (case.expected, chosen.int()))
    module = module_of(ROUTE.name, case.operands, [type_of(values), type_of(chosen.int())])
    assert rewriter.apply(module, expand_ops)
    assert_close(simulated(module, case), case.expected)


def test_a_narrow_op_rounds_once():
    x, weight = (randn(3, 512) + 30).bfloat16(), randn(512).bfloat16()
    expected = F.layer_norm(x.double(), (512,), weight.double(), None, 1e-5)
    actual = NORM(x, weight, epsilon=1e-5, centered=True)
    assert actual.dtype == torch.bfloat16 and ((actual - expected).abs() <= expected.abs() * 2**-8 + 1e-4).all()


@pytest.mark.parametrize("packing", [Packing("int4", 16, "f16", True), Packing("int8"), Packing("fp8"), MXFP4], ids=str)
@pytest.mark.parametrize("shape", [(5, 37), (5, 8, 3, 2)], ids=str)
def test_dequantize_reads_what_was_packed(packing, shape):
    packed = nearest(randn(*shape).numpy(), packing)
    parts = [to_torch(packed.parts[name]) if name in packed.parts else None for name in PARTS]
    values = DEQUANTIZE(*parts, element=packing.element, group=packing.group, shape=shape)
    assert np.array_equal(values, packed.values(shape))


def test_the_definitions_keep_pages_in_fp8_as_the_format_says():
    k, v, cache, *indices = CASES["store_pages"].operands[:-1]
    k, v, cache, in_fp8 = k[..., :6], v[..., :6] / 64, torch.zeros_like(cache[..., :6]), step_ops.integers([0, 0])
    stored = STORE_PAGES(k, v, cache, *indices, in_fp8)
    codes, scales = stored.view(torch.uint8).flatten()[: 9 * 640].view(9, 640).split([512, 128], 1)
    codes = codes.view(torch.float8_e4m3fn).float().view(9, 2, 2, 16, 8)
    values = codes[..., :6] * scales.view(torch.bfloat16).view(9, 2, 16, 2, 1).permute(0, 3, 1, 2, 4)
    torch.testing.assert_close(values, STORE_PAGES(k, v, cache, *indices), rtol=2**-4, atol=1e-5)
    assert not codes[..., 6:].any()
    q, _, *rest = CASES["paged_attention 0"].operands[:-1]
    assert_close(PAGED_ATTENTION(q[..., :6], stored, *rest, in_fp8), PAGED_ATTENTION(q[..., :6], values, *rest))


def test_sample_runs_in_pytorch():
    batch, logits = (
        paging.make_batch([paging.SequenceChunk([0], 0, [paging.Pages([1])], 1)], []),
        randn(1, 50).bfloat16(),
    )
    choices = SAMPLE.torch_op(logits, torch.tensor(batch.settings), torch.tensor(batch.edits))
    assert choices[0, 0] == logits.argmax()
    assert np.array_equal(choices, sampling.sample_step(to_numpy(logits), batch))


X, W, Y = randn(7, 8), randn(6, 8), [TensorType((Product(1, ("s7",)), 6), "f32")]


@pytest.mark.parametrize(
    ("operands", "results", "attributes", "message"),
    [
        ((X, W, None), Y, {}, "3 operands, not 4"),
        ((X, W, None, None), Y * 2, {}, "2 results, not 1"),
        ((X, None, None, None), Y, {}, "weight is not a tensor"),
        ((X, W.T, None, None), Y, {}, r"weight is f32\[8, 6\], .* T\[sums, inputs\]"),
        ((X, W.half(), None, None), Y, {}, "weight is f16"),
        ((X, W, None, None), [Y[0].shaped(1, *Y[0].shape)], {}, "a result is f32"),
        ((X, W, None, None), Y, {"activation": "swish"}, "activation is wrong.*swish"),
        ((X, W, None, None), Y, {"scale": 2.0}, "no attribute scale"),
    ],
)
def test_an_op_is_verified_when_it_is_made(operands, results, attributes, message):
    with pytest.raises(CompileError, match=f"anychip.linear .* is not valid: .*{message}"):
        module_of(LINEAR.name, operands, results, **attributes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", "newer release, anychip.norm"),
        ('"anychip.norm"', '"anychip.future"', "newer release, anychip.future"),
        ("centered = true, ", "", "needs the attribute centered"),
        ("centered = true", 'centered = "yes"', "centered is wrong"),
    ],
)
def test_a_stored_op_is_verified(old, new, message):
    text = module_for(CASES["layer norm"]).text()
    assert pipeline.optimise(Program(text, _SIGNATURE, {}, {}), [])
    with pytest.raises(CompileError, match=message):
        pipeline.optimise(Program(text.replace(old, new), _SIGNATURE, {}, {}), [])


_LOWER = """import sys, anychip
from anychip.lowering.pipeline import lower
from anychip.targets import TARGETS
for path in sys.argv[1:]:
    artifact = anychip.Artifact.open(path)
    for entry in artifact.entries.values():
        assert "torch.operator" not in lower(artifact.program(entry), TARGETS["cpu:x86-64-v3"].as_plain()).mlir, path
assert "torch" not in sys.modules"""


def test_stored_programs_are_lowered_without_pytorch():
    paths = [format1.path(name) for name in ("quantized", "extended", "image", "chat")]
    done = subprocess.run([sys.executable, "-c", _LOWER, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_step_without_kernels_says_what_it_needs_from_the_runtime():
    artifact = anychip.Artifact.open(format1.path("chat"))
    program, target = artifact.program(artifact.step()), TARGETS["cpu:x86-64-v3"].as_plain()
    needs = {(site.op, site.needs) for site in pipeline.lower(program, target).sites if site.needs}
    caches = {("attention", (paging.ZEROED_CACHE, paging.FLOAT_CACHE)), ("cache", (paging.FLOAT_CACHE,))}
    assert needs == {*caches, ("sampling", (paging.HOST_SAMPLING,))}


def test_a_step_of_format_1_without_kernels_says_so_too(monkeypatch):
    convert = migrations._from_format_1

    def without_kernels(table, read):
        for site in table["manifest"]["generation"]["step"]["modules"][0]["sites"]:
            site["kernel"] = None
        return convert(table, read)

    monkeypatch.setattr(migrations, "_from_format_1", without_kernels)
    plain, usual, *_ = anychip.Artifact.open(format1.path("chat")).step().modules
    assert {need for site in plain.sites for need in site.needs} == {paging.ZEROED_CACHE, paging.HOST_SAMPLING}
    assert not any(site.needs for site in usual.sites)


def test_a_new_op_needs_only_its_definition_and_its_kernels(monkeypatch):
    def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, *, eps: float):
        total = x + residual
        return NORM(total, weight, epsilon=eps, centered=False), total

    class AddRmsNorm(Operator):
        types = "T[*rows, width], T[*rows, width], T[width] -> T[*rows, width], T[*rows, width]"
        label, widens = "norm", True

    kernel = runpy.run_path(str(Path(__file__).parents[2] / "examples/add_rms_norm/cpu_kernel.py"))["KERNEL"]
    operator = AddRmsNorm("anychip.add_rms_norm", add_rms_norm, kernels=[kernel])
    monkeypatch.setitem(operators(), operator.name, operator)
    case = Case(operator, (X, X.cos(), W[0]), F.rms_norm(X + X.cos(), (8,), W[0], 0.1))
    chosen, expanded = (module_of(operator.name, case.operands, [type_of(X)] * 2, eps=0.1) for _ in range(2))
    selection = Selection(TARGETS["cpu:x86-64-v3"])
    assert rewriter.apply(chosen, replace(selection.as_pass(), roots={operator.name}))
    assert [(site.op, site.kernel) for site in selection.choices] == [("norm", "vector.add_rms_norm")]
    assert rewriter.apply(expanded, replace(expand_ops, roots={operator.name}))
    assert_close(simulated(expanded, case), case.expected)
