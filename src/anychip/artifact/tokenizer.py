"""The tokenizer that a file holds, with its settings."""

import tokenizers

from anychip.artifact.artifact import TOKENIZER, Artifact
from anychip.errors import ArtifactError
from anychip.preprocessing.tokenizer import Tokenizer


def read_tokenizer(artifact: Artifact) -> Tokenizer:
    text, settings = artifact.text(TOKENIZER), artifact.manifest.metadata.text
    try:
        return Tokenizer(tokenizers.Tokenizer.from_str(text), settings)
    except Exception as error:  # the library has no kind of its own
        raise ArtifactError(
            f"Cannot read the tokenizer of {artifact} with tokenizers {tokenizers.__version__}: {error}."
            " Run: pip install --upgrade 'tokenizers<1'"
        ) from error
