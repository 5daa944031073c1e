"""Many random programs, compiled with the check off, agree with eager PyTorch or are refused.

scripts/test tests/upstream/test_random_programs.py --programs 3000 --device cpu,vulkan -n 2 --dist worksteal
scripts/test tests/upstream/test_random_programs.py --programs 1 --first-program 417
"""

from collections import Counter
from functools import partial

import pytest
from cases.programs import LINES, generate
from helpers.isolation import Crash, forked
from helpers.program_judge import Verdict, batches, judge, settle

_PER_TEST = 150


def pytest_generate_tests(metafunc):
    first, count = metafunc.config.option.first_program, metafunc.config.option.programs
    parts = [range(first, first + count)[start : start + _PER_TEST] for start in range(0, count, _PER_TEST)]
    metafunc.parametrize("numbers", parts, ids=lambda part: f"{part[0]}..{part[-1]}")


@pytest.mark.filterwarnings("ignore")  # about lines that the generator goes on to drop
@pytest.mark.usefixtures("warm_compiler")
def test_programs(numbers, device, pytestconfig):
    def attempt(batch):
        try:
            return forked(partial(judge, batch, device), pytestconfig.option.case_timeout)
        except Crash as crash:
            return [Verdict(tuple(program.number for program in batch), "wrong", str(crash))]

    programs = {number: generate(number, pytestconfig.option.program_lines or LINES) for number in numbers}
    verdicts = [verdict for batch in batches(programs.values()) for verdict in settle(batch, attempt)]
    for verdict in verdicts:
        if verdict.outcome != "right":
            print(f"{verdict.outcome}: {verdict.reason}", *map(programs.get, verdict.numbers), "", sep="\n")
    print(counts := Counter(verdict.outcome for verdict in verdicts for _ in verdict.numbers))
    assert counts["right"] + counts["refused"] == len(numbers)
