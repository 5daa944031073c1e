"""Requests to an `LLM` in this process."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from anychip.core.paging import LOGITS
from anychip.errors import AnychipError, InputError
from anychip.profiling.load.driver import Clock, Result
from anychip.profiling.load.workload import Request, Workload

if TYPE_CHECKING:
    from anychip.generation import LLM, Completion


def vocab_size(llm: "LLM") -> int:
    return next(int(spec.shape[1]) for spec in llm.artifact.step().signature.outputs if spec.name == LOGITS)


def check_lengths(llm: "LLM", workload: Workload) -> None:
    """`LLM` would cut an answer short where it does not fit."""
    prompt, answer = workload.longest
    if llm.max_encoder_len and prompt > llm.max_encoder_len:
        raise InputError(f"A prompt may have {prompt} tokens, and the encoder takes {llm.max_encoder_len}.")
    if (total := (1 if llm.max_encoder_len else prompt) + answer) > llm.max_model_len:
        raise InputError(
            f"A sequence may have {total} tokens, and the limit is {llm.max_model_len}."
            " Lower --input-len or --output-len, or raise --max-model-len."
        )


async def send(llm: "LLM", sampling: Mapping[str, Any], request: Request, result: Result, clock: Clock) -> None:
    """The requests take turns among the model's adapters."""
    loop, ended, times = asyncio.get_running_loop(), asyncio.Event(), result.times

    def listen(news: "Completion | Exception") -> None:  # on the engine's thread
        if isinstance(news, Exception):
            result.error = str(news) or repr(news)
        else:
            times.append(clock())
            result.output_tokens += len(news.token_ids)
            if not news.finish_reason:
                return
            result.input_tokens, result.cached_tokens = news.prompt_tokens, news.cached_tokens
        loop.call_soon_threadsafe(ended.set)

    options = {**sampling, "max_tokens": request.max_tokens, "ignore_eos": True, "cache_salt": request.cache_salt}
    if llm.lora_modules:
        options["lora"] = llm.lora_modules[request.number % len(llm.lora_modules)]
    try:
        cancel = llm.submit([(request.prompt.tolist(), options, listen)])
    except AnychipError as error:
        result.error = str(error)
        return
    try:
        await ended.wait()
    finally:
        cancel()
