"""Features: what a site asks for beyond its shape. A kernel lists those that it supports, and is offered no others.

| A site's field | Its feature |
| A string, unless it is the default | `dtype=f16`, `activation=gelu` |
| Anything else that differs from its default | `bias`, `window`, `centered=False` |
| A field of a nested value | `down.stride`, `packing.element=int4` |

So a field or a value that an op gains is declined by every kernel, until that kernel lists it.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from anychip.kernels.launch import Declined
from anychip.kernels.sites import Call, Site, fields_of

FLOATS = "dtype=f32|f16|bf16"
MASKS = "mask=bool|f16|bf16|f32"
PACKINGS = ("packing", "packing.element=int4|fp4|int8|fp8", "packing.group", "packing.scales=f16|bf16", "packing.zeros")
SLIDES = ("down.stride", "down.dilation", "down.padding", "across.stride", "across.dilation", "across.padding")
CELLS = ("cell=lstm|gru|gru_reset_first|tanh|relu", "order=onnx", "bias", "projection")
SEQUENCES = ("bidirectional", "reverse", "batch_first", "lengths")
WEIGHINGS = "weighing=softmax|top_softmax"
PAGED = ("window", "softcap", "ends", "sinks", "distances")
CACHES = "cache=fp8|either"
_HINTS = ("band", "tf32", "beside")  # a kernel that ignores these is still right


def one_of(name: str, values: Iterable[str]) -> str:
    return f"{name}={'|'.join(values)}"


def expanded(listed: Iterable[str]) -> frozenset[str]:
    """The features one by one, with `dtype=f32|f16` as two features."""
    parts = (feature.rpartition("=") for feature in listed)
    return frozenset(name + equals + value for name, equals, values in parts for value in values.split("|"))


def used_by(site: Site | Call) -> list[str]:
    if isinstance(site, Site):
        return list(_features(site))
    texts = {name: value for name, value in site.attributes.items() if isinstance(value, str)}
    return [
        *(f"dtype={tensor.dtype}" for tensor in (*site.inputs.values(), *site.results)),
        *(f"{name}={value}" for name, value in texts.items()),
        *(name for name in site.optional if name not in texts),
    ]


def _features(record: Struct, prefix: str = "") -> Iterator[str]:
    for field in fields_of(type(record)):
        name, value = prefix + field.name, getattr(record, field.name)
        if name in _HINTS or value == field.default:
            continue
        if isinstance(value, str) or (value is False and not field.required):
            yield f"{name}={value}"
        elif value is True or not field.required:
            yield name
        if isinstance(value, Struct):
            yield from _features(value, f"{name}.")


def decline_unlisted(site: Site | Call, family: str, supported: frozenset[str]) -> Declined | None:
    unlisted = [feature for feature in dict.fromkeys(used_by(site)) if feature not in supported]
    return Declined(f"the {family} kernel does not support {', '.join(unlisted)}") if unlisted else None
