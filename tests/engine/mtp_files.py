"""Tiny checkpoints with an MTP block. transformers saves none, so it is added under the published names."""

from refllm.convert import convert_model
from tests.models.hf_models import stored_layout, write_checkpoint


def mtp_checkpoint(folder, name):
    layout = stored_layout(name)
    config = layout["config"].get("text_config", layout["config"])
    n_layers, V, D = (config[key] for key in ("num_hidden_layers", "vocab_size", "hidden_size"))
    last = max(tensor.partition("self_attn.")[0] for tensor in layout["shapes"] if ".self_attn." in tensor)
    layer = {key.removeprefix(last): shape for key, shape in layout["shapes"].items() if key.startswith(last)}
    if name.startswith("qwen"):
        config["mtp_num_hidden_layers"] = 1
        block = {f"layers.0.{key}": shape for key, shape in layer.items()} | {"fc.weight": (D, 2 * D)}
        block |= {f"{norm}.weight": (D,) for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
        prefix = "mtp."
    else:
        config["num_nextn_predict_layers"] = 1
        block = layer | {"eh_proj.weight": (D, 2 * D)}
        block |= {f"{norm}.weight": (D,) for norm in ("enorm", "hnorm", "shared_head.norm")}
        block |= {f"{table}.weight": (V, D) for table in ("embed_tokens", "shared_head.head")}
        prefix = f"model.layers.{n_layers}."
    layout["shapes"] |= {prefix + key: shape for key, shape in block.items()}
    return write_checkpoint(folder, layout)


def mtp_model(folder, name="qwen35", outtype="F32"):
    return convert_model(mtp_checkpoint(folder, name), folder / "model.gguf", outtype)
