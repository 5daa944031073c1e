"""Error by layer, as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from html import escape
from typing import TYPE_CHECKING

from anychip.support.paths import without_folders

if TYPE_CHECKING:
    from anychip.comparison.report import EntryVerdict, Layer

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_WIDTH, _HEIGHT = 960, 470
_LEFT, _RIGHT, _TOP, _BOTTOM = 150, 940, 30, 290
_LOWEST, _HIGHEST = -9, 2  # powers of ten. The ends of the axis also stand for "equal" and "not finite".
_MAX_LABELS, _MAX_LABEL = 24, 34


def render(verdicts: Mapping[str, EntryVerdict], tolerance: float) -> str:
    """One curve for each of `verdicts`, in the order of `COLOURS`."""
    layers = {layer.id: layer for verdict in verdicts.values() for layer in verdict.layers}
    order = sorted(layers, key=lambda name: (len(name.partition(".")[0]), name))
    xs = {name: _LEFT + (_RIGHT - _LEFT) * (place + 0.5) / len(order) for place, name in enumerate(order)}
    shapes = [*_axis(tolerance)]
    shapes += [_label(layers[name], xs[name]) for name in order[:: math.ceil(len(order) / _MAX_LABELS)]]
    for number, (name, verdict) in enumerate(verdicts.items()):
        shapes += _curve(name, verdict, xs, COLOURS[number % len(COLOURS)])
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Relative error by layer" font-size="11"'
        ' font-family="sans-serif">\n' + "\n".join(shapes) + "\n</svg>"
    )


def _y(error: float) -> float:
    power = min(max(math.log10(error), _LOWEST), _HIGHEST) if error > 0 else _LOWEST
    return _BOTTOM + (_TOP - _BOTTOM) * (power - _LOWEST) / (_HIGHEST - _LOWEST)


def _axis(tolerance: float) -> Iterator[str]:
    for power in range(_LOWEST, _HIGHEST + 1):
        y, words = _y(10.0**power), {_LOWEST: "equal", _HIGHEST: "NaN, inf, or 1e2 and up"}.get(power, f"1e{power}")
        yield f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="#e4e4e4"/>'
        yield f'<text x="{_LEFT - 8}" y="{y + 4:.1f}" text-anchor="end" fill="#555">{words}</text>'
    y = _y(tolerance)
    yield f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="#555" stroke-dasharray="6 4"/>'
    yield f'<text x="{_LEFT + 4}" y="{y - 5:.1f}" fill="#555">tolerance</text>'


def _label(layer: Layer, x: float) -> str:
    name = _name(layer)
    name = name if len(name) <= _MAX_LABEL else "…" + name[1 - _MAX_LABEL :]
    place = f"translate({x + 3:.1f} {_BOTTOM + 14}) rotate(-45)"
    return f'<text transform="{place}" text-anchor="end" fill="#555">{escape(name)}</text>'


def _curve(name: str, verdict: EntryVerdict, xs: dict[str, float], colour: str) -> Iterator[str]:
    points = " ".join(f"{xs[layer.id]:.1f},{_y(layer.error):.1f}" for layer in verdict.layers)
    yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
    for layer in verdict.layers:
        x, y = xs[layer.id], _y(layer.error)
        tip = escape(f"{without_folders(name)}: {_name(layer)}, {layer.op}, {layer.error:.1e}")
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{colour}"><title>{tip}</title></circle>'
        if verdict.finding and verdict.finding.layer == layer.id:
            anchor = "end" if x > (_LEFT + _RIGHT) / 2 else "start"
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="7" fill="none" stroke="{colour}" stroke-width="2"/>'
            yield (
                f'<text x="{x:.1f}" y="{y - 13:.1f}" text-anchor="{anchor}" fill="{colour}" font-size="13"'
                f' font-weight="bold">{escape(_name(layer))}</text>'
            )


def _name(layer: Layer) -> str:
    return layer.module or "top module"
