"""Options that several commands share."""

import argparse
import json
import re
from typing import TYPE_CHECKING, Any

import anychip

if TYPE_CHECKING:
    from anychip.artifact.manifest import Entry
    from anychip.core.dtypes import Array


def add_weights(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", metavar="PATH", help="take the weights from this safetensors file or model folder")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_entry(parser: argparse.ArgumentParser, default: str = "all") -> None:
    parser.add_argument("--entry", metavar="NAME", help=f"an entry, as `inspect` names them (default: {default})")


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inputs", metavar="in.npz", help="arrays named like the method's parameters (default: the stored inputs)"
    )


def _add_loading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--device", default="auto", help="auto (default), or one of `anychip devices`, such as cuda:1")
    parser.add_argument("--threads", type=int, metavar="N", help="CPU threads (default: every core that may be used)")
    parser.add_argument("--no-check", action="store_true", help="do not check a new device against PyTorch's outputs")
    add_weights(parser)


def add_model(parser: argparse.ArgumentParser) -> None:
    """For the commands that load a file and call it."""
    _add_loading(parser)
    add_inputs(parser)


def add_llm(parser: argparse.ArgumentParser) -> None:
    _add_loading(parser)
    parser.add_argument("--max-model-len", type=amount, metavar="N", help="the limit on a prompt plus its completion")
    parser.add_argument(
        "--kv-cache-memory-bytes", "--kv-cache-bytes", type=amount, metavar="N", help="the KV cache's size, such as 2G"
    )
    add = parser.add_argument
    add("--max-num-seqs", type=amount, metavar="N", help="the limit on sequences in a step (default: by the memory)")
    add(
        "--max-num-batched-tokens",
        type=amount,
        metavar="N",
        help="the limit on tokens in a step; longer prompts are prefilled in chunks",
    )
    add(
        "--enable-prefix-caching",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="share the KV cache of common prefixes (default: on)",
    )
    add("--speculative", metavar="ngram|FILE", help="draft tokens by prompt lookup, or with a smaller model")
    add("--num-speculative-tokens", type=int, metavar="N", help="the limit on a sequence's drafts (default: 15)")
    parser.add_argument(
        "--kv-cache-dtype", default="auto", metavar="TYPE", help="fp8, or auto for the model's own type (default)"
    )
    parser.add_argument(
        "--lora-modules", nargs="+", type=_named_path, metavar="NAME=PATH", help="LoRA adapters, from peft's folders"
    )
    parser.add_argument(
        "--override-generation-config",
        type=json.loads,
        metavar="JSON",
        help='change or unset settings, as in {"num_beams": null}',
    )
    parser.add_argument(
        "--limit-mm-per-prompt", type=json.loads, metavar="JSON", help='the limit on images (default: {"image": 32})'
    )
    parser.add_argument("--max-image-pixels", type=amount, metavar="N", help="the limit on an image (default: 64M)")
    parser.add_argument(
        "--mm-processor-kwargs", type=json.loads, metavar="JSON", help='resize images, as in {"max_pixels": 1000000}'
    )


def _named_path(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not (name and path):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a folder, such as sql=adapters/sql")
    return name, path


def amount(text: str) -> int:
    """As in vLLM, k, m and g count in thousands, and K, M and G in 1024s."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", text.strip())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not an amount such as 4096, 8K or 1.5g")
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** " kmg".index(match[2].lower() or " "))


def load_llm(options: argparse.Namespace, **more: Any) -> "anychip.LLM":
    """From the options of `add_llm`."""
    more |= {"max_model_len": options.max_model_len, "kv_cache_bytes": options.kv_cache_memory_bytes}
    names = "override_generation_config", "limit_mm_per_prompt", "max_image_pixels", "mm_processor_kwargs"
    steps = "max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching", "speculative", "num_speculative_tokens"
    more |= {name: getattr(options, name) for name in (*names, *steps, "kv_cache_dtype")}
    more["lora_modules"] = dict(adapters := options.lora_modules or ())
    if len(more["lora_modules"]) < len(adapters):
        raise anychip.InputError("Two of the --lora-modules have one name.")
    return anychip.LLM(
        options.file, options.device, options.weights, options.threads, check=not options.no_check, **more
    )


def load_model(artifact: "anychip.Artifact", options: argparse.Namespace, seed: int | None = None) -> "anychip.Model":
    """From the options of `add_model`."""
    return anychip.load(
        artifact, options.device, options.weights, options.threads, check=not options.no_check, seed=seed
    )


def reference_inputs(artifact: "anychip.Artifact", method: "Entry") -> "dict[str, Array]":
    """Those of the method's first reference call."""
    from anychip.artifact.reference import stored_calls

    if not (calls := stored_calls(artifact, method)):
        raise anychip.InputError(f"{artifact} has no reference inputs for {method.name}. Give --inputs.")
    return {spec.name: array for spec, array in zip(method.signature.inputs, calls[0].inputs, strict=True)}
