"""Write the table in docs/operators.md, for each device on which test_operators.py has run every operator."""

import json
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "build/sweep"
_TABLE = re.compile(r"(?<=<!-- sweep -->\n).*(?=<!-- /sweep -->)", re.DOTALL)

Results = dict[str, list[list[str]]]  # for each operator: the type, the call, the verdict and the reason


def core_operators() -> list[str]:
    """The overloads of one name count as one operator."""
    names = (name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    every = [(name, getattr(getattr(torch.ops.aten, name), overload or "default")) for name, _, overload in names]
    return sorted({name for name, op in every if torch.Tag.core in op.tags})


def verdict_of(rows: list[list[str]]) -> str:
    """An operator is right only if every one of its samples is."""
    found = {row[2] for row in rows}
    return "wrong" if "wrong" in found else "partly refused" if len(found) > 1 else next(iter(found), "no samples")


def table(results: dict[str, Results]) -> str:
    lines = ["| Target | Operators | Right | Refused, or partly | Wrong | Samples | Right | Refused | Wrong |"]
    lines.append("|---" * 9 + "|")
    lists = []
    for target, operators in results.items():
        names = defaultdict(list)
        for operator, rows in operators.items():
            counts = Counter(row[2] for row in rows)
            note = f" ({len(rows) - counts['right']} of {len(rows)})" if len(counts) > 1 else ""
            names[verdict_of(rows)].append(f"`{operator}`{note}")
        right, wrong, total = len(names["right"]), len(names["wrong"]), len(operators)
        counts = Counter(row[2] for rows in operators.values() for row in rows)
        cells = [target, total, f"{right} ({right / total:.1%})", total - right - wrong, wrong, counts.total()]
        lines.append(f"| {' | '.join(map(str, [*cells, counts['right'], counts['refused'], counts['wrong']]))} |")
        lists += [f"- {target}, {kind}: {', '.join(some)}" for kind, some in names.items() if some and kind != "right"]
    return "\n".join([*lines, "", *lists, ""])


def main() -> None:
    core, results = core_operators(), {}
    for folder in sorted(RESULTS.glob("*/")):
        if all((folder / f"{name}.json").exists() for name in core):
            results[folder.name] = {name: json.loads((folder / f"{name}.json").read_text()) for name in core}
    if not results:
        sys.exit("No device has a result for every operator. Run tests/upstream/test_operators.py first.")
    page = ROOT / "docs/operators.md"
    page.write_text(_TABLE.sub(lambda _: table(results), page.read_text()))


if __name__ == "__main__":
    main()
