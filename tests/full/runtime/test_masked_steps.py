"""A step whose masks come late. On Vulkan, as on CUDA, its layers are queued before the last step's tokens are in."""

import pytest
from cases import language_models, structured_output
from cases.structured_output import PROMPTS, REGEX

import anychip
from anychip.artifact.launch_plan import Launch
from anychip.generation import engine
from anychip.runtime.replay.runner import Runner


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    model = language_models.build("llama", vocab_size=333, num_hidden_layers=1)
    return model, anychip.compile(structured_output.save(model, tmp_path_factory.mktemp("model")), targets="vulkan")


def test_answers_and_the_logprobs_of_prompts_are_transformers(built, vulkan):
    structured_output.assert_follows_its_grammar(*built, "vulkan")
    structured_output.assert_scores_prompts(*built, "vulkan")


def test_only_sampling_waits_for_the_masks(built, vulkan, monkeypatch):
    events, tails, launch, process = [], [], Runner.launch, engine.Engine._process_outputs

    def launched(self, recording, addresses, stream, phase="call"):
        events.append(phase)
        tails.extend([recording.call.commands[recording.head :]] * (phase == "tail"))
        return launch(self, recording, addresses, stream, phase)

    with anychip.LLM(built[1], "vulkan", max_model_len=96) as llm:
        monkeypatch.setattr(Runner, "launch", launched)
        monkeypatch.setattr(engine.Engine, "_process_outputs", lambda *given: events.append("read") or process(*given))
        llm.generate(PROMPTS, max_tokens=3)
        assert events == ["call", "call", "read", "call", "read", "read"]
        events.clear()
        llm.generate(PROMPTS, regex=REGEX, max_tokens=3)
    assert events == ["head", "tail", *["head", "read", "tail"] * 2, "read"]
    for tail in tails:
        (kernel,) = (command.kernel for command in tail if isinstance(command, Launch))
        assert "sampling" in kernel
