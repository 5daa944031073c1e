"""The definition of sampling that the kernels are held to, against transformers' own."""

import numpy as np
import pytest
import torch
import transformers as hf

from anychip import paging
from anychip.generation.options import Options
from anychip.runtime.sampling import choose


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.6, 0, 0.8), (1.7, 6, 1.0), (1.5, 8, 0.7)]
)
def test_tokens_are_drawn_with_transformers_probabilities(temperature, top_k, top_p):
    logits, history, draws = torch.randn(1, 20) * 1.5, [3, 5, 5, 11], 6000
    steps = [hf.RepetitionPenaltyLogitsProcessor(1.3), hf.TemperatureLogitsWarper(temperature)]
    steps += [hf.TopKLogitsWarper(top_k or 20), hf.TopPLogitsWarper(top_p)]
    expected = hf.LogitsProcessorList(steps)(torch.tensor([history]), logits.clone()).softmax(-1)[0].numpy()
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": 1.3}
    rows = [Options.of(given | {"seed": n // 60}, {}, 20).choosing(history, 4, n % 60) for n in range(draws)]
    batch = paging.batch_of([], rows)
    found = np.bincount(choose(logits.numpy().repeat(draws, 0), batch.settings, batch.edits)[:, 0], minlength=20)
    assert not found[expected == 0].any()
    assert np.all(np.abs(found - draws * expected) <= 4 * np.sqrt(draws * expected) + 1)


def test_presence_and_frequency_count_only_what_was_generated():
    given = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": {7: 3, 9: -1}}
    edits = Options.of(given, {}, 20).choosing([1, 2, 7, 7, 4], 2, 3).edits
    assert dict(zip(edits[:, 0], edits.view(np.float32)[:, 2], strict=True)) == {7: 2.0, 9: -1.0, 4: -0.75}


@pytest.mark.parametrize(
    ("given", "defaults", "expected"),
    [
        ({}, {"temperature": 0.6}, (0, 0, 1)),
        ({"seed": 1, "top_p": 1, "top_k": -1}, {}, (0, 0, 1)),
        ({"top_k": 3}, {}, (1, 3, 1)),
        ({"top_k": -1}, {"do_sample": True, "temperature": 0.6, "top_k": 5, "top_p": 0.9}, (0.6, 0, 0.9)),
        ({"temperature": 1e-7, "top_p": None}, {"do_sample": True, "top_k": 50}, (0, 0, 1)),
    ],
)
def test_the_models_defaults_fill_in(given, defaults, expected):
    options = Options.of(given, defaults, 20)
    assert (options.temperature, options.top_k, options.top_p) == expected
