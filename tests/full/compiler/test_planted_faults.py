"""Faults are planted in kernels, passes, weights and the runtime, and the compile's check must catch each one."""

from functools import partial

import pytest
import torch
from cases import language_models
from helpers.harness import CPU, Lambda, dynamic
from torch import nn, randn
from torch.nn import functional

import anychip
from anychip import quantization
from anychip.compiler import stages
from anychip.core.records import replace
from anychip.kernels import sites
from anychip.kernels.dsl.values import where
from anychip.kernels.vector.epilogue import Epilogue
from anychip.lowering import pipeline
from anychip.lowering.ir.rewriter import Pass
from anychip.runtime.executor import Executor
from anychip.weights import derivations, packing


def compiled(module, *args, **options):
    return anychip.compile(module.eval(), *args, targets=CPU, **options)


def layers(**options):
    """Its branch is small beside its residual, as a deep model's are."""
    branch = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 70), nn.GELU(), nn.Linear(70, 32))
    return compiled(Lambda(lambda x, branch: x + branch(x) / 4, branch=branch), randn(5, 32), **options)


class Attention(nn.Module):
    def forward(self, x, mask):
        return x + functional.scaled_dot_product_attention(x / 2, x, x, mask[:, None, None, :].bool()) / 4


def attention(**options):
    return compiled(Attention(), (randn(2, 2, 9, 16), torch.ones(2, 9, dtype=torch.long)), **options)


def images(**options):
    norm = nn.BatchNorm2d(8)
    norm.running_var.uniform_(0.5, 2)
    return compiled(nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), norm, nn.MaxPool2d(2)), randn(1, 3, 8, 8), **options)


def sequence():
    """The example is short, and has one token."""

    def embed(ids, table):
        return table(ids) * (torch.arange(ids.shape[0])[:, None] + 1).sqrt()

    module = Lambda(embed, table=nn.Embedding(50, 4))
    return compiled(module, torch.zeros(6, dtype=torch.long), dynamic_shapes=dynamic((0,)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("hidden", torch.zeros(4))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        self.hidden.copy_(x + self.hidden.tanh())
        self.count += 1
        return self.hidden / self.count


def recurrent():
    return compiled(Recurrent(), randn(4))


def language(**options):
    return compiled(language_models.build("qwen3", num_hidden_layers=1), **options)


def without_weights():
    with torch.device("meta"):
        module = nn.Linear(8, 70)
    return compiled(module, randn(3, 8))


def quantized(scheme):
    deep = [part for _ in range(6) for part in (nn.Linear(32, 32), nn.LayerNorm(32))]
    return compiled(nn.Sequential(*deep), randn(40, 32), quantize=scheme)


def wrong_site(kind, change):
    """A kernel that computes what another site asks for."""

    def plant(patch):
        offer = anychip.kernels.offer
        patch.setattr(
            "anychip.kernels.offer", lambda site, *rest: offer(change(site) if isinstance(site, kind) else site, *rest)
        )

    return plant


def wrong_sums(change):
    """`change` gets a product's sums, their row, and the mask of a last, partial vector."""

    def plant(patch):
        store = Epilogue.store

        def faulty(self, row, column, total, mask=None, partner=None):
            store(self, row, column, change(total, row, mask), mask, partner)

        patch.setattr(Epilogue, "store", faulty)

    return plant


def wrong_pass(stage, root, rule):
    def plant(patch):
        faulty = Pass("faulty", frozenset({root}), rule, once=True)
        if stage == "shared":
            patch.setattr(stages, "SHARED", (*pipeline.SHARED, faulty))
        else:
            patch.setattr(pipeline, "BEFORE_FUSION", (faulty, *pipeline.BEFORE_FUSION))

    return plant


def clamped(position, most):
    def rule(op, b):
        operands = list(op.operands)
        operands[position] = b.aten("clamp", operands[position], None, most, result=operands[position].type)
        return b.copy(op, operands)

    return rule


def wrong_scales(patch):
    def nearest(weight, how):
        packed = packing.nearest(weight, how)
        return replace(packed, parts=packed.parts | {"scales": packed.parts["scales"] * 1.02})

    patch.setattr(quantization, "nearest", nearest)


def wrong_quantized_program(patch):
    """The weights are right, but the pass that puts them in clips the first layer's result."""
    quantize = quantization.quantize_weights

    def faulty(replacements):
        good, seen = quantize(replacements), []

        def rule(op, b):
            if (made := good.rule(op, b)) and not seen:
                seen.append(op)
                return b.aten("clamp", made, None, 1.2, result=made.type)
            return made

        return replace(good, rule=rule)

    patch.setattr(quantization, "quantize_weights", faulty)


def wrong_fold(patch):
    patch.setitem(derivations._TRANSFORMS, "rsqrt", lambda x: 1 / x)


def forgotten_state(patch):
    invoke = Executor.invoke

    def faulty(self, *args):
        self.reset()
        return invoke(self, *args)

    patch.setattr(Executor, "invoke", faulty)


def stale_results(patch):
    """A call gives the results of the first call of its shapes."""
    invoke, seen = Executor.invoke, {}
    patch.setattr(Executor, "invoke", lambda self, views, shapes: seen.setdefault(shapes, invoke(self, views, shapes)))


def scaled_attention(op, b):
    return b.amend(op, *op.args, scale=op.attribute("scale") * 0.8)


tail = wrong_sums(lambda total, row, mask: total if mask is None else total * 1.1)
FAULTS = {
    "a kernel's tail": (layers, tail),
    "a kernel's tail, within the tolerance of bf16": (partial(layers, dtype="bf16"), tail),
    "a kernel's tail, with no weights": (without_weights, tail),
    "rows after the 1024th": (
        partial(layers, dynamic_shapes=dynamic((0,))),
        wrong_sums(lambda total, row, mask: where(row > 1024, total * 2, total)),
    ),
    "a sum's scale, within the tolerance of w8a8": (
        partial(quantized, "w8a8"),
        wrong_sums(lambda total, row, mask: total * 1.01),
    ),
    "a sum's scale, within the tolerance of fp8": (
        partial(quantized, "fp8"),
        wrong_sums(lambda total, row, mask: total * 1.02),
    ),
    "another activation, within the tolerance of bf16": (
        partial(layers, dtype="bf16"),
        wrong_site(sites.Linear, lambda site: replace(site, activation=site.activation and "quick_gelu")),
    ),
    "a norm's epsilon": (layers, wrong_site(sites.Norm, lambda site: replace(site, epsilon=1e-2))),
    "a convolution's padding": (
        images,
        wrong_site(sites.Convolution, lambda site: replace(site, down=replace(site.down, padding=0))),
    ),
    "the mean for the maximum": (images, wrong_site(sites.Pooling, lambda site: replace(site, kind="mean"))),
    "a window on long inputs": (
        partial(language, generate=False),
        wrong_site(sites.Attention, lambda site: replace(site, window=100)),
    ),
    "a window in long generation": (language, wrong_site(sites.PagedAttention, lambda site: replace(site, window=100))),
    "a mask that the example does not use": (
        attention,
        wrong_pass("shared", "anychip.attention", lambda op, b: b.amend(op, *op.args[:3], None)),
    ),
    "a pass, within the tolerance of bf16": (
        partial(attention, dtype="bf16"),
        wrong_pass("shared", "anychip.attention", scaled_attention),
    ),
    "a folded batch norm": (images, wrong_fold),
    "tokens that the example lacks": (sequence, wrong_pass("target", "aten.embedding", clamped(1, 0))),
    "positions after the 1000th": (sequence, wrong_pass("target", "aten.sqrt", clamped(0, 1000.0))),
    "quantized scales": (partial(quantized, "int8"), wrong_scales),
    "the quantized program, within the tolerance of fp8": (partial(quantized, "fp8"), wrong_quantized_program),
    "state that is forgotten": (recurrent, forgotten_state),
    "state that starts at zero": (recurrent, wrong_pass("target", "aten.tanh", lambda op, b: op.operands[0])),
    "a count that stops at two": (recurrent, wrong_pass("target", "aten.div.Tensor", clamped(1, 2))),
    "results that go stale": (layers, stale_results),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, monkeypatch):
    build, plant = FAULTS[name]
    plant(monkeypatch)
    with pytest.raises(anychip.AnychipError, match=r"disagrees with|do not give its values"):
        build()


@pytest.mark.parametrize("name", {repr(build): name for name, (build, _) in FAULTS.items()}.values())
@pytest.mark.slow
def test_without_its_fault_each_model_passes(name):
    assert FAULTS[name][0]().main.module(CPU).checked_on
