"""Kernel sources, when each applies, and its configurations."""

from anychip.kernels import cpu, gpu
from anychip.kernels.launch import Declined, Launch
from anychip.kernels.sites import Site
from anychip.targets import Target


def offer(site: Site, target: Target) -> Launch | Declined:
    if target.plain:
        return Declined("built on the plain path")
    if target.vectors:
        return cpu.offer(site, target.vectors)
    if target.triton:
        return gpu.offer(site, target.triton)
    return Declined(f"no kernels for {target.name} yet")
