"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

from anychip.artifact import Artifact
from anychip.errors import InputError
from anychip.generation import LLM
from anychip.generation.detokenizer import Vocabulary
from anychip.integrations.server.completions import Reply
from anychip.integrations.server.generation_requests import Conversation
from anychip.integrations.server.protocol import RequestBody, TokenIds
from anychip.integrations.server.streaming import send_json
from anychip.integrations.server.threads import in_thread


class TokenizeRequest(Conversation):
    """The body of /tokenize. It has a prompt or messages."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(RequestBody):
    """The body of /detokenize."""

    tokens: TokenIds


class TokenizationHandler:
    """The handler for a language model, or for the file of any other."""

    def __init__(self, model: LLM | Artifact, max_model_len: int | None):
        self._model, self._max_model_len = model, max_model_len

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return self._model.vocabulary if isinstance(self._model, LLM) else Vocabulary(self._model)

    async def tokenize(self, body: TokenizeRequest, tenant: int, until: ExitStack) -> Reply:
        return partial(send_json, await in_thread(self._tokenize, body))

    async def detokenize(self, body: DetokenizeRequest, tenant: int, until: ExitStack) -> Reply:
        return partial(send_json, {"prompt": await in_thread(self._detokenize, body.tokens)})

    def info(self) -> dict[str, Any]:
        generation = (self._model.artifact if isinstance(self._model, LLM) else self._model).manifest.generation
        return {"model_max_length": self._max_model_len, **(generation.special_tokens if generation else {})}

    def _tokenize(self, body: TokenizeRequest) -> dict[str, Any]:
        """A text may be longer than the model takes, since clients ask in order to learn that."""
        if (body.prompt is None) == (not body.messages):
            raise InputError("Give either a prompt or messages.")
        if body.prompt is not None:
            tokens = self._vocabulary.encode(body.prompt, body.add_special_tokens is not False)
        elif not isinstance(self._model, LLM):
            raise InputError("This model takes no chats. Give a prompt.")
        elif (turn := body.turn(self._model)).images:
            tokens = self._model.encode_turn(turn, body.add_special_tokens).tokens
        else:
            given = body.add_special_tokens
            tokens = self._vocabulary.encode(
                turn.text, self._model.adds_special_tokens(turn.text) if given is None else given
            )
        names = list(map(self._backend().id_to_token, tokens)) if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": self._max_model_len, "tokens": tokens, "token_strs": names}

    def _detokenize(self, tokens: list[int]) -> str:
        backend = self._backend()
        for token in set(tokens):
            if not 0 <= token < 2**31 or backend.id_to_token(token) is None:
                raise InputError(f"The tokenizer has no token with the id {token!s:.60}.")
        return str(backend.decode_batch([tokens], skip_special_tokens=False)[0])  # a batch lets go of the GIL

    def _backend(self) -> Any:
        if self._vocabulary.tokenizer is None:
            raise InputError("This model has no tokenizer.")
        return self._vocabulary.tokenizer.backend
