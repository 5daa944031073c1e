"""What an encoder-decoder makes of a text, such as a translation or a summary."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from msgspec import Meta

from anychip.artifact import Artifact
from anychip.errors import InputError
from anychip.pipelines.inputs import Inputs, Prompted
from anychip.pipelines.task import Answer, Item, Loaded, Task
from anychip.preprocessing.tokenizer import Tokens
from anychip.support.options import Flag, checked_fields
from anychip.support.progress import log

_Name = Annotated[str, Meta(description="a name")]
_TOGETHER = 256  # texts that are given to the `LLM` at once
_MAX_TOKENS = 1024  # unless a limit is set: a model that repeats itself would fill the whole KV cache
_PLAIN = ("summarization", "translation", "text2text-generation")  # tasks that need no settings of their own
# transformers' names for the limits, each with `LLM`'s and the tokens that it counts beside the answer's.
_LIMITS = {"max_length": ("max_tokens", 1), "min_length": ("min_tokens", 1)}
_LIMITS |= {"max_new_tokens": ("max_tokens", 0), "min_new_tokens": ("min_tokens", 0)}


@dataclass(frozen=True)
class TextToTextOptions(Prompted):
    task: _Name | None = None
    src_lang: _Name | None = None
    tgt_lang: _Name | None = None
    truncation: Flag = False
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the other options, which are `LLM`'s


class TextToText(Task):
    generates = True

    def __init__(self, loaded: Loaded, top: int):
        super().__init__(loaded, top)
        self._inputs, self._head = Inputs(self.artifact), self.artifact.manifest.metadata.head

    @classmethod
    def suits(cls, artifact: Artifact, given: frozenset[str]) -> bool:
        inputs = {spec.name for spec in artifact.forward().signature.inputs}
        translates = {"input_ids", "decoder_input_ids"} <= inputs
        return translates and "text" in given and given.isdisjoint(("image", "audio"))

    def options(self, given: Mapping[str, Any]) -> TextToTextOptions:
        names = {each.name for each in fields(TextToTextOptions)}
        own = checked_fields(TextToTextOptions, {name: given[name] for name in given.keys() & names}, InputError)
        return TextToTextOptions(**own, sampling={name: given[name] for name in given.keys() - names})

    def answers(self, items: Sequence[Item], options: TextToTextOptions) -> Iterator[tuple[int, Answer]]:
        if items and items[0].pair is not None:
            raise InputError("This model takes one text. Give no pair.")
        settings = self._settings(options.task or self._head.default_task)
        prefix = settings.pop("prefix", None) or ""
        prompt = prefix if options.prompt is options.prompt_name is None and prefix else self._inputs.prompt(options)
        sampling = _for_llm(settings) | _for_llm(options.sampling)
        if "max_tokens" in sampling and "min_tokens" in sampling and "min_tokens" not in _for_llm(options.sampling):
            sampling["min_tokens"] = min(sampling["min_tokens"], sampling["max_tokens"])
        if self.loaded.llm.generation_config.keys().isdisjoint(("max_length", "max_new_tokens")):
            sampling.setdefault("max_tokens", _MAX_TOKENS)
        start = {} if options.tgt_lang is None else {"decoder_prompt": [self._language(options.tgt_lang)]}
        for first in range(0, len(items), _TOGETHER):
            texts = self._inputs.tokenizer.batch([(x.text, None) for x in items[first : first + _TOGETHER]], prompt)
            prompts = [{"prompt_token_ids": self._ids(tokens, options), **start} for tokens in texts]
            for number, completion in enumerate(self.loaded.llm.generate(prompts, **sampling), first):
                yield number, {"text": completion.text, "finish_reason": completion.finish_reason}

    def _settings(self, task: str | None) -> dict[str, Any]:
        """The settings that the model's config has for a task. "translation" will do for its only pair of languages."""
        known = self._head.task_specific_params
        if task is None or task == "text2text-generation" or (task in _PLAIN and not known):
            return {}
        names = [task] if task in known else [name for name in known if name.startswith(f"{task}_")]
        if len(names) != 1:
            raise InputError(f"Give a task, one of {', '.join(names or known or _PLAIN)}, in place of {task!r:.60}.")
        return dict(known[names[0]])

    def _language(self, code: str) -> int:
        """The token of a language, as NLLB and mBART have."""
        tokens = {name: number for number, name in self._inputs.tokenizer.special_tokens.items()}
        if code not in tokens:
            some = ", ".join([name for name in tokens if name[0].isalpha()][:5])
            advice = f"Its codes are such as {some}" if some else "It has none: choose a task, or a prompt"
            raise InputError(f"This model has no language {code!r:.60}. {advice}.")
        return tokens[code]

    def _ids(self, tokens: Tokens, options: TextToTextOptions) -> list[int]:
        if len(tokens) > (limit := self.loaded.llm.max_encoder_len):
            if not options.truncation:
                raise InputError(
                    f"A text has {len(tokens)} tokens, and the model takes {limit}."
                    " Split it, or cut it with truncation=True (--truncation)."
                )
            tokens = tokens.truncated(limit, self._inputs.settings.truncation_side)
            log.warning("A text is cut to the %d tokens that the model takes.", limit)
        if options.src_lang is None:
            return tokens.ids
        language, ids = self._language(options.src_lang), list(tokens.ids)
        codes = [place for place in tokens.places(None) if tokens.names[place][0].isalpha()]
        if len(codes) != 1:
            raise InputError("This model's tokenizer marks no text with its language. Leave out src_lang.")
        ids[codes[0]] = language
        return ids


def _for_llm(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Options by `LLM`'s names, from those or transformers'."""
    found = {}
    for name, value in settings.items():
        ours, others = _LIMITS.get(name, (name, 0))
        found[ours] = max(value - others, 0) if others and isinstance(value, int) else value
    return found
