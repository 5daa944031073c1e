"""The tokenizer that a file holds."""

from tokenizers import Tokenizer

from anychip.artifact.artifact import TOKENIZER, Artifact
from anychip.errors import ArtifactError, InputError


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


def check_text(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"A text is a str, not a {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("The text has half of a surrogate pair, so it is not valid Unicode.") from None
    return text
