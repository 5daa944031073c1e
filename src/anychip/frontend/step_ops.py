"""The ops of a generation step, for export to trace. PyTorch cannot run them. `paging` describes their operands."""

import torch
from torch import Tensor

from anychip.core.paging import CHOICE

_INDICES = "Tensor positions, Tensor starts, Tensor table"
torch.library.define("anychip::store_pages", f"(Tensor k, Tensor v, Tensor cache, {_INDICES}) -> Tensor")
torch.library.define(
    "anychip::paged_attention",
    f"(Tensor q, Tensor cache, {_INDICES}, Tensor spans, float scale, int window, float softcap) -> Tensor",
)
torch.library.define("anychip::sample", "(Tensor logits, Tensor settings, Tensor edits) -> Tensor")
store_pages, paged_attention = torch.ops.anychip.store_pages, torch.ops.anychip.paged_attention
sample = torch.ops.anychip.sample


def _stored(k: Tensor, v: Tensor, cache: Tensor, *_: object) -> Tensor:
    """`k` and `v` are [1, heads, tokens, size]."""
    return torch.empty_like(cache)


def _attended(q: Tensor, *_: object) -> Tensor:
    """From [1, heads, tokens, size] to [1, tokens, heads, size]."""
    return q.new_empty(1, q.shape[2], q.shape[1], q.shape[3])


def _sampled(logits: Tensor, settings: Tensor, edits: Tensor) -> Tensor:
    return settings.new_empty(logits.shape[0], CHOICE)


torch.library.register_fake("anychip::store_pages", _stored)
torch.library.register_fake("anychip::paged_attention", _attended)
torch.library.register_fake("anychip::sample", _sampled)
