"""`anychip.LLM`: text generation with continuous batching, on a paged KV cache."""

from anychip.generation.llm import LLM
from anychip.generation.outputs import Completion, Logprob

__all__ = ["LLM", "Completion", "Logprob"]
