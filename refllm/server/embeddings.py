"""`/v1/embeddings`, and llama-server's `/embedding`, which can also give a vector for each token."""

import base64

import numpy as np

from refllm.api import embedding_reply
from refllm.errors import ContextOverflowError, InvalidInputError
from refllm.server import prompts
from refllm.server.schema import EmbeddingRequest, Json
from refllm.server.service import Ticket
from refllm.server.settings import MAX_EMBEDDINGS


async def openai_embeddings(ticket: Ticket, body: EmbeddingRequest) -> Json:
    if _unpooled(ticket):
        raise InvalidInputError(
            "OpenAI's format needs one vector for a text: set --pooling, or use /embedding"
        )
    vectors, n_tokens = await _embed(ticket, body)
    reply = await ticket.in_thread(embedding_reply, body.model or ticket.service.name, vectors, n_tokens)
    if body.encoding_format == "base64":
        for entry, vector in zip(reply["data"], vectors, strict=True):
            packed = base64.b64encode(vector.astype("<f4").tobytes()).decode()
            entry |= {"embedding": packed, "encoding_format": "base64"}
    return reply


async def native_embeddings(ticket: Ticket, body: EmbeddingRequest) -> list[Json]:
    if body.encoding_format != "float":
        raise InvalidInputError("only /v1/embeddings has encoding_format base64")
    vectors, _ = await _embed(ticket, body)
    return [{"index": i, "embedding": np.atleast_2d(rows).tolist()} for i, rows in enumerate(vectors)]


def _unpooled(ticket: Ticket) -> bool:
    return (ticket.settings.pooling or ticket.model.pooling) == "none"


async def _embed(ticket: Ticket, body: EmbeddingRequest) -> tuple[list[np.ndarray], int]:
    model = ticket.model
    width = model.engine.runner.model.config.width
    if (body.dimensions or 0) > width:
        raise InvalidInputError(f"dimensions is {body.dimensions}, but this model's vectors have {width}")

    def encode(index: int, text: object) -> list[int]:
        tokens = prompts.encode(model, text)
        if not tokens:
            raise InvalidInputError(f"input {index} is empty")
        if len(tokens) > model.n_ctx:  # fail before any input is computed
            raise ContextOverflowError(
                f"input {index} has {len(tokens)} tokens, which is too many for a context of {model.n_ctx}"
            )
        return tokens

    given = prompts.split_prompts(body.input, "input", MAX_EMBEDDINGS)
    texts = await ticket.in_thread(lambda: [encode(index, text) for index, text in enumerate(given)])
    vectors = [vector[..., : body.dimensions] for vector in await ticket.embed(texts)]
    if body.embd_normalize == 2 and not _unpooled(ticket):
        vectors = [vector / max(np.linalg.norm(vector), np.float32(1e-30)) for vector in vectors]
    return vectors, sum(map(len, texts))
