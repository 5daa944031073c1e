"""The method that runs an encoder on several texts in each row, and the proof that each gets the answer it has alone.

It is the model's own `forward`. Attention is kept within each text, and a head that reads the first token of each row
reads that of each text. A model that mixes its tokens in any other way fails the proof, and its texts are padded.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from anychip.core.methods import FORWARD
from anychip.core.records import replace
from anychip.frontend.module.copying import private_copy
from anychip.frontend.subject import Axis, Subject
from anychip.models.huggingface import preprocessing, repository, tasks
from anychip.preprocessing.packing import FIRSTS, METHOD, POSITIONS
from anychip.support.progress import log

# The outputs that the method gives, by task.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state",),
    "text-classification": ("logits",),
    "token-classification": ("logits",),
    "question-answering": ("start_logits", "end_logits"),
}
_MAX_WIDTH = 512  # the proof has a text of this length, and longer ones are padded
MIN_PARAMETERS = 1 << 20  # a smaller model spends less on padding than the host would on packing
_ALL = slice(None)


class _Separating(TorchFunctionMode):
    """Keeps apart the texts of each row. `same` is [rows, 1, width, width], true for two tokens of one text."""

    def __init__(self, same: Tensor, firsts: Tensor | None):
        super().__init__()
        self._same, self._firsts = same, firsts
        self._masks: dict[tuple[int, bool], tuple[Tensor | None, Tensor]] = {}  # which the layers share

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "scaled_dot_product_attention":
            return self._attend(*args, **kwargs)
        if name == "softmax" and args[0].ndim == 4:
            return func(args[0] + self._added(args[0].dtype), *args[1:], **kwargs)
        if name == "__getitem__" and self._firsts is not None and _reads_first_token(*args):
            return args[0].flatten(0, 1)[self._firsts]
        return func(*args, **kwargs)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
        is_causal: bool = False, **options: Any,
    ) -> Tensor:  # fmt: skip
        if (key := (id(attn_mask), is_causal)) not in self._masks:
            mask = self._same.tril() if is_causal else self._same
            if attn_mask is not None:
                mask = mask & attn_mask if attn_mask.dtype == torch.bool else torch.where(mask, attn_mask, -math.inf)
            self._masks[key] = attn_mask, mask
        return functional.scaled_dot_product_attention(q, k, v, self._masks[key][1], dropout_p, **options)

    def _added(self, dtype: torch.dtype) -> Tensor:
        return torch.where(self._same, 0.0, -math.inf).to(dtype)


def _reads_first_token(states: Tensor, index: Any) -> bool:
    plain = isinstance(index, tuple) and all(isinstance(each, int | slice) for each in index)
    return plain and states.ndim == 3 and states.is_floating_point() and index in ((_ALL, 0), (_ALL, 0, _ALL))


def with_method(subject: Subject) -> Subject | None:
    """The packed method's subject, if the model is an encoder of texts that gains by it and passes the proof."""
    model: Any = subject.model
    task, axes = tasks.task_of(model), _axes(subject)
    if task not in _OUTPUTS or axes is None or not _is_worth_it(model):
        return None
    classifies, rows, length = task == "text-classification", *axes
    width = min(_MAX_WIDTH, preprocessing.positions(model) or _MAX_WIDTH, length.max_size or _MAX_WIDTH)
    names = ["input_ids", POSITIONS, *subject.kwargs.keys() & {"token_type_ids"}, *[FIRSTS] * classifies]
    method = _method(model, names, _OUTPUTS[task])
    if cause := _disproof(private_copy(model), method, names, width):
        log.info("Texts will be padded, not packed: %s.", cause)
        return None
    kind = type(model)
    identity = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    model.__class__ = type(kind.__name__, (kind,), {METHOD: method, **identity})
    short = min(width, 19)
    example = _inputs(model, [[short - 9, 3, 6], [4, short - 4]], names, seed=0)
    tokens = {0: Axis("batch", None, rows.max_size), 1: Axis("sequence", None, width)}
    shapes = {name: {0: Axis("texts")} if name == FIRSTS else tokens for name in names}
    return replace(subject, method=METHOD, kwargs=example, dynamic_shapes=shapes, fills={}, implied={})


def _axes(subject: Subject) -> tuple[Axis, Axis] | None:
    """The axes of `input_ids`, if `forward` takes only tokens, and any number of them."""
    names, shapes = {*subject.kwargs}, subject.dynamic_shapes
    reads_tokens = {"input_ids", "attention_mask"} <= names <= {"input_ids", "attention_mask", "token_type_ids"}
    if subject.method != FORWARD or not reads_tokens or not isinstance(shapes, Mapping):
        return None
    rows, length = (dict(shapes.get("input_ids") or {}).get(axis) for axis in (0, 1))
    if isinstance(rows, Axis) and isinstance(length, Axis) and min(rows.max_size or 2, length.max_size or 2) > 1:
        return rows, length
    return None


def _is_worth_it(model: Any) -> bool:
    """Whether it has weights for the proof, enough of them to gain, and a tokenizer to make the texts."""
    weights, tables = list(model.parameters()), [x for x in model.modules() if isinstance(x, torch.nn.Embedding)]
    size = sum(each.numel() for each in weights) - sum(table.weight.numel() for table in tables)
    if size < MIN_PARAMETERS or any(each.is_meta for each in weights):
        return False
    return (home := repository.of(model)) is not None and home.tokenizer_folder() is not None


def _method(model: Any, names: Sequence[str], outputs: Sequence[str]) -> Callable[..., dict[str, Tensor]]:
    takes_positions = POSITIONS in inspect.signature(model.forward).parameters
    first_position = preprocessing.first_position(model)

    def packed_texts(self: Any, *args: Tensor, **kwargs: Tensor) -> dict[str, Tensor]:
        given = dict(zip(names, args, strict=False)) | kwargs
        positions, firsts = given.pop(POSITIONS), given.pop(FIRSTS, None)
        starts = torch.arange(positions.shape[1], device=positions.device) - positions
        given["attention_mask"] = torch.ones_like(positions)
        if takes_positions:
            given[POSITIONS] = positions + first_position
        with _Separating(starts[:, None, :, None] == starts[:, None, None, :], firsts):
            found = self(**given, return_dict=True)
        return {name: found[name] for name in outputs}

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)]
    vars(packed_texts)["__signature__"] = inspect.Signature(parameters)
    return packed_texts


def _inputs(model: Any, rows: Sequence[Sequence[int]], names: Sequence[str], seed: int) -> dict[str, Tensor]:
    """Random texts, of these lengths in each row. None has a token that gets no position."""
    random, config = torch.Generator().manual_seed(seed), model.config.get_text_config()
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    ids = torch.randint(config.vocab_size - 1, positions.shape, generator=random)
    unnumbered = preprocessing.first_position(model) - 1
    made = {"input_ids": ids + (ids >= unnumbered), POSITIONS: positions}
    made["token_type_ids"] = torch.randint(getattr(config, "type_vocab_size", 0) or 1, ids.shape, generator=random)
    made[FIRSTS] = (positions.flatten() == 0).nonzero()[:, 0]
    return {name: made[name].to(model.device) for name in names}


@torch.no_grad()
def _disproof(model: Any, method: Callable[..., dict[str, Tensor]], names: Sequence[str], width: int) -> str | None:
    """How a packed call differs from separate ones, or `None`.

    Rounding may hide a small leak from one text to the next. So other neighbours must also change no bit of an answer.
    """
    if width < 16:
        return f"the model takes only {width} tokens"
    rows = [[width], [5, width - 9, 1, 3]]
    given, others = (_inputs(model, rows, names, seed) for seed in (0, 1))
    starts = (given[POSITIONS] == 0).nonzero().tolist()
    texts = [(row, slice(start, start + n)) for (row, start), n in zip(starts, (*rows[0], *rows[1]), strict=True)]
    others["input_ids"][texts[2]] = given["input_ids"][texts[2]]

    def part(output: Tensor, number: int) -> Tensor:
        return output[number] if FIRSTS in names else output[texts[number]]

    try:
        packed, moved = method(model, **given), method(model, **given | {"input_ids": others["input_ids"]})
        for number, places in enumerate(texts):
            own = {name: given[name][places][None] for name in names if name not in (POSITIONS, FIRSTS)}
            alone = model(**own, attention_mask=torch.ones_like(own["input_ids"]), return_dict=True)
            for name, output in packed.items():
                if not _agree(part(output, number), alone[name][0], output):
                    return f"packing changes its {name}"
        if not all(part(packed[name], 2).equal(part(moved[name], 2)) for name in packed):
            return "a text changes its neighbours' answers"
    except Exception as error:  # the model's own code may fail in any way
        log.debug("The packed call failed", exc_info=True)
        return f"a packed call fails ({preprocessing.first_sentence(error)})"
    return None


def _agree(found: Tensor, wanted: Tensor, whole: Tensor) -> bool:
    """The error is measured against the size of the `whole` output, since one logit may be near zero."""
    tolerance = 1e-4 if wanted.element_size() > 2 else 2e-2
    scale = whole.float().square().mean()
    return found.shape == wanted.shape and bool(
        (found.float() - wanted.float()).square().mean() <= tolerance**2 * scale
    )
