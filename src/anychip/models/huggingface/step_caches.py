"""What a decoder's layers do with their caches in a step."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anychip.core import paging
from anychip.core.paging import CacheGroup
from anychip.errors import CompileError
from anychip.models.huggingface.attention_layers import Survey
from anychip.ops.paged_attention import PAGED_ATTENTION
from anychip.ops.store_pages import STORE_PAGES

_store_pages, _paged_attention = STORE_PAGES.torch_op, PAGED_ATTENTION.torch_op


class StepCaches:
    """A `decoders.Handler` for one trace of a step, whose `inputs` go by name. `capped` says if soft caps count."""

    def __init__(
        self, survey: Survey, groups: Sequence[CacheGroup], inputs: Mapping[str, Any], capped: bool,
        bidirectional: Collection[str] = (),
    ):  # fmt: skip
        self._survey, self._inputs, self._capped, self._bidirectional = survey, inputs, capped, bidirectional
        self._starts = {n: paging.starts_of(number) for number, group in enumerate(groups) for n in group.caches}
        self.calls = 0
        self.updated: list[Tensor] = []

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        if mask is not None:
            raise CompileError("its attention is not plainly causal")
        given, number = self._inputs, self._survey.uses[self.calls]
        layer, cache, width = self._survey.caches[number], given[paging.CACHES][number], v.shape[-1]
        is_cross, starts, positions = layer.kind == "cross", given[self._starts[number]], given["positions"]
        scale = float(q.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"])
        self.calls += 1

        def fitted(x: Tensor) -> Tensor:
            """Where keys and values differ in size, the smaller ones are padded."""
            missing = cache.shape[-1] - x.shape[-1]
            return (functional.pad(x, (0, missing)) if missing else x).to(cache.dtype)

        if number == len(self.updated):
            places = (given["encoder_positions"], given["encoder_starts"]) if is_cross else (positions, starts)
            self.updated.append(_store_pages(fitted(k), fitted(v), cache, *places, given["table"], given[paging.FP8]))
        sinks, bias = options.get("s_aux"), None if is_cross else options.get("position_bias")
        extras = [
            given["ends"] if is_cross or layer.kind in self._bidirectional else None,
            None if sinks is None else sinks.reshape(-1).to(cache.dtype),
            None if bias is None else bias[0, :, :, 0].to(cache.dtype),
        ]
        positions = torch.full_like(positions, -paging.SPAN) if is_cross else positions  # so that only `ends` counts
        operands = fitted(q), self.updated[number], positions, starts, given["table"], given["spans"]
        softcap = float(options.get("softcap") or 0) if self._capped else 0.0
        result: Tensor = _paged_attention(*operands, scale, layer.window, softcap, *extras, given[paging.FP8])
        return result[..., :width] if width < cache.shape[-1] else result

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        self.calls += 1
        return self._inputs[paging.CACHES][len(self.updated)], self._inputs["runs"], self._inputs["saves"]

    def put(self, cache: Tensor) -> None:
        self.updated.append(cache)
