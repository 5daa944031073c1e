"""Give an encoder's file the method that takes packed texts, if it can have one."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from anychip.artifact import Artifact
from anychip.compiler.targets import summary
from anychip.errors import CompileError, MismatchError
from anychip.support.progress import log

if TYPE_CHECKING:
    from anychip.frontend.subject import Subject


def with_packing(create: Callable[[list["Subject"]], Artifact], subjects: list["Subject"], strict: bool) -> Artifact:
    """What `create` makes of the subjects and the packed method. If that fails, the file goes without it."""
    from anychip.models.huggingface import is_transformers

    if len(subjects) > 1 or not is_transformers(subjects[0].model):
        return create(subjects)
    from anychip.models.huggingface import packing

    if (packed := packing.with_method(subjects[0])) is None:
        return create(subjects)
    try:
        return create([*subjects, packed])
    except (CompileError, MismatchError) as failure:
        if strict:
            raise
        reason = summary(failure)
    artifact = create(subjects)  # even a failure of `forward` may come from its having a second method
    log.warning("Texts will be padded, since the code for packed ones does not compile. %s", reason)
    return artifact
