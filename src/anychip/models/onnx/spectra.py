"""ONNX's Fourier transforms and mel filters. A complex number is a last axis of two."""

import functools
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from anychip.core.dtypes import Array
from anychip.models.onnx import editing, ort_check
from anychip.models.onnx.registry import Context, op, require, single

_MOVES = ("Gather", "Slice", "Split", "Transpose", "Squeeze", "Unsqueeze", "Reshape", "Identity", "Cast")
_NOISE = 2**-22  # of a frame's largest part


def mark_phases(graph: Any) -> None:
    """Give the attribute `phase` to each STFT whose phase is taken, as the arctangent of a quotient of its parts."""
    for each in editing.graphs(graph):
        makers = {name: node for node in each.node for name in node.output}
        for quotient in (makers.get(node.input[0]) for node in each.node if node.op_type == "Atan"):
            source = makers.get(quotient.input[0]) if quotient and quotient.op_type == "Div" else None
            while source and source.op_type in _MOVES:
                source = makers.get(source.input[0])
            if source and source.op_type == "STFT" and "phase" not in editing.attributes(source):
                source.attribute.append(helper.make_attribute("phase", 1))


@functools.cache
def _leakage(length: int, onesided: int) -> Array:
    """The errors in ONNX Runtime's transform of each impulse: [length, bins * 2]."""
    step, size = (numpy_helper.from_array(np.array(length), name) for name in ("step", "length"))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    node = helper.make_node("STFT", ["x", "step", "", "length"], ["y"], onesided=onesided)
    graph = helper.make_graph([node], "impulses", [x], [y], [step, size])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    session = ort_check.session(model.SerializeToString(), None)
    (found,) = session.run(None, {"x": np.eye(length, dtype=np.float32)[..., None]})
    exact = np.fft.fft(np.eye(length))[:, : found.shape[2]]
    return np.asarray(found[:, 0] - np.stack([exact.real, exact.imag], -1), np.float32).reshape(length, -1)


def _with_usual_phase(parts: Tensor, frames: Tensor, onesided: int) -> Tensor:
    """Put ONNX Runtime's errors in place of ours.

    The phase of an empty bin is that of its error, and a real bin's error chooses between pi and -pi. An exact
    transform would give 0 / 0 and other phases than those with which such a file was tried.
    """
    leaked = frames.to(parts.dtype) @ torch.from_numpy(_leakage(frames.shape[-1], onesided)).to(parts.dtype)
    floor = parts.abs().amax((-2, -1), keepdim=True) * _NOISE
    return torch.where(parts.abs() < floor, 0, parts) + leaked.reshape(parts.shape)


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
def _stft(
    signal: Tensor, step: Any, window: Any = None, length: Any = None, *, onesided: int = 1, phase: int = 0
) -> Tensor:
    require(window is not None or length is not None, "having neither window nor frame_length")
    signal = signal.unsqueeze(-1) if signal.ndim == 2 else signal
    require(not onesided or signal.shape[-1] == 1, "onesided with a complex signal")
    length, step = single(length) if window is None else window.shape[0], single(step)
    starts = torch.arange((signal.shape[1] - length) // step + 1) * step
    frames = signal[:, starts[:, None] + torch.arange(length)]
    frames = frames if window is None else frames * window[:, None]
    parts = _parts((torch.fft.rfft if onesided else torch.fft.fft)(_numbers(frames)), signal.dtype)
    return _with_usual_phase(parts, frames[..., 0], onesided) if phase and signal.shape[-1] == 1 else parts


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
