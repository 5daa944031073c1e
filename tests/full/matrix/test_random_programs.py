"""Random programs agree with eager PyTorch. tests/upstream runs more of them."""

from functools import partial

import pytest
import torch
from cases.programs import DECIDING, generate
from helpers.harness import without_fusion
from helpers.program_judge import Verdict, batches, judge, settle

from anychip.lowering.iree import aliasing

pytestmark = [
    pytest.mark.usefixtures("vulkan"),
    pytest.mark.filterwarnings("ignore::UserWarning"),  # about lines that the generator goes on to drop
]


def failures(numbers, device):
    programs = {number: generate(number) for number in numbers}
    verdicts = [each for batch in batches(programs.values()) for each in settle(batch, partial(judge, device=device))]
    assert sorted(number for verdict in verdicts for number in verdict.numbers) == sorted(programs)
    return [f"{each}\n{programs[each.numbers[0]]}" for each in verdicts if each.outcome != "right"]


@pytest.mark.parametrize(
    ("device", "numbers"),
    [
        ("cpu", range(16)),
        ("vulkan", range(16, 24)),
        ("cpu", range(24, 90)),
        ("vulkan", range(90, 120)),
        ("cpu", range(DECIDING, DECIDING + 12)),
        ("vulkan", range(DECIDING + 12, DECIDING + 18)),
    ],
)
def test_programs_are_right(device, numbers):
    assert not (found := failures(numbers, device)), "\n\n".join(found)


def test_the_programs_find_a_write_that_overlaps(monkeypatch):
    without_fusion(monkeypatch)
    monkeypatch.setattr(aliasing, "separate_writes", lambda module, donated: 0)
    shifts = [each for each in map(generate, range(24)) if "state[:, 1:] = state[:, :-1].clone()" in each.lines]
    assert "wrong" in [verdict.outcome for verdict in judge(shifts, "cpu")]


def test_a_number_decides_its_program():
    first, _, again = map(generate, (5, 6, 5))
    assert str(first) == str(again)
    torch.testing.assert_close(first.run(first.dtype), again.run(again.dtype), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("crashes", "wrong"),
    [(lambda numbers: 3 in numbers, (3,)), (lambda numbers: {1, 4} <= set(numbers), tuple(range(6)))],
)
def test_a_crash_is_put_down_to_its_programs(crashes, wrong):
    def attempt(programs):
        numbers = tuple(program.number for program in programs)
        return [Verdict(numbers, "wrong")] if crashes(numbers) else [Verdict((number,), "right") for number in numbers]

    verdicts = settle(list(map(generate, range(6))), attempt)
    assert [verdict.numbers for verdict in verdicts if verdict.outcome == "wrong"] == [wrong]
