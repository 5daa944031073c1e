"""A user's text, as calls of a model that reads tokens."""

import os
from pathlib import Path

import numpy as np

from anychip.core import sizes
from anychip.core.dtypes import Array
from anychip.core.program import Signature
from anychip.errors import InputError
from anychip.preprocessing.tokenizer import Tokenizer

WINDOW = 512  # tokens in a call, if the model takes so many


def read_text(path: str | os.PathLike[str]) -> str:
    """A text file of the user's, in UTF-8, with any kind of line ending."""
    try:
        return Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}). Convert it.") from error


def clean(text: str) -> str:
    """The text without byte-order marks, blank lines and trailing spaces, and with one kind of line ending."""
    return "\n".join(line.rstrip() for line in text.replace("\ufeff", "").splitlines() if line.strip())


def token_calls(
    text: str, tokenizer: Tokenizer, signature: Signature, decoder_start: int | None = None
) -> list[dict[str, Array]]:
    """The text in consecutive windows. What is too short for the model to take is left out."""
    specs = {spec.name: spec for spec in signature.inputs}
    if "input_ids" not in specs or len(specs["input_ids"].shape) != 2:
        raise InputError(f"A text is for a model that takes input_ids, but this one takes {', '.join(specs)}.")
    minimum = {symbol.name: symbol.min_size for symbol in signature.symbols}
    maximum = {
        symbol.name: max(min(symbol.max_size or WINDOW, WINDOW), symbol.min_size) for symbol in signature.symbols
    }
    batch, length = specs["input_ids"].shape
    rows, shortest, max_length = (
        sizes.evaluate(batch, minimum),
        sizes.evaluate(length, minimum),
        sizes.evaluate(length, maximum),
    )
    settings = tokenizer.settings
    cut = max(min(max_length, settings.max_seq_length or max_length), shortest)
    windows = [each.padded(len(each), settings)[0] for each in tokenizer.windows(text, cut) if len(each) >= shortest]
    calls = []
    for start in range(0, len(windows) - rows + 1, rows):
        group = windows[start : start + rows]
        if len(group[0]["input_ids"]) == len(group[-1]["input_ids"]):
            calls.append({name: np.array([window[name] for window in group]) for name in group[0] if name in specs})
    for call in calls if "decoder_input_ids" in specs else ():
        shifted = np.pad(call["input_ids"], [(0, 0), (1, 0)], constant_values=decoder_start or 0)
        call["decoder_input_ids"] = shifted[:, : sizes.evaluate(specs["decoder_input_ids"].shape[1], maximum)]
    return calls
