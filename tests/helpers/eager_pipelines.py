"""Pipelines with PyTorch in place of compiled code. A file's preprocessing needs only its signatures."""

from contextlib import ExitStack

import torch

import anychip
from anychip.artifact.manifest import Entry, Manifest
from anychip.compiler.preprocessing import add_preprocessing
from anychip.core.program import Program, Signature, Symbol, TensorSpec, Tree
from anychip.frontend.subject import Axis, Subject
from anychip.models.huggingface import packing


def _signature(inputs, outputs=(), width=None):
    symbols = Symbol("b"), Symbol("n", max_size=width)
    return Signature((), Tree("tensor", 0), tuple(inputs), tuple(outputs), symbols=symbols)


def _subject(model):
    names = "input_ids", "attention_mask", *["token_type_ids"] * bool(getattr(model.config, "type_vocab_size", 0))
    return Subject("model", model, (), dict.fromkeys(names), {"input_ids": {0: Axis(), 1: Axis()}})


def prepared(model, length="n", strict=False, rows=1, task=None):
    """A file with all but code and weights."""
    kind, subject = type(model).__name__, Subject("model", model, (), {})
    if hasattr(model, "config"):
        subject = _subject(model)
        names = [*subject.kwargs, *["decoder_input_ids"] * kind.endswith("ForConditionalGeneration")]
        inputs = [TensorSpec(name, "i64", (rows, length)) for name in names]
    else:
        inputs = [TensorSpec("pixel_values", "f32", (1, 3, "n", "n"))]
    outputs = ["last_hidden_state" if kind.endswith("Model") else "logits"]
    outputs = ["start_logits", "end_logits"] if kind.endswith("Answering") else outputs
    shape = (rows, model.config.num_labels) if kind.endswith("SequenceClassification") else ()
    program = Program("", _signature(inputs, [TensorSpec(name, "f32", shape) for name in outputs]), {}, {})
    bare = anychip.Artifact(Manifest("model", "0", {"forward": Entry("forward", "method", program)}), {})
    return add_preprocessing(bare, subject, strict, task)


class _Method:
    def __init__(self, function, signature, calls):
        self._function, self.signature, self._calls = function, signature, calls

    @torch.no_grad()
    def run(self, inputs):
        self._calls.append(inputs)
        outputs = self._function(**{name: torch.from_numpy(array) for name, array in inputs.items()})
        return {name: value.numpy() for name, value in outputs.items() if torch.is_tensor(value)}


class EagerModel(anychip.Model):
    """`calls` has the inputs of each call so far. It has the packed method if the compile would give it one."""

    def __init__(self, model, artifact, packs=False):
        self.artifact, self.calls, self.closing = artifact, [], ExitStack()
        self._forward = _Method(model, artifact.main.signature, self.calls)
        self.methods = {"forward": self._forward}
        if packs and (subject := packing.with_method(_subject(model))):
            inputs = [TensorSpec(name, "i64", ("b", "n")) for name in subject.kwargs]
            signature = _signature(inputs, width=subject.dynamic_shapes["input_ids"][1].max_size)
            self.methods[subject.method] = _Method(getattr(model, subject.method), signature, self.calls)

    def close(self):
        pass


def eager_pipeline(model, artifact=None, top=5, packs=False):
    return anychip.Pipeline(EagerModel(model, artifact or prepared(model, rows="b"), packs), top)
