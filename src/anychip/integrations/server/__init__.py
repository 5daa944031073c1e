"""An OpenAI-compatible server for a language model or an encoder."""

from anychip.integrations.server.app import Settings, create_app
from anychip.integrations.server.encoders import EncoderHandler
from anychip.integrations.server.process import listen, serve

__all__ = ["EncoderHandler", "Settings", "create_app", "listen", "serve"]
