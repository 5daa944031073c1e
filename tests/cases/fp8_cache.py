"""Operands of the ops on a KV cache in fp8, checks of their results, and a check of generation with one."""

import math
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from helpers.harness import Lambda

import anychip
from anychip.core import fp8_cache
from anychip.core.dtypes import to_numpy, to_torch
from anychip.core.paging import PAGE
from anychip.kernels.sites import Site
from anychip.ops.paged_attention import PAGED_ATTENTION
from anychip.ops.store_pages import STORE_PAGES
from cases import step_ops
from cases.triton_builders import DTYPES, Case

STORES = {"": (3, 64), ", odd heads": (11, 130), ", heads of 512": (1, 512)}  # heads, and their size
_PROMPTS = [[*range(3, 102)], [*range(103, 150)], [*range(153, 200)], [250], [*range(290, 259, -1)]]


def unwritten(like):
    """Every code and every scale in it is NaN, as is every float."""
    return torch.full((like.nbytes,), 255, dtype=torch.uint8).view(like.dtype).view(like.shape)


def in_fp8(cache):
    """The memory of an fp8 cache for one of floats, and its values in f64.

    Each row gets another scale. The values are so small that a weight times their scale is below f16's range.
    """
    sizes = torch.rand(*cache.shape[:-1], 1).mul(-2).exp2() * torch.tensor([1.5, 2**-6]).view(2, 1, 1, 1)
    rows, memory = cache.float() * sizes, to_numpy(unwritten(cache))
    rows[:, 1, :, 5] *= 0
    pages, slots = (x.numpy() for x in rows[:, 0, 0, :, 0].isfinite().nonzero().T)
    fp8_cache.store(memory, pages, slots, *rows.numpy()[pages, :, :, slots].swapaxes(0, 1))
    return to_torch(memory), to_torch(fp8_cache.dequantize(memory)).double()


class Store(NamedTuple):
    """The operands of `store_pages`."""

    k: torch.Tensor
    v: torch.Tensor
    cache: torch.Tensor
    positions: torch.Tensor
    starts: torch.Tensor
    table: torch.Tensor

    @staticmethod
    def of(dtype, heads, size):
        """Rows of all magnitudes, with outliers, with zeros alone, and with an element that is not finite."""
        reach = 8 if dtype == "f16" else 50
        rows = torch.randn(2, heads, 27, size) * torch.empty(2, heads, 27, 1).uniform_(-reach, reach).exp2()
        rows[:, :, 5:9, 1] *= 30
        rows[:, :, 9, 1:] *= 2e-5  # whose codes are subnormal
        rows[:, 0, 1], rows[0, 0, 2, -1], rows[1, 0, 3, 0], rows[:, 0, 4, 2] = 0, math.nan, math.inf, -math.inf
        indices = [*range(21), 47, *range(13, 18)], [1] * 21 + [3] + [6] * 5, [0, 5, 2, 7, 1, 4, 6, 3]
        cache = unwritten(torch.empty(9, 2, heads, PAGE, size, dtype=DTYPES[dtype]))
        return Store(*rows.to(cache.dtype).chunk(2), cache, *map(step_ops.integers, indices))

    @property
    def places(self):
        return self.table[self.starts + self.positions // PAGE].numpy(), self.positions.numpy() % PAGE

    def error(self, cache):
        """At most 1 if the fp8 `cache` has the rows as exactly as NumPy rounds them, and nothing else has changed."""
        (pages, slots), found = self.places, to_numpy(cache.cpu()).view(to_numpy(self.cache).dtype)
        found, wanted = found.reshape(self.cache.shape), to_numpy(STORE_PAGES(*self, torch.zeros(fp8_cache.IN_FP8)))
        given = torch.cat([self.k, self.v]).permute(2, 0, 1, 3).double().numpy()
        ours, theirs = (fp8_cache.dequantize(each)[pages, :, :, slots] for each in (found, wanted))
        finite, rest = np.isfinite(given).all(-1), found.copy()
        codes, scales = fp8_cache.parts(rest)
        padding = codes[pages, :, :, slots][finite][:, given.shape[-1] :].view(np.uint8)
        codes.view(np.uint8)[pages, :, :, slots], scales.view(np.uint16)[pages, :, :, slots] = 0xFF, 0xFFFF
        if padding.any() or not np.isnan(ours[~finite]).all() or (rest.view(np.uint8) != 0xFF).any():
            return math.inf
        errors, least = (np.linalg.norm(each[finite] - given[finite], axis=-1) for each in (ours, theirs))
        # A kernel's search takes no account of errors under 2 ** -13 of the peak.
        slack = 2**-13 * np.abs(given[finite]).max(-1) * given.shape[-1] ** 0.5
        tiny = np.abs(given[finite]) < 2**-15 * np.abs(given[finite]).max(-1, keepdims=True)
        steps = np.abs(ours[finite] - given[finite]) / (np.abs(given[finite]).max(-1, keepdims=True) + 1e-40)
        return max((errors / (np.hypot(1.01 * least, slack) + 1e-40)).max(), (steps * tiny).max() * 2**10 * 239)


def every_call(dtype, names=step_ops.ATTENTIONS):
    """The operands of each form of both ops, less `fp8`, and what those of attention stand for."""
    torch.manual_seed(0)
    attentions = []
    for name in names:
        q, cache, *rest = step_ops.attention_operands(step_ops.ATTENTIONS[name], DTYPES[dtype])
        memory, values = in_fp8(cache)
        attentions.append(((q, memory, *rest), values))
    return [Store.of(dtype, *shape) for shape in STORES.values()], attentions


def compiled(calls, targets):
    """One module of them all, for both types of cache. It is not checked, as made-up floats are no pages in fp8."""
    stores, attentions = calls

    def run(stored, attended, fp8):
        caches = [STORE_PAGES.torch_op(*its, *store[3:], fp8) for its, store in zip(stored, stores, strict=True)]
        pairs = zip(attended, attentions, strict=True)
        return caches, [PAGED_ATTENTION.torch_op(*its, *operands[2:], fp8) for its, (operands, _) in pairs]

    example = [each[:3] for each in stores], [operands[:2] for operands, _ in attentions], torch.zeros(2).int()
    axes = [(None,) * 3] * len(stores), [(None,) * 2] * len(attentions), {0: torch.export.Dim.DYNAMIC}
    with (
        mock.patch.multiple("anychip.compiler.targets", check_calls=lambda *_: None, wrong_op=lambda *_: None),
        mock.patch("anychip.compiler.checking.checks.Checks.check_type"),
    ):
        return anychip.compile(Lambda(run), example, dynamic_shapes=(axes,), targets=targets)


def assert_results(model, calls, dtype):
    stores, attentions = calls

    def results(form, caches):
        attended = [(operands[0], cache) for (operands, _), cache in zip(attentions, caches, strict=True)]
        return model([each[:3] for each in stores], attended, torch.zeros(form).int())

    def assert_attended(found, caches):
        for result, cache, ((q, _, *rest), _) in zip(found, caches, attentions, strict=True):
            expected = step_ops.attended(q, cache, *rest)
            assert Case(Site(dtype, {}), {}, {}, lambda x=expected: x, None).error(result) <= 1

    stored, attended = results(fp8_cache.IN_FP8, [operands[1] for operands, _ in attentions])
    assert max(map(Store.error, stores, stored)) <= 1
    assert_attended(attended, [values for _, values in attentions])
    floats = [values[: len(operands[1])].to(DTYPES[dtype]) for operands, values in attentions]
    for form in fp8_cache.IN_FLOATS, fp8_cache.STORED_AHEAD:
        stored, attended = results(form, floats)
        for store, found in zip(stores, stored, strict=True):
            torch.testing.assert_close(found, STORE_PAGES(*store, torch.zeros(form)), rtol=0, atol=0, equal_nan=True)
        assert_attended(attended, floats)


def assert_every_form(target, dtype, names=step_ops.ATTENTIONS):
    artifact = compiled(calls := every_call(dtype, names), target)
    assert all(site.kernel for module in artifact.main.modules for site in module.sites)
    assert_results(anychip.load(artifact, check=False), calls, dtype)


def assert_generates(source, device, count=12, **loading):
    """An answer is near that of floats, and the same in a batch, with a reused prefix and after preemption.

    An encoder-decoder's answers are too short for those last two. Loading checks the kernels.
    A last digit can change a code, so log-probabilities may differ a little.
    """

    def answers(llm, given):
        forced = {"logit_bias": {7: 100}, "max_tokens": count, "min_tokens": count}
        made = llm.generate(given, temperature=0, logprobs=0, **forced)
        return np.array([[step.logprob for step in each.logprobs] for each in made]), made[0].cached_tokens

    with anychip.LLM(source, device, max_model_len=128, **loading) as llm:
        (exact, _), float_bytes = answers(llm, _PROMPTS), llm.page_bytes
    loading |= {"max_model_len": 128, "kv_cache_dtype": "fp8"}
    with anychip.LLM(source, device, max_num_batched_tokens=45, **loading) as llm:
        (first, _), (again, cached) = answers(llm, _PROMPTS), answers(llm, _PROMPTS)
        assert llm.page_bytes < 0.6 * float_bytes and (cached or llm.max_encoder_len)
        room = llm.sequence_bytes + llm.page_bytes
    with anychip.LLM(source, device, kv_cache_bytes=room, **loading) as llm:
        preempted, _ = answers(llm, _PROMPTS[::-1])
        assert llm.stats().preemptions or llm.max_encoder_len
    rounding = np.abs(first - exact).mean()
    assert 0 < rounding < 0.1 * exact.std() + 0.05
    assert max(np.abs(each - first).mean() for each in (again, preempted[::-1])) < rounding / 4
