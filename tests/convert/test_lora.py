"""LoRA end to end. Offline, the oracle is the checkpoint with B @ A added before it is converted."""

import json
import re

import numpy as np
import pytest

from refllm import Llama
from refllm.cli.main import main
from refllm.convert import convert_adapter, convert_model, merge_adapters, resolve_model
from refllm.errors import DownloadError, InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import open_model
from refllm.files.safetensors import read_safetensors
from refllm.quant import dequantize
from tests.convert.checkpoints import safetensors, write_files
from tests.logits import exact_logits, kl, peer_logits
from tests.models.hf_models import (
    TOKENS,
    stored_layout,
    transformers_logits,
    transformers_model,
    write_checkpoint,
)

RANK = 4
ALPHA = 6
LINEAR = r"(_proj(_\w+)?|c_attn|c_fc)$"


@pytest.fixture(autouse=True)
def own_conversions(tmp_path, monkeypatch):
    monkeypatch.setattr("refllm.files.stored_models.cache_dir", lambda name: tmp_path / name)


def logits(path, lora=None, scale=1.0):
    options = {"backend": "reference", "type_k": "f32", "type_v": "f32", "n_threads": 1, "verbose": False}
    with Llama(str(path), n_ctx=128, logits_all=True, lora_path=lora, lora_scale=scale, **options) as llm:
        llm.eval(TOKENS.tolist())
        return np.array(llm.scores[: len(TOKENS)])


def distance(a, b):
    return float(np.mean(kl(a, b)))


class Tuned:
    """A tiny base model, an adapter for it, and `expected`: the same sum, made in the checkpoint."""

    def __init__(self, folder, name="llama-3", targets=LINEAR, scale_of=None, trained=(), **config):
        self.checkpoint = write_checkpoint(folder / "base", stored_layout(name))
        self.base = convert_model(self.checkpoint, folder / "base.gguf", "F32")
        stored = read_safetensors(self.checkpoint / "model.safetensors")
        weights = {key: dequantize(tensor.packed()) for key, tensor in stored.items()}
        rng = np.random.default_rng(0)
        self.tensors = {}
        for key, weight in weights.items():
            module = key.removesuffix(".weight")
            prefix = f"base_model.model.{module}"
            if module in trained:
                weight += rng.normal(0, 0.1, weight.shape)
                self.tensors[f"{prefix}.weight"] = weight
            elif weight.ndim == 2 and re.search(targets, module):
                is_table = "embed_tokens" in module
                matrix = weight.T if is_table or name == "gpt2" else weight  # [out, in]
                a, b = (
                    rng.normal(0, 0.08, s).astype("f") for s in [(RANK, matrix.shape[1]), (len(matrix), RANK)]
                )
                matrix += (scale_of(module) if scale_of else ALPHA / RANK) * b @ a
                spelling = ".lora_embedding_{}" if is_table else ".lora_{}.weight"
                self.tensors |= {prefix + spelling.format("A"): a, prefix + spelling.format("B"): b}
        self.config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, **config}
        self.config.setdefault("base_model_name_or_path", str(self.checkpoint))
        self.adapter = folder / "adapter"
        self.save()
        summed = write_checkpoint(folder / "summed", stored_layout(name))
        write_files(summed, {"model.safetensors": safetensors(weights)})
        self.expected = logits(convert_model(summed, folder / "summed.gguf", "F32"))
        assert distance(self.expected, logits(self.base)) > 1e-3

    def save(self):
        files = {"adapter_config.json": json.dumps(self.config).encode()}
        write_files(self.adapter, files | {"adapter_model.safetensors": safetensors(self.tensors)})
        return files | {"adapter_model.safetensors": safetensors(self.tensors)}


@pytest.mark.parametrize("name", ["llama-3", "qwen2", "gemma3-vision", "phi3-short", "qwen35", "gpt2"])
def test_a_folder_its_conversion_and_the_merge_all_give_the_sum(tmp_path, name):
    tuned = Tuned(tmp_path, name)
    converted = convert_adapter(tuned.adapter, tmp_path / "lora.gguf")
    merged = merge_adapters(tuned.base, [(tuned.adapter, 1.0)], tmp_path / "merged.gguf")
    for found in (logits(tuned.base, tuned.adapter), logits(tuned.base, converted), logits(merged)):
        assert distance(tuned.expected, found) < 1e-8


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "scale_of": lambda module: ALPHA / RANK**0.5},
        {
            "alpha_pattern": {"1.mlp.up_proj": 20},
            "scale_of": lambda m: (20 if "1.mlp.up" in m else ALPHA) / RANK,
        },
        {"targets": "embed_tokens|lm_head"},
        {"base_model_name_or_path": "/on/the/training/machine"},
    ],
    ids=["rsLoRA", "alpha_pattern", "embeddings", "base config from the GGUF"],
)
def test_peft_options(tmp_path, options):
    tuned = Tuned(tmp_path, **options)
    assert distance(tuned.expected, logits(tuned.base, tuned.adapter)) < 1e-8


def test_tensors_trained_in_full_can_only_be_merged(tmp_path):
    tuned = Tuned(tmp_path, trained=("lm_head", "model.embed_tokens", "model.norm"))
    with pytest.raises(UnsupportedError, match=r"replaces all of output\.weight.*refllm convert BASE --lora"):
        logits(tuned.base, tuned.adapter)
    with pytest.raises(InvalidInputError, match="cannot be scaled"):
        merge_adapters(tuned.base, [(tuned.adapter, 0.5)], tmp_path / "merged.gguf")
    merged = merge_adapters(tuned.checkpoint, [(tuned.adapter, 1)], tmp_path / "merged.gguf")
    assert distance(tuned.expected, logits(merged)) < 1e-8


def test_a_merge_takes_the_chat_template_that_the_adapter_was_tuned_with(tmp_path):
    tuned = Tuned(tmp_path)
    key = "tokenizer.chat_template"

    def template(*flags):
        command = ["convert", tuned.base, "--lora", tuned.adapter, "-o", tmp_path / "merged.gguf", *flags]
        assert main(list(map(str, command))) == 0
        return open_model(tmp_path / "merged.gguf").metadata.get(key)

    assert template() == open_model(tuned.base).metadata.get(key)
    write_files(tuned.adapter, {"tokenizer_config.json": b'{"chat_template": "older"}'})
    assert template() == "older"
    write_files(tuned.adapter, {"chat_template.jinja": b"newer"})
    assert template() == "newer"
    assert template("--override-kv", f"{key}=str:mine") == "mine"


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("refllm.convert.adapters._CHUNK_WEIGHTS", 1000)
    monkeypatch.chdir(tmp_path)
    tuned = Tuned(tmp_path, base_model_name_or_path="")

    def convert(line, status=0):
        assert main(["convert", *line.split()]) == status
        return capsys.readouterr()

    assert "--base FOLDER_OR_REPO" in convert("adapter", status=1).err
    assert "also an input" in convert("adapter --base base.gguf -o base.gguf", status=1).err
    assert "is not one" in convert("base --base base -o x.gguf", status=1).err
    assert convert("adapter --base base.gguf --outtype f16").out == "adapter-F16.gguf\n"
    assert {tensor.format.name for tensor in open_model("adapter-F16.gguf").tensors.values()} == {"F16"}
    convert("adapter --base base")
    convert("base.gguf --lora-scaled adapter:0.25 --lora-scaled adapter.gguf:0.75")
    assert distance(tuned.expected, logits("base-merged.gguf")) < 1e-8
    assert "also an input" in convert("base.gguf --lora adapter.gguf -o adapter.gguf", status=1).err

    convert("base --lora adapter --outtype q8_0")
    convert("base --outtype q8_0")
    convert("base-Q8_0.gguf --lora adapter")
    types = {name: t.format.name for name, t in open_model("base-Q8_0-merged.gguf").tensors.items()}
    assert (types["blk.0.attn_q.weight"], types["output.weight"]) == ("F16", "Q8_0")
    assert open_model("base-merged-Q8_0.gguf").tensors["blk.0.attn_q.weight"].format.name == "Q8_0"
    unadapted = distance(tuned.expected, logits("base-Q8_0.gguf"))
    for path in ("base-merged-Q8_0.gguf", "base-Q8_0-merged.gguf"):
        assert distance(tuned.expected, logits(path)) < unadapted / 20
    with pytest.raises(ModelFileError, match="pass it with --lora"):
        resolve_model("adapter")


def test_an_adapter_on_the_hub_needs_only_its_base_models_config(hub, tmp_path):
    tuned = Tuned(tmp_path, base_model_name_or_path="me/base-4bit")
    config = json.loads((tuned.checkpoint / "config.json").read_text()) | {"quantization_config": {"bits": 4}}
    hub.repos = {"me/lora": tuned.save()}
    hub.repos["me/base-4bit"] = {"config.json": json.dumps(config).encode(), "model.safetensors": b"large"}
    with pytest.raises(DownloadError, match="is a LoRA adapter"):
        resolve_model(repo="me/lora")
    assert main(["convert", "me/lora", "-o", str(tmp_path / "lora.gguf")]) == 0
    assert ("model.safetensors", 0) not in hub.sent
    assert distance(tuned.expected, logits(tuned.base, tmp_path / "lora.gguf")) < 1e-8


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "pissa"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({}, {f"{Q}.lora_magnitude_vector": (192,)}, "cannot place"),
        ({}, {f"{Q}.lora_B.weight": None}, "other half"),
        ({}, {f"{Q}.lora_B.weight": (192, 5)}, "do not multiply"),
        ({}, {f"{Q}.lora_B.weight": (64, RANK)}, "another model"),
        ({}, {"base_model.model.model.embed_tokens.base_layer.weight": (999, 96)}, "999 tokens"),
    ],
)
def test_what_is_not_plain_lora_for_this_model_is_refused(tmp_path, config, tensors, message):
    tuned = Tuned(tmp_path, **config)
    for name, shape in tensors.items():
        tuned.tensors.pop(name, None)
        tuned.tensors |= {name: np.zeros(shape, "f")} if shape else {}
    tuned.save()
    with pytest.raises((UnsupportedError, ModelFileError), match=message):
        convert_adapter(tuned.adapter, tmp_path / "lora.gguf")


def peft_model(name, folder, safe=True, **options):
    """Saves an adapter with PEFT itself, and returns the base's GGUF, the adapter's folder and its logits."""
    import peft
    import torch

    model, _ = transformers_model(name, folder / "base")
    base = convert_model(folder / "base", folder / "base.gguf", "F32")
    options = {"r": RANK, "lora_alpha": ALPHA, "target_modules": "all-linear", **options}
    model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.requires_grad_(False)
            parameter += 0.05 * torch.randn(parameter.shape)
    for key, parameter in model.named_parameters():
        if "modules_to_save" in key:
            parameter += 0.05 * torch.randn(parameter.shape)
    model.save_pretrained(folder / "adapter", safe_serialization=safe)
    expected = transformers_logits(model)
    assert distance(expected, logits(base)) > 1e-3
    return base, folder / "adapter", expected


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("llama-3", "qwen2", "qwen3", "gemma3", "phi3-short", "qwen35", "gpt2")),
        ("llama-3", {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"k_proj": 3}}),
        ("llama-3", {"target_modules": ["embed_tokens", "lm_head", "k_proj"], "safe": False}),
    ],
)
def test_logits_agree_with_pefts(tmp_path, name, options):
    base, adapter, expected = peft_model(name, tmp_path, **options)
    assert distance(expected, logits(base, adapter)) < 1e-8
    assert distance(expected, logits(merge_adapters(base, [(adapter, 1)], tmp_path / "merged.gguf"))) < 1e-8


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen2", {"bias": "lora_only"}),
        ("gemma3", {"target_modules": ["embed_tokens", "q_proj"]}),
    ],
)
def test_a_merge_of_tied_or_fully_trained_tensors_agrees_with_peft(tmp_path, name, options):
    base, adapter, expected = peft_model(name, tmp_path, **options)
    assert distance(expected, logits(merge_adapters(base, [(adapter, 1)], tmp_path / "merged.gguf"))) < 1e-8


@pytest.mark.peer
def test_llama_cpp_applies_our_adapter_and_runs_our_merge(tmp_path, monkeypatch):
    tuned = Tuned(tmp_path, targets=LINEAR + "|embed_tokens|lm_head")
    converted = convert_adapter(tuned.adapter, tmp_path / "lora.gguf")
    merged = merge_adapters(tuned.base, [(converted, 1)], tmp_path / "merged.gguf")
    assert distance(tuned.expected, exact_logits(merged, TOKENS)) < 1e-8
    monkeypatch.setenv("PEER_LORA", str(converted))
    assert distance(tuned.expected, peer_logits(tuned.base, TOKENS, "exact")) < 1e-8
