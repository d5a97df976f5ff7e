"""The sizes of some well-known models, for benchmarks."""

from dataclasses import replace

import numpy as np

from refllm.models.config import RMS_NORM_EPS
from refllm.tools.shapes.shape import QKV_BIASES, UNTIED, Shape, delta_net, integers, mamba, mla, yarn

_QWEN_EPS = {RMS_NORM_EPS: 1e-6}


def _granite_h_micro(n_layers: int) -> Shape:
    """One layer in ten has attention."""
    settings = mamba(64, 64, 1, 128) | {
        "attention.head_count_kv": integers(*(8 if index % 10 == 5 else 0 for index in range(n_layers))),
        "attention.scale": 1 / 64,
        "embedding_scale": 12.0,
        "residual_scale": 0.22,
        "logit_scale": 8.0,
        "rope.scaling.finetuned": False,
    }
    return Shape(n_layers, 2048, 8192, 32, 8, 64, 100352, 131072, 1e4, "granitehybrid", (), settings)


SHAPES = {
    "smollm2-135m": Shape(30, 576, 1536, 9, 3, 64, 49152, 8192, 1e5),
    "llama-3.2-1b": Shape(16, 2048, 8192, 32, 8, 64, 128256, 131072, 5e5, optional=("rope_freqs.weight",)),
    "llama-2-7b": Shape(32, 4096, 11008, 32, 32, 128, 32000, 4096, optional=UNTIED),
    "codellama-34b": Shape(48, 8192, 22016, 64, 8, 128, 32000, 16384, 1e6, optional=UNTIED),
    "afm-4.5b": Shape(36, 2560, 18432, 20, 4, 128, 128005, 65536, 1e4, "arcee", UNTIED, yarn(20.0, 4096)),
    "qwen2.5-coder-1.5b": Shape(
        28, 1536, 8960, 12, 2, 128, 151936, 32768, 1e6, "qwen2", QKV_BIASES, _QWEN_EPS
    ),
    "bonsai-1.7b": Shape(
        28, 2048, 6144, 16, 8, 128, 151669, 32768, 1e6, "qwen3", (), _QWEN_EPS | yarn(4.0, 8192)
    ),
    "bonsai-8b": Shape(
        36, 4096, 12288, 32, 8, 128, 151669, 65536, 1e6, "qwen3", UNTIED, _QWEN_EPS | yarn(4.0, 16384)
    ),
    "granite-4.0-h-micro": _granite_h_micro(40),
    "granite-4.0-h-micro-10l": _granite_h_micro(10),  # its first ten layers
    "bonsai-27b": Shape(
        64, 5120, 17408, 24, 4, 256, 248320, 262144, 1e7, "qwen35", UNTIED,
        _QWEN_EPS | delta_net(4, 16, 48, 128, 11, 11, 10),
    ),
    "qwen3.5-35b-a3b": Shape(
        40, 2048, 512, 16, 2, 256, 248320, 262144, 1e7, "qwen35moe", UNTIED,
        _QWEN_EPS | delta_net(4, 16, 32, 128, 11, 11, 10) | {
            "expert_count": 256, "expert_used_count": 8,
            "expert_feed_forward_length": 512, "expert_shared_feed_forward_length": 512,
        },
    ),
    "lfm2-1.2b": Shape(
        16, 2048, 8192, 32, 8, 64, 65536, 128000, 1e6, "lfm2", (),
        {
            "attention.head_count_kv": integers(0, 0, 8, 0, 0, 8, 0, 0, 8, 0, 8, 0, 8, 0, 8, 0),
            "shortconv.l_cache": 3,
        },
    ),
    "glm-4.7-flash": Shape(
        47, 2048, 10240, 20, 1, 576, 154880, 202752, 1e6, "deepseek2", (*UNTIED, "exp_probs_b.bias"),
        mla(512, 64, 192, 256, 768) | {
            "leading_dense_block_count": 1, "expert_count": 64, "expert_used_count": 4,
            "expert_shared_count": 1, "expert_feed_forward_length": 1536, "expert_gating_func": 2,
            "expert_weights_norm": True, "expert_weights_scale": 1.8,
        },
    ),
    "gemma-4-e2b": Shape(
        35, 1536, 6144, 8, 1, 512, 262144, 131072, 1e6, "gemma4",
        ("rope_freqs.weight", "layer_output_scale.weight", "attn_v.weight"),
        _QWEN_EPS | {
            "feed_forward_length": integers(*[6144] * 15, *[12288] * 20),
            "attention.sliding_window": 512, "attention.sliding_window_pattern": np.arange(35) % 5 < 4,
            "attention.key_length_swa": 256, "attention.value_length_swa": 256,
            "rope.dimension_count_swa": 256, "rope.freq_base_swa": 1e4, "attention.shared_kv_layers": 20,
            "embedding_length_per_layer_input": 256, "final_logit_softcapping": 30.0,
        },
    ),
}  # fmt: skip
SHAPES["llama-3.2-1b-half"] = replace(  # half as wide and deep, for quick tests of long contexts
    SHAPES["llama-3.2-1b"], n_layers=8, width=1024, ffn_width=4096, n_heads=16, n_kv_heads=4, n_vocab=32064
)
SHAPES["glm-4.7-flash-4l"] = replace(SHAPES["glm-4.7-flash"], n_layers=4)  # 1.7 GB in Q4_K_M, not 18
SHAPES["qwen3.5-35b-a3b-4l"] = replace(SHAPES["qwen3.5-35b-a3b"], n_layers=4)  # 2.7 GB in Q4_K_M
