"""Sample the next token from each row of logits. `core.paging` describes the operands."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from anychip.core import sampling
from anychip.core.dtypes import to_numpy
from anychip.core.paging import CHOICE, HOST_SAMPLING, PENALTIES, SETTINGS
from anychip.kernels import sites
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, torch
from anychip.ops.base.request import Operand, Request, describe

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op


def sample(
    logits: Tensor, settings: Tensor, edits: Tensor, penalties: Tensor | None = None, latest: Tensor | None = None,
    masks: Tensor | None = None, mask_numbers: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The sampled tokens and their logprobs.

    It is written in NumPy, since the runtime runs the same code where a target has no kernel.
    """
    if penalties is None or latest is None:
        penalties, latest = settings.new_zeros(len(logits), PENALTIES), settings.new_zeros(len(logits))
    if masks is None or mask_numbers is None:
        masks, mask_numbers = settings.new_zeros(1), settings.new_zeros(len(logits))
    choices = sampling.sample_tokens(*map(to_numpy, (logits, settings, edits, penalties, latest, masks, mask_numbers)))
    return torch.from_numpy(choices).to(logits.device)


class Sample(Operator):
    """The operator `anychip.sample`."""

    types = (
        f"float[rows, _], i32[rows, {SETTINGS}], i32[_, 3], i32[rows, {PENALTIES}], i32[rows], i32[_], i32[rows]"
        f" -> i32[rows, {CHOICE}]"
    )
    label, fallback_needs = "sampling", (HOST_SAMPLING,)
    version, later_operands = 2, 4

    def requests(
        self, op: "Op", logits: Operand, settings: Operand, edits: Operand, penalties: Operand = None,
        latest: Operand = None, masks: Operand = None, mask_numbers: Operand = None,
    ) -> Iterator[Request]:  # fmt: skip
        sizes, buffers = {"rows": logits.shape[0]}, {"logits": logits, "settings": settings, "edits": edits}
        site = sites.Sampling(logits.dtype, describe(sizes), logits.shape[1], penalties is not None, masks is not None)
        buffers |= {"penalties": penalties, "latest": latest, "masks": masks, "mask_numbers": mask_numbers}
        yield Request(site, buffers, sizes)

    def expand(self, op: "Op", logits: Operand, settings: Operand, *others: Operand) -> Operand:
        """A placeholder: the runtime samples on the host."""
        return settings.new_zeros(logits.shape[0], CHOICE)


SAMPLE = Sample("anychip.sample", sample)
