"""An fp8 KV cache raises a real model's perplexity by at most 1%, in a short context and in a long one."""

from itertools import pairwise
from pydoc_data.topics import topics

import numpy as np
import transformers as hf
from helpers.on_demand import targets_for

import anychip
from anychip.core import paging
from anychip.loading import load_step
from anychip.runtime.checking.fp8_check import enable_fp8
from anychip.runtime.fixed_cache import FixedCache
from anychip.runtime.weight_store import WeightStore

NAME, CHUNK, DECODED = "HuggingFaceTB/SmolLM2-135M-Instruct", 448, 64
# The chapter on compound statements of Python's language reference, which comes with the interpreter.
TEXT = " ".join(topics["compound"].split())


def perplexity(stepper, tokens, length):
    """Of the tokens, in sequences of `length`. The last of each are decoded, and the others prefilled in chunks."""
    losses, cuts = [], [*range(0, length - DECODED, CHUNK), length - DECODED, length]
    for first in range(0, len(tokens) - length, length):
        cache, own = FixedCache(stepper, 1, length), tokens[first : first + length + 1]
        for start, end in pairwise(cuts):
            chunk = cache.chunk(0, own[start:end], start, end - start)._replace(decodes=end == length)
            stepper.start(paging.make_batch([chunk], [paging.SamplingRow()] * chunk.wanted))
            logits = stepper.logits() - stepper.logits().max(1, keepdims=True)
            losses += [*np.log(np.exp(logits).sum(1)) - logits[range(end - start), own[start + 1 : end + 1]]]
    return float(np.exp(np.mean(losses)))


def test_perplexity(device, pytestconfig):
    artifact = anychip.compile(NAME, targets=targets_for(pytestconfig, [device]), dtype="f32")
    tokens = hf.AutoTokenizer.from_pretrained(NAME).encode(TEXT)[:8001]
    stepper, _ = load_step(artifact, device, weights := WeightStore(artifact), None, True)
    exact = {length: perplexity(stepper, tokens, length) for length in (512, 8000)}
    enable_fp8(stepper, artifact, weights, True)
    found = {length: perplexity(stepper, tokens, length) for length in exact}
    print(f"By context, the perplexity is {exact} in floats, and {found} in fp8.")
    assert all(0 < abs(found[length] / exact[length] - 1) <= 0.01 for length in exact)
