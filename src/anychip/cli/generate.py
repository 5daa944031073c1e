import argparse
import io
import sys
import time
from typing import Any

from anychip.cli import options as shared
from anychip.errors import InputError

HELP = "Generate text with a language model."
EXAMPLES = (
    'generate lm.anychip "Why is the sky blue?"',
    'generate lm.anychip "Tell a story." --max-tokens 200 --temperature 0.8',
)
_BEAMS = 4  # that share a step, for a model that searches by default
_OPTIONS = {
    "max_tokens": (int, "the limit on generated tokens (default: the model's own, or 512)"),
    "temperature": (float, "the sampling temperature; 0 is greedy (default: the model's own)"),
    "top_k": (int, "sample from the N likeliest tokens"),
    "top_p": (float, "sample from the likeliest tokens whose probabilities add up to N"),
    "min_p": (float, "sample from the tokens with at least N times the likeliest one's probability"),
    "repetition_penalty": (float, "above 1, tokens that have occurred are less likely"),
    "presence_penalty": (float, "subtracted once from the logit of each generated token"),
    "frequency_penalty": (float, "subtracted from a token's logit each time that it is generated"),
    "num_beams": (int, "search with N beams (default: the model's own)"),
    "seed": (int, "the random seed, for repeatable sampling"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_llm(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="a text, or - to read it from stdin")
    parser.add_argument("--raw", action="store_true", help="continue the text as given, without the chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message for the chat template")
    parser.add_argument("--image", action="append", metavar="FILE", help="an image before the text. May be repeated")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this string. May be repeated")
    parser.add_argument("--lora", metavar="NAME", help="answer with this one of the --lora-modules")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json-schema", metavar="FILE", help="answer in JSON that is valid by this schema")
    form.add_argument("--regex", metavar="PATTERN", help="answer with a text that matches this regular expression")
    for name, (kind, text) in _OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=text)


def _standard_input() -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"The prompt is not UTF-8 text ({error.reason} at byte {error.start}).") from error


def run(options: argparse.Namespace) -> int:
    from anychip.preprocessing import read_text
    from anychip.support.progress import log

    if options.lora is None and options.lora_modules:
        if len(options.lora_modules) > 1:
            raise InputError("Choose one of the --lora-modules with --lora.")
        options.lora = options.lora_modules[0][0]
    text = _standard_input() if options.prompt == "-" else options.prompt
    given = {name: getattr(options, name) for name in (*_OPTIONS, "stop", "lora", "regex")}
    given["json_schema"] = None if options.json_schema is None else read_text(options.json_schema)
    if options.max_num_seqs is None:
        options.max_num_seqs = options.num_beams or _BEAMS
    with shared.load_llm(options) as llm:
        if options.max_tokens is None and not llm.generation_config.keys() & {"max_new_tokens", "max_length"}:
            given["max_tokens"] = 512
        messages = [{"role": "system", "content": options.system}] * bool(options.system)
        has_template = llm.chat_template or llm.vocabulary.settings.chat_templates
        chats = options.system or (has_template and not options.raw)
        parts = [*({"type": "image", "image": path} for path in options.image or ()), {"type": "text", "text": text}]
        prompt: Any = {"prompt": text, "multi_modal_data": {"image": options.image}} if options.image else text
        if chats:
            prompt = llm.chat_turn([*messages, {"role": "user", "content": parts if options.image else text}])
        times, is_reasoning = [time.perf_counter()], False
        for piece in llm.stream(prompt, **given):
            if is_reasoning := is_reasoning or bool(piece.reasoning_content):
                is_reasoning = not (piece.text or piece.finish_reason)
                print(piece.reasoning_content, end="" if is_reasoning else "\n\n", file=sys.stderr, flush=True)
            print(piece.text, end="", flush=True)
            times += [time.perf_counter()] * len(piece.token_ids)
    print()
    rate = f", then {(len(times) - 2) / (times[-1] - times[1]):.0f} tokens/s" if times[-1] > times[1] else ""
    cut = ". The answer was cut at its limit" * (piece.finish_reason == "length")
    log.info("%d tokens: the first after %.0f ms%s%s", len(times) - 1, 1e3 * (times[1] - times[0]), rate, cut)
    return 0
