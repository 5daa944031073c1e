"""Targets' names, and IREE's messages."""

import pytest

import anychip
from anychip.runtime.iree.guard import brief
from anychip.targets import parse_targets


def test_names_as_people_type_them():
    assert [target.name for target in parse_targets([" CUDA:SM_90, vulkan,", "vulkan"])] == ["cuda:sm_90", "vulkan"]
    with pytest.raises(anychip.CompileError, match=r"Did you mean vulkan\? Valid targets: .*rocm:gfx942"):
        parse_targets("vulcan")


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("a/b.c:12: RESOURCE_EXHAUSTED; no room: ; while invoking native function f\nmore", "no room"),
        ("Error invoking: a/b.c:12: INVALID_ARGUMENT; while calling import; more", "INVALID_ARGUMENT"),
        ("x" * 400, "x" * 300 + "..."),
    ],
)
def test_a_message_from_iree_is_cut_to_its_cause(message, words):
    assert brief(RuntimeError(message)) == words
