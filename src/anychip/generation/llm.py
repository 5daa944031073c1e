"""The public face of generation."""

import os
import queue
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Annotated, Any, Self

from anychip.artifact import Artifact
from anychip.checkpoints.folder_settings import adopted
from anychip.checkpoints.reading import Checkpoint
from anychip.core.paging import MAX_ROWS, PAGE
from anychip.errors import AnychipError, InputError
from anychip.generation import kv_cache_size, whisper
from anychip.generation.beam_search import Beam
from anychip.generation.chat.answer_reader import AnswerReader
from anychip.generation.chat.response_template import ResponseTemplate
from anychip.generation.chat.tools import ToolUse
from anychip.generation.chat.turns import ChatFormat, Turn
from anychip.generation.config import GenerationConfig
from anychip.generation.detokenizer import Vocabulary
from anychip.generation.engine import Engine, Stats
from anychip.generation.images import ImageReader
from anychip.generation.kv_cache import KVCacheManager
from anychip.generation.outputs import Completion
from anychip.generation.prompts import Given, PromptReader
from anychip.generation.request import Listener, Request
from anychip.generation.sampling_params import check_options
from anychip.generation.scheduler import Scheduler
from anychip.generation.speculation.loading import Speculation, Speculative
from anychip.generation.structured.compiler import GrammarCompiler
from anychip.generation.structured.grammars import Structure
from anychip.loading import load_step, opened
from anychip.preprocessing.chat import Templates
from anychip.preprocessing.image_parts import take_images
from anychip.preprocessing.image_prompts import adds_special_tokens
from anychip.runtime.checking.fp8_check import enable_fp8
from anychip.runtime.weight_store import WeightStore
from anychip.support.options import checked, whole
from anychip.support.progress import log
from anychip.targets import devices

Prompt = Given | Turn
_CHAT_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "continue_final_message", "add_generation_prompt")


class LLM:
    """A language model that generates. Calls from any number of threads share its steps."""

    def __init__(
        self,
        source: str | os.PathLike[str] | Artifact,
        device: str = "auto",
        weights: Checkpoint | None = None,
        threads: int | None = None,
        *,
        max_model_len: int | None = None,
        kv_cache_bytes: int | None = None,
        kv_cache_dtype: str = "auto",
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        enable_prefix_caching: bool = True,
        chat_template: str | None = None,
        response_template: Mapping[str, Any] | None = None,
        override_generation_config: Mapping[str, Any] | None = None,
        limit_mm_per_prompt: Mapping[str, int] | None = None,
        max_image_pixels: int | None = None,
        mm_processor_kwargs: Mapping[str, int] | None = None,
        lora_modules: Mapping[str, str | os.PathLike[str]] | None = None,
        speculative: Speculative | None = None,
        num_speculative_tokens: int | None = None,
        check: bool = True,
        verify_weights: bool = True,
    ):
        """The first four, `check` and `verify_weights` are as for `anychip.load`.

        `max_model_len` limits a prompt with its answer. The two `max_num_` limits are for one step.
        `chat_template` is Jinja source, or the name of one of the model's templates.
        `response_template` says how to read its answers, in transformers' form, in place of the model's own.
        `override_generation_config` replaces settings of the model's generation config; `None` unsets one.
        `limit_mm_per_prompt={"image": 32}` and `max_image_pixels` limit a prompt's images, before they are decoded.
        `mm_processor_kwargs` has the `min_pixels` and `max_pixels` that a model like Qwen-VL resizes images to.
        `lora_modules` has peft's folders, by the names that requests give as `lora`.
        `speculative` is "ngram" or a draft model's file, and `num_speculative_tokens` limits a sequence's drafts.
        """
        devices.check_threads(threads)
        limits = {"max_model_len": max_model_len, "kv_cache_bytes": kv_cache_bytes}
        for name, value in {**limits, "max_num_batched_tokens": max_num_batched_tokens}.items():
            if value is not None:
                checked(name, value, Annotated[int, whole(1)], InputError)
        if max_num_seqs is not None:
            checked("max_num_seqs", max_num_seqs, Annotated[int, whole(1, MAX_ROWS)], InputError)
        if speculative is None and num_speculative_tokens is not None:
            raise InputError('num_speculative_tokens needs speculative, which is "ngram" or a draft model\'s file.')
        if kv_cache_dtype not in ("auto", "fp8", "fp8_e4m3"):
            raise InputError(f'kv_cache_dtype must be "auto" or "fp8", not {kv_cache_dtype!r:.60}.')
        self.artifact = artifact = adopted(opened(source), weights)
        artifact.step()  # which says why a file cannot generate
        speculation = None if speculative is None else Speculation(speculative, num_speculative_tokens, artifact)
        parameters = WeightStore(artifact, weights, verify_weights)
        assert artifact.manifest.generation is not None
        self._generation, self.vocabulary = artifact.manifest.generation, Vocabulary(artifact)
        self._images = ImageReader.of(artifact, limit_mm_per_prompt, max_image_pixels, mm_processor_kwargs)
        self.chat_template, self._templates = self._chat_templates(chat_template)
        self._own_template = chat_template is None or self.chat_template != chat_template
        if chat_template is not None:
            self._templates.check()
        if response_template is not None:
            ResponseTemplate.of(response_template)
        self._chat = ChatFormat(
            self._templates, response_template or self._generation.response_template, self.vocabulary
        )
        stepper, self.status = load_step(artifact, device, parameters, threads, check, lora_modules)
        self.lora_modules = tuple(lora_modules or ())  # the adapters' names
        if kv_cache_dtype != "auto":
            enable_fp8(stepper, artifact, parameters, check)
        self.device, self.target, self._size = stepper.device.name, stepper.module.target, stepper.vocabulary
        end = self.vocabulary.id_of(self._generation.special_tokens.get("eos_token", ""))
        self._config = GenerationConfig.of(self._generation.defaults, override_generation_config, end, self._size)
        self.generation_config = self._config.settings
        layout, share = stepper.layout, speculation.load(stepper, threads, check, verify_weights) if speculation else 1
        sequences, tokens = kv_cache_size.default_limits(stepper.device, layout, self._size, kv_cache_bytes)
        sequences, tokens = max_num_seqs or sequences, min(max_num_batched_tokens or tokens, layout.max_tokens)
        min_chunk = self._images.settings.min_chunk if self._images.settings else 1
        sizes = self._generation.max_length, max_model_len, kv_cache_bytes, sequences, tokens, min_chunk
        pages, self.max_model_len, self.sequence_bytes = kv_cache_size.size_kv_cache(
            stepper.device, layout, *sizes, speculation.max_drafts if speculation else 0, share
        )
        bounds = self.max_model_len, kv_cache_bytes, sequences, tokens
        speculator = speculation.start(stepper, *bounds) if speculation else None
        stepper.allocate(pages)
        self.max_num_seqs, self.page_bytes = sequences, layout.bytes_per_token * PAGE
        self._prompts = PromptReader(
            artifact, stepper, self.vocabulary, self._config, self.max_model_len, pages, self._images
        )
        self.max_encoder_len = self._prompts.max_encoded  # 0 unless it is an encoder-decoder
        self._shares_prefixes, self._takes_penalties = enable_prefix_caching, layout.takes_penalties
        cache = KVCacheManager(layout.groups, pages, PAGE)
        self._grammars, self._takes_masks = GrammarCompiler(self.vocabulary, self._size), layout.takes_masks
        scored = kv_cache_size.max_scored(stepper.device, self._size)
        scheduler = Scheduler(cache, sequences, tokens, stepper.device.splits_keys, scored)
        self._engine: Engine | None = Engine(stepper, scheduler, speculator)
        log.info("Using %s with the code for %s: %s", stepper.device, self.target, self.status)
        log.info("The cache holds %d tokens, and a sequence up to %d", pages[0] * PAGE, self.max_model_len)

    def generate(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> list[Completion]:
        """Continue each text, or list of token ids, as it is given. An encoder-decoder answers it instead.

        A prompt may also be a dict with `prompt` or `prompt_token_ids`, `multi_modal_data` and `decoder_prompt`.

        The options are `max_tokens`, `min_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `presence_penalty`,
        `frequency_penalty`, `repetition_penalty`, `logit_bias`, `seed`, `stop`, `stop_token_ids`, `ignore_eos`,
        `logprobs`, `prompt_logprobs`, `cache_salt`, `num_beams`, `length_penalty`, `early_stopping`, `language`,
        `task`, `return_timestamps` and `lora`.
        One of `json_schema`, `json_object`, `regex`, `choice` and `grammar` structures the output.
        """
        prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
        several = isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], Integral))
        listed: Any = prompts if several else [prompts]
        answers = dict(self._pieces(listed, options, streams=False))
        return [answers[number] for number in range(len(listed))]

    def chat(
        self, messages: Any, chat_template_kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> list[Completion]:
        """Answer a conversation, which is a list of `{"role": ..., "content": ...}`, or each of a list of those.

        A content may be a list of parts, with images among them. The options are those of `generate`, and `tools`,
        `tool_choice`, `parallel_tool_calls`, `continue_final_message` and `add_generation_prompt`.
        """
        several = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        own = {name: options.pop(name) for name in _CHAT_OPTIONS if name in options}
        turns = [self.chat_turn(each, chat_template_kwargs, **own) for each in (messages if several else [messages])]
        return self.generate(turns, **options)

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Completion]:
        """A piece for each token. Closing the iterator cancels the rest."""
        return (piece for _, piece in self._pieces([prompt], options, streams=True))

    def chat_stream(
        self, messages: Any, chat_template_kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> Iterator[Completion]:
        """The answer of `chat` to one conversation, as a piece for each token."""
        own = {name: options.pop(name) for name in _CHAT_OPTIONS if name in options}
        return self.stream(self.chat_turn(messages, chat_template_kwargs, **own), **options)

    def chat_turn(
        self, messages: Any, chat_template_kwargs: Mapping[str, Any] | None = None, *,
        tools: Any = None, tool_choice: Any = None, parallel_tool_calls: bool | None = None,
        continue_final_message: bool | str = False, add_generation_prompt: bool | None = None, files: bool = True,
    ) -> Turn:  # fmt: skip
        """A prompt for `generate`, `stream` or `submit`, whose answer is read as that of `chat` is.

        Without `files`, an image must be a data: URL.
        """
        if self._own_template:
            self.vocabulary.settings.require("chats")
        marked, images = take_images(messages, files)
        if images:
            self._images.require(len(images))
        variables = chat_template_kwargs or {}
        if isinstance(variables, Mapping):
            given = {
                "continue_final_message": continue_final_message or None,
                "add_generation_prompt": add_generation_prompt,
            }
            variables = {**{name: value for name, value in given.items() if value is not None}, **variables}
        return self._chat.turn(marked, images, variables, ToolUse.of(tools, tool_choice, parallel_tool_calls))

    def chat_text(self, messages: Any, chat_template_kwargs: Mapping[str, Any] | None = None, **options: Any) -> str:
        """A conversation in the model's template, which writes the special tokens too."""
        return self.chat_turn(messages, chat_template_kwargs, **options).text

    def chat_prompt(
        self, messages: Any, chat_template_kwargs: Mapping[str, Any] | None = None, *,
        add_special_tokens: bool | None = None, **options: Any,
    ) -> Any:  # fmt: skip
        """The tokens that `chat` continues. With images, it is an object that has those as `tokens`.

        `generate` and `stream` take either, and give the answer's text as it is written.
        """
        return self.encode_turn(self.chat_turn(messages, chat_template_kwargs, **options), add_special_tokens)

    def encode_turn(self, turn: Turn, add_special_tokens: bool | None = None) -> Any:
        """As `chat_prompt`, for a conversation that is already in its template."""
        special = self.adds_special_tokens(turn.text) if add_special_tokens is None else add_special_tokens
        if turn.images:
            return self._prompts.with_images(turn.text, turn.images, special)
        return self._prompts.encode(turn.text, special)

    def adds_special_tokens(self, chat_text: str) -> bool:
        """Whether a rendered chat gets the tokenizer's own tokens, as it may from a model's processor."""
        start = self._generation.special_tokens.get("bos_token")
        return self._images.settings is not None and adds_special_tokens(chat_text, start)

    def prepare_structured_output(self) -> None:
        """Index the vocabulary now. The first grammar would do that, and hold up the running requests meanwhile."""
        if self.vocabulary.tokenizer is not None:
            self._grammars.prepare()

    def check_chat_template(self) -> None:
        """Check the chat template.

        Raises `InputError` if the model has a template that is broken. It can still continue texts.
        """
        self._templates.check()

    def submit(self, jobs: Sequence[tuple[Prompt, Mapping[str, Any], Listener]]) -> Callable[[], None]:
        """Start all of these prompts with their options, or none, and return a function that cancels them.

        A listener gets each piece, or an exception. It runs between steps, so it must not wait.
        """
        return self._submit(jobs, streams=True)

    def _submit(self, jobs: Sequence[tuple[Prompt, Mapping[str, Any], Listener]], streams: bool) -> Callable[[], None]:
        engine, requests = self._open(), [self._request(*job, streams) for job in jobs]
        engine.submit(requests)
        return partial(engine.cancel, requests)

    def stats(self) -> Stats:
        return self._open().stats()

    def close(self) -> None:
        """Fail the requests that are running, and free the cache and the weights."""
        engine, self._engine = self._engine, None
        if engine:
            engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<anychip.LLM {self.artifact.manifest.name} on {self.device}, {self.status}>"

    def _open(self) -> Engine:
        if self._engine is None:
            raise AnychipError("This model is closed. Load it again.")
        return self._engine

    def _chat_templates(self, given: str | None) -> tuple[str | None, Templates]:
        """The source of the default template, and all those that a chat may use."""
        settings, own = self.vocabulary.settings, self._generation.chat_template
        sources = dict(settings.chat_templates) if own is None else {**settings.chat_templates, "default": own}
        if given is not None:
            sources = {"default": sources.get(given, given) if isinstance(given, str) else given}
        return sources.get("default"), Templates(sources, self._generation.special_tokens, settings.control_tokens)

    def _request(self, given: Prompt, named: Mapping[str, Any], listener: Listener, streams: bool) -> Request:
        named, parser = check_options(named, self._size), None
        if isinstance(given, Turn):
            named, parser = self._chat.plan(given, named, lambda: self._grammars.prepare().spellings)
            given = self.encode_turn(given) if given.prompt is None else given.prompt
        structure = Structure.of(named)
        speech: dict[str, Any] = {name: named[name] for name in whisper.OPTIONS if name in named}
        prompt = self._prompts.read(given, speech, answered=named.get("max_tokens") != 0)
        options = self._config.options(named, len(prompt.tokens), self.max_model_len - len(prompt.tokens))
        if options.stop and self.vocabulary.tokenizer is None:
            raise InputError("This model has no tokenizer, so it cannot stop at a string. Use stop_token_ids.")
        if options.prompt_logprobs is not None and (prompt.images or prompt.candidates):
            reason = "sees ahead or has images" if prompt.images else "names no language"
            raise InputError(f"prompt_logprobs cannot be given for a prompt that {reason}.")
        salt = options.cache_salt or "" if self._shares_prefixes else secrets.token_hex()
        kind = Beam if options.num_beams > 1 and options.max_tokens else Request
        request = kind(prompt, options, salt, self.vocabulary, listener, self._takes_penalties, streams)
        request.adapter = self._adapter(options.lora)
        if structure:
            free = int(bool(options.rules and options.rules.forces_start(len(prompt.tokens))))
            constraint = self._grammars.start(structure, options.stop_token_ids, options.stop, free)
            request.constrain(constraint, self._takes_masks)
        if parser:
            request.listener = AnswerReader(request, parser, self.vocabulary)
        return request

    def _adapter(self, name: str | None) -> int:
        if name is not None and name not in self.lora_modules:
            loaded = f"The adapters are {', '.join(self.lora_modules)}" if self.lora_modules else "Give lora_modules"
            raise InputError(f"There is no LoRA adapter {name!r:.60}. {loaded}.")
        return 0 if name is None else 1 + self.lora_modules.index(name)

    def _pieces(
        self, prompts: Sequence[Prompt], options: Mapping[str, Any], streams: bool
    ) -> Iterator[tuple[int, Completion]]:
        """Each piece, with its prompt's number. Unless it `streams`, a piece is a whole answer."""
        post: queue.SimpleQueue[tuple[int, Completion | Exception]] = queue.SimpleQueue()

        def listen(number: int, news: Completion | Exception) -> None:
            post.put((number, news))

        cancel = self._submit([(prompt, options, partial(listen, n)) for n, prompt in enumerate(prompts)], streams)
        try:
            left = len(prompts)
            while left:
                number, piece = post.get()
                if isinstance(piece, Exception):
                    raise piece
                left -= piece.finish_reason is not None
                yield number, piece
        finally:
            cancel()
