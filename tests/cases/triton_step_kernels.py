"""Cases for the Triton kernels of a generation step. Each stage of paged attention is one of its own."""

import math
from functools import partial

import numpy as np
import torch

from anychip.core.paging import CHOICE, PAGE, Pages, SequenceChunk, make_batch
from anychip.core.records import replace
from anychip.kernels.sites import PagedAttention, PageStore, Sampling, Size
from anychip.kernels.triton import planner
from anychip.runtime.checking.step_check import wrong_choice
from anychip.targets import TARGETS
from cases.sampling import logits_and_settings
from cases.triton_builders import Case, poison, random, windows_on
from cases.triton_kernels import CASES


def scattered(pieces):
    """A batch for some (first position, count) pairs, with its pages shuffled, and the number of pages."""
    needs = [math.ceil((first + count) / PAGE) for first, count in pieces]
    pages = (torch.randperm(sum(needs)) + 1).split(needs)
    batch = make_batch(
        [
            SequenceChunk([0] * n, first, [Pages(its.tolist())], 0)
            for (first, n), its in zip(pieces, pages, strict=True)
        ],
        [],
    )
    arrays = {"positions": batch.positions, "starts": batch.starts, "table": batch.table, "span_list": batch.spans}
    return {name: torch.tensor(array) for name, array in arrays.items()}, sum(needs) + 1


def described(sizes):
    return {name: Size(None if name in ("tokens", "spans") else size) for name, size in sizes.items()}


def places(buffers, token, positions):
    return buffers["table"][buffers["starts"][token] + positions // PAGE].long(), positions.long() % PAGE


def store(dtype, heads, width) -> Case:
    buffers, pages = scattered([(0, 21), (47, 1), (13, 5)])
    joined = random(dtype, 1, 27, 2 * heads + 1, width)
    k, v = joined[:, :, 1:].transpose(1, 2).chunk(2, 1)
    sizes, expected = {"tokens": 27, **windows_on(k=k, v=v)}, poison(dtype, pages, 2, heads, PAGE, width).double()
    page, slot = places(buffers, torch.arange(27), buffers["positions"])
    expected[page, :, :, slot] = torch.cat([k, v]).permute(2, 0, 1, 3).double()
    buffers |= {"k": joined, "v": joined, "out": poison(dtype, *expected.shape)}
    return Case(PageStore(dtype, described(sizes), heads, width), sizes, buffers, lambda: expected, None)


class PartsCase(Case):
    def error(self, _) -> float:
        return super().error(joined_parts(self.buffers["parts"], self.site.head_size))


def joined_parts(parts, size):
    """Those that were not written are NaN."""
    parts = parts.double()
    peaks = parts[..., -4].nan_to_num(-math.inf)
    weighed = (parts.nan_to_num(0) * (peaks - peaks.amax(-1, True)).exp2()[..., None]).sum(2)
    return weighed[..., :size] / weighed[..., -3:-2]


def attention(dtype, stage, pieces, heads, kv_heads, size, chip=TARGETS["cuda:sm_90"].triton, **options) -> Case:
    """Each stage must leave the other kind of span alone. The cache has NaN wherever no token is.

    The parts that are to be joined are divided as `chip` divides them.
    """
    buffers, pages = scattered(pieces)
    tokens, lone = len(buffers["positions"]), buffers["span_list"][:, 1] == 1
    q, cache = random(dtype, 1, tokens, heads + 1, size), poison(dtype, pages, 2, kv_heads, PAGE, size)
    view = q[:, :, 1:].transpose(1, 2)
    sizes = {"tokens": tokens, "spans": len(lone), **windows_on(q=view)}
    site = PagedAttention(dtype, described(sizes), heads, kv_heads, size, size**-0.5, stage=stage, **options)
    for last in (torch.tensor([count for _, count in pieces]).cumsum(0) - 1).tolist():
        page, slot = places(buffers, last, torch.arange(buffers["positions"][last] + 1))
        cache[page, :, :, slot] = random(dtype, len(page), 2, kv_heads, size)
    rows = []
    for token, position in enumerate(buffers["positions"].tolist()):
        page, slot = places(buffers, token, torch.arange(position + 1)[-site.window :])
        k, v = cache[page, :, :, slot].double().repeat_interleave(heads // kv_heads, 2).permute(1, 2, 0, 3)
        scores = view[0, :, token, None].double() @ k.mT * site.scale
        scores = (scores / site.softcap).tanh() * site.softcap if site.softcap else scores
        rows.append((scores.softmax(-1) @ v)[:, 0])
    expected, firsts = torch.stack(rows), buffers["span_list"][:, 0].long()
    buffers |= {"q": q, "cache": cache, "out": poison(dtype, tokens, heads, size)}
    if stage == "spans":
        return Case(site, sizes, buffers, lambda: expected.index_fill(0, firsts[lone], math.nan), None)

    writer = planner.plans(replace(site, stage="parts"), chip)[0]
    parts = poison("f32", writer.second_bytes(sizes) // 4).view(len(lone), heads, -1, writer.constants["BLOCK"] + 4)
    if stage == "parts":
        wanted = expected[firsts].masked_fill(~lone[:, None, None], math.nan)
        return PartsCase(site, sizes, buffers | {"parts": parts}, lambda: wanted, None)
    for span in lone.nonzero()[:, 0].tolist():
        position, block = int(buffers["positions"][firsts[span]]), writer.constants["N"]
        blocks = position // block - max(position + 1 - site.window, 0) // block * bool(site.window) + 1
        used = parts[span, :, : math.ceil(blocks / math.ceil(blocks / parts.shape[2]))]
        used.normal_()[..., -3].uniform_(1, 2)
    wanted = torch.full_like(expected, math.nan).index_copy(0, firsts, joined_parts(parts, size))
    return Case(site, sizes, buffers | {"partials": parts}, lambda: wanted, None)


class SamplingCase(Case):
    def error(self, result) -> float:
        batch, logits = self.expected()
        return math.inf if wrong_choice(batch, logits, result.numpy(force=True)) else 0.0


def sampling(dtype, vocabulary) -> Case:
    batch, logits = logits_and_settings(vocabulary, 12)
    narrow = random(dtype, 1).new_tensor(logits)
    buffers = {"logits": narrow, "settings": torch.tensor(batch.settings), "edits": torch.tensor(batch.edits)}
    buffers["out"] = torch.zeros(len(logits), CHOICE, dtype=torch.int32)
    site, seen = Sampling(dtype, {"rows": Size()}, vocabulary), np.asarray(narrow.float().cpu())
    return SamplingCase(site, {"rows": len(logits)}, buffers, lambda: (batch, seen), None)


MIXED = [(300, 1), (0, 1), (0, 70), (63, 1), (37, 65), (64, 1)]
SHAPES = {
    "": {"pieces": MIXED, "heads": 6, "kv_heads": 2, "size": 64},
    ", window and cap": {"pieces": MIXED, "heads": 2, "kv_heads": 2, "size": 24, "window": 41, "softcap": 0.7},
    ", many spans": {"pieces": [(700, 1), (3, 2), *[(9, 1)] * 30], "heads": 4, "kv_heads": 4, "size": 128},
    ", large group and heads": {"pieces": [(90, 1), (20, 5)], "heads": 20, "kv_heads": 1, "size": 256},
}
EVERY_CASE = CASES | {
    "page store": partial(store, heads=3, width=64),
    "page store, odd heads": partial(store, heads=11, width=130),
    **{
        f"paged attention, {stage}{name}": partial(attention, stage=stage, **shape)
        for name, shape in SHAPES.items()
        for stage in ("parts", "join", "spans")
    },
    "sampling": partial(sampling, vocabulary=9001),
    "sampling, few tokens": partial(sampling, vocabulary=37),
}
