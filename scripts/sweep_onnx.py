"""Run ONNX's own node cases through the translation to PyTorch, and count them by outcome.

    python scripts/sweep_onnx.py [--compile] [PATTERN]

`--compile` also compiles each one for the CPU. The exit status is 1 if a result is wrong.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from cases import onnx_nodes

import anychip


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--compile", action="store_true")
    options, counts = parser.parse_args(), Counter[str]()
    for case in onnx_nodes.cases():
        if not re.search(options.pattern, case.name):
            continue
        with tempfile.TemporaryDirectory() as folder:
            try:
                onnx_nodes.check(case, Path(folder), options.compile)
                outcome = "right"
            except anychip.AnychipError as error:
                outcome = "refused"
                print(f"{case.name}: {str(error).splitlines()[0]}")
            except AssertionError as error:
                outcome = "wrong"
                print(f"{case.name}: WRONG {' '.join(str(error).split())[:200]}")
        counts[outcome] += 1
    print(dict(counts))
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
