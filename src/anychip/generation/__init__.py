"""`anychip.LLM`: generate text from a language model's file, many requests at a time."""

from anychip.generation.llm import LLM
from anychip.generation.outputs import Completion, Logprob

__all__ = ["LLM", "Completion", "Logprob"]
