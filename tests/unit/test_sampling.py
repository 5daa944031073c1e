"""The definition of sampling that the kernels are held to, against transformers' own."""

import re

import numpy as np
import pytest
import torch
import transformers as hf

import anychip
from anychip.core import paging, sampling
from anychip.core.sampling import sample_step
from anychip.generation.config import GenerationConfig
from anychip.generation.logit_edits import LogitEdits
from anychip.generation.sampling_params import check_options


def options_of(given, defaults, prompt=4, override=None, end=None):
    return GenerationConfig.of(defaults, override, end, 20).options(check_options(given, 20), prompt, 100)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, 0, 1.0, 0), (0.6, 0, 0.8, 0), (1.7, 6, 1.0, 0), (1.5, 8, 0.7, 0), (2.0, 0, 1.0, 0.3), (1.5, 12, 0.9, 0.4)],
)
def test_tokens_are_drawn_with_transformers_probabilities(temperature, top_k, top_p, min_p):
    logits, history, draws = torch.randn(1, 20) * 1.5, [3, 5, 5, 11], 6000
    steps = [hf.RepetitionPenaltyLogitsProcessor(1.3), hf.TemperatureLogitsWarper(temperature)]
    steps += [hf.TopKLogitsWarper(top_k or 20), hf.TopPLogitsWarper(top_p), hf.MinPLogitsWarper(min_p)]
    expected = hf.LogitsProcessorList(steps)(torch.tensor([history]), logits.clone()).softmax(-1)[0].numpy()
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "repetition_penalty": 1.3}
    edits = LogitEdits(options_of(given, {}), history).after(history, 0)
    rows = [options_of(given | {"seed": n // 60}, {}).sampling_row(n % 60, edits) for n in range(draws)]
    batch = paging.make_batch([], rows)
    found = np.bincount(sample_step(logits.numpy().repeat(draws, 0), batch)[:, 0], minlength=20)
    assert not found[expected == 0].any()
    assert np.all(np.abs(found - draws * expected) <= 4 * np.sqrt(draws * expected) + 1)


@pytest.mark.parametrize(
    "settings",
    [
        {"typical_p": 0.6},
        {"epsilon_cutoff": 0.05},
        {"epsilon_cutoff": 0.99},
        {"eta_cutoff": 0.1},
        {"typical_p": 0.9, "epsilon_cutoff": 0.03, "eta_cutoff": 0.2},
    ],
)
def test_cutoffs_keep_the_tokens_that_transformers_does(settings):
    kinds = {"typical_p": hf.TypicalLogitsWarper}
    kinds |= {"epsilon_cutoff": hf.EpsilonLogitsWarper, "eta_cutoff": hf.EtaLogitsWarper}
    scores = hf.TopKLogitsWarper(15)(None, torch.randn(30, 20, dtype=torch.float64) * 2)
    expected = hf.LogitsProcessorList(kinds[name](value) for name, value in settings.items())(None, scores)
    cutoffs = options_of({"temperature": 1}, settings).cutoffs
    for row, wanted in zip(scores.numpy(), expected.isfinite().numpy(), strict=True):
        assert cutoffs.kept(row).tolist() == np.flatnonzero(wanted).tolist()
    assert options_of({}, settings).cutoffs is None


def test_presence_and_frequency_count_only_what_was_generated():
    given = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": {7: 3, 9: -1}}
    edits = LogitEdits(options_of(given, {}), [1, 2]).after([1, 2, 7, 7, 4], 3)
    assert dict(zip(edits[:, 0], edits.view(np.float32)[:, 2], strict=True)) == {7: 2.0, 9: -1.0, 4: -0.75}


@pytest.mark.parametrize("penalties", [(1.3, 0, 0), (1, 0.7, 0), (1, 0, -0.3), (0.8, 0.1, 0.3)])
def test_the_latest_token_is_penalised_alike_by_the_host_and_by_the_kernel(penalties):
    given = dict(zip(("repetition_penalty", "presence_penalty", "frequency_penalty"), penalties, strict=True))
    options = options_of(given | {"logit_bias": {3: 0.1}, "min_tokens": 9, "stop_token_ids": [2, 5]}, {})
    random, tokens = np.random.default_rng(0), [0, 1, 1, 5]
    late, drafted = LogitEdits(options, tokens), LogitEdits(options, tokens)

    def scores(edits, uncounted):
        row = options.sampling_row(number, edits, uncounted)
        settings, edits, own, *_ = sampling.operands(paging.make_batch([], [row]))
        return sampling.final_scores(logits, settings[0], edits, own[0], tokens[-1]).tolist()

    for number in range(1, 40):
        logits, tokens = random.normal(size=20).astype(np.float32), [*tokens, int(random.choice([0, 1, 3, 4, 7, 8]))]
        expected = scores(LogitEdits(options, tokens[:4]).after(tokens, number), False)
        assert scores(late.after(tokens[:-1], number), True) == expected != logits.tolist()
        drafted.after(tokens[:-1], number + 1, [9, 1])
        assert scores(drafted.after(tokens[:-1], number, tokens[-1:]), False) == expected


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
    options = options_of(given, defaults)
    assert (options.temperature, options.top_k, options.top_p) == expected


def test_a_config_that_samples_has_transformers_top_k():
    assert GenerationConfig.of({"do_sample": True}, None, None, 900).options({}, 1, 9).top_k == 50


@pytest.mark.parametrize(
    ("settings", "affected", "spared"),
    [
        ({"do_sample": True, "top_h": 0.4}, {}, {"temperature": 0}),
        ({"min_p": 2}, {}, None),
        ({"top_h": 0.4}, {"temperature": 1}, {}),
        ({"penalty_alpha": 0.6}, {}, {"temperature": 1}),
        ({"max_length": 4}, {}, {"max_tokens": 3}),
        ({"sequence_bias": [[[3], 1.0]]}, {"repetition_penalty": 1.1}, {}),
        ({"num_beam_groups": 4}, {}, None),
        ({"exponential_decay_length_penalty": [3, 1.5]}, {}, None),
        ({"bad_words_ids": [[20]]}, {}, None),
    ],
)
def test_a_setting_that_is_not_supported_is_refused_where_it_counts(settings, affected, spared):
    *_, name = settings
    with pytest.raises(anychip.InputError, match=f"{name}.*override_generation_config"):
        options_of(affected, settings)
    assert options_of(affected, settings, override={name: None}).max_tokens == 100
    assert spared is None or options_of(spared, settings).max_tokens


def test_every_setting_of_transformers_is_known_or_changes_no_token():
    """It fails when a release of transformers adds a setting, which must then be honoured, refused or listed here."""
    speed = r".*(assistant|cache|compile|lookbehind|lookup|matching_ngram|specul|mtp|continuous|low_memory|prefill).*"
    with_beams = "early_stopping|length_penalty|diversity_penalty|num_beam_groups"
    results = "output_.*|return_.*|num_return_sequences|renormalize_logits|remove_invalid_values"
    harmless = f"_.*|transformers_version|(pad|bos|decoder_start)_token_id|{speed}|{with_beams}|{results}"
    names = [name for name in vars(hf.GenerationConfig()) if not re.fullmatch(harmless, name)]
    assert GenerationConfig.of({}, dict.fromkeys(names), None, 20).settings == {}
    with pytest.raises(anychip.InputError, match="cannot set 'beams'"):
        GenerationConfig.of({}, {"beams": 1}, None, 20)


def test_the_tokenizers_end_token_joins_the_configs():
    assert options_of({}, {"eos_token_id": [3, 900]}, end=5).stop_token_ids == {3, 5}
    assert options_of({}, {"eos_token_id": 3}, override={"eos_token_id": 4}, end=5).stop_token_ids == {4}
    assert options_of({"ignore_eos": True}, {"eos_token_id": 3}, end=5).stop_token_ids == set()


def test_options_take_numpys_numbers_and_any_collection_of_tokens():
    given = {"seed": np.uint64(2**64 - 1), "temperature": np.float32(0.5), "top_k": None, "stop": "end"}
    given |= {"stop_token_ids": np.array([3, 3]), "logit_bias": {np.int64(2): np.float32(1)}}
    expected = {"seed": 2**64 - 1, "temperature": 0.5, "stop": ("end",), "stop_token_ids": {3}, "logit_bias": {2: 1.0}}
    assert check_options(given, 20) == expected


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"max_tokens": True}, "max_tokens must be a whole number of at least 0, not True"),
        ({"max_tokens": 2.0}, "max_tokens must be a whole number"),
        ({"temperature": float("nan")}, "temperature must be a number from 0 to 10000, not nan"),
        ({"seed": 2**64}, "seed must be"),
        ({"stop": [b"a"]}, "up to 32 strings"),
        ({"stop": ["a"] * 33}, "up to 32 strings"),
        ({"stop_token_ids": "12"}, "a list of token ids"),
        ({"logit_bias": {20: 1}}, "from 0 to 19"),
        ({"logit_bias": {2: 101}}, "from -100 to 100"),
        ({"logit_bias": [2]}, "a mapping"),
        ({"ignore_eos": 1}, "true or false"),
        ({"cache_salt": ""}, "1 to 1024 characters"),
        ({"rules": 1}, "no option 'rules'. The options are max_tokens"),
    ],
)
def test_a_bad_option_is_named_with_what_it_takes(given, words):
    with pytest.raises(anychip.InputError, match=words):
        check_options(given, 20)
