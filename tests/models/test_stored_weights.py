"""Files that store the same model in other ways: scaled, rotated, or with a tensor for each expert."""

import logging
import re
from functools import reduce

import numpy as np
import pytest

from refllm.backends import open_backend
from refllm.backends.cpu import backend
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import open_model, write_gguf
from refllm.models import load_model
from refllm.quant import PackedTensor, dequantize, quantize, random_tensor
from refllm.tools.diff import diff
from tests.logits import kl, our_logits, peer_logits
from tests.outside import peer_path
from tests.tiny_models import tiny_model

TOKENS = np.random.default_rng(0).integers(200, size=40)
MATRICES = re.compile(
    r"(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down|gate_up)(_exps|_shexp)?|ssm_out)\.weight"
)
BLOCK_SIZE = 64
ROTATED = [("qwen35moe", {"optional": ("output.weight",)}), ("qwen3", {"optional": ()})]  # the second is tied
SCALED = [("qwen35moe", {}, "NVFP4"), ("mixtral", {"optional": ("attn_qkv.weight",)}, "F8_E4M3")]


def rewritten(path, name, tensors, keys=None):
    """A copy in which these tensors are added, replaced or, if None, removed."""
    file = open_model(path)
    for key, value in (keys or {}).items():
        file.set(key, value)
    kept = {name: tensor for name, tensor in (file.tensors | tensors).items() if tensor is not None}
    write_gguf(path.with_name(name), file.metadata, kept, file.metadata_types)
    return path.with_name(name)


def f32(name, values):
    return {name: quantize(np.ascontiguousarray(values, np.float32), "F32", name=name)}


def exact(path):
    return our_logits(path, TOKENS, "reference", threads=1, cache_type="f32")


def scaled_and_plain(path, type_name):
    """As NVIDIA's checkpoints are converted, and the same weights multiplied out."""
    rng = np.random.default_rng(0)
    scaled, plain = {}, {}
    for name, tensor in open_model(path).tensors.items():
        if MATRICES.search(name):
            stem = name.removesuffix(".weight")
            scales = rng.uniform(0.01, 0.05, tensor.shape[:-2] or 1).astype(np.float32)
            factors = scales.reshape(-1, *[1] * (len(tensor.shape) - 1))
            scaled[name] = random_tensor(type_name, tensor.shape, rng, 30 / tensor.shape[-1] ** 0.5, name)
            scaled |= f32(f"{stem}.scale", scales)
            plain |= f32(name, dequantize(scaled[name]) * factors)
            if "gate_up" not in name:  # llama.cpp has no place for that one
                scaled |= f32(f"{stem}.input_scale", 3 * scales)
            if stem.endswith(("attn_k", "attn_v")):
                scaled |= f32(f"{stem}.{stem[-1]}_scale", [0.25])
    return rewritten(path, "scaled.gguf", scaled), rewritten(path, "plain.gguf", plain)


def rotated(path, **changes):
    """Folds in an explicit matrix, so it shares no code with the op."""
    tensors = open_model(path).tensors
    names = [name for name in tensors if MATRICES.search(name) or name == "output.weight"]
    widths = sorted({tensors[name].shape[-1] for name in names})
    signs = {width: np.random.default_rng(width).choice([-1, 1], width) for width in widths}
    sylvester = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6) / BLOCK_SIZE**0.5
    folded = {}
    for name in [*names, "token_embd.weight"]:
        values = dequantize(tensors[name])
        if "ssm_out" in name:  # 8 value heads on 2 key heads
            values = values.reshape(len(values), 8, -1)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(values.shape)
        blocks = (values * signs[values.shape[-1]]).reshape(-1, BLOCK_SIZE)
        folded |= f32(name, (blocks @ sylvester).reshape(values.shape))
    tied = "output.weight" not in tensors
    keys = {
        "version": 2 if tied else 1,
        "tied_output": tied,
        "block_size": BLOCK_SIZE,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": np.array(widths, np.int32),
        "sign_values": np.concatenate(list(signs.values()), dtype=np.int32),
        "weight_names": names,
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": True,
    }
    keys = {f"prism.hadamard.{key}": value for key, value in (keys | changes).items()}
    return rewritten(path, "rotated.gguf", folded, keys)


def separate_experts(path):
    tensors = {}
    for name, stack in open_model(path).tensors.items():
        if "_exps" in name:
            tensors[name] = None
            for expert, data in enumerate(stack.data.reshape(stack.shape[0], -1)):
                own = name.replace("_exps", f".{expert}")
                tensors[own] = PackedTensor(stack.format, stack.shape[1:], data, own)
    return rewritten(path, "separate.gguf", tensors)


@pytest.mark.parametrize(("like", "changes", "type_name"), SCALED)
def test_scale_tensors_multiply_their_matrices(like, changes, type_name, tmp_path):
    scaled, plain = scaled_and_plain(tiny_model(tmp_path / "m.gguf", like=like, **changes), type_name)
    assert kl(exact(plain), exact(scaled)).mean() < 1e-9


@pytest.mark.slow
def test_scaled_experts_run_on_the_cpu(tmp_path):
    scaled, plain = scaled_and_plain(tiny_model(tmp_path / "m.gguf", like="mixtral"), "NVFP4")
    assert np.median(kl(exact(plain), our_logits(scaled, TOKENS, threads=1))) < 5e-3


def test_a_calibration_scale_without_its_matrix_is_refused(tmp_path):
    path = rewritten(tiny_model(tmp_path / "m.gguf"), "stray.gguf", f32("blk.0.ffn_up_exps.input_scale", [1]))
    with pytest.raises(UnsupportedError, match=r"would ignore: blk\.0\.ffn_up_exps\.input_scale"):
        exact(path)


@pytest.mark.parametrize("on", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("like", "changes"), ROTATED)
def test_rotated_weights_give_the_logits_of_the_plain_ones(like, changes, on, tmp_path, caplog):
    plain = tiny_model(tmp_path / "m.gguf", like=like, **changes)
    with caplog.at_level(logging.INFO):
        found = our_logits(rotated(plain), TOKENS, on, threads=1, cache_type="f32")
    assert kl(exact(plain), found).mean() < 1e-8
    assert "cannot be recorded" not in caplog.text


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"version": 3}, UnsupportedError, "version = 3"),
        ({"version": 2}, ModelFileError, "version 2 and tied_output"),
        ({"transform": "fourier"}, UnsupportedError, "'fourier'"),
        ({"sign_mode": "seeded"}, UnsupportedError, "'seeded'"),
        ({"seed": 1}, UnsupportedError, r"hadamard\.seed"),
        ({"block_size": 48}, ModelFileError, "block size is 48"),
        ({"sign_values": np.ones(5, np.int32)}, ModelFileError, "sign_values"),
        ({"sign_widths": np.array([768], np.int32)}, ModelFileError, "sign_widths lacks 256"),
        ({"weight_names": ["blk.0.attn_norm.weight"]}, UnsupportedError, "attn_norm"),
        ({"weight_names": ["blk.9.attn_q.weight"]}, ModelFileError, r"blk\.9"),
    ],
)
def test_a_rotation_that_cannot_be_followed_is_refused_by_name(changes, error, message, tmp_path):
    plain = tiny_model(tmp_path / "m.gguf", n_layers=1)
    with pytest.raises(error, match=message):
        exact(rotated(plain, **changes))


@pytest.mark.parametrize("on", ["reference", "cpu", "cpu, from the mapping"])
def test_separate_expert_matrices_give_the_bits_of_stacked_ones(on, tmp_path, monkeypatch):
    stacked = tiny_model(tmp_path / "m.gguf", "Q8_0", like="mixtral")
    name, _, streamed = on.partition(",")
    expected = our_logits(stacked, TOKENS, name, threads=1)
    if streamed:
        monkeypatch.setattr(backend, "usable_memory", lambda: 1000)
    assert np.array_equal(our_logits(separate_experts(stacked), TOKENS, name, threads=1), expected)


def test_separate_expert_matrices_must_be_complete_and_alike(tmp_path):
    path = separate_experts(tiny_model(tmp_path / "m.gguf", "Q8_0", like="mixtral"))
    name = "blk.1.ffn_up.4.weight"
    with open_backend("reference", 1) as reference:
        with pytest.raises(ModelFileError, match=name):
            load_model(open_model(rewritten(path, "lacking.gguf", {name: None})), reference)
        with pytest.raises(UnsupportedError, match=name):
            load_model(open_model(rewritten(path, "mixed.gguf", f32(name, np.ones((256, 256))))), reference)


@pytest.mark.peer
@pytest.mark.parametrize("case", [*ROTATED, *SCALED], ids=str)
def test_llama_cpp_reads_these_files_alike(case, tmp_path):
    path = tiny_model(tmp_path / "m.gguf", like=case[0], **case[1])
    path = rotated(path) if case in ROTATED else scaled_and_plain(path, "F32")[0]
    assert kl(peer_logits(path, TOKENS, "exact"), exact(path)).mean() < 1e-9
    assert not diff(path, "llama.cpp", llama_cpp=peer_path("build"), threads=1).first_fault
