"""Masks reach the sampler of a step that is already running, and a prompt's logprobs are transformers'."""

import pytest
from cases import language_models, structured_output

import anychip


def prepared(built, folder):
    """A model whose rows a cluster samples, and its file."""
    model = language_models.build("llama", vocab_size=40_001)
    source = structured_output.save(model, folder)
    return model, built("structured", lambda targets: anychip.compile(source, targets=targets, strict=True), True)


def test_answers_follow_their_grammar(device, built, tmp_path):
    structured_output.assert_follows_its_grammar(*prepared(built, tmp_path), device)


@pytest.mark.patience(2)
def test_drafts_change_no_token(device, built, tmp_path):
    structured_output.assert_drafts_change_nothing(prepared(built, tmp_path)[1], device)


def test_the_logprobs_of_prompts(device, built, tmp_path):
    structured_output.assert_scores_prompts(*prepared(built, tmp_path), device, 1e-3)
