"""BERT, RoBERTa and XLM-R checkpoints, as embedders or rerankers. Counterpart: conversion/bert.py."""

from itertools import chain
from typing import Any

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.gpt2 import read_sizes
from refllm.convert.plan import ConversionPlan, Weight, module, stack_layers
from refllm.errors import ModelFileError

SIZES = (
    "num_hidden_layers",
    "max_position_embeddings",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
)
OLD_NORMS = {r"\.gamma$": ".weight", r"\.beta$": ".bias"}


def plan_bert(config: JsonConfig) -> ConversionPlan:
    return _plan(config, first_position=0, head=("pooler.dense", "classifier"))


def plan_roberta(config: JsonConfig) -> ConversionPlan:
    """It numbers positions from the padding token's id plus one, so the table's first rows are dropped."""
    first_position = config.get("pad_token_id", int, 1) + 1
    return _plan(config, first_position, head=("classifier.dense", "classifier.out_proj"))


def classifier_labels(config: JsonConfig) -> list[str]:
    """None unless the checkpoint has a classifier."""
    classes = map(str, config.get("architectures", list, []))
    if not any(name.endswith("ForSequenceClassification") for name in classes):
        return []
    count = config.positive("num_labels", int, 2)
    names = config.get("id2label", dict, {})
    return [str(names.get(str(index), f"LABEL_{index}")) for index in range(len(names) or min(count, 2**16))]


def rank_head(labels: list[str], width: int, hidden: str, output: str) -> list[Weight]:
    if not labels:
        return []
    return [
        *module("cls", hidden, (width, width), format="F32"),
        *module("cls.output", output, (len(labels), width), format="F32"),
    ]


def rank_keys(labels: list[str]) -> dict[str, Any]:
    return {"classifier.output_labels": labels} if labels else {}


def _plan(config: JsonConfig, first_position: int, head: tuple[str, str]) -> ConversionPlan:
    config.expect("hidden_act", "gelu")
    config.expect("position_embedding_type", "absolute")
    config.expect("is_decoder", False)
    keys = read_sizes(config.with_defaults(layer_norm_eps=1e-12), *SIZES, "layer_norm_eps")
    width = keys["embedding_length"]
    ffn = keys["feed_forward_length"]
    n_rows = keys["context_length"]
    if not 0 <= first_position < n_rows:
        raise ModelFileError(f"{config.source}: pad_token_id leaves none of the {n_rows} positions")
    keys["context_length"] -= first_position
    n_types = config.positive("type_vocab_size", int, 2)
    labels = classifier_labels(config)
    layer = [
        *module("attn_q", "attention.self.query", (width, width)),
        *module("attn_k", "attention.self.key", (width, width)),
        *module("attn_v", "attention.self.value", (width, width)),
        *module("attn_output", "attention.output.dense", (width, width)),
        *module("attn_output_norm", "attention.output.LayerNorm", (width,)),
        *module("ffn_up", "intermediate.dense", (ffn, width)),
        *module("ffn_down", "output.dense", (width, ffn)),
        *module("layer_output_norm", "output.LayerNorm", (width,)),
    ]
    positions = Weight(
        "position_embd.weight",
        (keys["context_length"], width),
        {"embeddings.position_embeddings.weight": (n_rows, width)},
        lambda table: table[first_position:],
        format="F32",
    )
    weights = chain(
        module("token_embd", "embeddings.word_embeddings", (keys["vocab_size"], width)),
        module("token_types", "embeddings.token_type_embeddings", (n_types, width), format="F32"),
        [positions],
        module("token_embd_norm", "embeddings.LayerNorm", (width,)),
        stack_layers(keys["block_count"], lambda index: layer, "encoder.layer"),
        rank_head(labels, width, *head),
    )
    return ConversionPlan(
        "bert",
        keys | {"attention.causal": False} | rank_keys(labels),
        weights,
        ignored=r"^(pooler|cls|lm_head)\.|^embeddings\.position_ids$",  # heads that only training used
        renames={r"^(bert|roberta)\.": "", **OLD_NORMS},
        metadata={"tokenizer.ggml.token_type_count": n_types},
    )
