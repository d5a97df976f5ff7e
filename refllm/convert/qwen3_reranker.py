"""Qwen3-Reranker: a decoder that is asked if a document answers a query, and scored by "yes" against "no".

The published checkpoint is an ordinary `Qwen3ForCausalLM`, so only its name shows what it is for.
"""

import re
from dataclasses import replace
from itertools import chain

import numpy as np

from refllm.convert.bert import classifier_labels
from refllm.convert.checkpoint import Checkpoint, JsonConfig
from refllm.convert.plan import ConversionPlan, Weight
from refllm.convert.qwen import plan_qwen3
from refllm.errors import ModelFileError, UnsupportedError
from refllm.models.config import POOLINGS
from refllm.quant import dequantize
from refllm.text.pairs import RERANK_TEMPLATE

_LABELS = ["yes", "no"]
_KEYS = {"pooling_type": POOLINGS.index("rank"), "classifier.output_labels": _LABELS}
_TEMPLATE = {  # the prompt that it was trained with
    "tokenizer.chat_templates": ["rerank"],
    RERANK_TEMPLATE: "<|im_start|>system\nJudge whether the Document meets the requirements based on the "
    'Query and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that answer the "
    "query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n",
}


def plan_qwen3_classifier(config: JsonConfig) -> ConversionPlan:
    """Its one score is the logit of "yes" less that of "no", so a row of zeros stands for "no"."""
    if len(labels := classifier_labels(config)) != 1:
        raise UnsupportedError(f"{config.source} has {len(labels)} labels; a Qwen3 reranker has one")
    plan = plan_qwen3(JsonConfig(config.source, config.values | {"tie_word_embeddings": True}))
    width = plan.hyperparameters["embedding_length"]
    head = Weight(
        "cls.output.weight",
        (2, width),
        {"score.weight": (1, width)},
        lambda score: np.vstack([score, np.zeros_like(score)]),
        format="F32",
    )
    return _as_reranker(replace(plan, weights=chain(plan.weights, [head])))


def is_qwen3_reranker(checkpoint: Checkpoint, plan: ConversionPlan, model_name: str) -> bool:
    names = f"{model_name} {checkpoint.config.values.get('_name_or_path')}"
    is_plain_qwen3 = plan.architecture == "qwen3" and "pooling_type" not in plan.hyperparameters
    return is_plain_qwen3 and re.search("qwen3.reranker", names, re.IGNORECASE) is not None


def with_yes_no_head(checkpoint: Checkpoint, plan: ConversionPlan, tokens: list[str]) -> ConversionPlan:
    """The head is two rows of the output matrix."""
    if not set(_LABELS) <= set(tokens):
        raise ModelFileError(
            f'the tokenizer of {checkpoint.folder} lacks "yes" or "no", which a reranker needs'
        )
    stored = checkpoint.tensors()
    matrix = next(
        stored[name]
        for end in ("lm_head.weight", "embed_tokens.weight")
        for name in stored
        if name.endswith(end)
    )
    rows = dequantize(matrix.packed().take_rows(np.array([tokens.index(label) for label in _LABELS])))
    return _as_reranker(replace(plan, computed=plan.computed | {"cls.output.weight": rows}))


def _as_reranker(plan: ConversionPlan) -> ConversionPlan:
    return replace(plan, hyperparameters=plan.hyperparameters | _KEYS, metadata=plan.metadata | _TEMPLATE)
