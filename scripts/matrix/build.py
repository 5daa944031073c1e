"""The first half of the matrix: cross-compile files without weights. Needs the compiler, and no GPU.

python scripts/matrix/build.py large families -t cuda:sm_90,vulkan -o DIR
"""

import argparse
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import suites
import torch

import anychip


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="+", help="large, race, families, or a Python file of CASES")
    parser.add_argument("-t", "--targets", required=True)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--only", nargs="+", help="names of cases")
    parser.add_argument("--dtypes", nargs="+", help="such as f32")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    failures = 0
    for suite in options.suites:
        for name, entry in suites.entries(suite).items():
            for dtype in entry.dtypes:
                if name in (options.only or [name]) and dtype in (options.dtypes or [dtype]):
                    path = options.output / suites.file_name(suite, name, dtype)
                    failures += not build(entry, dtype, options.targets, path)
    return int(failures > 0)


def build(entry: suites.Entry, dtype: str, targets: str, path: Path) -> bool:
    start = time.monotonic()
    path.unlink(missing_ok=True)
    with torch.device("meta") if entry.large else nullcontext():
        case = suites.make(entry)
    args, kwargs = case.example or (None, None)
    try:
        # "f32" leaves the case as it is, since some are about other types.
        cast = None if dtype == "f32" else dtype
        artifact = anychip.compile(
            case.module, args, kwargs, case.dynamic_shapes, targets, cast, generate=False, strict=True
        )
    except anychip.AnychipError as error:
        print(f"{path.stem}: FAILED: {error}", flush=True)
        return False
    artifact.save(path, weights=False)
    notes = [f"\n  {module.target}: {note}" for module in artifact.main.modules for note in module.notes]
    print(f"{path.stem}: {time.monotonic() - start:.0f} s{''.join(notes)}", flush=True)
    return True


if __name__ == "__main__":
    sys.exit(main())
