"""Samples of sound as a model's input: normalised, or as a log-mel spectrogram."""

import functools
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, field

from anychip.core.dtypes import Array, is_float, to_numpy
from anychip.errors import InputError

_Count = Annotated[int, Meta(gt=0, le=1 << 24)]
_FORMS = "one channel of float samples, or that and its sampling rate"
_BLOCK = 3000  # frames that are transformed at a time


class Waveform(Struct, frozen=True):
    """The settings of wav2vec2's feature extractor."""

    rate: _Count = field(name="rate")
    normalize: bool = field(name="normalize")  # to a mean of 0 and a variance of 1

    def apply(self, samples: Array) -> Array:
        if not self.normalize or not len(samples):
            return samples
        return np.asarray((samples - samples.mean()) / np.sqrt(samples.var() + np.float32(1e-7)))


class LogMel(Struct, frozen=True):
    """The settings of Whisper's feature extractor."""

    rate: _Count = field(name="rate")
    samples: _Count = field(name="samples")  # that a clip is padded to
    window: Annotated[int, Meta(gt=0, le=1 << 14)] = field(name="window")
    hop: _Count = field(name="hop")
    mels: Annotated[int, Meta(gt=0, le=1024)] = field(name="mels")

    def apply(self, samples: Array) -> Array:
        """[mels, frames]."""
        if len(samples) > self.samples:
            seconds = f"{len(samples) / self.rate:.4g} s long, and the model takes {self.samples / self.rate:g} s"
            raise InputError(f"The audio is {seconds} at a time. Cut it into pieces.")
        return self.spectrogram(samples)

    def spectrogram(self, samples: Array) -> Array:
        """[mels, frames] of a recording of any length. A short one is padded to the model's."""
        padded = np.pad(samples.astype(np.float32, copy=False), (0, max(self.samples - len(samples), 0)))
        padded = np.pad(padded, self.window // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.window)[:: self.hop][:-1]
        taper, logs = np.hanning(self.window + 1)[:-1].astype(np.float32), np.empty((self.mels, len(frames)), "f4")
        for start in range(0, len(frames), _BLOCK):
            spectra = np.fft.rfft(frames[start : start + _BLOCK] * taper)
            power = _filters(self.rate, self.window, self.mels) @ (np.square(spectra.real) + np.square(spectra.imag)).T
            logs[:, start : start + _BLOCK] = np.log10(np.maximum(power, 1e-10)) / 4 + 1
        return np.asarray(np.maximum(logs, logs.max() - 2, out=logs))


@functools.cache
def _filters(rate: int, window: int, count: int) -> Array:
    """Triangles of equal area up to 8 kHz, on Slaney's scale: linear below 1 kHz, and logarithmic above."""
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), count + 2)[:, None]
    edges, bins = (
        np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27)),
        np.fft.rfftfreq(window, 1 / rate),
    )
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    triangles = np.minimum((bins - left) / (peak - left), (right - bins) / (right - peak)).clip(0)
    return np.asarray(triangles * 2 / (right - left), np.float32)


def features(given: Any, extractor: LogMel | None) -> Array:
    """An encoder's input. It may be given as it is: two axes, which then are no channels."""
    samples, rate = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    array = to_numpy(samples) if hasattr(samples, "shape") else np.asarray(samples if isinstance(samples, list) else "")
    if not is_float(array.dtype) or not np.isfinite(array).all():
        raise InputError(f"Audio is {_FORMS}, all finite. Decode a file first.")
    if rate is None and array.ndim == 2 and min(array.shape) > 2:
        return array
    if extractor is None:
        raise InputError("This model has no feature extractor that a file can hold. Give its input features.")
    if array.ndim != 1 or rate not in (None, extractor.rate):
        raise InputError(f"Audio is {_FORMS}, which for this model is {extractor.rate} Hz. Mix and resample it first.")
    return extractor.apply(array)
