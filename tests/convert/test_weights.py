import hashlib
import json
import math

import gguf
import numpy as np
import pytest

from refllm.cli.main import main
from refllm.convert import convert_model
from refllm.errors import InvalidInputError, ModelFileError, RefllmError, UnsupportedError
from refllm.files import open_model
from refllm.files.safetensors import read_safetensors
from refllm.quant import dequantize
from tests.convert.checkpoints import (
    CONFIG,
    checkpoint_files,
    hf_weights,
    safetensors,
    spm_files,
    write_files,
)
from tests.files.raw_files import count_refusals, mutations
from tests.logits import exact_logits, kl, our_logits
from tests.outside import run_peer
from tests.real_models import smollm2

TOKENS = np.random.default_rng(0).integers(0, 300, 40).tolist()
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LINEAR = {"type": "linear", "factor": 2}


def hugging_face_logits(weights, tokens):
    """The checkpoint run by Hugging Face's conventions, in which RoPE pairs the two halves of a head."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    def heads(x, name):
        split = linear(x, name).reshape(len(x), -1, 32).swapaxes(0, 1)
        return split.repeat(4 // len(split), axis=0)

    def rotate(x):
        turned = (x[..., :16] + 1j * x[..., 16:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    angles = np.outer(range(len(tokens)), CONFIG["rope_theta"] ** -(np.arange(16) / 16))
    x = weights["model.embed_tokens.weight"][tokens].astype(np.float64)
    for layer in ("model.layers.0", "model.layers.1"):
        q, k, v = (heads(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.{n}_proj") for n in "qkv")
        scores = np.tril(np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / math.sqrt(32)))
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(x), -1)
        x = x + linear(mixed, f"{layer}.self_attn.o_proj")
        gate, up = (
            linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.{n}_proj")
            for n in ("gate", "up")
        )
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


@pytest.mark.parametrize(("biases", "shards"), [(False, 1), (True, 3)])
def test_the_converted_model_computes_what_the_checkpoint_does(convert, biases, shards):
    weights = hf_weights(biases)
    logits = our_logits(convert(weights=weights, shards=shards).path, TOKENS, "reference", cache_type="f32")
    assert kl(hugging_face_logits(weights, TOKENS), logits).mean() < 1e-9


@pytest.mark.parametrize(("outtype", "file_type"), [("f16", 1), ("bf16", 32), ("Q8_0", 7)])
def test_matrices_take_the_type_and_vectors_stay_f32(convert, outtype, file_type):
    model, exact = convert(outtype), convert("f32")
    assert model.metadata["general.file_type"] == file_type
    for name, tensor in model.tensors.items():
        kind = gguf.GGMLQuantizationType[outtype.upper() if len(tensor.shape) == 2 else "F32"]
        assert tensor.data.tobytes() == gguf.quantize(dequantize(exact.tensors[name]), kind).tobytes()


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
def test_auto_keeps_the_checkpoints_bytes(convert, dtype):
    model = convert("auto", dtype=dtype)
    stored = read_safetensors(model.path.with_name("model.safetensors"))["lm_head.weight"]
    output = model.tensors["output.weight"]
    assert (output.format.name, output.data.tobytes()) == (dtype, stored.data.tobytes())


def test_large_tensors_are_the_same_when_encoded_in_runs(convert, monkeypatch):
    whole = convert("q8_0")
    monkeypatch.setattr("refllm.convert.weights._CHUNK_WEIGHTS", 64 * 7)
    for name, tensor in convert("q8_0").tensors.items():
        assert tensor.data.tobytes() == whole.tensors[name].data.tobytes()


def test_rows_that_do_not_fill_a_block_fall_back_to_f16(convert):
    weights = {
        name: w[:, :40] if "down" in name else w[:40] if "mlp" in name else w
        for name, w in hf_weights().items()
    }
    tensors = convert("q8_0", weights=weights, intermediate_size=40).tensors
    assert [tensors[f"blk.0.ffn_{role}.weight"].format.name for role in ("up", "down")] == ["Q8_0", "F16"]


def test_only_a_tied_model_may_lack_its_head(convert):
    weights = {name: values for name, values in hf_weights().items() if name != "lm_head.weight"}
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(16, np.float32)
    assert "output.weight" not in convert(weights=weights, tie_word_embeddings=True).tensors
    with pytest.raises(ModelFileError, match=r"lacks the tensor lm_head\.weight"):
        convert(weights=weights)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"rope_scaling": LINEAR}, {"rope.scaling.type": "linear", "rope.scaling.factor": 2}),
        (
            {"rope_scaling": YARN},
            {"rope.scaling.original_context_length": 128, "rope.scaling.attn_factor": None},
        ),
        ({"rope_scaling": YARN | {"attention_factor": 1}}, {"rope.scaling.attn_factor": 1 / 1.1386294}),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 7}}, {"rope.freq_base": 7}),
        ({"architectures": ["MistralForCausalLM"], "sliding_window": 100}, {"context_length": 100}),
    ],
)
def test_position_settings_carry_over(convert, config, expected):
    metadata = convert(**config).metadata
    assert {key: metadata.get(f"llama.{key}") for key in expected} == pytest.approx(expected)


def test_llama3_scaling_becomes_a_tensor_of_divisors(convert):
    divisors = dequantize(convert(rope_scaling=LLAMA3).tensors["rope_freqs.weight"])
    # In 128 positions, pairs 4 and 5 turn 2.4226 and 1.4226 times: between the limits of 1 and 4.
    blended = [1 / (kept + (1 - kept) / 8) for kept in (1.4226 / 3, 0.4226 / 3)]
    np.testing.assert_allclose(divisors, [1] * 4 + blended + [8] * 10, rtol=1e-3)


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"architectures": ["FooForCausalLM"]}, UnsupportedError, "FooForCausalLM; supported: Llama"),
        ({"hidden_act": "gelu"}, UnsupportedError, "hidden_act = 'gelu'"),
        ({"quantization_config": {"bits": 4}}, UnsupportedError, "quantized weights"),
        ({"partial_rotary_factor": 0.5}, UnsupportedError, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "longrope"}}, UnsupportedError, "longrope"),
        ({"rope_scaling": YARN | {"beta_fast": 8}}, UnsupportedError, "beta_fast"),
        ({"num_hidden_layers": 1}, UnsupportedError, "model.layers.1.*has no place"),
        ({"num_hidden_layers": 2**31 - 1}, ModelFileError, "lacks the tensor model.layers.2"),
        ({"num_key_value_heads": 4}, ModelFileError, r"k_proj.weight has shape \(64, 64\).*\(128, 64\)"),
        ({"hidden_size": None}, ModelFileError, "config.json lacks hidden_size"),
        ({"hidden_size": "64"}, ModelFileError, "hidden_size should be of type int"),
        ({"num_attention_heads": 0}, ModelFileError, "num_attention_heads is 0"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(convert, config, error, message):
    with pytest.raises(error, match=message):
        convert(**config)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config.json": None}, "has no config.json"),
        ({"config.json": b"{"}, "config.json is not valid JSON"),
        ({"tokenizer.json": None}, "neither tokenizer.json nor tokenizer.model"),
        ({"model-00002-of-00002.safetensors": None}, "model-00002-of-00002.safetensors is missing"),
        ({"model-00002-of-00002.safetensors": b"version https://git-lfs"}, "Git LFS pointer"),
        ({"model-00002-of-00002.safetensors": safetensors(hf_weights())[:-1]}, "incomplete"),
        ({"model.safetensors.index.json": b'{"weight_map": {"a": "../b"}}'}, "outside its folder"),
        ({"model.safetensors.index.json": None}, "model.safetensors is missing"),
    ],
)
def test_a_missing_or_damaged_file_is_named(convert, changes, message):
    with pytest.raises(ModelFileError, match=message):
        convert(files={name: data for name, data in (checkpoint_files(shards=2) | changes).items() if data})


def test_a_config_saved_by_notepad_converts(convert):
    text = json.dumps(CONFIG, indent=1).replace("\n", "\r\n")
    assert (
        convert(files=checkpoint_files() | {"config.json": text.encode("utf-16")}).get(
            "llama.block_count", int
        )
        == 2
    )


@pytest.mark.parametrize(("value", "outtype"), [(np.nan, "f32"), (1e6, "f16")])
def test_a_weight_that_cannot_be_stored_is_named_and_nothing_is_written(convert, tmp_path, value, outtype):
    weights = hf_weights()
    weights["model.layers.1.mlp.up_proj.weight"][3, 4] = value
    with pytest.raises(InvalidInputError, match=r"blk\.1\.ffn_up\.weight"):
        convert(outtype, weights=weights)
    assert not list(tmp_path.rglob("out.gguf*"))


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_the_output_never_replaces_an_input(tmp_path, name):
    files = checkpoint_files()
    with pytest.raises(InvalidInputError, match="also an input"):
        convert_model(write_files(tmp_path, files), tmp_path / name)
    assert (tmp_path / name).read_bytes() == files[name]


def test_damaged_safetensors_give_only_clean_errors(tmp_path):
    data = safetensors({"a": np.ones((2, 3), np.float32), "b": np.ones(4, np.float32)})
    refused = count_refusals(
        tmp_path,
        mutations(data, 500, len(data)),
        lambda path: [t.packed() for t in read_safetensors(path).values()],
    )
    assert 250 < refused < 500


def test_any_json_value_in_any_place_gives_only_clean_errors(tmp_path):
    files, rng, refused = checkpoint_files(rope_scaling=YARN), np.random.default_rng(0), 0
    oddities = [None, True, -1, 0, 2**70, 1e300, math.nan, "", "\ud800", [], [[]], [1], {}, {"type": []}]
    for _ in range(200):
        name = rng.choice(["config.json", "tokenizer.json", "tokenizer_config.json"])
        parent = document = json.loads(files[name])
        while True:
            key = (
                list(parent)[rng.integers(len(parent))]
                if isinstance(parent, dict)
                else rng.integers(len(parent))
            )
            if not isinstance(parent[key], dict | list) or rng.random() < 0.3:
                break
            parent = parent[key]
        parent[key] = oddities[rng.integers(len(oddities))]
        try:
            convert_model(
                write_files(tmp_path, files | {name: json.dumps(document).encode()}), tmp_path / "out"
            )
        except RefllmError:
            refused += 1
    assert 50 < refused < 200


def test_the_command_takes_quantizes_type_names(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path / "tiny", checkpoint_files(dtype="BF16"))
    assert main(["convert", "tiny", "--outtype", "q4_0"]) == main(["convert", "tiny/"]) == 0
    assert capsys.readouterr().out.split() == ["tiny-Q4_0.gguf", "tiny.gguf"]
    assert main(["quantize", "tiny.gguf", "two-steps.gguf", "Q4_0"]) == 0
    assert (tmp_path / "tiny-Q4_0.gguf").read_bytes() == (tmp_path / "two-steps.gguf").read_bytes()
    for arguments, message in [
        (["tiny"], "tiny.gguf exists"),
        (["tiny", "--outtype", "q9"], "q9"),
        (["gone"], "gone"),
        (["/no/such/folder"], "/no/such/folder does not exist"),
    ]:
        assert main(["convert", *arguments]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.peer
@pytest.mark.parametrize("scaling", [None, LINEAR, YARN, YARN | {"attention_factor": 1.5}, LLAMA3])
def test_llama_cpp_runs_the_result_as_we_do(convert, scaling):
    path = convert(weights=hf_weights(biases=True), tokenizer=spm_files(), rope_scaling=scaling).path
    assert (
        kl(exact_logits(path, TOKENS), our_logits(path, TOKENS, "reference", cache_type="f32")).mean() < 1e-9
    )


@pytest.mark.real
@pytest.mark.parametrize(("outtype", "digest"), [("F16", "60d372bb6c2ef801"), ("Q8_0", "ad33b4edbacdf3d7")])
def test_smollm2_has_the_tensors_and_vocabulary_of_upstreams_converter(outtype, digest):
    """The digests are of the files that convert_hf_to_gguf.py writes."""
    assert content_digest(smollm2(outtype)) == digest


@pytest.mark.real
@pytest.mark.peer
def test_llama_cpp_answers_with_converted_smollm2():
    options = "-p", "The capital of France is", "-n", 2, "--temp", 0, "-no-cnv"
    assert b"France is Paris" in run_peer("llama-completion", "-m", smollm2(), *options, input=b"").stdout


def content_digest(path):
    model, digest = open_model(path), hashlib.sha256()
    for name, tensor in sorted(model.tensors.items()):
        digest.update(f"{name} {tensor.format.name} {tensor.shape}".encode() + tensor.data.tobytes())
    for key in ("tokens", "token_type", "merges", "pre", "bos_token_id", "eos_token_id"):
        digest.update(
            json.dumps(np.asarray(model.metadata[f"tokenizer.ggml.{key}"], object).tolist()).encode()
        )
    return digest.hexdigest()[:16]
