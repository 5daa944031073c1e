"""The pooling, the prompts and the activation that a sentence-transformers folder puts around its model."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch

from anychip.artifact.metadata import Pooling, VectorLayer
from anychip.checkpoints import vector_layers
from anychip.core.dtypes import Array
from anychip.core.records import replace
from anychip.errors import RefusalError
from anychip.models.huggingface.repository import Repository

_CONFIGS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# Ours, by their names there. Several modes that are switched on one by one are joined in this order.
_POOLINGS = {"cls": "cls", "max": "max", "mean": "mean", "mean_sqrt_len_tokens": "mean_sqrt_len"}
_POOLINGS |= {"weightedmean": "weightedmean", "lasttoken": "last"}
_SWITCHES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_LAYERS = ("Dense", "LayerNorm", "Normalize")
_UNSUPPORTED = ("processing_kwargs", "query_expansion", "tokenizer_name_or_path", "config_args", "config_kwargs")
_FETCHING = ("trust_remote_code", "subfolder", "token", "cache_dir", "revision", "local_files_only")
_TASKS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}
_ACTIVATIONS = {"Identity": "raw", "Sigmoid": "sigmoid", "Softmax": "softmax", "Tanh": "tanh"}


@dataclass(frozen=True)
class SentenceTransformerConfig:
    """The modules and the settings of a sentence-transformers folder. A folder of another kind has the defaults."""

    home: Repository | None = None
    modules: tuple[tuple[str, str], ...] = ()  # the kind and the folder of each
    transformer: dict[str, Any] = field(default_factory=dict)  # sentence_bert_config.json
    whole: dict[str, Any] = field(default_factory=dict)  # config_sentence_transformers.json

    @staticmethod
    def read(home: Repository | None) -> "SentenceTransformerConfig":
        if home is None or (listed := home.json("modules.json")) is None:
            return SentenceTransformerConfig()
        try:
            modules = tuple((_kind(step["type"]), str(step["path"])) for step in listed)
        except (TypeError, KeyError, AttributeError) as error:
            raise RefusalError(
                f"modules.json of {home.name} must list modules, each with a type and a path."
            ) from error
        folder = next((path for kind, path in modules if kind == "Transformer"), "")
        configs = (_settings(home, folder, f"sentence_{name}_config.json") for name in _CONFIGS)
        whole = _settings(home, "", "config_sentence_transformers.json")
        return SentenceTransformerConfig(home, modules, next((config for config in configs if config), {}), whole or {})

    def tokenizer_arguments(self) -> dict[str, Any]:
        given = dict(self.transformer.get("tokenizer_args") or self.transformer.get("processor_kwargs") or {})
        if length := self.transformer.get("max_seq_length"):
            given.setdefault("model_max_length", int(length))
        # These say where code and files come from, which is not the folder's to say.
        return {name: value for name, value in given.items() if name not in _FETCHING and not name.endswith("_file")}

    @property
    def prompts(self) -> dict[str, str]:
        return {name: text or "" for name, text in (self.whole.get("prompts") or {}).items()}

    def refusal(self) -> str | None:
        """Why we cannot give the model what sentence-transformers would."""
        config, default = self.transformer, self.whole.get("default_prompt_name")
        if default is not None and default not in self.prompts:
            return f"its default_prompt_name is {default!r}, and it has no such prompt"
        if names := [name for name in _UNSUPPORTED if config.get(name)]:
            return f"its sentence_bert_config.json sets {names[0]}, which is not supported"
        if (task := config.get("transformer_task", "feature-extraction")) not in _TASKS:
            return f"its transformer_task is {task}, which is not supported"
        if "message" in (modalities := config.get("modality_config") or {}):
            return "its modality_config puts texts into a chat template, which is not supported"
        usual = {"method": "forward", "method_output_name": _TASKS[task]}
        if (text := modalities.get("text", usual)) != usual:
            return f"its modality_config reads a text by {json.dumps(text)}, which is not supported"
        return None

    def pooling(self) -> Pooling:
        width, similarity = self.whole.get("truncate_dim"), str(self.whole.get("similarity_fn_name") or "cosine")
        found = Pooling(truncate_dim=int(width) if width else None, similarity=similarity)
        steps = [(kind, path) for kind, path in self.modules if kind not in ("Transformer", "Dropout")]
        for (kind, _), known in zip(steps, (("Pooling",), *[_LAYERS] * len(steps)), strict=False):
            if kind not in known:
                return replace(found, modes=(f"a {kind} module",))
        if not steps or self.home is None:
            return found
        if (config := _settings(self.home, steps[0][1], "config.json")) is None:
            raise RefusalError(f"{self.home.name} lists a Pooling module, but has no {steps[0][1]}/config.json.")
        on = [mode for mode, switch in zip(_POOLINGS, _SWITCHES, strict=True) if config.get(f"pooling_mode_{switch}")]
        modes = config.get("pooling_mode") or on or "mean"
        ours = tuple(_POOLINGS.get(mode, mode) for mode in ([modes] if isinstance(modes, str) else modes))
        include_prompt = bool(config.get("include_prompt", True))
        layers = [self._layer(*step) for step in steps[1:]]
        if None in layers:
            return replace(found, modes=(f"a {steps[1 + layers.index(None)][0]} module that reads each token",))
        normalize = steps[-1][0] == "Normalize"
        kept = tuple(filter(None, layers[: len(layers) - normalize]))
        return replace(found, modes=ours, include_prompt=include_prompt, layers=kept, normalize=normalize)

    def layer_weights(self, layer: VectorLayer) -> dict[str, Array]:
        assert self.home is not None
        if path := self.home.file(f"{layer.folder}/{vector_layers.FILE}"):
            return vector_layers.read(path)
        if (path := self.home.file(f"{layer.folder}/pytorch_model.bin")) is None:
            raise RefusalError(f"{self.home.name} lists a {layer.kind} module, but {layer.folder} has no weights.")
        try:
            return {name: x.float().numpy() for name, x in torch.load(path, "cpu", weights_only=True).items()}
        except Exception as error:  # a damaged pickle fails in many ways
            raise RefusalError(f"Cannot read {layer.folder}/{path.name} of {self.home.name} as weights.") from error

    def _layer(self, kind: str, folder: str) -> VectorLayer | None:
        """A module after the pooling, or `None` if it works on something other than the pooled vector."""
        assert self.home is not None
        config = _settings(self.home, folder, "config.json") or {}
        if {config.get(f"module_{end}_name") for end in ("input", "output")} - {None, "sentence_embedding"}:
            return None
        if kind == "Normalize":
            return VectorLayer("Normalize")
        try:
            if kind == "LayerNorm":
                return VectorLayer(
                    "LayerNorm", folder, {f"norm.{x}": (config["dimension"],) for x in ("weight", "bias")}
                )
            shape = config["out_features"], config["in_features"]
        except KeyError as error:
            raise RefusalError(f"{folder}/config.json of {self.home.name} is missing, or lacks {error}.") from error
        path, residual = str(config.get("activation_function", "torch.nn.Tanh")), bool(config.get("use_residual"))
        shapes: dict[str, tuple[int, ...]] = {"linear.weight": shape}
        shapes |= {"linear.bias": shape[:1]} if config.get("bias", True) else {}
        shapes |= {"residual.weight": shape} if residual and shape[0] != shape[1] else {}
        return VectorLayer(
            "Dense", folder, shapes, path.rpartition(".")[2] if path.startswith("torch.") else path, residual
        )

    def activation(self, config: Any) -> str | None:
        """The function of a CrossEncoder's scores, or `None` for another model. What is not supported is named."""
        saved, older = getattr(config, "sentence_transformers", None), "sbert_ce_default_activation_function"
        path = self.whole.get("activation_fn") or (saved or {}).get("activation_fn") or getattr(config, older, None)
        if not path and not saved and self.whole.get("model_type") != "CrossEncoder":
            return None
        if others := [kind for kind, _ in self.modules if kind != "Transformer"]:
            return f"a {others[0]} module"
        if not path:
            return "sigmoid" if getattr(config, "num_labels", None) == 1 else "raw"
        return _ACTIVATIONS.get(path.rpartition(".")[2], path) if path.startswith("torch.") else str(path)


def _kind(path: str) -> str:
    """A module's class name.

    A module of the folder's own code keeps its whole name, since it is none of those that we know.
    """
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _settings(home: Repository, folder: str, name: str) -> dict[str, Any] | None:
    path = f"{folder}/{name}" if folder else name
    if not isinstance(found := home.json(path), dict | None):
        raise RefusalError(f"{path} of {home.name} must be a JSON object.")
    return found
