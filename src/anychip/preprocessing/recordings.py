"""A user's recording as one channel of samples at a model's rate. FFmpeg decodes and resamples it, through PyAV."""

import io
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from itertools import groupby
from numbers import Real
from typing import Any

import numpy as np

from anychip.core.dtypes import Array, is_float, to_numpy
from anychip.errors import AnychipError, InputError

# FFmpeg's readers that may run. Among the others are playlists, which would open the files and URLs that they name.
_READERS = "wav,w64,aiff,au,caf,nistsphere,flac,mp3,ogg,aac,mov,matroska,asf,amr,mpeg"
_FORMATS = "wav, flac, mp3, ogg, opus, m4a, mp4, webm, aac, aiff, wma or amr"
_FORMS = 'a path, a file\'s bytes, an array of samples, or {"array": samples, "sampling_rate": rate}'
_MAX_CHANNELS, _RATES = 64, range(1000, 768_001)
_TAGS = (b"ID3", b"TAG", b"APETAGEX")  # which stand between mp3 files that were joined
_BLOCK = 1 << 20  # samples that are resampled at a time


class TooLongError(InputError):
    """A recording is longer than the limit that it was read with."""

    def __init__(self, max_seconds: float):
        super().__init__(
            f"The recording is longer than {max_seconds:g} seconds, which is the limit. Cut it into parts."
        )


def read_audio(source: Any, rate: int, max_seconds: float = math.inf) -> Array:
    """Samples in f32 at `rate`, as the mean of the channels. An array that comes without a rate has that one."""
    if isinstance(source, str | os.PathLike | bytes | bytearray) or hasattr(source, "read"):
        with _opened(source) as stream:
            blocks = _limited(_resampled(_decoded(stream), rate), rate, max_seconds)
            samples = np.concatenate([np.zeros(0, np.float32), *blocks])
    else:
        samples = _of_array(source, rate)
    if not np.isfinite(samples).all():
        raise InputError("The recording has samples that are not finite.")
    return samples


def duration(source: Any, max_seconds: float) -> float:
    """A file's seconds, from its packets. That is much quicker than decoding them, and surer than its header."""
    with _opened(source) as stream:
        ticks, limit = 0, max_seconds / stream.time_base
        for packet in stream.container.demux(stream):
            if (ticks := ticks + (packet.duration or 0)) > limit:
                raise TooLongError(max_seconds)
        return float(ticks * stream.time_base)


def require_decoder() -> None:
    if find_spec("av") is None:
        raise AnychipError("Decoding and resampling audio need av. In anychip's folder, run: pip install '.[audio]'")


@contextmanager
def _opened(source: Any) -> Iterator[Any]:
    """A file's first stream of sound. FFmpeg is never given the path, which it might take for a URL."""
    require_decoder()
    import av

    is_path = isinstance(source, str | os.PathLike)
    if isinstance(source, str) and "://" in source[:16]:
        raise InputError(f"A recording's URL is never fetched. Audio is {_FORMS}.")
    name, options = source if is_path else "the data", {"format_whitelist": _READERS, "protocol_whitelist": "none"}
    try:
        with ExitStack() as until:
            file: Any = until.enter_context(open(source, "rb")) if is_path else source
            file = file if hasattr(file, "read") else io.BytesIO(file)
            container = until.enter_context(av.open(file, "r", container_options=options, metadata_errors="ignore"))
            if not container.streams.audio:
                raise InputError(f"There is no sound in {name}.")
            yield container.streams.audio[0]
    except av.FFmpegError as error:
        raise InputError(f"Cannot read {name} as audio: it is damaged, or it is none of {_FORMATS}.") from error
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {name} as audio: {getattr(error, 'strerror', None) or error}.") from error


def _decoded(stream: Any) -> Iterator[Any]:
    """An mp3 file may end in padding or in lyrics, which are no frames. Before more sound, such bytes are damage."""
    import av

    is_mp3, damage = stream.container.format.name == "mp3", None
    for packet in stream.container.demux(stream):
        try:
            frames = [] if is_mp3 and bytes(packet).startswith(_TAGS) else packet.decode()
        except av.InvalidDataError as error:
            if not is_mp3 or bytes(packet).startswith(b"\xff"):
                raise
            frames, damage = [], error
        for frame in frames:
            if damage:
                raise damage
            _check_rate(frame.sample_rate)
            yield frame


def _resampled(frames: Iterable[Any], rate: int) -> Iterator[Array]:
    """Files that were joined may change their rate or their channels on the way."""
    import av

    for _, alike in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in alike:
            yield from map(_mixed, resampler.resample(frame))
        yield from map(_mixed, resampler.resample(None))


def _mixed(frame: Any) -> Array:
    return np.asarray(frame.to_ndarray().reshape(frame.samples, -1).mean(1))


def _limited(blocks: Iterable[Array], rate: int, max_seconds: float) -> Iterator[Array]:
    count = 0
    for block in blocks:
        if (count := count + len(block)) > max_seconds * rate:
            raise TooLongError(max_seconds)
        yield block


def _of_array(given: Any, rate: int) -> Array:
    if isinstance(given, Mapping):
        if "sampling_rate" not in given:
            raise InputError(f"Audio is {_FORMS}. This dict has no sampling_rate.")
        given = given.get("array", given.get("raw")), given["sampling_rate"]
    array, own_rate = given if isinstance(given, tuple) and len(given) == 2 else (given, rate)
    if not hasattr(array, "shape"):
        raise InputError(f"Audio is {_FORMS}, not a {type(array).__name__}.")
    _check_rate(own_rate)
    samples = _one_channel(to_numpy(array))
    if own_rate == rate:
        return samples
    require_decoder()
    import av

    frames = [
        av.AudioFrame.from_ndarray(samples[None, start : start + _BLOCK], "flt", "mono")
        for start in range(0, len(samples), _BLOCK)
    ]
    for frame in frames:
        frame.sample_rate = int(own_rate)
    return np.concatenate([samples[:0], *_resampled(frames, rate)])


def _one_channel(array: Array) -> Array:
    """Of two axes, the shorter one has the channels. Integers are scaled as a wav file's are."""
    if not is_float(array.dtype) and array.dtype not in (np.int16, np.int32):
        raise InputError(f"Samples are floats, int16 or int32, not {array.dtype}.")
    if array.ndim not in (1, 2) or (array.ndim == 2 and not 0 < min(array.shape) <= _MAX_CHANNELS):
        raise InputError(f"Samples have one axis, or a second of up to {_MAX_CHANNELS} channels, not {array.shape}.")
    samples = array.astype(np.float32) / (1 if is_float(array.dtype) else -np.iinfo(array.dtype).min)
    return np.ascontiguousarray(samples.mean(int(np.argmin(array.shape))) if array.ndim == 2 else samples)


def _check_rate(rate: Any) -> None:
    if not isinstance(rate, Real) or rate % 1 or int(float(rate)) not in _RATES:
        raise InputError(f"A sampling rate is a whole number from {_RATES[0]} to {_RATES[-1]} Hz, not {rate!r:.60}.")
