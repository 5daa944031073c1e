"""The settings of a generation config that forbid, force or favour tokens, as numbers to add to the logits."""

from collections.abc import Sequence
from dataclasses import dataclass

CERTAIN = 1e30  # outweighs any logit, and is still finite after the coldest temperature


@dataclass(frozen=True)
class LogitsProcessors:
    """The logits processors of a request. Each is as in transformers."""

    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()  # for the last token, after the others
    no_repeat_ngram_size: int = 0
    forced_bos_token_id: tuple[int, ...] = ()
    forced_eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()

    @property
    def read_tokens(self) -> bool:
        return bool(self.no_repeat_ngram_size) or any(len(words) > 1 for words, _ in self.sequence_bias)

    def forces_start(self, prompt: int) -> bool:
        """Whether the first token after a prompt of this length is forced."""
        return prompt == 1 and bool(self.forced_bos_token_id)

    def apply(self, addends: dict[int, float], tokens: Sequence[int], prompt: int, number: int, last: bool) -> None:
        """Add to `addends` for the token that is generated after `number` others.

        Without `read_tokens`, `tokens` may be one behind.
        """
        for (*before, token), bias in self.sequence_bias:
            if not before or (len(before) <= len(tokens) and list(tokens[-len(before) :]) == before):
                addends[token] = max(addends.get(token, 0.0) + bias, -CERTAIN)
        if size := self.no_repeat_ngram_size:
            ending = tokens[len(tokens) - size + 1 :]
            for start in range(len(tokens) - size + 1):
                if tokens[start : start + size - 1] == ending:
                    addends[tokens[start + size - 1]] = -CERTAIN
        forces_start = self.forces_start(prompt)
        if last and self.forced_eos_token_id:
            addends |= dict.fromkeys(self.forced_eos_token_id, CERTAIN)
        elif forces_start and number == 0:
            addends |= dict.fromkeys(self.forced_bos_token_id, CERTAIN)
        addends |= dict.fromkeys(self.suppress_tokens, -CERTAIN)
        if number == (1 if forces_start else 0):
            addends |= dict.fromkeys(self.begin_suppress_tokens, -CERTAIN)
