"""An OpenAI-compatible server for a language model, an encoder or a speech model."""

from anychip.integrations.server.app import Settings, create_app
from anychip.integrations.server.encoders import EncoderHandler
from anychip.integrations.server.process import listen, serve
from anychip.integrations.server.transcriptions import TranscriptionHandler

__all__ = ["EncoderHandler", "Settings", "TranscriptionHandler", "create_app", "listen", "serve"]
