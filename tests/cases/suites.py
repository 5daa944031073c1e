"""Suites of cases that any device can run. Every machine makes the same case from its seed.

The benchmarks load this beside other releases of anychip, so it imports only torch and transformers.
"""

import argparse
import copy
import importlib.util
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils import _pytree as pytree
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from cases import families

Call = tuple[tuple[Any, ...], dict[str, Any]]
NARROW = {"f16": torch.float16, "bf16": torch.bfloat16}
_LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8, "use_cache": False}


@dataclass
class Case:
    module: nn.Module
    calls: list[Call]
    example: Call | None = None  # `None` where anychip infers the inputs
    dynamic_shapes: Any = None
    timed: list[int] = field(default_factory=list)  # positions in `calls`


@dataclass(frozen=True)
class Recipe:
    """How to make a case, and how to judge it."""

    make: Callable[[], Case]
    dtypes: tuple[str, ...] = ("f32", "f16")
    large: bool = False  # compiled on "meta", and its PyTorch result is computed on the GPU
    mismatches: Callable[..., list[str]] | None = None  # judges a call's outputs, in place of the usual tolerance


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]):
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


def _language(make: Callable[[], Any], sizes: list[tuple[int, int]], timed: list[int]) -> Case:
    model = make()
    with torch.device("cpu"):
        return Case(model, [((), families.tokens(*size, model.config.vocab_size)) for size in sizes], timed=timed)


def _kernel(module: nn.Module, *shapes: tuple[int, ...], dynamic: tuple[int, ...] = ()) -> Case:
    call = (tuple(torch.randn(shape) for shape in shapes), {})
    axes = tuple({axis: torch.export.Dim(f"n{axis}") for axis in dynamic} for _ in shapes)
    return Case(module, [call], call, (axes,) if isinstance(module, Function) else axes, timed=[0])


def _large() -> dict[str, Recipe]:
    minilm = hf.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    llama = hf.LlamaConfig(vocab_size=32000, num_hidden_layers=4, **_LLAMA_1B)
    sizes = [(32, 128), (1, 128), (5, 77), (1, 1), (3, 512)]
    qkv, square = [(4, 16, 4096, 128)] * 3, (4096, 4096)
    half = {
        "bert-base": partial(_language, lambda: hf.BertModel(hf.BertConfig()), sizes, [0, 1]),
        "attention": lambda: _kernel(Function(F.scaled_dot_product_attention), *qkv),
        "attention-dynamic": lambda: _kernel(Function(F.scaled_dot_product_attention), *qkv, dynamic=(0, 2)),
        "linear": lambda: _kernel(nn.Linear(4096, 4096, bias=False), square),
        "linear-dynamic": lambda: _kernel(nn.Linear(4096, 4096, bias=False), square, dynamic=(0,)),
        "matmul": lambda: _kernel(Function(torch.matmul), square, square),
    }
    return {name: Recipe(make, ("f16",), large=True) for name, make in half.items()} | {
        "llama": Recipe(
            partial(_language, lambda: hf.LlamaForCausalLM(llama), [(1, 2048), *sizes[2:]], [0]), ("f16", "bf16"), True
        ),
        "minilm": Recipe(partial(_language, lambda: hf.BertModel(minilm), [(8, 128), *sizes[2:]], [0]), large=True),
    }


def _batches(make: Callable[[], Any], name: str, shape: tuple[int, ...], batches: list[int]) -> Case:
    model = make()
    calls: list[Call] = [((), {name: torch.randn(batch, *shape)}) for batch in batches]
    return Case(model, calls, timed=list(range(len(calls))))


def _prompt(make: Callable[[], Any], length: int) -> Case:
    """Without a mask, so that PyTorch may use its quickest attention."""
    model = make()
    return Case(model, [((), {"input_ids": torch.randint(model.config.vocab_size, (1, length))})], timed=[0])


def _race() -> dict[str, Recipe]:
    """Against torch.compile, cuBLAS and SDPA. The heavy ops alone have the shapes that their peers are given."""
    llama = hf.LlamaConfig(vocab_size=128256, num_hidden_layers=16, tie_word_embeddings=True, **_LLAMA_1B)
    whisper = hf.WhisperConfig(d_model=768, encoder_layers=12, encoder_attention_heads=12, encoder_ffn_dim=3072)
    image, qkv = ("pixel_values", (3, 224, 224)), [(4, 16, 4096, 128)] * 3
    makers = {
        "bert-base": partial(_language, lambda: hf.BertModel(hf.BertConfig()), [(1, 128), (32, 128)], [0, 1]),
        "vit-base": partial(_batches, lambda: hf.ViTForImageClassification(hf.ViTConfig()), *image, [32]),
        "resnet-50": partial(_batches, lambda: hf.ResNetForImageClassification(hf.ResNetConfig()), *image, [1, 64]),
        "whisper-small-encoder": partial(_batches, lambda: WhisperEncoder(whisper), "input_features", (80, 3000), [1]),
        "llama-1b": partial(_prompt, lambda: hf.LlamaForCausalLM(llama), 2048),
        "attention": lambda: _kernel(Function(F.scaled_dot_product_attention), *qkv),
        "attention-causal": lambda: _kernel(Function(partial(F.scaled_dot_product_attention, is_causal=True)), *qkv),
        "matmul-4096": lambda: _kernel(Function(torch.matmul), *[(4096, 4096)] * 2),
        "matmul-8192": lambda: _kernel(Function(torch.matmul), *[(8192, 8192)] * 2),
    }
    return {name: Recipe(make, ("f16",), large=True) for name, make in makers.items()}


def _family(name: str) -> Case:
    family = families.build(name)
    calls: list[Call] = [((), call) for call in family.calls]
    return Case(family.module, calls, ((), family.example) if family.example else None, family.dynamic_shapes)


def _listed(make: Callable[[], Any]) -> Case:
    case = make()
    kwargs = getattr(case, "kwargs", {})
    calls = [(args, kwargs) for args in (case.args, *case.other_args)]
    return Case(case.module, calls, calls[0], case.dynamic_shapes)


def of_module(module: Any) -> dict[str, Recipe]:
    dtypes, judge = getattr(module, "DTYPES", Recipe.dtypes), getattr(module, "mismatches", None)
    return {name: Recipe(partial(_listed, make), dtypes, mismatches=judge) for name, make in module.CASES.items()}


def named(suite: str) -> str:
    """For argparse."""
    if suite not in ("large", "race", "families") and not (suite.endswith(".py") and Path(suite).is_file()):
        raise argparse.ArgumentTypeError(f"{suite} is neither large, race, families nor a Python file")
    return suite


@cache
def recipes(suite: str) -> dict[str, Recipe]:
    """`suite` is "large", "race", "families", or a Python file whose `CASES` maps names to functions.

    Each function returns an object with `module`, `args`, `dynamic_shapes`, `other_args` and perhaps `kwargs`. The file
    may also have `DTYPES`, and a function `mismatches(outputs, module, args)`.
    """
    if suite == "large":
        return _large()
    if suite == "race":
        return _race()
    if suite == "families":
        return {name: Recipe(partial(_family, name)) for name in families.NAMES}
    spec = importlib.util.spec_from_file_location(Path(suite).stem, suite)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return of_module(module)


def select(suites: list[str], names: list[str] | None, dtypes: list[str] | None = None) -> list[tuple[str, str, str]]:
    """Each case of the suites in each of its types. `None` stands for any."""
    every = [(suite, name, dtype) for suite in suites for name, x in recipes(suite).items() for dtype in x.dtypes]
    return [(suite, n, dtype) for suite, n, dtype in every if n in (names or [n]) and dtype in (dtypes or [dtype])]


def file_name(suite: str, name: str, dtype: str) -> str:
    return f"{Path(suite).stem}.{name}.{dtype}.anychip"


def make(recipe: Recipe, device: str | None = None) -> Case:
    """On that device of PyTorch's, or else on its default one."""
    torch.manual_seed(0)
    with torch.device(device) if device else nullcontext():
        case = recipe.make()
    case.module.eval()
    return case


def home(recipe: Recipe) -> str | None:
    """Where PyTorch runs the case, if not on its default device."""
    return "cuda" if recipe.large and torch.cuda.is_available() else None


def place(device: str) -> str:
    """Where a caller keeps the tensors for that device of anychip's."""
    return "cuda" if device.startswith("cuda") else "cpu"


def moved(call: Call, device: str | None, dtype: torch.dtype | None = None) -> Call:
    """A copy. `dtype` is for its floats."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)

    return pytree.tree_map_only(torch.Tensor, move, call)


def narrowed(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A copy in `dtype`, as transformers loads it: the rotary frequencies stay in f32."""
    twin = copy.deepcopy(module).to(dtype)
    for name, buffer in module.named_buffers():
        if name.endswith("inv_freq"):
            twin.get_buffer(name).data = buffer
    return twin
