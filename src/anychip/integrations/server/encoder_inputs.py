"""The inputs of a request to an encoder, as tokens."""

from collections.abc import Sequence

from anychip.errors import InputError
from anychip.integrations.server.encoder_requests import EncoderRequest
from anychip.integrations.server.http_errors import HttpError, too_long
from anychip.pipelines.inputs import Inputs, chunks
from anychip.preprocessing.tokenizer import Tokens

Given = tuple[str | list[int], str | None]  # a text or its token ids, and the second text of a pair


def read_tokens(inputs: Inputs, given: Sequence[Given], body: EncoderRequest, param: str) -> list[Tokens]:
    """The tokens of each input, without the details that only take memory while they wait.

    A text is cut where its folder says, as by `Pipeline`. What the model itself cannot take is refused, unless the
    request asks for a cut.
    """
    prompt, limit, asked = (
        inputs.settings.prompt(name=body.prompt_name),
        inputs.batcher.max_length,
        body.truncate_prompt_tokens,
    )
    if asked and asked > limit:
        message = f"truncate_prompt_tokens is {asked}, and the model takes {limit}. -1 stands for that."
        raise HttpError(400, message, None, "truncate_prompt_tokens")
    if body.prompt_name is not None and not all(isinstance(text, str) for text, _ in given):
        raise InputError("prompt_name is for texts. Token ids are read as they are given.")
    if not all(text for text, _ in given):
        raise InputError("An input must not be empty.")
    parts = () if asked else {part for each in given for part in each if isinstance(part, str)}
    if any(inputs.tokenizer.exceeds(part, limit) for part in parts):
        raise too_long(f"over {limit} in one input", limit, param)
    side, found = body.truncation_side or inputs.settings.truncation_side, []
    for chunk in chunks(given):
        texts = [(text, pair) for text, pair in given[chunk] if isinstance(text, str)]
        encoded = iter(inputs.tokenizer.batch(texts, prompt) if texts else ())
        for text, _ in given[chunk]:
            tokens, cut = (next(encoded), inputs.batcher.cut) if isinstance(text, str) else (_of_ids(text), limit)
            if len(tokens) > limit and not asked:
                raise too_long(f"{len(tokens)} in one input", limit, param)
            if not tokens:
                raise InputError("An input has no tokens.")
            tokens = tokens.truncated(min(asked, cut) if asked and asked > 0 else cut, side)
            found.append(Tokens(tokens.ids, tokens.type_ids, [], [], [], []))
    return found


def _of_ids(ids: list[int]) -> Tokens:
    if not all(0 <= token < 2**31 for token in ids):
        raise InputError("An input has an id that is not a token's.")
    return Tokens.of_ids(ids)
