"""Perplexity, KL divergence and top-1 agreement of a quantized language model against its float original."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from anychip.artifact import Artifact
from anychip.artifact.artifact import TOKENIZER
from anychip.artifact.tokenizer import read_tokenizer
from anychip.core.dtypes import Array
from anychip.core.tolerances import difference
from anychip.errors import AnychipError, InputError
from anychip.loading import load
from anychip.preprocessing import clean, read_text, token_calls
from anychip.runtime.model import Model
from anychip.support.progress import bar

_Logits = Callable[[Array], Array]


@dataclass(frozen=True)
class PerplexityReport:
    """The perplexity of a model and of its float original on one text, and how far their predictions differ."""

    tokens: int  # that were predicted
    device: str
    perplexity: float
    float_perplexity: float
    divergence: float  # Kullback-Leibler, from the float model's prediction, in nats for each token
    top1: float  # the share of tokens for which both have the same favourite

    def __str__(self) -> str:
        rise = self.perplexity / self.float_perplexity - 1
        return (
            f"On {self.tokens} tokens of the text, on {self.device}: perplexity {self.perplexity:.3f}, and"
            f" {self.float_perplexity:.3f} for the float model ({rise:+.2%}); KL divergence {self.divergence:.4f};"
            f" top-1 agreement {self.top1:.1%}"
        )


def windows(artifact: Artifact, text: str | os.PathLike[str]) -> list[Array]:
    """The ids for each call."""
    signature = artifact.forward().signature
    logits = [spec for spec in signature.outputs if spec.name == "logits" and len(spec.shape) == 3]
    if TOKENIZER not in artifact.sections or not logits or any("decoder" in spec.name for spec in signature.inputs):
        raise InputError("A text is for a quantized causal language model that was compiled with its tokenizer.")
    tokenizer = read_tokenizer(artifact)
    found = [call["input_ids"] for call in token_calls(clean(read_text(text)), tokenizer, signature)]
    if not (found := [ids for ids in found if ids.shape[1] > 1]):
        raise InputError(f"{text} is too short: it has no token to predict.")
    return found


def original(source: Any) -> _Logits:
    """The float model's logits, from a compiled float model, a module, or a Hugging Face id or folder."""
    if isinstance(source, Artifact) or (isinstance(source, str | os.PathLike) and Path(source).suffix == ".anychip"):
        return compiled(load(source))
    try:
        from anychip.models.huggingface.hub import causal_logits
    except ImportError:
        raise AnychipError("Running the float model needs anychip[compile], or its .anychip file as --float.") from None
    try:
        return causal_logits(source)
    except AnychipError as error:
        raise InputError(f"{error}\nName the float model with --float (float_model=).") from error


def compiled(model: Model) -> _Logits:
    return lambda ids: model.run({"input_ids": ids})["logits"]


def fluency(calls: list[Array], model: Model, baseline: _Logits) -> PerplexityReport:
    _require_causal(compiled(model), calls[0])
    totals = np.zeros(4)
    for ids in bar(calls, "Reading the text"):
        actual, expected = compiled(model)(ids), baseline(ids)
        if actual.shape != expected.shape:
            raise InputError(
                f"The float model's logits are {list(expected.shape)}, not {list(actual.shape)}. It is another model."
            )
        for row, following in enumerate(ids[:, 1:]):
            ours, theirs = _log_softmax(actual[row, :-1]), _log_softmax(expected[row, :-1])
            surprises = [-side[np.arange(len(following)), following].sum() for side in (ours, theirs)]
            agreed = (ours.argmax(1) == theirs.argmax(1)).sum()
            totals += [*surprises, np.einsum("ij,ij->i", np.exp(theirs), theirs - ours).sum(), agreed]
    tokens = sum(ids[:, 1:].size for ids in calls)
    ours, theirs, divergence, top1 = totals / tokens
    return PerplexityReport(
        tokens, model.device, float(np.exp(ours)), float(np.exp(theirs)), float(divergence), float(top1)
    )


def _require_causal(logits: _Logits, ids: Array) -> None:
    half = ids.shape[1] // 2
    changed = np.concatenate([ids[:, :half], ids[:, half:] == 0], 1)
    if difference(logits(changed)[:, :half], logits(ids)[:, :half]).relative > 1e-6:
        raise InputError("A text is for a causal language model, but this one's logits depend on later tokens.")


def _log_softmax(logits: Array) -> Array:
    shifted: Array = np.subtract(logits, logits.max(1, keepdims=True), dtype=np.float32)
    shifted -= np.log(np.exp(shifted).sum(1, keepdims=True))
    return shifted
