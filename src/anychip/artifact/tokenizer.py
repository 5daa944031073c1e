"""The tokenizer that a file holds, with its settings."""

import json
from dataclasses import fields

import tokenizers

from anychip.artifact.artifact import TOKENIZER, Artifact
from anychip.artifact.container import damaged
from anychip.errors import ArtifactError
from anychip.preprocessing.tokenizer import TextSettings, Tokenizer
from anychip.support import codec


def read_tokenizer(artifact: Artifact) -> Tokenizer:
    text, settings = artifact.text(TOKENIZER), read_settings(artifact)
    try:
        return Tokenizer(tokenizers.Tokenizer.from_str(text), settings)
    except Exception as error:  # the library has no kind of its own
        raise ArtifactError(
            f"Cannot read the tokenizer of {artifact} with tokenizers {tokenizers.__version__}: {error}."
            " Run: pip install --upgrade 'tokenizers<1'"
        ) from error


def read_settings(artifact: Artifact) -> TextSettings:
    notes = artifact.manifest.metadata
    pairs = (f'"{each.name}":{notes[each.name]}' for each in fields(TextSettings) if each.name in notes)
    try:
        return codec.decode(TextSettings, f"{{{','.join(pairs)}}}".encode())
    except ValueError as error:
        raise damaged(artifact, f"its notes on texts are malformed: {error}") from error


def as_notes(settings: TextSettings) -> dict[str, str]:
    """The keys of a file's metadata that `read_settings` reads."""
    usual = vars(TextSettings())
    return {name: json.dumps(value) for name, value in vars(settings).items() if value != usual[name]}
