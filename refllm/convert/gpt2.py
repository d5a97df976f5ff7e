"""GPT-2 checkpoints. Counterpart: llama.cpp's conversion/gpt2.py."""

from itertools import chain
from typing import Any

import numpy as np

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.plan import ConversionPlan, Weight, module, stack_layers
from refllm.errors import ModelFileError


def plan_gpt2(config: JsonConfig) -> ConversionPlan:
    config.expect("activation_function", "gelu_new", "gelu_pytorch_tanh")
    config.expect("scale_attn_weights", True)
    config.expect("scale_attn_by_inverse_layer_idx", False)
    width = config.positive("n_embd", int)
    config = config.with_defaults(n_inner=4 * width, layer_norm_epsilon=1e-5)
    keys = read_sizes(config, "n_layer", "n_positions", "n_embd", "n_inner", "n_head", "layer_norm_epsilon")
    ffn = keys["feed_forward_length"]
    vocab = keys["vocab_size"]
    layer = [
        *module("attn_norm", "ln_1", (width,)),
        *_conv1d("attn_qkv", "attn.c_attn", 3 * width, width),
        *_conv1d("attn_output", "attn.c_proj", width, width),
        *module("ffn_norm", "ln_2", (width,)),
        *_conv1d("ffn_up", "mlp.c_fc", ffn, width),
        *_conv1d("ffn_down", "mlp.c_proj", width, ffn),
    ]
    weights = chain(
        module("token_embd", "wte", (vocab, width)),
        module("position_embd", "wpe", (keys["context_length"], width), format="F32"),
        stack_layers(keys["block_count"], lambda index: layer, "h"),
        module("output_norm", "ln_f", (width,)),
        module(
            "output", "lm_head", (vocab, width), required=not config.get("tie_word_embeddings", bool, True)
        ),
    )
    masks = r"\.attn\.(masked_)?bias$"
    return ConversionPlan("gpt2", keys, weights, ignored=masks, renames={r"^transformer\.": ""})


def read_sizes(config: JsonConfig, *names: str) -> dict[str, Any]:
    """`names` are the config's for these keys, and then for the norms' epsilon."""
    keys = (
        "block_count",
        "context_length",
        "embedding_length",
        "feed_forward_length",
        "attention.head_count",
    )
    sizes = {key: config.positive(name, int) for key, name in zip(keys, names[:-1], strict=True)}
    if sizes["embedding_length"] % sizes["attention.head_count"]:
        raise ModelFileError(f"{config.source}: the heads do not divide the width evenly")
    eps = config.positive(names[-1], float)
    return sizes | {"attention.layer_norm_epsilon": eps, "vocab_size": config.positive("vocab_size", int)}


def _conv1d(name: str, source: str, n_out: int, n_in: int) -> list[Weight]:
    """GPT-2 stores its matrices [in, out]."""
    return [
        Weight(f"{name}.weight", (n_out, n_in), {f"{source}.weight": (n_in, n_out)}, np.transpose),
        Weight(f"{name}.bias", (n_out,), {f"{source}.bias": (n_out,)}),
    ]
