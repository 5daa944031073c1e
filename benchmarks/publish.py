"""Keep results in benchmarks/results, and write the tables of docs/benchmarks.md from all that are there.

python -m benchmarks.publish [build/benchmarks/cpu.json ...]
"""

import argparse
import json
import re
import shutil
from pathlib import Path
from typing import Any

from benchmarks import ROOT, results
from benchmarks.catalog import BENCHMARKS

PUBLISHED, PAGE, CHART = ROOT / "benchmarks/results", ROOT / "docs/benchmarks.md", ROOT / "docs/cpu.svg"
TABLE = re.compile(r"(<!-- benchmark (\S+) -->\n).*?(?=<!-- /benchmark -->)", re.DOTALL)


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8-sig"))


def with_tables(page: str) -> str:
    return TABLE.sub(lambda at: at[1] + results.table(BENCHMARKS[at[2]], read(PUBLISHED / f"{at[2]}.json")), page)


def missing(result: dict[str, Any]) -> list[str]:
    """The published figures that `result` lacks. Only a model with a large generated kernel has a bandwidth."""
    published = PUBLISHED / f"{result['benchmark']}.json"
    is_new = result["benchmark"] in BENCHMARKS and not published.exists()
    old, new = {} if is_new else read(published)["rows"], result["rows"]
    figures = [(label, name) for label, row in old.items() for name in row if name != "bandwidth"]
    return [f"{name} of {label}" for label, name in figures if name not in new.get(label, ())]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="results that replace the published ones")
    found = {}
    for path in parser.parse_args(arguments).files:
        try:
            lacking = missing(result := read(path))
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} is no benchmark's result: {error!r}")
        if lacking:
            parser.error(f"{path} is from a partial run: it lacks {lacking[0]}, among {len(lacking)} figures")
        found[result["benchmark"]] = path
    if "cpu" in found:
        from benchmarks import chart

        chart.draw(read(found["cpu"]), CHART)
    for name, path in found.items():
        shutil.copyfile(path, PUBLISHED / f"{name}.json")
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
