import language_models
import pytest
from harness import CPU

from anychip.cli import main


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A small model with a tokenizer and a chat template, and its file."""
    folder = tmp_path_factory.mktemp("lm") / "tiny"
    model = language_models.build("llama", vocab_size=300, max_position_embeddings=65536, eos_token_id=1)
    model.save_pretrained(folder)
    language_models.tokenizer().save_pretrained(folder)
    path = folder.with_suffix(".anychip")
    assert main(["compile", str(folder), "-t", CPU, "-o", str(path)]) == 0
    return model, path
