"""Check the fp8 KV cache on a device: first its kernels, and then what its rounding does to the model.

Rounding would hide a small fault from a comparison with a run in floats. So the pages that the fp8 kernels wrote are
decoded in NumPy, and the float kernels, which have been checked, take the same steps on those. They must give the same
logits. What they store meanwhile goes to spare pages, and is what the fp8 pages must be the rounding of.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise, product

import numpy as np

from anychip.artifact import Artifact, reference
from anychip.core import fp8_cache, paging
from anychip.core.dtypes import NUMPY, Array
from anychip.core.paging import Encoded, SamplingRow, States
from anychip.core.tolerances import rounding_noise, tolerance_for
from anychip.errors import InputError
from anychip.runtime.checking import step_check, verification
from anychip.runtime.fixed_cache import FixedCache
from anychip.runtime.stepper import Stepper
from anychip.runtime.weight_store import WeightStore

_TOKENS, _ROWS = 300, 64
_MAX_DIVERGENCE = 0.15  # in nats for each token, which would raise the perplexity by 16%
_ADVICE = 'Use kv_cache_dtype="auto" (--kv-cache-dtype auto).'


def enable_fp8(stepper: Stepper, artifact: Artifact, parameters: WeightStore, check: bool) -> None:
    """Make the stepper keep its keys and values in fp8.

    Raises `InputError` if its code or its model cannot take that, and `MismatchError` if the kernels are wrong.
    """
    if paging.FP8 not in stepper.layout.arrays:
        raise InputError(f"{artifact} is from a release that had no fp8 KV cache. Compile its model again.\n{_ADVICE}")
    if site := next((site for site in stepper.module.sites if paging.FLOAT_CACHE in site.needs), None):
        raise InputError(
            f"An fp8 KV cache needs kernels, but the code for {stepper.module.target} has none for its {site.op}:"
            f" {site.detail}.\n{_ADVICE}"
        )
    if check:
        weights = parameters.fingerprint(artifact.method_of(step := artifact.step()))
        checks = verification.Checks(artifact, step, stepper.device, stepper.module)
        checks.once(f"fp8 {weights}", lambda: _Trial(stepper, artifact).mismatch())
    stepper.use_fp8(True)


class _Trial:
    """One sequence of random tokens: a prefill, many tokens of decode in one step, and a few in another."""

    def __init__(self, stepper: Stepper, artifact: Artifact):
        assert artifact.manifest.generation is not None
        method = artifact.method_of(artifact.step())
        calls = reference.stored_calls(artifact, method) or reference.seeded_calls(artifact, method)
        inputs = [given for each in step_check.prompts(artifact, method, calls) for given in each.encoder_inputs]
        self._stepper, self._encoded = stepper, list(map(stepper.embed, inputs[:1]))
        length = min(_TOKENS, artifact.manifest.generation.max_length or _TOKENS, stepper.layout.max_tokens)
        self._tokens = np.random.default_rng(0).integers(stepper.vocabulary, size=length).tolist()
        usual = tolerance_for(NUMPY["f32"], method.program.precision) + rounding_noise(method.program.rounds) / 2
        measured = (answer.tolerance for call in calls[:1] for answer in call.answers or () if answer.name == "logits")
        self._tolerance = 2 * max([usual, *measured])  # as both sides round

    def mismatch(self) -> str | None:
        """Words for what the kernels get wrong. The stepper is left without a KV cache."""
        try:
            return self._mismatch()
        finally:
            self._stepper.use_fp8(False)

    def _mismatch(self) -> str | None:
        stepper = self._stepper
        exact, found = self._logits(self._cache(fp8=False)), self._logits(self._cache(fp8=True))
        decoded = {name: fp8_cache.dequantize(pages) for name, pages in stepper.read_kv_caches().items()}
        cache = self._cache(fp8=False)
        stepper.plant_kv_caches(decoded)
        for phase, ours, theirs in zip(("prefill", "decode", "decode"), found, self._logits(cache), strict=True):
            if (error := _typical_error(ours, theirs)) > self._tolerance:
                return (
                    f"with an fp8 KV cache, the logits of {phase} have a relative error of {error:.2g}, where"
                    f" {self._tolerance:.2g} is allowed"
                )
        for what, error, allowed in self._roundings(cache, decoded, stepper.read_kv_caches()):
            if error > allowed:
                return f"in fp8, it stores {what} with a relative error of {error:.2g}, where {allowed:.2g} is allowed"
        if (nats := divergence(np.concatenate(found), np.concatenate(exact))) > _MAX_DIVERGENCE:
            raise InputError(
                f"An fp8 KV cache is too coarse for this model: it moves the next token's distribution by {nats:.2g}"
                f" nats (KL divergence), where {_MAX_DIVERGENCE} is allowed. Large biases in keys can do that.\n"
                f"{_ADVICE} check=False (--no-check) runs it anyway."
            )
        return None

    def _cache(self, fp8: bool) -> FixedCache:
        """For three sequences. The second is used, so there is a spare page after each of its own, and after page 0."""
        self._stepper.use_fp8(fp8)
        return FixedCache(self._stepper, 3, len(self._tokens), self._encoded * 3)

    def _logits(self, cache: FixedCache) -> list[Array]:
        length, found = len(self._tokens), []
        for start, end in pairwise((0, length - min(_ROWS, length // 2), length - min(5, length // 4), length)):
            rows = min(end - start, _ROWS)
            chunk = cache.chunk(1, self._tokens[start:end], start, rows)._replace(decodes=start > 0)
            self._stepper.start(paging.make_batch([chunk], [SamplingRow()] * rows))
            found.append(self._stepper.logits().astype(np.float32))
        return found

    def _roundings(
        self, cache: FixedCache, decoded: Mapping[str, Array], floats: Mapping[str, Array]
    ) -> Iterator[tuple[str, float, float]]:
        """For each layer's keys and for its values: their name, their error in fp8, and the error that is allowed.

        That is a little more than NumPy's. Only the first layer gets exactly the same inputs in both runs.
        """
        layout = self._stepper.layout
        first = next((spec.name for spec in layout.caches if spec.name in floats), None)
        for group, own in zip(layout.groups, cache.chunk(1, self._tokens, 0, 0).groups, strict=True):
            if isinstance(own, States):
                continue
            tokens = np.arange(own.length if isinstance(own, Encoded) else len(self._tokens))
            pages, slots = np.array(own.numbers)[tokens // paging.PAGE], tokens % paging.PAGE
            for name, half in product((layout.caches[number].name for number in group.caches), range(2)):
                given = floats[name][pages + 1, half, :, slots].astype(np.float32)
                codes, scales = fp8_cache.quantize(given, fp8_cache.PEAK_CODES[half])
                allowed = 1.05 * _typical_error(codes * scales[..., None], given) + self._tolerance * (name != first)
                error = _typical_error(decoded[name][pages, half, :, slots], given)
                yield f"the {('keys', 'values')[half]} of {name}", error, allowed


@np.errstate(all="ignore")
def _typical_error(actual: Array, expected: Array) -> float:
    """The median of the tokens' relative errors, since rounding may send a few tokens to other experts."""
    actual, expected = (each.reshape(len(each), -1).astype(np.float64) for each in (actual, expected))
    norms = np.linalg.norm(expected, axis=1)
    errors = np.where(np.isfinite(norms), np.linalg.norm(actual - expected, axis=1) / (norms + 1e-30), 0)
    return float(np.median(errors)) if np.isfinite(errors).all() else np.inf


@np.errstate(all="ignore")
def divergence(logits: Array, exact: Array) -> float:
    """The mean KL divergence from the `exact` logits, over the rows where those give a distribution."""
    ours, theirs = (each - np.logaddexp.reduce(each, 1, keepdims=True) for each in (logits, exact))
    by_row = np.where(theirs > -np.inf, np.exp(theirs) * (theirs - ours), 0).sum(1)
    return float(np.nan_to_num(by_row, nan=np.inf).mean())
