"""The request bodies for an encoder: OpenAI's for embeddings, and vLLM's for classifying and reranking."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from anychip.integrations.server.protocol import RequestBody, Texts

_Count = Annotated[int, Field(ge=1)]


class EncoderRequest(RequestBody):
    """The fields that all three have."""

    prompt_name: str | None = None
    truncate_prompt_tokens: _Count | Literal[-1] | None = None  # -1 stands for the model's own limit
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: Literal[True] | None = None
    use_activation: bool | None = None  # false leaves a vector's length, or gives logits


class EmbeddingRequest(EncoderRequest):
    """The body of /v1/embeddings."""

    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: _Count | None = None
    normalize: bool | None = None  # by default, as the model compares its vectors


class ClassificationRequest(EncoderRequest):
    """The body of /classify."""

    input: Texts


class Document(BaseModel):
    text: str


class RerankRequest(EncoderRequest):
    """The body of /v1/rerank. Jina's and Cohere's clients send it too."""

    query: str
    documents: Annotated[list[str | Document], Field(fail_fast=True)]
    top_n: Annotated[int, Field(ge=0)] | None = None  # 0 stands for all
    return_documents: bool | None = None
