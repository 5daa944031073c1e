"""The tokenizer that a file holds."""

from tokenizers import Tokenizer

from anychip.artifact.artifact import TOKENIZER, Artifact
from anychip.errors import ArtifactError


def read_tokenizer(artifact: Artifact) -> Tokenizer:
    """It neither pads nor truncates."""
    text = artifact.text(TOKENIZER)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library has no kind of its own
        raise ArtifactError(f"Cannot read the tokenizer of {artifact}: {error}. Upgrade tokenizers.") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
