"""Generation under load: random requests at a given rate, to an `LLM` or to a server."""
