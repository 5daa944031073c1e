"""A model's generation config. Each setting is honoured, or refused by the requests whose tokens it would change."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from msgspec import Meta

from anychip.core.records import replace
from anychip.errors import InputError
from anychip.generation.logits_processors import CERTAIN, LogitsProcessors
from anychip.generation.logits_warpers import LogitsWarpers
from anychip.generation.sampling_params import SamplingParams, check_options, check_tokens
from anychip.generation.structured import grammars
from anychip.generation.timestamps import TimestampRules
from anychip.generation.whisper import is_whisper
from anychip.support.options import checked, real, whole

_Size, _Share = Annotated[int, whole(0)], Annotated[float, real(0, 1)]
_Bias = Annotated[float, Meta(description="a number")]
_COLD = 1e-5  # a temperature below this is greedy
_CHANGE = "To change it, load the model with override_generation_config."
_TOP_K = 50  # transformers' for a config that samples and sets none
_AS_OPTIONS = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
_AS_OPTIONS |= {name: name for name in ("repetition_penalty", "num_beams", "length_penalty", "early_stopping")}
_AS_OPTIONS |= {name: name for name in ("renormalize_logits", "min_p", "return_timestamps")}
_SAMPLING = ("temperature", "top_k", "top_p")
_FORCED, _SUPPRESSED = ("forced_bos_token_id", "forced_eos_token_id"), ("suppress_tokens", "begin_suppress_tokens")
_HONOURED = {*_AS_OPTIONS, *_SAMPLING, *_FORCED, *_SUPPRESSED, "do_sample", "eos_token_id", "max_length", "min_length"}
_HONOURED |= {"no_repeat_ngram_size", "bad_words_ids", "sequence_bias", *vars(LogitsWarpers())}
_HONOURED |= {"decoder_start_token_id", "language", "task"}
# What is not supported, by the requests that it affects. Each has the value at which it changes nothing.
_WHEN_SAMPLING = {"top_h": None}
_WHEN_GREEDY = {"penalty_alpha": 0}
_ALWAYS = {
    "num_beam_groups": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "max_time")),
    **dict.fromkeys(("dola_layers", "constraints", "force_words_ids")),
}


@dataclass(frozen=True)
class GenerationConfig:
    """A model's generation config, which gives the defaults of `SamplingParams`."""

    settings: Mapping[str, Any]  # by transformers' names
    end_tokens: tuple[int, ...]
    vocabulary: int

    @staticmethod
    def of(own: Mapping[str, Any], override: Any, end: int | None, vocabulary: int) -> "GenerationConfig":
        """The model's config, with the user's overrides.

        `end` is the tokenizer's end token. It ends an answer too, unless `override` names the end tokens.
        """
        if not isinstance(override := {} if override is None else override, Mapping):
            raise InputError(f"override_generation_config must be a dict, not {override!r:.60}.")
        known = {*_HONOURED, *_WHEN_SAMPLING, *_WHEN_GREEDY, *_ALWAYS}
        if unknown := [name for name in override if name not in known]:
            raise InputError(f"override_generation_config cannot set {unknown[0]!r}. Use {', '.join(sorted(known))}.")
        settings = {name: value for name, value in {**own, **override}.items() if value is not None}
        if "eos_token_id" in override:
            ends = check_tokens("eos_token_id", _listed(override["eos_token_id"]), vocabulary)
        else:  # a config may name a token that the model cannot give
            ends = [token for token in _listed(own.get("eos_token_id")) + _listed(end) if token in range(vocabulary)]
        return GenerationConfig(settings, tuple(dict.fromkeys(ends)), vocabulary)

    def options(self, given: Mapping[str, Any], prompt: int, room: int) -> SamplingParams:
        """The parameters of a request.

        It gave these checked options, and has `prompt` tokens and `room` for so many more.
        """
        try:
            values, rules, cutoffs = self._defaults(given, prompt), self._rules, self._cutoffs
        except (InputError, TypeError, ValueError) as error:
            raise InputError(f"The model's generation config does not fit: {error} {_CHANGE}") from error
        options = SamplingParams(**{"max_tokens": room, "seed": secrets.randbits(64), **values, **given})
        if options.no_repeat_ngram_size is not None:
            changed = replace(rules or LogitsProcessors(), no_repeat_ngram_size=options.no_repeat_ngram_size)
            rules = None if changed == LogitsProcessors() else changed
        options = replace(
            options,
            max_tokens=min(options.max_tokens, room),
            temperature=options.temperature if options.temperature >= _COLD else 0.0,
            top_k=options.top_k if 0 < options.top_k < self.vocabulary else 0,
            top_p=max(options.top_p, 1e-9),
            stop_token_ids=options.stop_token_ids.union(() if options.ignore_eos else self.end_tokens),
            min_p=options.min_p if options.temperature >= _COLD else 0.0,
            rules=rules,
            timestamps=TimestampRules.of(self.settings, self.end_tokens) if options.return_timestamps else None,
            cutoffs=cutoffs if options.temperature >= _COLD else None,
        )
        self._refuse_unsupported(options)
        if options.timestamps and grammars.named(given):
            raise InputError("Structured output cannot have timestamps. Give return_timestamps=False.")
        return options

    def _defaults(self, given: Mapping[str, Any], prompt: int) -> dict[str, Any]:
        settings = self.settings
        values = {option: settings[name] for name, option in _AS_OPTIONS.items() if name in settings}
        if grammars.named(given):  # which decides where its answer ends
            values.pop("stop", None)
        if "min_length" in settings:
            values.setdefault("min_tokens", max(settings["min_length"] - prompt, 0))
        if "max_length" in settings and "max_tokens" not in {**values, **given}:
            if prompt >= settings["max_length"]:
                raise InputError(
                    f"its max_length is {settings['max_length']}, and the prompt has {prompt} tokens. Give max_tokens."
                )
            values["max_tokens"] = settings["max_length"] - prompt * (not is_whisper(settings))
        if settings.get("do_sample"):
            values |= {"temperature": 1.0, "top_k": _TOP_K}
            values |= {name: settings[name] for name in _SAMPLING if name in settings}
        elif given.get("top_k", 0) > 0 or given.get("top_p", 1) < 1 or given.get("min_p", 0) > 0:
            values["temperature"] = 1.0
        return check_options({name: value for name, value in values.items() if name not in given}, self.vocabulary)

    @cached_property
    def _rules(self) -> LogitsProcessors | None:
        def tokens(name: str, value: Any) -> tuple[int, ...]:
            return tuple(check_tokens(name, _listed(value), self.vocabulary))

        settings = self.settings
        listed = settings.get("sequence_bias", ())
        biases = {
            tokens("sequence_bias", words): min(checked("A sequence_bias", bias, _Bias, InputError), CERTAIN)
            for words, bias in (listed.items() if isinstance(listed, Mapping) else listed)
        }
        if any(map(math.isnan, biases.values())):
            raise InputError("A sequence_bias must be a number, not nan.")
        bad = [tokens("bad_words_ids", words) for words in settings.get("bad_words_ids", ())]
        biases |= {words: -CERTAIN for words in bad if len(words) > 1 or not {*words} <= {*self.end_tokens}}
        size = checked("no_repeat_ngram_size", settings.get("no_repeat_ngram_size", 0), _Size, InputError)
        suppressed = {  # transformers passes over the ids that the model does not have
            name: tuple(token for token in _listed(settings.get(name)) if token in range(self.vocabulary))
            for name in _SUPPRESSED
        }
        forced = {name: tokens(name, settings.get(name)) for name in _FORCED}
        biased = tuple((words, bias) for words, bias in biases.items() if words)
        rules = LogitsProcessors(biased, size, **forced, **suppressed)
        return None if rules == LogitsProcessors() else rules

    @cached_property
    def _cutoffs(self) -> LogitsWarpers | None:
        given = self.settings.keys() & vars(LogitsWarpers())
        cutoffs = LogitsWarpers(**{name: checked(name, self.settings[name], _Share, InputError) for name in given})
        return None if cutoffs == LogitsWarpers() else cutoffs

    def _refuse_unsupported(self, options: SamplingParams) -> None:
        idle = {**_ALWAYS, **(_WHEN_SAMPLING if options.temperature else _WHEN_GREEDY)}
        for name, value in idle.items():
            if self.settings.get(name, value) != value:
                when = " when sampling" if name in _WHEN_SAMPLING else ""
                raise InputError(
                    f"The model's generation config sets {name} to {self.settings[name]!r:.60}, which is not"
                    f" supported{when}. {_way_out(name)}"
                )
        if options.num_beams > 1 and (options.temperature or options.stop):
            what, other = ("sample", ", or temperature=0") if options.temperature else ("stop at a string", "")
            raise InputError(f"A search with {options.num_beams} beams cannot {what}. Give num_beams=1{other}.")
        if self.settings.get("sequence_bias") and options.repetition_penalty != 1:  # there, the bias comes first
            raise InputError(
                "The model's generation config sets sequence_bias, which is not supported with a repetition_penalty."
                f" {_way_out('sequence_bias')}"
            )


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _way_out(name: str) -> str:
    return (
        f"To go without it, load the model with override_generation_config={{{name!r}: None}}, or"
        f" --override-generation-config '{{\"{name}\": null}}'."
    )
