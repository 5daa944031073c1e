"""A report in words and tables."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from anychip.support.progress import printable

if TYPE_CHECKING:
    from anychip.comparison.report import EntryVerdict, Measure, Report, Verdict


COLUMNS = ("call", "output", "against", "largest", "relative", "tolerance", "cosine", "NaN", "inf", "top-1", "")
SUMMARY = ("backend", "entry", "status", "relative error", "time")
_MAX_ROWS = 12


def cells(measure: Measure) -> list[str]:
    found = measure.difference
    verdict = "ok" if measure.ok else "DIFFERS"
    if found.misplaced:
        verdict += ": misplaced NaN or inf"
    elif not measure.ok and found.relative <= measure.tolerance:
        verdict += ": a few elements are far off"
    return [
        measure.call,
        measure.output,
        measure.against + (" (sample)" if measure.sampled else ""),
        f"{found.largest:.1e}",
        f"{found.relative:.1e}",
        f"{measure.tolerance:.1e}",
        f"{found.cosine:.6f}",
        str(found.nans),
        str(found.infinities),
        "-" if found.top1 is None else f"{found.top1:.1%}",
        verdict,
    ]


def summary(report: Report) -> list[tuple[str, ...]]:
    """A row of `SUMMARY` for each entry on each backend."""
    rows: list[tuple[str, ...]] = []
    for name in report.entries:
        for verdict in report.verdicts:
            if (entry := verdict.entries.get(name)) is None:
                rows.append((verdict.name, name, "not run", "-", "-"))
                continue
            error = "-" if entry.error is None else f"{entry.error:.1e}"
            rows.append((verdict.name, name, entry.status, error, ", ".join(map(str, entry.timings)) or "-"))
    return rows


def conclusion(report: Report) -> str:
    def names(*statuses: str) -> str:
        return ", ".join(verdict.name for verdict in report.verdicts if verdict.status in statuses)

    if report.ok:
        words = f"OK. Agreeing with {report.baseline}: {names('agrees')}."
    elif report.differs:
        groups = {"Differing": names("differs"), "Failed": names("failed"), "Agreeing": names("agrees")}
        words = "NOT OK. " + " ".join(f"{title}: {members}." for title, members in groups.items() if members)
    elif report.verdicts:
        words = f"NOT COMPARED. Only {names('not compared')} ran. Add a device, or --load results from another machine."
    else:
        words = "NOT COMPARED. Nothing ran. Use --save on a machine that can run this file, and --load here."
    missing = [*report.not_run]
    missing += [
        f"{name} on {each.name}" for each in report.verdicts for name in report.entries if name not in each.entries
    ]
    return words + (f" Not run: {', '.join(missing)}." if missing else "")


def render(report: Report) -> str:
    blocks = [[f"{report.model}: {report.why}"], *(_backend(each, len(report.entries) > 1) for each in report.verdicts)]
    blocks.append([f"{target}: not run. {reason}" for target, reason in report.not_run.items()])
    blocks += [quantization(report), _table([SUMMARY, *summary(report)]) if report.verdicts else []]
    blocks.append([conclusion(report)])
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


def quantization(report: Report) -> list[str]:
    """The lines on quantization's error, which no backend is to blame for."""
    cost, lines = report.quantization, [str(report.fluency)] if report.fluency else []
    if cost is None:
        return lines
    noisiest = sorted((layer for layer in cost.layers if layer.alone is not None), key=lambda layer: layer.alone or 0)
    shown = [layer for layer in cost.layers if layer in noisiest[:_MAX_ROWS]]
    rows = [(_joined(x.modules), x.scheme, f"{x.alone:.1f}", f"{x.so_far:.1f}") for x in shown]
    table = _table([("layer", "scheme", "signal to noise, dB: alone", "with the layers before"), *rows]) if rows else []
    hidden = len(noisiest) - len(shown)
    return [
        f"The model is {cost}",
        *table,
        *[f"  and {hidden} cleaner ones; --json has them all"] * bool(hidden),
        *lines,
    ]


def _joined(modules: Sequence[str]) -> str:
    parent = modules[0].rpartition(".")[0]
    return " + ".join([modules[0], *(module.removeprefix(f"{parent}.") for module in modules[1:])])


def _backend(verdict: Verdict, several: bool) -> list[str]:
    lines = [f"{verdict.name}: {verdict.status}  [{verdict.target} on {verdict.description}]"]
    for name, entry in verdict.entries.items():
        lines += [f"  {name}: {entry.status}", *(f"  {line}" for line in _entry(entry))] if several else _entry(entry)
    return lines


def _entry(verdict: EntryVerdict) -> list[str]:
    lines = []
    # A model may have hundreds of outputs: the wrong ones are shown first, and then the nearest to being wrong.
    ranked = sorted(verdict.measures, key=lambda measure: (measure.ok, -measure.difference.relative))
    shown = [measure for measure in verdict.measures if measure in ranked[:_MAX_ROWS]]
    if shown:
        lines += _table([COLUMNS, *map(cells, shown)])
    if hidden := ranked[_MAX_ROWS:]:
        lines.append(f"  and {len(hidden)} more, of which {sum(not m.ok for m in hidden)} differ; --json has them all")
    for words in (verdict.failure, verdict.finding and verdict.finding.text):
        lines += textwrap.indent(words or "", "  ").splitlines()
    if verdict.finding is None and not all(measure.ok for measure in verdict.measures):
        lines.append("  --locate names the layer where this starts.")
    return lines


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
