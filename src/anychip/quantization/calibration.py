"""Turn whatever was given as `calibration=` into calls of the model."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from anychip.core import sizes
from anychip.core.dtypes import Array, is_float, to_numpy
from anychip.core.methods import FORWARD, in_method
from anychip.core.program import Signature
from anychip.errors import CompileError, InputError
from anychip.frontend.subject import Subject
from anychip.models.huggingface import preprocessing
from anychip.preprocessing import clean, read_text, token_calls
from anychip.preprocessing.packing import METHOD as PACKED
from anychip.preprocessing.packing import as_packed
from anychip.runtime.interop.arguments import Arguments
from anychip.support import npz
from anychip.support.progress import log

T = TypeVar("T")
_IMAGES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_WAYS = "a text file, a folder of images, an .npz file, a list of texts, or a list of example inputs"


def by_method(
    given: Any, subjects: Sequence[Subject], signatures: Mapping[str, Signature], maximum: int
) -> dict[str, list[list[Array]]]:
    """The calibration calls of each method.

    `given` is a dict by method, or else for `forward`, or else for the one method that it fits.
    """
    named = {subject.method: subject for subject in subjects}
    inputs = {spec.name for signature in signatures.values() for spec in signature.inputs}
    if not (isinstance(given, Mapping) and given.keys() & named.keys() - inputs):
        given = (
            {FORWARD: given}
            if FORWARD in named
            else dict.fromkeys(named, list(given) if isinstance(given, Iterator) else given)
        )
        guessing = len(given) > 1
    elif unknown := given.keys() - named.keys():
        raise CompileError(f"The calibration names {unknown.pop()!r}, but the methods are {', '.join(named)}.")
    else:
        guessing = False
    calls = {}
    for name, data in given.items():
        with suppress(CompileError) if guessing else in_method(name):
            calls[name] = calls_from(data, named[name], signatures[name], maximum)
    if PACKED in named and FORWARD in calls:  # so that its error is measured on the same data
        calls.setdefault(PACKED, [as_packed(call, signatures[FORWARD], signatures[PACKED]) for call in calls[FORWARD]])
    if guessing and len(calls) != 1:
        raise CompileError(
            f"The calibration fits {' and '.join(calls) or 'none of ' + ', '.join(named)}."
            f" Give it by method, as in {{{next(iter(named))!r}: data}}."
        )
    return calls


def calls_from(given: Any, subject: Subject, signature: Signature, maximum: int) -> list[list[Array]]:
    """At most `maximum` calibration calls, spread evenly over what was given."""
    arguments = Arguments(signature)
    try:
        calls = [arguments.complete(call) for call in _calls(given, subject, signature, maximum)]
    except InputError as error:
        raise CompileError(f"The calibration does not fit the model. {error}") from error
    calls = [call for call in calls if any(array.size for array in call)]
    if not calls:
        raise CompileError(f"The calibration is empty. It is {_WAYS}.")
    for call in calls:
        for spec, array in zip(signature.inputs, call, strict=True):
            if is_float(array.dtype) and np.isnan(array).any():
                raise CompileError(f"The calibration's {spec.name} has NaN values. Leave those samples out.")
    return calls


def _calls(given: Any, subject: Subject, signature: Signature, maximum: int) -> list[list[Any]]:
    arguments = Arguments(signature)

    def from_text(text: str) -> list[list[Any]]:
        tokenizer = preprocessing.tokenizer(subject)
        if tokenizer is None:
            raise CompileError(f"{subject.name} has no tokenizer to read a text with. Calibrate on example inputs.")
        start = getattr(getattr(subject.model, "config", None), "decoder_start_token_id", None)
        return [arguments.by_name(call) for call in _spread(token_calls(text, tokenizer, signature, start), maximum)]

    if isinstance(given, str | os.PathLike):
        path = Path(given)
        if not os.path.exists(path):
            raise CompileError(f"There is no file {str(given)[:80]!r} to calibrate on. Give {_WAYS}.")
        if path.is_dir():
            given = preprocessing.pixels(subject, _spread(_images(path), maximum), signature)
        elif path.suffix.lower() == ".npz":
            given = npz.read(path)
        else:
            return from_text(clean(read_text(path)))
    if isinstance(given, Mapping):
        return _spread(_batches(arguments.by_name(given), signature), maximum)
    if hasattr(given, "shape"):
        return _spread(_batches(arguments.flatten((given,), {}), signature), maximum)
    if not isinstance(given, Iterable):
        raise CompileError(f"Cannot calibrate on a {type(given).__name__}. Give {_WAYS}.")
    examples = list(given)
    if examples and all(isinstance(example, str) for example in examples):
        return from_text(clean("\n".join(examples)))
    return [_example(arguments, example) for example in _spread(examples, maximum)]


def _example(arguments: Arguments, example: Any) -> list[Any]:
    if isinstance(example, Mapping):
        return arguments.flatten((), example)
    return arguments.flatten(example if isinstance(example, tuple | list) else (example,), {})


def _images(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in _IMAGES)
    if not files:
        raise CompileError(f"The calibration is empty: {folder} has no images ({', '.join(_IMAGES)}).")
    return files


def _batches(given: Sequence[Any], signature: Signature) -> list[list[Any]]:
    """Arrays whose first axis counts the samples, cut into batches of a size that the model takes."""
    arrays = [None if value is None else to_numpy(value) for value in given]
    counts = {array.shape[:1] for array in arrays if array is not None}
    firsts = {spec.shape[:1] for spec in signature.inputs}
    if len(counts) != 1 or len(firsts) != 1 or () in counts | firsts:
        return [arrays]
    ((count,),), ((first,),) = counts, firsts
    minimum = sizes.evaluate(first, {symbol.name: symbol.min_size for symbol in signature.symbols})
    if isinstance(first, str) and max((array.ndim for array in arrays if array is not None), default=0) < 3:
        greatest = sizes.evaluate(first, {symbol.name: symbol.max_size or count for symbol in signature.symbols})
        minimum = max(minimum, min(greatest, count // 64, 64))  # such samples are small, so a call has several
    if count <= minimum:
        return [arrays] if count else []
    starts = [min(start, count - minimum) for start in range(0, count, minimum)]
    return [[None if array is None else array[start : start + minimum] for array in arrays] for start in starts]


def _spread(items: Sequence[T], maximum: int) -> list[T]:
    if len(items) <= maximum:
        return list(items)
    log.info("Calibrating on %d of the %d samples; the recipe's `samples` sets how many", maximum, len(items))
    return [items[n * len(items) // maximum] for n in range(maximum)]


def shrunk(call: Sequence[Array], signature: Signature, max_length: int = 128) -> list[Array]:
    """The start of `call` along each dynamic axis, if the model takes that."""
    arguments = Arguments(signature)
    values = {name: min(size, max_length) for name, size in arguments.sizes(tuple(x.shape for x in call)).items()}
    starts = [tuple(slice(sizes.evaluate(size, values)) for size in spec.shape) for spec in signature.inputs]
    try:
        return arguments.complete([x[start] for x, start in zip(call, starts, strict=True)])
    except InputError:
        return list(call)
