"""An OpenAI-compatible server for a language model or an encoder."""

from anychip.serving.app import Settings, create_app
from anychip.serving.embeddings import Embedder
from anychip.serving.process import listen, serve

__all__ = ["Embedder", "Settings", "create_app", "listen", "serve"]
