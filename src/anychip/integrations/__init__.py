"""anychip inside other tools: the `torch.compile` backend, and the OpenAI-compatible server."""
