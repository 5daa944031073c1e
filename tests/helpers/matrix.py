"""Build a case of `cases.suites` without its weights, and judge that file on a device. Judging needs no compiler."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from cases import families, suites
from torch.utils import _pytree as pytree

import anychip
from anychip.core.dtypes import to_numpy
from anychip.core.tolerances import difference, tolerance_for

_REPEATS, _REPEATED_BYTES = 4, 1 << 26  # a larger result is repeated once


@dataclass
class Verdict:
    error: float = 0.0  # the largest relative one
    faults: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)  # of sizes past a device's stated limit


def build(recipe, dtype, targets):
    with torch.device("meta") if recipe.large else nullcontext():
        case = suites.make(recipe)
    args, kwargs = case.example or (None, None)
    cast = None if dtype == "f32" else dtype  # "f32" leaves the case as it is, since some are about other types
    return anychip.compile(case.module, args, kwargs, case.dynamic_shapes, targets, cast, generate=False, strict=True)


def load(recipe, source, device):
    """The case, and its file with the case's weights. The file's own check is off, so that it hides no fault."""
    case = suites.make(recipe, suites.home(recipe))
    return case, anychip.load(source, device, case.module.state_dict(), check=False)


def _flat(output):
    leaves = families.tensors(output).values() if hasattr(output, "to_tuple") else pytree.tree_leaves(output)
    return [to_numpy(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _explain(found, wanted):
    text = str(difference(found, wanted))
    if found.shape == wanted.shape:
        ours, theirs = (array.astype(np.complex128 if array.dtype.kind == "c" else float) for array in (found, wanted))
        for place in map(tuple, np.argwhere(~np.isclose(ours, theirs, 0.05, 0.01, equal_nan=True))[:3].tolist()):
            text += f"; {ours[place]:.4g} for {theirs[place]:.4g} at {list(place)}"
    return text


def _is_repeatable(model, call, first):
    """Later calls of a shape are replayed. All are made before any is read, so that none may overwrite another."""
    count = _REPEATS if sum(x.nbytes for x in first) < _REPEATED_BYTES else 1
    copies = [suites.moved(call, "cuda") for _ in range(count)]
    results = [model(*args, **kwargs) for args, kwargs in copies]
    return all([x.tobytes() for x in _flat(again)] == [x.tobytes() for x in first] for again in results)


@torch.no_grad()
def judge(recipe, case, model, dtype):
    """Against PyTorch in f32, on inputs that were rounded to `dtype`."""
    torch.backends.mkldnn.enabled = False  # in torch 2.11 it gets some bf16 convolutions wrong
    torch.backends.mha.set_fastpath_enabled(False)
    home, place, narrow = suites.home(recipe), suites.place(model.device), suites.NARROW.get(dtype)
    module = copy.deepcopy(case.module).float() if narrow and not recipe.large else case.module
    verdict = Verdict()
    for position, given in enumerate(case.calls):
        call = suites.moved(given, home, narrow)
        ours, wide = suites.moved(call, place), suites.moved(call, home, narrow and torch.float32)
        try:
            outputs = model(*ours[0], **ours[1])
        except anychip.DeviceError as error:
            if not any(limit in str(error) for limit in ("32-bit indices", "holds at most 4,294,967,295")):
                raise
            verdict.refusals.append(f"call {position}: {error}")
            continue
        actual, expected, faults = _flat(outputs), _flat(module(*wide[0], **wide[1])), []
        if place == "cuda" and not model.signature.state and not _is_repeatable(model, call, actual):
            faults.append("it gives other results when it is repeated")
        if model.signature.mutated_inputs:  # they count as further outputs
            actual, expected = actual + _flat(ours), expected + _flat(wide)
        faults += recipe.mismatches(outputs, module, wide[0]) if recipe.mismatches else []
        for number, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
            gap = difference(found, wanted)
            verdict.error = max(verdict.error, gap.relative)
            tolerance = tolerance_for(found.dtype, model.artifact.main.program.precision)
            if not recipe.mismatches and not gap.within(tolerance):
                faults.append(f"output {number} has {_explain(found, wanted)}")
        verdict.faults += [f"call {position}: {fault}" for fault in faults]
    return verdict
