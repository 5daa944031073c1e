"""An OpenAI-compatible server for a language model or an encoder."""

from anychip.integrations.server.app import Settings, create_app
from anychip.integrations.server.embeddings import EmbeddingHandler
from anychip.integrations.server.process import listen, serve

__all__ = ["EmbeddingHandler", "Settings", "create_app", "listen", "serve"]
