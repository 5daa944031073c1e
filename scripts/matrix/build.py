"""The first half of the comparison across backends: build each case, without weights. Needs no GPU.

python scripts/matrix/build.py families tests/cases/operators.py -t cpu,cuda:sm_90,vulkan -o DIR
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from cases import suites
from helpers import matrix

import anychip


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="+", type=suites.named, help="large, race, families, or a Python file of CASES")
    parser.add_argument("-t", "--targets", required=True)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--only", nargs="+", help="names of cases")
    parser.add_argument("--dtypes", nargs="+", help="such as f32")
    options, failures = parser.parse_args(), 0
    if not (chosen := suites.select(options.suites, options.only, options.dtypes)):
        parser.error("no case has such a name and type")
    options.output.mkdir(parents=True, exist_ok=True)
    for suite, name, dtype in chosen:
        (path := options.output / suites.file_name(suite, name, dtype)).unlink(missing_ok=True)
        try:
            matrix.build(suites.recipes(suite)[name], dtype, options.targets).save(path, weights=False)
            print(f"{path.stem}: built", flush=True)
        except anychip.AnychipError as error:
            print(f"{path.stem}: FAILED: {error}", flush=True)
            failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
