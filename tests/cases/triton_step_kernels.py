"""Cases for the Triton kernels of a generation step. Each stage of paged attention is one of its own."""

import math
from functools import partial

import numpy as np
import torch

from anychip.core.paging import CHOICE, PAGE, Pages, SequenceChunk, make_batch
from anychip.core.records import replace
from anychip.core.sampling import operands
from anychip.kernels.sites import CausalConvolution, GatedDeltaRule, PagedAttention, PageStore, Sampling, Size
from anychip.kernels.triton import planner
from anychip.runtime.checking.step_check import wrong_choice
from anychip.targets import TARGETS
from cases import fp8_cache, step_ops, triton_expert_kernels, triton_lora_kernels
from cases.sampling import logits_and_settings
from cases.triton_builders import DTYPES, Case, poison, random, windows_on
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
    return {name: Size(None if name in ("tokens", "spans", "runs", "fp8") else size) for name, size in sizes.items()}


def places(buffers, token, positions):
    return buffers["table"][buffers["starts"][token] + positions // PAGE].long(), positions.long() % PAGE


def store(dtype, heads, width, fp8=1) -> Case:
    buffers, pages = scattered([(0, 21), (47, 1), (13, 5)])
    joined = random(dtype, 1, 27, 2 * heads + 1, width)
    k, v = joined[:, :, 1:].transpose(1, 2).chunk(2, 1)
    sizes, expected = (
        {"tokens": 27, "fp8": fp8, **windows_on(k=k, v=v)},
        poison(dtype, pages + 1, 2, heads, PAGE, width).double(),
    )
    page, slot = places(buffers, torch.arange(27), buffers["positions"])
    expected[page + (fp8 == 3), :, :, slot] = torch.cat([k, v]).permute(2, 0, 1, 3).double()
    buffers |= {"k": joined, "v": joined, "out": poison(dtype, *expected.shape)}
    return Case(PageStore(dtype, described(sizes), heads, width), sizes, buffers, lambda: expected, None)


class CodesCase(Case):
    def error(self, result) -> float:
        return self.expected().error(result)


def store_codes(dtype, heads, width) -> Case:
    operands = fp8_cache.Store.of(dtype, heads, width)
    joined = torch.cat([operands.k, operands.v], 1).transpose(1, 2).contiguous()
    k, v = joined.transpose(1, 2).chunk(2, 1)
    sizes, out = {"tokens": k.shape[2], **windows_on(k=k, v=v)}, operands.cache.clone().view(torch.int8)
    buffers = operands._asdict() | {"k": joined, "v": joined, "out": out}
    return CodesCase(PageStore(dtype, described(sizes), heads, width, "fp8"), sizes, buffers, lambda: operands, None)


class PartsCase(Case):
    def error(self, _) -> float:
        return super().error(joined_parts(self.buffers["parts"], self.site.head_size))


def joined_parts(parts, size, sinks=None):
    """Those that were not written are NaN."""
    parts = parts.double()
    peaks = parts[..., -4].nan_to_num(-math.inf)
    weighed = (parts.nan_to_num(0) * (peaks - peaks.amax(-1, True)).exp2()[..., None]).sum(2)
    sunk = 0 if sinks is None else (sinks.double()[:, None] - peaks.amax(-1, True) * math.log(2)).exp()
    return weighed[..., :size] / (weighed[..., -3:-2] + sunk)


def attention(dtype, stage, form, chip=TARGETS["cuda:sm_90"].triton, kind="float") -> Case:
    """Each stage must leave the other kind of span alone. The cache has NaN wherever no token is.

    The parts that are to be joined are divided as `chip` divides them.
    """
    operands, heads, size = step_ops.attention_operands(form, DTYPES[dtype]), form["heads"], form["size"]
    q, cache, positions, starts, table, spans, scale, window, softcap, ends, sinks, bias = operands
    if kind == "fp8":
        memory, values = fp8_cache.in_fp8(cache)
        cache, operands = memory.view(torch.int8), (q, values, *operands[2:])
    tokens, lone, firsts = len(positions), spans[:, 1] == 1, spans[:, 0].long()
    joined = torch.cat([random(dtype, 1, tokens, 1, size), q.transpose(1, 2)], 2)
    sizes = {"tokens": tokens, "spans": len(lone), **windows_on(q=joined[:, :, 1:].transpose(1, 2))}
    options = stage, ends is not None, sinks is not None, form.get("distances", 0), kind
    site = PagedAttention(dtype, described(sizes), heads, form["kv_heads"], size, scale, window, softcap, *options)
    buffers = {
        "q": joined,
        "cache": cache,
        "positions": positions,
        "starts": starts,
        "table": table,
        "span_list": spans,
    }
    buffers |= {name: x for name, x in {"ends": ends, "sinks": sinks, "bias": bias}.items() if x is not None}
    buffers["out"] = poison(dtype, tokens, heads, size)
    if stage == "spans":
        return Case(
            site, sizes, buffers, lambda: step_ops.attended(*operands)[0].index_fill(0, firsts[lone], math.nan), None
        )

    writer = planner.plans(replace(site, stage="parts"), chip)[0]
    if not writer.second_bytes(sizes):  # a program has all its token's keys, and nothing is left to join
        whole = poison(dtype, tokens, heads, size).double()
        whole[firsts[lone]] = step_ops.attended(*operands)[0, firsts[lone]]
        return Case(site, sizes, buffers, lambda: whole, None)
    parts = poison("f32", writer.second_bytes(sizes) // 4).view(len(lone), heads, -1, writer.constants["BLOCK"] + 4)
    lasts = (positions if ends is None else positions.maximum(ends - 1))[firsts]
    if stage == "parts":  # which leaves the sinks to the next stage
        wanted = step_ops.attended(*operands[:-2], None, bias)[0, firsts]
        wanted = wanted.masked_fill(~(lone & (lasts >= 0))[:, None, None], math.nan)
        return PartsCase(site, sizes, buffers | {"parts": parts}, lambda: wanted, None)
    for span in (lone & (lasts >= 0)).nonzero()[:, 0].tolist():
        position, block = int(positions[firsts[span]]), writer.constants["N"]
        blocks = int(lasts[span]) // block - max(position + 1 - window, 0) // block * bool(window) + 1
        used = parts[span, :, : math.ceil(blocks / math.ceil(blocks / parts.shape[2]))]
        used.normal_()[..., -3].uniform_(1, 2)
    wanted = torch.full((tokens, heads, size), math.nan, dtype=torch.float64)
    wanted[firsts[lone]] = joined_parts(parts, size, sinks)[lone].nan_to_num(0)
    return Case(site, sizes, buffers | {"partials": parts}, lambda: wanted, None)


class StatesCase(Case):
    def error(self, result) -> float:
        states, out = self.expected()
        pairs = (out, result), (states, self.buffers["states"])
        return max(Case(self.site, {}, {}, lambda x=wanted: x, None).error(found) for wanted, found in pairs)


def along_runs(dtype, name) -> Case:
    """The inputs are slices of wider rows."""
    (operator, operands), form = step_ops.recurrent_operands(name, DTYPES[dtype]), step_ops.RECURRENT[name]
    expected, is_delta_rule = step_ops.exact(operator, operands), name.startswith("delta rule")
    names = ("q", "k", "v", "g", "beta") if is_delta_rule else ("x", "weight", "bias")
    buffers = {
        key: x for key, x in zip((*names, "states", "run_list", "saves"), operands, strict=False) if x is not None
    }
    sizes = {"tokens": len(buffers["saves"]), "runs": len(buffers["run_list"])}
    for key in "qkv" if is_delta_rule else "x":
        rows = buffers[key].view(sizes["tokens"], -1, buffers[key].shape[-1])
        buffers[key] = torch.cat([rows[:, :1] + 1, rows], 1)
        sizes |= windows_on(**{key: buffers[key][None, :, 1:].transpose(1, 2)})
    if is_delta_rule:
        site = GatedDeltaRule(dtype, described(sizes), **form)
    else:
        *shape, activation = form.values()
        site = CausalConvolution(dtype, described(sizes), *shape, activation == "silu")
    return StatesCase(site, sizes, buffers | {"out": poison(dtype, *expected[1].shape)}, lambda: expected, None)


class SamplingCase(Case):
    def error(self, result) -> float:
        batch, logits = self.expected()
        return math.inf if wrong_choice(batch, logits, result.numpy(force=True)) else 0.0


def sampling(dtype, vocabulary) -> Case:
    batch, logits = logits_and_settings(vocabulary, 12)
    narrow = random(dtype, 1).new_tensor(logits)
    names = "settings", "edits", "penalties", "latest", "masks", "mask_numbers"
    given = zip(names, map(torch.tensor, operands(batch)), strict=True)
    buffers = {"logits": narrow, **dict(given)}
    buffers["out"] = torch.zeros(len(logits), CHOICE, dtype=torch.int32)
    site, seen = Sampling(dtype, {"rows": Size()}, vocabulary, True, True), np.asarray(narrow.float().cpu())
    return SamplingCase(site, {"rows": len(logits)}, buffers, lambda: (batch, seen), None)


MIXED = [(300, 1, 0), (0, 1, 0), (0, 70, 0), (63, 1, 0), (37, 65, 0), (64, 1, 0)]
SHAPES = {
    "": {"sequences": MIXED, "heads": 6, "kv_heads": 2, "size": 64},
    ", window and cap": {"sequences": MIXED, "heads": 2, "kv_heads": 2, "size": 24, "window": 41, "softcap": 0.7},
    ", many spans": {"sequences": [(700, 1, 0), (3, 2, 0), *[(9, 1, 0)] * 30], "heads": 4, "kv_heads": 4, "size": 128},
    ", large group and heads": {"sequences": [(90, 1, 0), (20, 5, 0)], "heads": 20, "kv_heads": 1, "size": 256},
    **{f", {name}": form for name, form in step_ops.ATTENTIONS.items()},
}
FP8_SHAPES = SHAPES | {
    ", many spans": {"sequences": [(700, 1, 0), (3, 2, 0), *[(9, 1, 0)] * 9], "heads": 32, "kv_heads": 8, "size": 128},
    ", bias": step_ops.ATTENTIONS["bias"] | {"size": 21},
}
# So many spans that no keys are shared out, and that a program looks at several. Some of those are long.
LARGE_BATCH = [(70, 3, 0), *[(60, 1, 0)] * 127, (9, 5, 0), (130, 1, 0), (0, 2, 0)]
EVERY_CASE = CASES | {
    **triton_expert_kernels.CASES,
    **triton_lora_kernels.CASES,
    "rotary, normed": partial(triton_expert_kernels.normed_rotary, CASES["rotary, heads of 6"]),
    "page store": partial(store, heads=3, width=64),
    "page store, odd heads": partial(store, heads=11, width=130),
    "page store, ahead": partial(store, heads=2, width=16, fp8=3),
    **{
        f"page store in fp8{name}": partial(store_codes, heads=heads, width=width)
        for name, (heads, width) in fp8_cache.STORES.items()
    },
    **{
        f"paged attention, {stage}{name}": partial(attention, stage=stage, form=shape)
        for name, shape in SHAPES.items()
        for stage in ("parts", "join", "spans")
    },
    **{
        f"paged attention in fp8, {stage}{name}": partial(attention, stage=stage, form=shape, kind="fp8")
        for name, shape in FP8_SHAPES.items()
        for stage in ("parts", "spans")
    },
    **{
        f"paged attention{' in fp8' * (kind == 'fp8')}, {stage}, large batch": partial(
            attention, stage=stage, kind=kind, form={"sequences": LARGE_BATCH, "heads": 8, "kv_heads": 4} | more
        )
        for stage, kind, more in [
            ("parts", "float", {"size": 24, "sinks": True}),
            ("parts", "fp8", {"size": 21, "sinks": True}),
            ("spans", "float", {"size": 16}),
        ]
    },
    **{name: partial(along_runs, name=name) for name in step_ops.RECURRENT},
    "sampling": partial(sampling, vocabulary=9001),
    "sampling, few tokens": partial(sampling, vocabulary=37),
    "sampling, many tokens": partial(sampling, vocabulary=40_001),
}
