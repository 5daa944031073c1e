"""Read the codes of GPTQ, AWQ, compressed-tensors, fp8 and MXFP4 checkpoints, exactly as they are."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from anychip.checkpoints import configs
from anychip.core.dtypes import Array, short_name, to_numpy
from anychip.core.records import replace
from anychip.core.sizes import ceil_div, round_up
from anychip.errors import CompileError
from anychip.weights.packing import MXFP4, Element, PackedWeight, Packing

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in its word, of each of eight neighbouring outputs
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense")
_BLOCK = (128, 128)  # of fp8 weights that share a scale, unless the config says otherwise
_MARKERS = {"compressed-tensors": ".weight_scale", "fp8": ".weight_scale_inv"}  # what a quantized module has
_PARTS = ("qweight", "qzeros", "scales", "g_idx", "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx")


def refuse(variant: str) -> NoReturn:
    raise CompileError(
        f"This checkpoint is quantized with {variant}, which anychip cannot read. It reads GPTQ in 4 or 8 bits, AWQ's"
        " GEMM format, compressed-tensors in int4, int8 or fp8, fp8 in blocks, and MXFP4. Compile the float model with"
        " --quantize instead."
    )


def take_settings(config: Any) -> dict[str, Any] | None:
    """How the checkpoint is quantized. That is taken out of `config`, so that transformers builds float layers."""
    found = None
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        settings, older = (vars(part).pop(key, None) if part else None for key in configs.QUANTIZED)
        if older and not settings:  # compressed-tensors' first name for it, under which the schemes may be nested
            settings = {**older, **(older.get("quantization_config") or {}), "quant_method": "compressed-tensors"}
        found = found or settings
    if not found:
        return None
    check(found := dict(found))
    return found


def is_for_the_cache(name: str, settings: Mapping[str, Any]) -> bool:
    """Whether a tensor says how to round cached keys and values. Ours are not rounded."""
    return bool(settings.get("kv_cache_scheme") and re.search(r"\.(k|v|q|kv)_(scale|zero_point)$", name))


def check(settings: Mapping[str, Any]) -> None:
    """Refuse a quantization that is not supported. `settings` is the config's `quantization_config`."""
    method, bits = str(settings.get("quant_method")).lower(), settings.get("bits", settings.get("w_bit", 4))
    if method == "gptq":
        if _gptq_format(settings) not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
            refuse(f"GPTQ in the format {'marlin' if settings.get('is_marlin_format') else _gptq_format(settings)}")
        if bits not in (4, 8):
            refuse(f"GPTQ in {bits} bits")
        for option in ("dynamic", "adapter", "rotation"):
            if settings.get(option):
                refuse(f"GPTQ's option {option!r}")
    elif method == "awq":
        version = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if (
            version != "gemm"
            or bits != 4
            or not settings.get("zero_point", True)
            or settings.get("backend") == "llm-awq"
        ):
            fields = ("version", "format", "bits", "zero_point", "backend")
            refuse(f"AWQ ({', '.join(f'{name}={settings[name]}' for name in fields if name in settings)})")
    elif method == "compressed-tensors":
        _check_compressed(settings)
    elif method == "fp8":
        if settings.get("fmt", "e4m3") != "e4m3" or len(settings.get("weight_block_size", _BLOCK) or ()) != 2:
            refuse("fp8 that is not e4m3 with a scale for each block")
    elif method != "mxfp4":
        refuse(f"the method {method!r}")


def _gptq_format(settings: Mapping[str, Any]) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def _check_compressed(settings: Mapping[str, Any]) -> None:
    if settings.get("transform_config"):
        refuse("compressed-tensors' transforms")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        refuse(f"compressed-tensors' sparsity {sparsity}")
    for group in [settings, *_schemes(settings)]:
        if (format := group.get("format") or "dense") not in _FORMATS:
            refuse(f"compressed-tensors in the format {format}")
    for scheme in _schemes(settings):
        weights, inputs = scheme["weights"], scheme.get("input_activations")
        kind, strategy = _element(weights), weights.get("strategy") or "group"
        if kind not in ("int4", "int8", "fp8") or strategy not in ("tensor", "channel", "group"):
            refuse(f"compressed-tensors in {kind} by {strategy}")
        if inputs and (
            _element(inputs) != kind or kind == "int4" or strategy == "group" or not weights.get("symmetric", True)
        ):
            refuse(f"compressed-tensors with {kind} weights by {strategy} and {_element(inputs)} inputs")


def _schemes(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [scheme for scheme in (settings.get("config_groups") or {}).values() if scheme.get("weights")]


def _element(arguments: Mapping[str, Any]) -> str:
    return f"{'fp' if arguments.get('type') == 'float' else 'int'}{arguments.get('num_bits', 8)}"


def layers(settings: Mapping[str, Any], tensors: dict[str, Tensor]) -> Iterator[tuple[str, PackedWeight, int]]:
    """Each quantized module's name, its codes, and how many inputs it has. Their tensors are taken out of `tensors`."""
    method = str(settings["quant_method"]).lower()
    marker = _MARKERS.get(method, ".qweight")
    readers = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed, "fp8": _blocks}
    for module in [name.removesuffix(marker) for name in tensors if name.endswith(marker)]:
        own = (*_PARTS, "weight", "weight_shape", "weight_scale_inv", "input_scale", "input_zero_point")
        parts = {part: tensors.pop(f"{module}.{part}") for part in own if f"{module}.{part}" in tensors}
        try:
            yield module, *readers[method](settings, parts)
        except (KeyError, ValueError, IndexError) as error:
            raise CompileError(f"The tensors of {module} do not fit its {method} config: {error!r:.200}") from error


def mxfp4_experts(settings: Mapping[str, Any], tensors: dict[str, Tensor]) -> Iterator[tuple[str, PackedWeight, int]]:
    """The name of each tensor of experts in MXFP4, its codes, and how many experts it has. Likewise takes them out."""
    is_mxfp4 = str(settings["quant_method"]).lower() == "mxfp4"
    for name in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks") and is_mxfp4]:
        blocks, exponents = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales", torch.empty(0))
        fits = blocks.ndim == 4 and blocks.shape == (*exponents.shape, MXFP4.group // 2)
        if not fits or {blocks.dtype, exponents.dtype} != {torch.uint8}:
            raise CompileError(f"{name} does not have MXFP4's blocks of 16 bytes, with a byte for each one's scale.")
        codes = np.ascontiguousarray(to_numpy(blocks.flatten(2).flatten(0, 1))).view("<i4")
        scales = to_numpy(_powers_of_two(exponents.flatten(0, 1)).bfloat16())
        yield name, PackedWeight(MXFP4, {"codes": codes, "scales": scales}), len(blocks)


def _powers_of_two(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


def _blocks(settings: Mapping[str, Any], parts: Mapping[str, Tensor]) -> tuple[PackedWeight, int]:
    """Each row gets its block's scales. The inputs are not rounded."""
    weight, scales = parts["weight"], parts["weight_scale_inv"]
    if weight.dtype != torch.float8_e4m3fn:
        refuse(f"fp8 whose weights are {weight.dtype}")
    height, width = settings.get("weight_block_size", _BLOCK)
    if len(scales) != ceil_div(len(weight), height):
        raise ValueError(f"{len(weight)} rows in blocks of {height} have {len(scales)} scales")
    scales = _powers_of_two(scales) if scales.itemsize == 1 else scales
    by_row = scales.repeat_interleave(height, 0)[: len(weight)]
    return _packed("fp8", to_numpy(weight.view(torch.int8)), by_row, None, width)


def _split(words: Tensor | Array, bits: int) -> Array:
    """Unpack words along the last axis, lowest bits first, as unsigned numbers."""
    octets = np.ascontiguousarray(to_numpy(words)).view(np.uint8)
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], -1).reshape(len(octets), -1)


def _signed(numbers: Array, bits: int) -> Array:
    return (numbers - np.uint8(1 << bits - 1)).view(np.int8)


def _gptq(settings: Mapping[str, Any], parts: Mapping[str, Tensor]) -> tuple[PackedWeight, int]:
    bits, words = settings.get("bits", 4), to_numpy(parts["qzeros"])
    zeros = _split(words, bits)
    if _gptq_format(settings) == "gptq":  # it stores each zero less one
        by_word = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer"))  # which borrows from the next
        zeros = _split(words + np.int32(0x11111111 if bits == 4 else 0x01010101), bits) if by_word else zeros + 1
    codes, zeros = _signed(_split(parts["qweight"].T, bits), bits), _signed(zeros & (1 << bits) - 1, bits).T
    return _packed(f"int{bits}", codes, parts["scales"].T, zeros, settings.get("group_size", -1), parts.get("g_idx"))


def _awq(settings: Mapping[str, Any], parts: Mapping[str, Tensor]) -> tuple[PackedWeight, int]:
    def by_output(words: Tensor) -> Array:
        return _signed(_split(words, 4).reshape(len(words), -1, 8)[..., _AWQ_PLACES].reshape(len(words), -1), 4).T

    group = settings.get("group_size", settings.get("q_group_size", 128))
    return _packed("int4", by_output(parts["qweight"]), parts["scales"].T, by_output(parts["qzeros"]), group)


def _compressed(settings: Mapping[str, Any], parts: Mapping[str, Tensor]) -> tuple[PackedWeight, int]:
    scales, zeros = parts["weight_scale"], None
    if "weight_packed" in parts:
        outputs, inputs = parts["weight_shape"].tolist()
        bits = 4 if parts["weight_packed"].shape[1] == ceil_div(inputs, 8) else 8
        element, codes = f"int{bits}", _signed(_split(parts["weight_packed"], bits), bits)[:, :inputs]
    elif parts["weight"].dtype in (torch.int8, torch.float8_e4m3fn):
        bits, element = 8, "int8" if parts["weight"].dtype == torch.int8 else "fp8"
        outputs, inputs = (codes := to_numpy(parts["weight"].view(torch.int8))).shape
    else:
        refuse(f"compressed-tensors whose weights are {parts['weight'].dtype}")
    if (points := parts.get("weight_zero_point")) is not None and points.dtype == torch.int32:
        zeros = _signed(_split(points.T, bits), bits).T[:outputs]
    elif points is not None and points.float().any():
        zeros = to_numpy(points.to(torch.int8).reshape(len(points) if points.ndim else 1, -1).expand(outputs, -1))
    scales = scales.reshape(len(scales) if scales.ndim else 1, -1).expand(outputs, -1)
    sizes = {id(scheme): scheme["weights"].get("group_size") or -1 for scheme in _schemes(settings)}
    fitting = [
        s for s in _schemes(settings) if (ceil_div(inputs, sizes[id(s)]) if sizes[id(s)] > 0 else 1) == scales.shape[1]
    ]
    scheme = next((each for each in fitting if _element(each["weights"]) == element), None) or fitting[0]
    packed, _ = _packed(
        element,
        codes,
        scales,
        zeros,
        sizes[id(scheme)],
        parts.get("weight_g_idx"),
        bool(scheme.get("input_activations")),
    )
    return packed, inputs


def _packed(
    element: str,
    codes: Array,
    scales: Tensor,
    zeros: Array | None,
    group: int,
    owners: Tensor | None = None,
    rounds: bool = False,
) -> tuple[PackedWeight, int]:
    """A layer's codes in our packing.

    `owners` has each input's group. Where those are out of order, the inputs are sorted.
    """
    (outputs, inputs), order = codes.shape, None
    zeros = zeros if zeros is not None and zeros.any() else None
    group = group if 0 < group < inputs else round_up(inputs, 8)
    if group % 8:
        refuse(f"groups of {group}, not a multiple of 8")
    if scales.shape != (outputs, ceil_div(inputs, group)) or (zeros is not None and zeros.shape != scales.shape):
        raise ValueError(f"{outputs}x{inputs} weights in groups of {group} have {list(scales.shape)} scales")
    if owners is not None and (owners >= 0).all() and not np.array_equal(owners, usual := np.arange(inputs) // group):
        order = np.argsort(to_numpy(owners), kind="stable").astype(np.int32)
        if not np.array_equal(to_numpy(owners)[order], usual):
            refuse("groups of uneven sizes")
        codes = codes[:, order]
    kind: Element = element  # type: ignore[assignment]
    if scales.shape[1] == 1 and zeros is None:
        packed = PackedWeight.of(Packing(kind, rounds=rounds), codes, to_numpy(scales[:, 0]))
    else:
        packing = Packing(kind, group, str(short_name(scales.dtype)), zeros is not None)
        packed = PackedWeight.of(packing, codes, to_numpy(scales), zeros)
    return replace(packed, order=order), inputs
