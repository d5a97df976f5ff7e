"""`/v1/rerank`. `documents` asks for Jina's and Cohere's format, and `texts` for Hugging Face TEI's."""

from typing import Any

import numpy as np

from refllm.api.embedding import RankPrompts, naming
from refllm.errors import InvalidInputError
from refllm.server import prompts
from refllm.server.embeddings import HOW_TO_TRUNCATE
from refllm.server.schema import Json, RerankRequest
from refllm.server.service import Ticket
from refllm.server.settings import MAX_EMBEDDINGS


async def rerank(ticket: Ticket, body: RerankRequest) -> Json | list[Json]:
    model = ticket.model
    given = body.texts if body.documents is None else body.documents
    if given is None or (body.texts is not None and body.documents is not None):
        raise InvalidInputError("give either documents or texts")
    if not 1 <= len(given) <= MAX_EMBEDDINGS:
        raise InvalidInputError(f"there are {len(given)} documents; there may be 1 to {MAX_EMBEDDINGS}")
    truncate = ticket.settings.truncate_embeddings if body.truncate is None else body.truncate
    documents: list[str] = []

    def encode() -> list[list[int]]:
        pairs = RankPrompts(model, _text_of(ticket, body.query, "the query"), truncate, HOW_TO_TRUNCATE)
        documents.extend(_text_of(ticket, item, f"document {index}") for index, item in enumerate(given))
        texts = []
        for index, document in enumerate(documents):
            ticket.checkpoint()
            texts.append(pairs.tokens(index, document))
        return texts

    texts = await ticket.in_thread(encode)
    scores = np.array([labels[0] for labels in await ticket.embed(texts, "rank")], np.float64)
    best = np.argsort(-scores, kind="stable")[: body.top_n].tolist()
    if not body.raw_scores and (head := model.pooler.rank_head) and not head.gives_probabilities:
        scores = np.exp(-np.logaddexp(0, -scores))  # the sigmoid
    if body.documents is None:
        return [
            {"index": i, "score": float(scores[i])} | ({"text": documents[i]} if body.return_text else {})
            for i in best
        ]
    results: list[Json] = [{"index": i, "relevance_score": float(scores[i])} for i in best]
    if body.return_documents:
        results = [result | {"document": {"text": documents[result["index"]]}} for result in results]
    n_tokens = sum(map(len, texts))
    return {
        "model": body.model or ticket.service.name,
        "object": "list",
        "usage": {"prompt_tokens": n_tokens, "total_tokens": n_tokens},
        "results": results,
    }


def _text_of(ticket: Ticket, value: Any, item: str) -> str:
    match value:
        case {"image": _} | {"video": _}:
            raise InvalidInputError(f"{item}: only text can be ranked")
        case str(text) | {"text": str(text)}:
            with naming(item):
                prompts.check_length(ticket.model, [text])
            return text
    raise InvalidInputError(f'{item} must be a string, or {{"text": a string}}')
