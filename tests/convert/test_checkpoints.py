"""Checkpoints as trainers and sentence-transformers save them."""

import json

import numpy as np
import pytest

from refllm.api.loading import suggested_sampling
from refllm.convert import convert_model
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import ValueType, open_model
from refllm.text import Tokenizer
from tests.convert.checkpoints import bpe_files, checkpoint_files, hf_weights, safetensors, write_files
from tests.logits import PROSE


def contents(model):
    return {name: tensor.data.tobytes() for name, tensor in model.tensors.items()}


def with_json(files, **values):
    return files | {f"{name}.json": json.dumps(value).encode() for name, value in values.items()}


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: "_orig_mod." + name,
        lambda name: "module._orig_mod." + name,
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
        lambda name: "base_model.model." + name.replace("q_proj.", "q_proj.base_layer."),
    ],
)
def test_the_names_that_trainers_wrap(convert, rename):
    weights = {rename(name): values for name, values in hf_weights().items()}
    assert contents(convert(weights=weights)) == contents(convert())


def test_either_tied_tensor_may_be_the_saved_one(convert):
    weights = hf_weights()
    del weights["lm_head.weight"]
    expected = contents(convert(weights=weights, tie_word_embeddings=True))
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    assert contents(convert(weights=weights, tie_word_embeddings=True)) == expected
    with pytest.raises(ModelFileError, match="lacks the tensor"):
        convert(weights=weights, tie_word_embeddings=False)


def test_a_config_with_no_class_or_a_class_with_no_head(convert):
    whole = contents(convert())
    assert contents(convert(architectures=None)) == whole
    body = {
        name.removeprefix("model."): values for name, values in hf_weights().items() if "lm_head" not in name
    }
    del whole["output.weight"]
    assert contents(convert(weights=body, architectures=["LlamaModel"])) == whole
    for config in (
        {"architectures": ["LlamaForTokenClassification"]},
        {"architectures": ["LlamaModel"], "auto_map": {}},
    ):
        with pytest.raises(UnsupportedError, match="cannot convert the architecture"):
            convert(weights=body, **config)


def test_the_index_decides_unless_its_shards_are_gone(convert):
    old = safetensors({name: 2 * values for name, values in hf_weights().items()})
    sharded = checkpoint_files(shards=2)
    expected = contents(convert())
    assert contents(convert(files=sharded | {"model.safetensors": old})) == expected
    index = {name: data for name, data in sharded.items() if "index" in name}
    assert contents(convert(files=checkpoint_files() | index)) == expected
    del sharded["model-00002-of-00002.safetensors"]
    with pytest.raises(ModelFileError, match=r"00002\.safetensors is missing"):
        convert(files=sharded | {"model.safetensors": old})


def test_suggested_sampling_is_stored_as_llama_cpp_reads_it(convert, caplog):
    settings = {"temperature": 1, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05, "min_p": "high"}
    model = convert(files=with_json(checkpoint_files(), generation_config=settings))
    sampling = suggested_sampling(model)
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.repeat_penalty) == (
        1,
        20,
        0.8,
        1.05,
    )
    assert model.metadata_types["general.sampling.top_k"] == (ValueType.INT32,)
    assert model.metadata_types["general.sampling.temp"] == (ValueType.FLOAT32,)
    assert "leaving out min_p" in caplog.text


def test_more_end_tokens_end_a_reply(convert, caplog):
    usual = Tokenizer(convert()).end_of_generation

    def ends(tokens):
        files = with_json(checkpoint_files(), generation_config={"eos_token_id": tokens})
        return Tokenizer(convert(files=files)).end_of_generation

    assert ends(50) == usual | {50}
    assert ends([*usual, 50, 51, 10**6]) == usual | {50, 51} and "no room" not in caplog.text
    assert ends([50, 51, 52]) == usual | {50, 51} and "no room" in caplog.text
    assert Tokenizer(convert(eos_token_id=[0, 60])).end_of_generation == usual | {60}


def old_bpe_files(kind):
    files = bpe_files()
    tokenizer = files.pop("tokenizer.json")
    added = {str(token["id"]): token for token in tokenizer["added_tokens"]}
    files["tokenizer_config.json"] |= {"tokenizer_class": kind, "added_tokens_decoder": added}
    merges = "#version: 0.2\n" + "".join(" ".join(pair) + "\n" for pair in tokenizer["model"]["merges"])
    return files | {"vocab.json": tokenizer["model"]["vocab"], "merges.txt": merges.encode()}


def test_vocab_json_and_merges_txt(convert):
    def tokenizer_keys(model):
        return {
            key: np.asarray(value).tolist() for key, value in model.metadata.items() if "tokenizer" in key
        }

    assert tokenizer_keys(convert(tokenizer=old_bpe_files("GPT2Tokenizer"))) == tokenizer_keys(convert())
    qwen = convert(tokenizer=old_bpe_files("Qwen2TokenizerFast")).metadata
    assert (qwen["tokenizer.ggml.pre"], qwen["tokenizer.ggml.normalizer.nfc"]) == ("qwen2", True)
    with pytest.raises(UnsupportedError, match="tokenizer Bloom"):
        convert(tokenizer=old_bpe_files("BloomTokenizer"))


def test_pooling_is_where_modules_json_says(convert):
    files = with_json(checkpoint_files(), modules=[{"type": "models.Pooling", "path": "2_Pooling"}])
    model = convert(files=files | {"2_Pooling/config.json": b'{"pooling_mode_lasttoken": true}'})
    assert model.metadata["llama.pooling_type"] == 3


@pytest.mark.real
@pytest.mark.parametrize(
    ("repo", "names"),
    [
        ("openai-community/gpt2", "vocab.json merges.txt"),
        ("sentence-transformers/all-MiniLM-L6-v2", "vocab.txt"),
    ],
)
def test_a_real_old_tokenizer_gives_the_tokens_of_its_tokenizer_json(repo, names, tmp_path):
    from huggingface_hub import hf_hub_download

    from refllm.convert.conversion import open_source
    from refllm.convert.resolve import resolve_source

    source = resolve_source(repo)
    for path in source.glob("*.*"):
        if path.name != "tokenizer.json":
            (tmp_path / path.name).symlink_to(path)
    for name in names.split():
        hf_hub_download(repo, name, local_dir=tmp_path)
    old, new = (Tokenizer(open_source(folder, "auto", None, None)) for folder in (tmp_path, source))
    text = PROSE.read_text(encoding="utf-8") + " Naïve CAFÉ 中文 <|endoftext|> [MASK] #1"
    assert old.encode(text, parse_special=True) == new.encode(text, parse_special=True)
    assert (old.control_tokens, old.end_of_generation) == (new.control_tokens, new.end_of_generation)


@pytest.mark.peer
@pytest.mark.parametrize("layout", ["zip", "before 2020", "shards"])
def test_pytorch_files_convert_as_safetensors_do(convert, tmp_path, layout):
    import torch

    files = checkpoint_files()
    del files["model.safetensors"]
    folder = write_files(tmp_path / "bin", files)
    # Column-major, so that strides matter.
    state = {
        name: torch.tensor(values).bfloat16().t().contiguous().t() for name, values in hf_weights().items()
    }
    places = {
        name: f"pytorch_model-{i % 2}.bin" if layout == "shards" else "pytorch_model.bin"
        for i, name in enumerate(state)
    }
    for file in set(places.values()):
        part = {name: state[name] for name in state if places[name] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=layout != "before 2020")
    if layout == "shards":
        write_files(folder, with_json({}, **{"pytorch_model.bin.index": {"weight_map": places}}))
    converted = open_model(convert_model(folder, tmp_path / "out.gguf"))
    assert contents(converted) == contents(convert("auto", dtype="BF16"))


@pytest.mark.peer
def test_code_in_a_pickle_is_never_run(tmp_path):
    import torch

    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    files = checkpoint_files()
    del files["model.safetensors"]
    torch.save({"weight": MakesAFile()}, write_files(tmp_path, files) / "pytorch_model.bin")
    with pytest.raises(ModelFileError, match="holds code"):
        convert_model(tmp_path, tmp_path / "out.gguf")
    assert not (tmp_path / "ran").exists()
