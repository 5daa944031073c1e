"""What the fusion planner stores, and how it groups the work into kernels."""

import re

import pytest
import torch
import torch.nn.functional as F
from cases import inlining
from cases.operators import Case
from helpers.harness import Lambda, without_code
from helpers.launch_interpreter import Launches
from helpers.nest_interpreter import Plan
from torch import nn, randn

from anychip.kernels.loops.nest import describe
from anychip.kernels.loops.reuse import reused
from anychip.lowering import pipeline
from anychip.lowering.fusion.planner import MAX_BUFFERS
from anychip.lowering.placeholders import Heavy
from anychip.targets import TARGETS


def nests(function, *shapes):
    return [kernel.nest for kernel in Plan.of(Case(Lambda(function), tuple(map(randn, shapes)))).kernels]


def test_views_pads_and_arithmetic_are_one_kernel():
    (nest,) = nests(lambda x, y: F.pad(torch.cat([x.exp(), y[:, ::2]], 1), (1, 1)).relu(), (64, 30), (64, 20))
    assert len(nest.loads) == 2 and len(nest.stores) == 1


def test_a_softmax_with_its_neighbours_is_one_kernel_that_computes_each_power_once():
    (nest,) = nests(lambda x, y: (x + y).softmax(-1) * y, (4096, 300), (300,))
    assert describe(nest) == "rows" and not nest.across
    assert [[expr.op for expr in kept] for kept in reused(nest, 300)] == [[], ["exp"]]


@pytest.mark.parametrize(("shape", "axis", "kernels"), [((1 << 20,), 0, 2), ((1 << 13, 64), 0, 2), ((4096, 999), 1, 1)])
def test_a_reduction_is_split_if_it_has_few_rows(shape, axis, kernels):
    assert len(nests(lambda x: x.sum(axis), shape)) == kernels


def test_a_group_norm_reads_its_image_twice():
    found = nests(lambda x: F.group_norm(x.permute(0, 3, 1, 2), 4).permute(0, 2, 3, 1).relu(), (2, 64, 64, 64))
    large = [nest for nest in found if any(nest.visits(load.index.loops) >= 2 * 64**3 for load in nest.loads)]
    assert [describe(nest) for nest in large] == ["reduction", "pointwise"] and large[0].across


def test_a_cheap_value_is_computed_again_and_a_costly_one_is_stored():
    def twice(function):
        return nests(lambda x: (y := function(x))[1:] * y[:-1], (1 << 16,))

    assert (len(twice(lambda x: x + 1)), len(twice(lambda x: x.tanh().erf()))) == (1, 2)


def test_an_enlargement_takes_one_axis_at_a_time():
    found = nests(lambda x: F.interpolate(x, scale_factor=16, mode="bilinear"), (2, 3, 16, 16))
    assert [nest.rows.count for nest in found if nest.rows.count > 256] == [6 * 16 * 256, 6 * 256 * 256]


def test_no_kernel_has_more_buffers_than_a_driver_binds():
    found = nests(lambda *x: sum(x), *[(9, 9)] * 40)
    assert max(len(nest.inputs) + len(nest.stores) for nest in found) <= MAX_BUFFERS


@pytest.mark.parametrize(("target", "second"), [("cpu:x86-64-v3", "fused_pointwise"), ("cuda:sm_80", "convolution")])
def test_images_stay_channels_last_between_convolutions_and_equal_kernels_are_one(target, second):
    module = nn.Sequential(*(part for _ in range(3) for part in (nn.Conv2d(32, 32, 1), nn.Softsign())))
    artifact = without_code(module, (randn(2, 32, 20, 20),))
    lowered = pipeline.lower(artifact.program(artifact.main), TARGETS[target])
    kinds = sorted(launch.kernel.partition(".")[2] for launch in lowered.launches.values())
    assert kinds == ["convolution", second, "fused_transpose", "fused_transpose"]
    assert {*re.findall(r"torch.aten.(\w+)", lowered.mlir)} <= {"view"}


@pytest.mark.parametrize("name", inlining.CASES)
def test_elementwise_work_moves_into_the_heavy_kernels(name):
    works = Launches(inlining.CASES[name](), "cuda:sm_90", dtype="f16").works
    found = [" ".join(each.buffer for each in work.inlined) for work in works if isinstance(work, Heavy)]
    assert list(filter(None, found)) == inlining.INLINED[name]
