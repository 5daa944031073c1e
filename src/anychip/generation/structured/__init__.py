"""Structured output. llguidance follows a grammar, and gives a mask of the tokens that may come next."""
