"""Kernels for CPUs, written once in MLIR's vector dialect for every vector width."""

from anychip.kernels.cpu.attention import LARGEST_HEAD, flash_attention
from anychip.kernels.cpu.buffers import FLOATS
from anychip.kernels.cpu.matmul import matmul
from anychip.kernels.cpu.norm import norm
from anychip.kernels.launch import Declined, Launch
from anychip.kernels.sites import Attention, Linear, Norm, Site
from anychip.targets.target import VectorUnit

_EMPTY = Declined("one of its dimensions is zero")


def offer(site: Site, unit: VectorUnit) -> Launch | Declined:
    if site.dtype not in FLOATS:
        return Declined(f"the CPU kernels take f32, f16 and bf16, not {site.dtype}")
    if any(site.sizes[name].value == 0 for name in ("rows", "batch", "queries", "keys") if name in site.sizes):
        return _EMPTY
    match site:
        case Linear():
            return matmul(site, unit) if site.inputs and site.outputs else _EMPTY
        case Norm():
            return norm(site, unit) if site.width else _EMPTY
        case Attention():
            return _decline_attention(site) or flash_attention(site, unit)


def _decline_attention(site: Attention) -> Declined | None:
    if 0 in (site.heads, site.kv_heads, site.head_size, site.value_size):
        return _EMPTY
    if site.heads % site.kv_heads:
        return Declined(f"{site.heads} query heads cannot share {site.kv_heads} key heads evenly")
    if max(site.head_size, site.value_size) > LARGEST_HEAD:
        return Declined(f"heads larger than {LARGEST_HEAD} do not fit on a worker thread's stack")
    if site.mask not in (None, "bool", *FLOATS):
        return Declined(f"the mask must be bool, f32, f16 or bf16, not {site.mask}")
    return None
