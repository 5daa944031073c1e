"""Read LoRA adapters from peft's folders, for a file's step. No trained tensor is ever left out."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from anychip.artifact import Artifact
from anychip.checkpoints.peft_config import LoraConfig
from anychip.checkpoints.reading import Readers, read_settings, tensors
from anychip.core.dtypes import NUMPY, Array, is_float
from anychip.core.lora import AdaptedLayer, Adapter, AdapterRoom, Part, Term
from anychip.errors import InputError, WeightsError

_CONFIG, _TENSORS, _PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_WRAPPERS = re.compile(r"^(?:(?:model|language_model)\.)+")  # which differ between classes and releases of transformers


def read_all(artifact: Artifact, folders: Mapping[str, str | os.PathLike[str]] | None) -> list[Adapter]:
    """The adapters of `lora_modules`, in its order."""
    if folders is None:
        return []
    if not isinstance(folders, Mapping) or not all(
        name and isinstance(name, str) and isinstance(folder, str | os.PathLike) for name, folder in folders.items()
    ):
        raise InputError(f'lora_modules takes folders by name, such as {{"sql": "adapters/sql"}}, not {folders!r:.60}.')
    if not folders:
        return []
    if (room := artifact.manifest.lora) is None:
        raise InputError(f"{artifact} has no room for LoRA adapters. Compile it with max_lora_rank (--max-lora-rank).")
    reader, adapters = _Reader(artifact, room), []
    for name, folder in folders.items():
        try:
            adapters.append(reader.read(Path(folder)))
        except WeightsError as error:
            raise WeightsError(f"Cannot use the LoRA adapter {name!r} from {folder}. {error}") from error
    return adapters


class _Reader:
    """The reader of adapters for one file."""

    def __init__(self, artifact: Artifact, room: AdapterRoom):
        self._max_rank, known = room.max_rank, artifact.manifest.metadata.provenance
        self._parts = {name: (layer, part) for layer in room.layers for part in layer.parts for name in part.modules}
        names = [name for entry in artifact.methods for each in entry.program.sources.values() for name in each.names]
        self._modules = {name.rpartition(".")[0] for name in (*names, *(known.unread if known else ()))}

    def read(self, folder: Path) -> Adapter:
        if not (folder / _CONFIG).is_file():
            raise WeightsError(f"That is not a folder with an {_CONFIG}, as peft's save_pretrained writes it.")
        config = LoraConfig.of(read_settings(folder / _CONFIG))
        if not (folder / _TENSORS).is_file():
            pickled = f", only {_PICKLE}, which is a pickle. Save it again with safe_serialization=True"
            raise WeightsError(f"It has no {_TENSORS}{pickled * (folder / _PICKLE).exists()}.")
        terms: dict[str, Term] = {}
        for module, readers in _by_module(tensors(folder / _TENSORS)).items():
            try:
                layer, part = self._place(module)
            except WeightsError:
                if "B" in readers and not readers["B"]().any():  # as in a vision tower, after training on texts
                    continue
                raise
            if part.modules[0] in terms:
                raise WeightsError(f"It has two terms for {part.modules[0]}, one of them named {module}.")
            if not any(map(config.targets, (module, part.modules[0]))):
                raise WeightsError(f"It has tensors for {module}, which its config does not target.")
            terms[part.modules[0]] = self._term(config, module, layer, part, readers)
        if not terms:
            raise WeightsError("It has no tensors for this model's layers.")
        return terms

    def _place(self, module: str) -> tuple[AdaptedLayer, Part]:
        bare = _WRAPPERS.sub("", module)
        if module in self._modules:
            names = [module]
        else:
            names = [name for name in self._modules if _WRAPPERS.sub("", name) == bare]
        places = {self._parts.get(name) for name in names}
        if len(places) == 1 and (place := places.pop()):
            return place
        if names or "experts" in module.split("."):
            raise WeightsError(
                f"It changes {module}, which is not supported. An adapter may change the decoder's linear layers, but"
                " not embeddings, the output layer, experts, or what belongs to an encoder or a vision tower."
            )
        raise WeightsError(f"It changes {module}, which this model does not have. Is it for another base model?")

    def _term(self, config: LoraConfig, module: str, layer: AdaptedLayer, part: Part, readers: Readers) -> Term:
        if (rank := config.rank(module)) > self._max_rank:
            raise WeightsError(
                f"It has the rank {rank} in {module}, and the file has room for {self._max_rank}."
                f" Compile with max_lora_rank={rank} (--max-lora-rank)."
            )

        def matrix(side: str, shape: list[int], scale: float) -> Array:
            name = f"{module}.lora_{side}.weight"
            if side not in readers:
                raise WeightsError(f"It lacks {name}.")
            if not is_float((given := readers[side]()).dtype):
                raise WeightsError(f"{name} is in {given.dtype}. Give it in f32, f16 or bf16.")
            if list(given.shape) != shape:
                raise WeightsError(
                    f"{name} has the shape {list(given.shape)}. This model and the rank {rank} need {shape}."
                )
            with np.errstate(all="ignore"):
                wide: Array = given.astype(np.float64 if layer.dtype == "f64" else np.float32)
                scaled: Array = (wide * scale).astype(NUMPY[layer.dtype])
            if not np.isfinite(scaled).all():
                raise WeightsError(f"{name}, once scaled, has values that are NaN or too large for {layer.dtype}.")
            return scaled

        return Term(matrix("A", [rank, layer.inputs], 1), matrix("B", [part.outputs, rank], config.scale(module)))


def _by_module(readers: Readers) -> dict[str, Readers]:
    """For each module, its "A" and its "B"."""
    found = defaultdict[str, Readers](dict)
    for name, reader in sorted(readers.items()):
        if not (match := _TENSOR.fullmatch(name)):
            raise WeightsError(
                f"It has the tensor {name}, which is not supported. Only lora_A and lora_B of linear layers are, and"
                " not embeddings, the output layer, biases or whole modules."
            )
        if found[match[1]].setdefault(match[2], reader) is not reader:
            raise WeightsError(f"It has {name} twice, with and without base_model.model.")
    return found
