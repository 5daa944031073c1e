"""The registry: what a kernel is offered, and how a family from outside the package joins it."""

import textwrap
from dataclasses import dataclass
from typing import get_args

import msgspec
import pytest

from anychip import kernels
from anychip.core.records import replace
from anychip.core.shapes import TensorType
from anychip.core.target import KernelFamily
from anychip.kernels import features, registry, sites
from anychip.kernels.launch import Declined, Launch
from anychip.kernels.sites import Call, Convolution, Linear, Norm, Size, Slide
from anychip.targets import TARGETS
from anychip.weights.packing import Packing

ROWS = {"rows": Size()}
LINEAR, NORM = Linear("f16", ROWS, 256, 256), Norm("f32", ROWS, 64, 1e-5)
CPU, GPU, VULKAN = (TARGETS[name] for name in ("cpu:x86-64-v3", "cuda:sm_90", "vulkan"))
EVERY_FAMILY = pytest.mark.parametrize("target", [CPU, GPU, VULKAN], ids=["vector", "triton", "spirv"])


class Grown(Linear, frozen=True, tag="Linear"):
    """The linear layer of a later release."""

    sparse: bool = False
    rank: int = 0
    order: str = "rows"


def grown(**changes):
    return Grown(**msgspec.structs.asdict(LINEAR), **changes)


@EVERY_FAMILY
@pytest.mark.parametrize(
    ("site", "feature"),
    [
        (grown(sparse=True), "sparse"),
        (grown(rank=8), "rank"),
        (grown(order="columns"), "order=columns"),
        (replace(LINEAR, activation="mish"), "activation=mish"),
        (replace(LINEAR, dtype="fp8"), "dtype=fp8"),
        (replace(LINEAR, packing=Packing("int2")), "packing.element=int2"),
    ],
)
def test_a_new_feature_is_declined_by_name(site, feature, target):
    answer = kernels.offer(site, target)
    assert isinstance(answer, Declined) and "does not support" in answer.reason and answer.reason.endswith(feature)
    assert kernels.bands(site, target) == [site] and not kernels.candidates(site, target)


def test_a_new_feature_is_taken_at_its_default_or_once_it_is_listed(monkeypatch):
    assert kernels.offer(grown(), CPU).name == kernels.offer(LINEAR, CPU).name
    usual = registry._KERNELS["Linear", "vector"]
    monkeypatch.setitem(registry._KERNELS, ("Linear", "vector"), replace(usual, supports=usual.supports | {"sparse"}))
    assert isinstance(kernels.offer(grown(sparse=True), CPU), Launch)
    assert kernels.offer(grown(sparse=True, rank=2), CPU) == Declined("the vector kernel does not support rank")


@EVERY_FAMILY
def test_every_activation_has_a_kernel(target):
    for name in get_args(sites.Activation):
        assert not isinstance(registry.find(replace(LINEAR, activation=name), target), Declined)


def test_what_counts_as_a_feature():
    site = Convolution("f32", {}, 8, 8, Slide(3, stride=2), Slide(3), tf32=True, band=sites.Band(4), unpadded=True)
    assert features.used_by(site) == ["dtype=f32", "down.stride", "unpadded"]
    assert features.used_by(replace(NORM, centered=False)) == ["dtype=f32", "centered=False"]
    x, ids = TensorType((4,), "f16"), TensorType((4,), "i64")
    call = Call("a::b", {"x": x, "ids": ids}, (x,), {"mode": "sum", "k": 3, "eps": 0.1}, optional=("eps",))
    assert set(features.used_by(call)) == {"dtype=f16", "dtype=i64", "mode=sum", "eps"}


def test_mistakes_in_registering_are_named():
    kernels.offer(NORM, CPU)
    with pytest.raises(TypeError, match="'centred', which is not a field of Norm"):
        registry.register(Norm, "mine", supports=["centred=False"])
    with pytest.raises(TypeError, match="already has a vector kernel"):
        registry.register(Norm, "vector", supports=[])(print)


@dataclass(frozen=True)
class Systolic(KernelFamily):
    name, package = "systolic", "systolic_kernels"

    side: int


def test_a_family_from_outside_comes_first_and_falls_back_to_the_next(tmp_path, monkeypatch):
    (package := tmp_path / Systolic.package).mkdir()
    (package / "__init__.py").touch()
    (package / "norm.py").write_text(
        textwrap.dedent("""
        from anychip.kernels.launch import Declined, Launch
        from anychip.kernels.registry import register
        from anychip.kernels.sites import Norm

        @register(Norm, "systolic", supports=["dtype=f32"], version=7)
        def norm(site, array):
            if site.width % array.side:
                return Declined("it does not fill the array")
            return Launch("systolic.norm", "", "norm", b"its own kind of code", ("x",), (), lambda sizes: (1, 1, 1))
        """)
    )
    monkeypatch.syspath_prepend(tmp_path)
    alone, both = (replace(CPU, kernels=(Systolic(32), *others)) for others in ((), CPU.kernels))
    assert (kernels.offer(NORM, both).kernel, kernels.version(NORM, both)) == ("systolic.norm", 7)
    for site, reason in [
        (replace(NORM, width=65), "it does not fill the array"),
        (replace(NORM, dtype="f16"), "the systolic kernel does not support dtype=f16"),
        (LINEAR, "it has no systolic kernel"),
    ]:
        assert kernels.offer(site, alone) == Declined(reason)
        assert kernels.offer(site, both).name == kernels.offer(site, CPU).name
