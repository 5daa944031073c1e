"""Speculative decoding: a proposer drafts tokens, and one step of the model verifies them all."""
