"""Set up speculation, from the options of `LLM`."""

import os
from typing import Annotated

from anychip.artifact import Artifact
from anychip.artifact.artifact import TOKENIZER
from anychip.artifact.tokenizer import read_tokenizer
from anychip.core.paging import MAX_ROWS, PAGE
from anychip.errors import InputError
from anychip.generation.kv_cache import KVCacheManager
from anychip.generation.kv_cache_size import size_kv_cache
from anychip.generation.scheduler import Scheduler
from anychip.generation.speculation import step_times
from anychip.generation.speculation.draft_model import DraftModel
from anychip.generation.speculation.ngram import NgramProposer
from anychip.generation.speculation.proposer import MAX_DRAFTS, Proposer
from anychip.generation.speculation.speculator import Speculator
from anychip.loading import load_step, opened
from anychip.runtime.stepper import Stepper
from anychip.runtime.weight_store import WeightStore
from anychip.support.options import checked, whole

Speculative = str | os.PathLike[str] | Artifact
_SAME_TOKENS = 0.9  # of the smaller vocabulary. Models of one family differ in their special tokens.


class Speculation:
    """The checked options. `speculative` is "ngram", or a draft model for `target`."""

    def __init__(self, speculative: Speculative, max_drafts: int | None, target: Artifact):
        given = MAX_DRAFTS if max_drafts is None else max_drafts
        self.max_drafts: int = checked(
            "num_speculative_tokens", given, Annotated[int, whole(1, MAX_DRAFTS)], InputError
        )
        self._draft = None if speculative == "ngram" else _draft_file(speculative, target)
        self._stepper: Stepper | None = None
        self._share = 0.0

    def load(self, target: Stepper, threads: int | None, check: bool, verify_weights: bool) -> float:
        """Put a draft model on the target's device. Returns the share of the KV cache's memory that it leaves."""
        if self._draft is None:
            return 1.0
        weights = WeightStore(self._draft, None, verify_weights)
        self._stepper, _ = load_step(self._draft, target.device.name, weights, threads, check)
        own, theirs = (max(each.layout.bytes_per_token, 1) for each in (self._stepper, target))
        self._share = own / (own + theirs)
        return 1 - self._share

    def start(self, target: Stepper, max_length: int, given: int | None, sequences: int, tokens: int) -> Speculator:
        """Time the models, and give the draft model its cache. The target has none yet, and is left so."""
        max_rows = min(tokens, MAX_ROWS)
        times = step_times.measure(target, min(max_rows, sequences * (1 + self.max_drafts)), max_length)
        proposer: Proposer = NgramProposer()
        if self._draft and (stepper := self._stepper):
            assert self._draft.manifest.generation is not None
            length = min(self._draft.manifest.generation.max_length or max_length, max_length)
            layout, tokens = stepper.layout, min(tokens, stepper.layout.max_tokens)
            sizes = length, None, given, sequences, tokens, 1 + self.max_drafts, self.max_drafts, self._share
            pages, length, _ = size_kv_cache(stepper.device, layout, *sizes)
            own_times = step_times.measure(stepper, min(tokens, max_rows), length)
            stepper.allocate(pages)
            scheduler = Scheduler(KVCacheManager(layout.groups, pages, PAGE), sequences, tokens)
            proposer = DraftModel(stepper, scheduler, own_times, target.vocabulary, length)
        return Speculator(proposer, times, self.max_drafts, max_rows, target.overlaps)


def _draft_file(source: Speculative, target: Artifact) -> Artifact:
    if not isinstance(source, Artifact) and not (isinstance(source, str | os.PathLike) and os.path.isfile(source)):
        raise InputError(f'speculative must be "ngram" or the file of a compiled draft model, not {source!r:.200}.')
    draft = opened(source)
    draft.step()  # which says why a file cannot generate
    if not draft.has_weights:
        raise InputError(f"The draft model {draft} holds no weights. Compile it with them.")
    for each in (draft, target):
        if each.manifest.generation and any(group.kind == "cross" for group in each.manifest.generation.groups):
            raise InputError(f'{each} is an encoder-decoder, which cannot go with a draft model. Use "ngram".')
    if TOKENIZER in draft.sections and TOKENIZER in target.sections:
        own, theirs = (read_tokenizer(each).backend.get_vocab().items() for each in (draft, target))
        if len(own & theirs) < _SAME_TOKENS * min(len(own), len(theirs)):
            raise InputError(f"The draft model {draft} has another tokenizer than {target}.")
    return draft
