"""`refllm embedding`: a vector for each line of a text, printed as llama-embedding prints them."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from refllm.cli.console import printable
from refllm.cli.load_flags import add_load_arguments, command_log, load_model
from refllm.cli.parser import flag
from refllm.cli.prompt_flags import add_prompt_arguments, expand, read_prompt
from refllm.errors import InvalidInputError

if TYPE_CHECKING:
    import numpy as np

    from refllm.api import TextModel

MAX_SEQUENCES = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-m FILE | -hf REPO] -p TEXT [flags]"
    add_prompt_arguments(parser, "the texts, one on each line")
    g = parser.add_argument_group("embedding")
    flag(g, "--pooling", "none gives a vector for each token (default: the model's, or mean)", "POOLING",
         choices=("none", "mean", "cls", "last", "rank"))  # fmt: skip
    flag(g, "--embd-normalize", "the p of the p-norm (default: 2); 0 scales to int16, and -1 is off",
         type=int, default=2)  # fmt: skip
    flag(g, "--embd-output-format", "json+ adds cosine similarities",
         choices=("array", "json", "json+", "raw"))  # fmt: skip
    flag(g, "--embd-separator", r"what separates the texts (default: \n)", default="\n", metavar="TEXT")
    flag(g, "--cls-separator", r"what separates a reranker's query from its document (default: \t)",
         default="\t", metavar="TEXT")  # fmt: skip
    add_load_arguments(parser)


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from refllm.api.embedding import check_text, embed_all

    with command_log(args):
        prompt = read_prompt(args)
        separator = expand(args, args.embd_separator)
        if not prompt:
            raise InvalidInputError("there is no text: give it with -p or -f")
        if args.embd_normalize < -1:
            raise InvalidInputError(f"--embd-normalize must be at least -1, not {args.embd_normalize}")
        texts = prompt.split(separator) if separator else [prompt]
        with load_model(args, n_sequences=min(len(texts), MAX_SEQUENCES)) as model:
            ranking = (args.pooling or model.pooling) == "rank"
            if ranking:
                ids = _pair_prompts(model, texts, expand(args, args.cls_separator))
            else:
                ids = [check_text(model, model.tokenize(text), f"text {i}") for i, text in enumerate(texts)]
            results = embed_all(model, ids, args.pooling)
    norm = -1 if ranking else args.embd_normalize
    vectors = _normalized(np.vstack(results).astype(np.float64), norm)
    rows = vectors.round().astype(int).tolist() if norm == 0 else vectors.round(7).tolist()
    compared = len(texts) > 1 and results[0].ndim == 1 and not ranking
    match args.embd_output_format:
        case "array":
            print(json.dumps(rows, separators=(",", ":")))
        case "raw":
            print("\n".join(" ".join(map(str, row)) for row in rows))
        case "json" | "json+" as kind:
            data = [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(rows)]
            reply: dict[str, Any] = {"object": "list", "data": data}
            if kind == "json+" and compared:
                reply["cosineSimilarity"] = _similarities(vectors).round(2).tolist()
            print(json.dumps(reply))
        case _ if ranking:
            for index, scores in enumerate(vectors):
                print(f"rerank score {index}:", *(f"{score:8.3f}" for score in scores))
        case _:
            _print_summary(vectors, texts if compared else [])


def _pair_prompts(model: "TextModel", texts: list[str], separator: str) -> list[list[int]]:
    from refllm.api.embedding import RankPrompts

    ids = []
    for index, text in enumerate(texts):
        if not separator or separator not in text:
            raise InvalidInputError(f"text {index} needs a query and a document, with {separator!r} between")
        query, document = text.split(separator, 1)
        ids.append(RankPrompts(model, query, truncate=False).tokens(index, document))
    return ids


def _normalized(vectors: "np.ndarray", p: int) -> "np.ndarray":
    import numpy as np

    if p < 0:
        return vectors
    norms = np.linalg.norm(vectors, p or np.inf, axis=1, keepdims=True) / (1 if p else 32760)
    return vectors / np.where(norms > 0, norms, 1)


def _similarities(vectors: "np.ndarray") -> "np.ndarray":
    unit = _normalized(vectors, 2)
    return unit @ unit.T


def _print_summary(vectors: "np.ndarray", texts: list[str]) -> None:
    """All of a single vector, or the start of several and how alike their texts are."""
    for index, vector in enumerate(vectors if len(vectors) == 1 else vectors[:, :16]):
        print(f"embedding {index}:", *(f"{value:9.6f}" for value in vector))
    if labels := [" ".join(printable(text).split()) for text in texts]:
        print("\ncosine similarity matrix:\n")
        print(*(f"{label:>6.6}" for label in labels))
        for label, row in zip(labels, _similarities(vectors), strict=True):
            print(*(f"{value:6.2f}" for value in row), label[:10])
