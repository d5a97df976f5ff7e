"""Model files with one planted fault each, as a converter or quantizer might write them."""

from dataclasses import dataclass, replace

import numpy as np

from refllm.files import open_model, write_gguf
from refllm.quant import dequantize, quantize


@dataclass(frozen=True)
class FileFault:
    plant: object  # changes an open file
    like: str
    part: str
    name: str  # a part of the failing check's name
    cause: str | None  # a part of what the check says; None if there is no more to say than where


FILE_FAULTS = []


def planted(part, name, cause, like="llama"):
    return lambda plant: FILE_FAULTS.append(FileFault(plant, like, part, name, cause)) or plant


def with_fault(fault, sound):
    file = replace(sound, metadata=dict(sound.metadata), tensors=dict(sound.tensors))
    file.metadata_types = dict(sound.metadata_types)
    fault.plant(file)
    return file


def write_faulty(fault, sound, path):
    file = with_fault(fault, open_model(sound))
    types = {key: kind for key, kind in file.metadata_types.items() if key in file.metadata}
    write_gguf(path, file.metadata, file.tensors, types)
    return path


def edit(file, name, change):
    old = file.tensor(name)
    file.tensors[old.name] = quantize(change(dequantize(old)), old.format, name=old.name)


@planted("metadata", "rope.freq_base", "is 1234")
def wrong_rope_base(file):
    file.set("llama.rope.freq_base", 1234.0)


@planted("metadata", "epsilon", "is 0.01")
def wrong_eps(file):
    file.set("llama.attention.layer_norm_rms_epsilon", 0.01)


@planted("metadata", "rope.scaling.factor", "is missing", like="arcee")
def lost_rope_scaling(file):
    del file.metadata["arcee.rope.scaling.factor"]


@planted("metadata", "sliding_window", "is 4096", like="gemma3")
def wrong_window(file):
    file.set("gemma3.attention.sliding_window", 4096)


@planted("metadata", "expert_used_count", "is 1", like="mixtral")
def too_few_experts(file):
    file.set("llama.expert_used_count", 1)


@planted("tokenizer", "", "tokenizer.ggml.add_bos_token = False")
def adds_bos(file):
    file.set("tokenizer.ggml.add_bos_token", True)


@planted("tokenizer", "merges", "have")
def merges_out_of_order(file):
    first, second, *rest = file.metadata["tokenizer.ggml.merges"]
    file.set("tokenizer.ggml.merges", [second, first, *rest])


@planted("tokenizer", "<|im_start|>", "not a control token")
def marker_is_ordinary_text(file):
    types = file.metadata["tokenizer.ggml.token_type"].copy()
    types[1] = 1
    file.set("tokenizer.ggml.token_type", types)


@planted("chat template", "a chat with", "gives")
def template_lacks_a_newline(file):
    template = file.metadata["tokenizer.chat_template"]
    file.set(
        "tokenizer.chat_template",
        template.replace("assistant\\n", "assistant").replace("assistant\n", "assistant"),
    )


@planted("chat template", "chat_template", "is missing")
def no_template(file):
    del file.metadata["tokenizer.chat_template"]


@planted("end tokens", "70", "ends generation")
def wrong_eos(file):
    file.set("tokenizer.ggml.eos_token_id", 70)


@planted("weights", "blk.1.attn_q", "Hugging Face's order")
def unpermuted_queries(file):
    n_heads = file.metadata["llama.attention.head_count"]
    rows = np.arange(file.tensor("blk.1.attn_q").shape[0]).reshape(n_heads, -1)
    order = np.hstack([rows[:, 0::2], rows[:, 1::2]]).ravel()
    file.tensors["blk.1.attn_q.weight"] = file.tensor("blk.1.attn_q").take_rows(order)


@planted("weights", "blk.0.ffn_gate", "the source's blk.0.ffn_up.weight")
def gate_and_up_swapped(file):
    gate, up = "blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"
    file.tensors |= {gate: replace(file.tensors[up], name=gate), up: replace(file.tensors[gate], name=up)}


@planted("weights", "blk.1.attn_output", "transposed")
def transposed_matrix(file):
    edit(file, "blk.1.attn_output", lambda weights: weights.T.reshape(weights.shape))


@planted("weights", "blk.2.ffn_norm", "minus 1", like="gemma3")
def norm_lacks_its_one(file):
    edit(file, "blk.2.ffn_norm", lambda weights: weights - 1)


@planted("weights", "blk.1.ffn_down", "times 1.")
def scaled_matrix(file):
    edit(file, "blk.1.ffn_down", lambda weights: weights * 1.1)


@planted("weights", "blk.0.attn_k.bias", "is missing", like="qwen2")
def lost_bias(file):
    del file.tensors["blk.0.attn_k.bias"]


@planted("weights", "blk.1.ffn_up", "row 100, column 0")
def one_zeroed_block(file):
    old = file.tensor("blk.1.ffn_up")
    new = file.tensors[old.name] = replace(old, data=old.data.copy())
    new.blocks[100, : max(1, 32 // old.format.block_size)].view(np.uint8)[:] = 0


@planted("weights", "blk.1.ffn_up", "NaN")
def one_nan(file):
    old = file.tensor("blk.1.ffn_up")
    new = file.tensors[old.name] = replace(old, data=old.data.copy())
    new.blocks[3, :1].view(np.uint8)[:] = 255


@planted("weights", "blk.0.ffn_up_exps", "experts in another order", like="mixtral")
def experts_out_of_order(file):
    edit(file, "blk.0.ffn_up_exps", lambda weights: weights[::-1])


@planted("weights", "blk.0.ssm_a", "A_log", like="qwen35")
def decay_left_as_its_logarithm(file):
    edit(file, "blk.0.ssm_a", lambda rates: np.log(-rates))


@planted("weights", "blk.1.attn_k_b", "transposed", like="deepseek2")
def absorbed_keys_not_transposed(file):
    edit(file, "blk.1.attn_k_b", lambda weights: weights.swapaxes(1, 2).reshape(weights.shape))
