"""The sites that the Triton kernels are tested on: by the interpreter, and by tests/gpu on a card."""

from collections.abc import Callable
from functools import partial
from typing import get_args

from anychip.kernels.sites import (
    Activation,
    Slide,
)
from anychip.weights.packing import MXFP4, Packing
from cases.recurrences import FORMS
from cases.triton_builders import (
    Case,
    attention,
    batched,
    extremes,
    image_rounding,
    images,
    linear,
    norm,
    packed,
    recurrence,
    rotary,
    rounding,
)

THREE, RESIDUAL_FIRST = (
    Slide(3, padding=1),
    {"bias": True, "activation": "relu", "residual": True, "residual_first": True},
)
PACKINGS = {
    "int4": Packing("int4", 32, "bf16", zeros=True),
    "mxfp4": MXFP4,
    **{element: Packing(element) for element in ("int8", "fp8")},
    **{f"{element} products": Packing(element, rounds=True) for element in ("int8", "fp8")},
}
# Each takes the element type. The sizes leave a tail on every axis, unless the name says otherwise.
CASES: dict[str, Callable[[str], Case]] = {
    "linear": lambda t: linear(t, 150, 200, 264),
    "linear, no tails": lambda t: linear(t, 128, 128, 256, dynamic=False),
    "linear, one row": lambda t: linear(t, 1, 72, 40, bias=True),
    "linear, one input and output": lambda t: linear(t, 5, 1, 1, dynamic=False, bias=True),
    "linear, odd inputs": lambda t: linear(t, 70, 67, 72, bias=True, residual=True),
    "linear, odd outputs": lambda t: linear(t, 70, 72, 67, bias=True, residual=True),
    "linear, many rows": lambda t: linear(t, 1100, 24, 2001, bias=True, residual=True),
    "linear, 700 rows": lambda t: linear(t, 700, 136, 2120, bias=True, residual=True, activation="relu"),
    "linear, 700 known rows": lambda t: linear(t, 700, 72, 1901, dynamic=False),
    "linear, 60 known rows": lambda t: linear(t, 60, 72, 11300, dynamic=False),
    "linear, transposed": lambda t: linear(t, 700, 136, 2120, bias=True, transposed=True),
    "linear, transposed, odd outputs": lambda t: linear(t, 70, 72, 67, transposed=True),
    "linear, narrow": lambda t: linear(t, 210, 24, 32, bias=True),
    "linear, few outputs": lambda t: linear(t, 5200, 24, 100),
    "linear, tanh near zero": lambda t: linear(t, 9, 40, 40, gain=1e-3, activation="tanh"),
    **{
        f"linear, {name}": partial(
            linear, rows=33, inputs=40, outputs=72, gain=4, nan=True, bias=True, residual=True, activation=name
        )
        for name in get_args(Activation)
    },
    "linear, gated": lambda t: linear(t, 150, 200, 136, bias=True, activation="silu", gated=True),
    "linear, long": lambda t: linear(t, 9100, 200, 1032, bias=True, residual=True, activation="gelu"),
    "linear, deep": lambda t: linear(t, 70, 2120, 72, dynamic=False, bias=True, residual=True),
    "linear, few rows, gated": lambda t: linear(t, 3, 4104, 40, dynamic=False, activation="gelu", gated=True),
    "linear, tf32": lambda t: linear(t, 150, 200, 264, tf32=t == "f32"),
    "linear, tf32, odd inputs": lambda t: linear(t, 70, 67, 72, tf32=t == "f32"),
    **{f"linear, extremes, {n} inputs": partial(extremes, inputs=n) for n in (40, 264)},
    "linear, carried": lambda t: linear(t, 20, 4200, 24, dynamic=False),
    "linear, tf32, deep": lambda t: linear(t, 70, 1064, 72, dynamic=False, tf32=t == "f32"),
    "linear, tf32, few rows": lambda t: linear(t, 3, 2056, 40, dynamic=False, tf32=t == "f32"),
    "convolution": lambda t: images(t, (2, 9, 11, 64), THREE, THREE, 136, **RESIDUAL_FIRST),
    "convolution, deep": lambda t: images(t, (1, 9, 8, 264), THREE, THREE, 72, dynamic=False, **RESIDUAL_FIRST),
    "convolution, pointwise": lambda t: images(t, (2, 9, 11, 72), Slide(1), Slide(1), 136, **RESIDUAL_FIRST),
    "convolution, three channels": lambda t: images(t, (2, 19, 21, 3), Slide(7, 2, 1, 3), Slide(7, 2, 1, 3), 40),
    "convolution, grouped": lambda t: images(
        t,
        (2, 9, 14, 48),
        Slide(2, 2),
        Slide(3, 1, 2, 1),
        21,
        groups=3,
        bias=True,
        residual=True,
        activation="hardswish",
    ),
    "convolution, small groups": lambda t: images(t, (2, 9, 8, 64), THREE, THREE, 64, groups=16, nan=True, bias=True),
    "convolution, odd groups": lambda t: images(t, (1, 9, 8, 15), THREE, Slide(2, 2), 30, groups=15, nan=True),
    "convolution, patches": lambda t: images(t, (2, 17, 24, 3), Slide(8, 8), Slide(8, 8), 40, dynamic=False),
    "convolution, few pixels": lambda t: images(t, (1, 3, 4, 456), THREE, THREE, 40, dynamic=False),
    **{
        f"convolution, tf32{name}": lambda t, shape=shape: images(
            t, shape, THREE, THREE, 136, dynamic=False, tf32=t == "f32"
        )
        for name, shape in {"": (1, 9, 8, 120), ", few pixels": (1, 3, 4, 232), ", odd channels": (1, 9, 8, 5)}.items()
    },
    "convolution, strided boxes": lambda t: images(
        t, (3, 12, 18, 64), Slide(3, 2, 1, 1), Slide(4, 3, 2, 4), 136, dynamic=False, nan=True
    ),
    "convolution, one line": lambda t: images(t, (2, 1, 150, 72), Slide(1), Slide(5, 1, 3, 6), 48, dynamic=False),
    "convolution, long": lambda t: images(t, (70, 30, 28, 72), THREE, THREE, 264, dynamic=False, **RESIDUAL_FIRST),
    **{
        f"convolution, {name}{form}": partial(
            images,
            shape=shape,
            down=slide,
            across=slide,
            outputs=136,
            dynamic=dynamic,
            packing=PACKINGS[name],
            **RESIDUAL_FIRST,
        )
        for name in ("int8", "int8 products")
        for form, shape, slide, dynamic in (
            ("", (3, 9, 11, 48), THREE, True),
            (", pointwise", (3, 9, 11, 48), Slide(1), True),
            (", four channels", (2, 19, 21, 4), Slide(5, 2, 1, 2), True),
            (", few pixels", (1, 3, 4, 928), THREE, False),
            (", deep", (1, 9, 8, 464), THREE, False),
        )
    },
    "depthwise": lambda t: images(
        t, (2, 9, 11, 72), Slide(3, 2, 1, 1), Slide(5, 1, 2, 3), 72, groups=72, **RESIDUAL_FIRST
    ),
    "depthwise, several lines": lambda t: images(t, (1, 9, 14, 600), Slide(5, 1, 1, 2), THREE, 600, groups=600),
    "depthwise, strided lines": lambda t: images(t, (1, 17, 5, 600), Slide(3, 2, 1, 1), THREE, 600, groups=600),
    "depthwise, dilated lines": lambda t: images(t, (1, 9, 5, 600), Slide(3, 1, 2, 2), THREE, 600, groups=600),
    "depthwise, tall": lambda t: images(t, (1, 40, 3, 6), Slide(35, 1, 1, 3), THREE, 6, groups=6, bias=True),
    "depthwise, one line": lambda t: images(
        t, (2, 1, 30, 58), Slide(1), Slide(4, 1, 1, 3), 58, groups=58, dynamic=False, bias=True, residual=True
    ),
    "max pooling": lambda t: images(t, (2, 9, 11, 72), Slide(3, 2, 1, 1), Slide(3, 2, 1, 1), kind="max"),
    "mean pooling": lambda t: images(t, (2, 9, 11, 5), Slide(2, 2), THREE, kind="mean", dynamic=False),
    "batched": lambda t: batched(t, 70, 45, 67),
    "batched, carried": lambda t: batched(t, 9, 300, 300),
    "batched, transposed": lambda t: batched(t, 70, 40, 72, transposed=True, dynamic=False, tf32=t == "f32"),
    "rotary": lambda t: rotary(t, 37, 64),
    "rotary, heads of 6": lambda t: rotary(t, 5, 6),
    **{
        f"{name}, deep{', more rows' * (rows > 5)}": partial(
            packed, rows=rows, inputs=8224 if rows == 5 else 4128, outputs=70, packing=packing, dynamic=False
        )
        for name, packing in PACKINGS.items()
        for rows in (5, 70)
    },
    **{
        f"{name}, long": partial(packed, rows=1100, inputs=1056, outputs=4104, packing=PACKINGS[name])
        for name in ("int4", "int8", "fp8")
    },
    "int4, gated": lambda t: packed(t, 70, 512, 72, Packing("int4", 128, "f16"), gated=True),
    "int4, few rows, gated": lambda t: packed(t, 7, 544, 72, PACKINGS["int4"], dynamic=False, gated=True),
    "int4, 13 rows": lambda t: packed(t, 13, 544, 72, PACKINGS["int4"], dynamic=False),
    "int8 products, gated": lambda t: packed(t, 150, 272, 136, Packing("int8", rounds=True), gated=True),
    "fp8 products, aligned": lambda t: packed(t, 150, 272, 264, Packing("fp8", rounds=True)),
    "fp8 products, gated": lambda t: packed(t, 300, 400, 136, Packing("fp8", rounds=True), gated=True),
    "fp8 products, long": lambda t: packed(t, 1100, 1072, 4104, Packing("fp8", rounds=True)),
    "int4": lambda t: packed(t, 37, 200, 70, Packing("int4", 32, "bf16", zeros=True)),
    "int4, few rows, odd groups": lambda t: packed(t, 3, 136, 70, Packing("int4", 24, "f16", zeros=True)),
    "mxfp4": lambda t: packed(t, 37, 200, 70, MXFP4),
    "int8": lambda t: packed(t, 5, 132, 70, Packing("int8"), dynamic=False),
    "int8 products": lambda t: packed(t, 37, 132, 70, Packing("int8", rounds=True)),
    "fp8": lambda t: packed(t, 20, 68, 40, Packing("fp8")),
    "fp8 products": lambda t: packed(t, 37, 132, 70, Packing("fp8", rounds=True)),
    **{
        f"rounding images, {stage}": partial(image_rounding, images=4, rows=500, width=72, stage=stage)
        for stage in ("scales", "images")
    },
    "rounding to int8": lambda t: rounding(t, 4, 100, "int8"),
    "rounding to fp8": lambda t: rounding(t, 4, 4100, "fp8"),
    "layer norm": lambda t: norm(t, 7, 768),
    "layer norm, narrow": lambda t: norm(t, 700, 5, dynamic=False, bias=False),
    "layer norm, one column": lambda t: norm(t, 3, 1),
    "layer norm, wide": lambda t: norm(t, 2, 20001, weight=False, bias=False),
    "layer norm, far from zero": lambda t: norm(t, 3, 3000, mean=30.0),
    "layer norm, residual": lambda t: norm(t, 7, 100, residual=True),
    "rms norm, residual that is kept": lambda t: norm(t, 3, 9000, centered=False, residual=True, keeps_sum=True),
    "rms norm": lambda t: norm(t, 7, 100, centered=False, bias=False),
    "attention": lambda t: attention(t, 2, 2, 150, 150, 64, layout="joined"),
    "attention, no tails": lambda t: attention(t, 1, 2, 128, 256, 128, layout="heads", dynamic=False),
    "attention, one query and key": lambda t: attention(t, 1, 2, 1, 1, 128),
    **{
        f"attention, few queries, heads of {size}": partial(
            attention, batch=3, heads=2, queries=3, keys=300, size=size, kv_heads=1, mask="bool", dynamic=False
        )
        for size in (64, 128, 256)
    },
    "attention, window": lambda t: attention(t, 1, 2, 300, 300, 64, causal=True, window=70),
    "attention, window, padding": lambda t: attention(t, 2, 1, 200, 90, 32, mask="bool", window=3),
    "attention, tf32": lambda t: attention(t, 1, 2, 70, 70, 64, tf32=t == "f32"),
    "attention, tf32, large heads": lambda t: attention(t, 1, 1, 40, 40, 136, tf32=t == "f32"),
    "attention, grouped, heads of 128": lambda t: attention(t, 2, 4, 300, 300, 128, kv_heads=2, causal=True),
    "attention, many heads, causal": lambda t: attention(t, 5, 16, 600, 520, 64, kv_heads=4, causal=True),
    "attention, long": lambda t: attention(t, 1, 1, 128, 1024, 128, layout="heads", dynamic=False),
    "attention, large heads, float mask": lambda t: attention(t, 2, 1, 40, 70, 200, mask="f32", form="full"),
    "attention, grouped": lambda t: attention(t, 2, 4, 40, 40, 80, kv_heads=2, layout="joined", causal=True),
    "attention, causal, more keys": lambda t: attention(t, 1, 1, 140, 300, 96, causal=True),
    "attention, causal, more queries": lambda t: attention(t, 1, 1, 300, 140, 32, causal=True),
    # Three averages of zero-mean values can all cancel, and leave no size to measure an error against.
    "attention, small heads": lambda t: attention(t, 2, 3, 20, 70, 5, value_size=3, value_mean=1.0),
    **{
        f"attention, heads of {size}": partial(attention, batch=3, heads=2, queries=64, keys=270, size=size)
        for size in (8, 16, 24)
    },
    "attention, padding, heads of 80": lambda t: attention(
        t, 3, 1, 150, 150, 80, layout="joined", mask="f32", lowest=True
    ),
    "attention, heads of 512": lambda t: attention(t, 1, 2, 40, 70, 512, kv_heads=1, mask="bool", causal=True),
    "attention, large heads": lambda t: attention(t, 1, 1, 70, 70, 256),
    "attention, half as wide values": lambda t: attention(t, 2, 2, 67, 131, 64, value_size=32),
    "attention, narrower values": lambda t: attention(t, 1, 2, 70, 70, 192, value_size=128),
    "attention, negative scale": lambda t: attention(t, 1, 1, 40, 70, 16, scale=-0.3, causal=True),
    "attention, carried": lambda t: attention(t, 1, 1, 20, 1100, 16, gain=2.0, value_mean=1.0),
    "attention, zero scale": lambda t: attention(t, 2, 1, 40, 70, 16, scale=0.0, mask="bool"),
    "attention, huge scores": lambda t: attention(t, 1, 1, 40, 150, 128, gain=1e4, scale=7.0),
    "attention, padding": lambda t: attention(t, 3, 2, 150, 150, 64, layout="joined", mask="bool"),
    "attention, padding, causal": lambda t: attention(t, 3, 1, 150, 150, 128, mask="bool", causal=True),
    "attention, padding, NaN rows": lambda t: attention(t, 3, 1, 20, 150, 16, mask="f16", empty_rows="nan"),
    "attention, padding, f32 minimum": lambda t: attention(t, 3, 1, 20, 150, 16, mask="f32", lowest=True),
    "attention, bool mask": lambda t: attention(t, 2, 2, 70, 150, 64, mask="bool", form="full", empty_rows="nan"),
    "attention, float mask": lambda t: attention(t, 2, 1, 70, 150, 128, mask="f32", form="full"),
    "attention, bf16 minimum": lambda t: attention(t, 2, 1, 70, 150, 16, mask="bf16", form="full", lowest=True),
    "attention, transposed mask": lambda t: attention(
        t, 2, 2, 70, 90, 16, mask="f16", form="transposed", dynamic=False
    ),
    **{f"recurrence, {form}": partial(recurrence, form=form) for form in FORMS},
    "recurrence, one known step": partial(recurrence, form="relu", dynamic=False),
}
