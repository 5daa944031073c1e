"""Kernel sources, when each applies, and its configurations."""

from anychip.kernels import spirv, triton, vector
from anychip.kernels.launch import Candidates, Declined, Launch
from anychip.kernels.sites import Convolution, Linear, Norm, Site
from anychip.targets import Target

_MOST_CODES = 1 << 17  # the products of so many pairs of int8 values cannot overflow 32 bits


def offer(site: Site, target: Target, choice: str | None = None) -> Launch | Declined:
    """Code for `site`: in the configuration `choice` if there is such a one, and otherwise in the usual one."""
    if target.plain:
        return Declined("built on the plain path")
    if _may_overflow(site):
        return Declined("its sums of integers could overflow")
    others = candidates(site, target) if choice else {}
    if choice in others and (tuned := others[choice]()):
        return tuned
    if target.vectors and isinstance(site, Norm) and site.residual:
        return Declined("the CPU's kernel takes no residual")
    if target.vectors:
        return vector.offer(site, target.vectors)
    if target.triton:
        return triton.offer(site, target.triton)
    return spirv.offer(site) if target.shaders else Declined(f"there are no kernels for {target.name}")


def _may_overflow(site: Site) -> bool:
    if not isinstance(site, Linear | Convolution) or not site.packing or not site.packing.rounds:
        return False
    terms = (
        site.inputs if isinstance(site, Linear) else site.channels // site.groups * site.down.taps * site.across.taps
    )
    return site.packing.element == "int8" and terms > _MOST_CODES


def bands(site: Site, target: Target) -> list[Site]:
    """`site` itself, or where its best configuration depends on a dynamic size, a copy for each band of that size.

    A site that takes several launches has a copy for each of those stages.
    """
    if target.plain or target.vectors:
        return [site]
    return triton.bands(site, target.triton) if target.triton else spirv.bands(site)


def candidates(site: Site, target: Target) -> Candidates:
    """The configurations that a tuner may try in place of the usual one."""
    if target.vectors:
        return vector.candidates(site, target.vectors)
    return triton.candidates(site, target.triton) if target.triton else {}
