"""ONNX's Fourier transforms and mel filters. A complex number is a last axis of two."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from anychip.models.onnx.registry import Context, op, require, single


def _numbers(x: Tensor) -> Tensor:
    """The real or complex numbers in `x`, in a type that PyTorch can transform."""
    x = x.float() if x.itemsize == 2 else x
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


def _parts(z: Tensor, dtype: torch.dtype) -> Tensor:
    return (torch.view_as_real(z) if z.is_complex() else z.unsqueeze(-1)).to(dtype)


@op("DFT", known=("length", "axis"))
def _dft(
    x: Tensor, length: Any = None, axis: Any = None, *, context: Context, inverse: int = 0, onesided: int = 0
) -> Tensor:
    axis = (-2 if context.opset >= 20 else 1) if axis is None else single(axis)
    require(not onesided or inverse or x.shape[-1] == 1, "onesided with a complex input")
    transforms = (torch.fft.irfft, torch.fft.ifft) if inverse else (torch.fft.rfft, torch.fft.fft)
    return _parts(transforms[0 if onesided else 1](_numbers(x), single(length), axis % x.ndim), x.dtype)


@op("STFT", known=("step", "length"))
def _stft(signal: Tensor, step: Any, window: Any = None, length: Any = None, *, onesided: int = 1) -> Tensor:
    require(window is not None or length is not None, "having neither window nor frame_length")
    signal = signal.unsqueeze(-1) if signal.ndim == 2 else signal
    require(not onesided or signal.shape[-1] == 1, "onesided with a complex signal")
    length, step = single(length) if window is None else window.shape[0], single(step)
    starts = torch.arange((signal.shape[1] - length) // step + 1) * step
    frames = signal[:, starts[:, None] + torch.arange(length)]
    frames = frames if window is None else frames * window[:, None]
    return _parts((torch.fft.rfft if onesided else torch.fft.fft)(_numbers(frames)), signal.dtype)


@op("MelWeightMatrix", known=("bands", "length", "rate", "lowest", "highest"))
def _mel_filters(
    bands: Any, length: Any, rate: Any, lowest: Any, highest: Any, *, context: Context, output_datatype: int = 1
) -> Tensor:
    """Triangles between whole bins, which are evenly spaced in mels."""
    bands, length, rate = single(bands), single(length), single(rate)
    low, high = (2595 * np.log10(1 + single(hertz) / 700) for hertz in (lowest, highest))
    mels = low + np.arange(bands + 2) * ((high - low) / (bands + 2))
    edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    left, peak, right, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(length // 2 + 1)[:, None]
    rising, falling = (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling).clip(0))
    return torch.tensor(weights.tolist(), dtype=context.dtype_for(output_datatype))
