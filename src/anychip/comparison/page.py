"""A report as one HTML page, with no script and nothing to fetch. Names go in escaped, and without their folders."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from html import escape
from typing import TYPE_CHECKING

from anychip.comparison import plot, text
from anychip.support.paths import without_folders

if TYPE_CHECKING:
    from anychip.comparison.report import EntryVerdict, Report, Verdict

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 62rem; margin: 2rem auto;
  padding: 0 1rem; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.15rem; margin: 2rem 0 .3rem; } h3 { font-size: 1rem; }
svg { width: 100%; height: auto; }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .2rem .6rem; border-bottom: 1px solid #e4e4e4; }
.wide { overflow-x: auto; } .faint { color: #555; margin: .2rem 0; }
.good, .bad { padding: .6rem .9rem; white-space: pre-wrap; overflow-wrap: anywhere; }
.good { background: #e3f4ea; } .bad { background: #fde9e2; }
</style>"""


def render(report: Report) -> str:
    parts = [
        _HEAD,
        _element("title", f"anychip compare: {report.model}"),
        _element("h1", report.model),
        _element("p", text.conclusion(report), "good" if report.ok else "bad"),
        _element("p", report.why[0].upper() + report.why[1:], "faint"),
        _table(text.SUMMARY, (_row(row, row[2] not in ("differs", "failed")) for row in text.summary(report))),
        *(part for entry in report.entries for part in _plot(report, entry)),
        *(part for verdict in report.verdicts for part in _backend(verdict, len(report.entries) > 1)),
    ]
    if lines := text.quantization(report):
        parts += ["<h2>Quantization</h2>", f'<div class="wide">{_element("pre", chr(10).join(lines))}</div>']
    if report.not_run:
        parts += ["<h2>Not run</h2>", _table(("what", "why"), map(_row, report.not_run.items()))]
    return "\n".join([*parts, "</html>\n"])


def _plot(report: Report, entry: str) -> Iterator[str]:
    yield _element("h2", "Relative error by layer" + (f", in {entry}" if len(report.entries) > 1 else ""))
    found = {verdict.name: verdict.entries[entry] for verdict in report.verdicts if entry in verdict.entries}
    curves = {name: verdict for name, verdict in found.items() if verdict.layers}
    if not curves:
        words = (
            "There is no plot: it needs traces of two backends, of which one is right. On a machine with no compiler,"
            " use a file from `anychip compare FILE --trace OUT`. Save results with --locate."
        )
        yield _element("p", words, "faint")
        return
    for number, (name, verdict) in enumerate(curves.items()):
        colour = plot.COLOURS[number % len(plot.COLOURS)]
        label = escape(without_folders(f"{name}, against {verdict.layers_against}"))
        yield f'<p class="faint"><span style="color: {colour}">●</span> {label}</p>'
    yield plot.render(curves, report.layer_tolerance)


def _backend(verdict: Verdict, several: bool) -> Iterator[str]:
    yield _element("h2", f"{verdict.name}: {verdict.status}")
    yield _element("p", f"{verdict.target} on {verdict.description}", "faint")
    for name, entry in verdict.entries.items():
        if several:
            yield _element("h3", f"{name}: {entry.status}")
        yield from _entry(entry)


def _entry(verdict: EntryVerdict) -> Iterator[str]:
    for words in (verdict.failure, verdict.finding and verdict.finding.text):
        if words:
            yield _element("p", words, "bad")
    if verdict.measures:
        yield _table(text.COLUMNS, (_row(text.cells(measure), measure.ok) for measure in verdict.measures))
    if verdict.layers:
        rows = (_row((layer.module or "top module", layer.op, f"{layer.error:.1e}")) for layer in verdict.layers)
        table = _table(("module", "op", "relative error"), rows)
        yield f"<details><summary>All {len(verdict.layers)} layers</summary>{table}</details>"


def _table(columns: Iterable[str], rows: Iterable[str]) -> str:
    head = "".join(_element("th", column) for column in columns)
    return f'<div class="wide"><table><tr>{head}</tr>\n' + "\n".join(rows) + "</table></div>"


def _row(cells: Iterable[str], ok: bool = True) -> str:
    return ("<tr>" if ok else '<tr class="bad">') + "".join(_element("td", cell) for cell in cells) + "</tr>"


def _element(tag: str, words: str, style: str = "") -> str:
    opening = f'{tag} class="{style}"' if style else tag
    return f"<{opening}>{escape(without_folders(words))}</{tag}>"
