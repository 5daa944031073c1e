"""What the tests of the Hexagon plug-in share."""

import copy

import torch
from cases import families
from torch.utils import _pytree as pytree

import anychip
from anychip.core.dtypes import to_numpy
from anychip.core.tolerances import OP_TOLERANCES, TOLERANCES, difference

NPU = "npu:hexagon-v73"


def loaded(module, *args, **options):
    return anychip.load(anychip.compile(module, args, targets=NPU, dtype="f16", **options), "npu")


def fixed(inputs):
    """The options that compile a model of transformers for the shapes of these inputs alone."""
    return {"kwargs": inputs, "dynamic_shapes": dict.fromkeys(inputs), "dtype": "f16", "generate": False}


@torch.no_grad()
def assert_model_agrees(model, module, inputs):
    actual, expected = (families.tensors(each(**inputs)) for each in (model, module))
    assert actual
    for name, ours in actual.items():
        print(name, gap := difference(to_numpy(ours), to_numpy(expected[name])))
        assert gap.within(TOLERANCES["f16"]), name


def assert_family_agrees(name):
    family = families.build(name)
    model = anychip.load(anychip.compile(family.module, targets=NPU, **fixed(family.calls[0])), "npu")
    assert_model_agrees(model, family.module, {key: x.roll(1, 0) for key, x in family.calls[0].items()})


def rounded(*shape):
    """Normal values that f16 has."""
    return torch.randn(shape).half().float()


@torch.no_grad()
def assert_agrees(module, *args):
    """Each result is as close to PyTorch's in f32 as one op in f16 must be. Integers and bools are equal."""
    actual, expected = loaded(module.eval(), *args)(*copy.deepcopy(args)), module(*args)
    for (path, theirs), ours in zip(pytree.tree_leaves_with_path(expected), pytree.tree_leaves(actual), strict=True):
        assert ours.dtype == theirs.dtype or ours.is_floating_point(), path
        gap = difference(to_numpy(ours), to_numpy(theirs))
        assert gap.within(OP_TOLERANCES["f16"] if theirs.is_floating_point() else 0), f"{pytree.keystr(path)}: {gap}"
