import re
from dataclasses import replace

import numpy as np
import pytest

from refllm.errors import UnsupportedError
from refllm.files import open_model, write_gguf
from refllm.files.imatrix import ImportanceMatrix, write_imatrix
from refllm.quant import FORMATS, random_tensor
from refllm.tools.quantize import quantize_model
from refllm.tools.recipes import get_recipe, recipe_names
from refllm.tools.synthetic import TINY_SHAPES
from tests.outside import run_peer
from tests.tiny_models import tiny_model

ONLY_OURS = ("F8_E4M3", "MXFP4", "NVFP4", "Q2_0_G128", "PQ2_0")
PEER_RECIPES = [name for name in recipe_names() if name not in ONLY_OURS]
MODELS = {
    "dense": {},
    "grouped queries, tied": {"kv_heads": 2, "tied": True, "layers": 19},
    "70B": {"kv_heads": 1, "layers": 80},
    "8 experts": {"experts": 8},
    "4 experts": {"experts": 4, "kv_heads": 2},
    "width 576": {"width": 576, "tied": True},
    "width 96": {"width": 96},
    "width 40": {"width": 40},
    "falcon": {"architecture": "falcon", "layers": 32},
}


def skeleton(path, architecture="llama", layers=16, width=256, kv_heads=8, experts=0, tied=False):
    """A model's names and row lengths, with two rows to a matrix: all that a recipe looks at."""
    settings = {
        "block_count": layers,
        "context_length": 64,
        "embedding_length": width,
        "feed_forward_length": 512,
        "attention.head_count": 8,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.layer_norm_epsilon": 1e-5,
        "vocab_size": 2,
    } | ({"expert_count": experts, "expert_used_count": 2} if experts else {})
    attention = ["attn_qkv"] if architecture == "falcon" else ["attn_q", "attn_k", "attn_v"]
    layer = dict.fromkeys([*attention, "attn_output", "ffn_up"], (2, width))
    layer |= {"attn_norm": (width,), "attn_q_norm": (2, width), "ffn_gate": (1, width)}
    if experts:
        layer |= {
            "ffn_gate_inp": (experts, width),
            "ffn_down_exps": (experts, 2, 512),
            "ffn_down_shexp": (2, 512),
        }
    else:
        layer["ffn_down"] = (2, 512)
    shapes = {
        f"blk.{index}.{name}": shape for index in reversed(range(layers)) for name, shape in layer.items()
    }
    shapes |= dict.fromkeys(["token_embd", "position_embd"] + ["output"] * (not tied), (2, width))
    made = {shape: random_tensor("F16", shape, np.random.default_rng(0)) for shape in set(shapes.values())}
    metadata = {"general.architecture": architecture} | {
        f"{architecture}.{k}": v for k, v in settings.items()
    }
    write_gguf(path, metadata, {f"{name}.weight": made[shape] for name, shape in shapes.items()})
    return path


def flat_imatrix(source):
    matrix = ImportanceMatrix(datasets=["text"], chunk_count=1, chunk_size=1)
    for name, tensor in open_model(source).tensors.items():
        matrix.add(name, np.ones((1, tensor.shape[-1])), experts=tensor.shape[0] if "_exps" in name else 1)
    write_imatrix(source.with_name("imatrix.gguf"), matrix)
    return source.with_name("imatrix.gguf")


def planned(source, recipe, **options):
    report = quantize_model(source, None, recipe, dry_run=True, **options)
    return {choice.name.removesuffix(".weight"): choice.format.name for choice in report.tensors}


def written_by_peer(source, recipe, *flags):
    run_peer("llama-quantize", *flags, source, source.with_name("peer.gguf"), recipe, 1)
    model = open_model(source.with_name("peer.gguf"))
    assert recipe == "COPY" or model.metadata["general.file_type"] == get_recipe(recipe).file_type
    return [(name.removesuffix(".weight"), tensor.format.name) for name, tensor in model.tensors.items()]


def layers_with(types, tensor, format):
    return [index for index in range(80) if types.get(f"blk.{index}.{tensor}") == format]


def test_q4_k_m_spends_more_bits_where_llama_cpp_does(tmp_path):
    types = planned(skeleton(tmp_path / "m.gguf"), "Q4_K_M")
    assert layers_with(types, "attn_v", "Q6_K") == [0, 1, 4, 7, 10, 13, 14, 15]
    assert layers_with(types, "ffn_down", "Q6_K") == [0, 1, 4, 7, 10, 13, 14, 15]
    assert (types["output"], types["token_embd"], types["blk.0.attn_q"]) == ("Q6_K", "Q4_K", "Q4_K")
    assert types["position_embd"] == types["blk.0.attn_q_norm"] == types["blk.0.ffn_gate"] == "F16"


@pytest.mark.parametrize(
    ("model", "recipe", "expected"),
    [
        ("dense", "IQ4_XS", {"blk.5.attn_v": "IQ4_XS", "blk.1.ffn_down": "Q5_K", "blk.2.ffn_down": "IQ4_XS"}),
        ("grouped queries, tied", "IQ4_XS", {"blk.5.attn_v": "Q5_K", "token_embd": "Q6_K"}),
        ("70B", "Q3_K_S", {"blk.40.attn_v": "Q5_K", "blk.40.attn_k": "Q3_K"}),
        (
            "8 experts",
            "Q4_K_S",
            {"blk.9.attn_k": "Q8_0", "blk.9.attn_output": "Q5_K", "blk.9.ffn_gate_inp": "F16"},
        ),
        ("4 experts", "MXFP4_MOE", {"blk.9.ffn_down_exps": "MXFP4", "blk.9.ffn_down_shexp": "Q8_0"}),
        (
            "width 576",
            "Q4_K_M",
            {"blk.0.attn_q": "Q5_0", "blk.0.attn_v": "Q8_0", "blk.2.ffn_down": "Q4_K", "token_embd": "Q8_0"},
        ),
        ("dense", "IQ2_M", {"blk.1.ffn_down": "IQ3_S", "blk.2.ffn_down": "IQ2_S", "output": "Q5_K"}),
        (
            "4 experts",
            "IQ1_S",
            {"blk.9.attn_v": "Q4_K", "blk.9.attn_output": "IQ2_XXS", "token_embd": "Q2_K"},
        ),
        ("dense", "IQ3_XS", {"blk.1.ffn_up": "IQ3_S", "blk.2.ffn_up": "IQ3_XXS", "blk.0.attn_q": "IQ3_XXS"}),
        ("width 40", "Q5_K_S", {"blk.0.attn_q": "F16", "blk.0.ffn_down": "Q5_K"}),
    ],
)
def test_recipes_follow_the_models_shape(tmp_path, model, recipe, expected):
    assert expected.items() <= planned(skeleton(tmp_path / "m.gguf", **MODELS[model]), recipe).items()


@pytest.mark.parametrize("recipe", ["Q4_K_M", "F16"])
def test_the_output_type_reaches_a_tied_embedding(tmp_path, recipe):
    source = skeleton(tmp_path / "m.gguf", tied=True)
    assert planned(source, recipe, pure=True, output_tensor_type="q5_1")["token_embd"] == "Q5_1"


def test_an_override_that_reaches_nothing_is_reported(tmp_path, caplog):
    planned(skeleton(tmp_path / "m.gguf"), "Q4_0", tensor_types={"ffn_dwon": "Q8_0", "attn_v": "Q8_0"})
    assert re.findall(r"override (\S+)", caplog.text) == ["ffn_dwon=Q8_0"]


def test_recipes_are_found_by_short_name_and_number():
    assert [get_recipe(name).name for name in ("q4_k", "15", "41", "q1_0_g128")] == [
        "Q4_K_M",
        "Q4_K_M",
        "Q2_0",
        "Q1_0",
    ]
    bases = {"IQ2_S": "IQ2_XS", "IQ2_M": "IQ2_S", "IQ3_M": "IQ3_S", "IQ1_M": "IQ1_M", "Q3_K_L": "Q3_K"}
    assert {name: get_recipe(name).base.name for name in bases} == bases


def test_a_format_with_no_encoder_is_refused(monkeypatch):
    monkeypatch.setitem(FORMATS, "MINE", replace(FORMATS["Q4_0"], name="MINE", type_id=1001, encode=None))
    with pytest.raises(UnsupportedError, match="reads MINE but cannot write"):
        get_recipe("mine")


@pytest.mark.peer
@pytest.mark.parametrize("like", TINY_SHAPES)
def test_every_architecture_gets_llama_quantizes_types(tmp_path, like):
    source = tiny_model(tmp_path / "m.gguf", "F16", like=like)
    for recipe in ("Q4_K_M", "Q3_K_M"):
        assert list(planned(source, recipe).items()) == written_by_peer(source, recipe), recipe


@pytest.mark.peer
@pytest.mark.parametrize("model", MODELS)
def test_every_recipe_gives_llama_quantizes_types(tmp_path, model):
    source = skeleton(tmp_path / "m.gguf", **MODELS[model])
    imatrix = flat_imatrix(source)
    for recipe in PEER_RECIPES:
        if recipe == "Q1_0" and model.startswith("width"):  # llama-quantize has no fallback, and stops
            continue
        guided = list(planned(source, recipe, imatrix=imatrix).items())
        assert guided == written_by_peer(source, recipe, "--imatrix", imatrix), recipe
        if not recipe.startswith(("Q2_K_S", "IQ1", "IQ2", "IQ3_X")):  # those need an imatrix
            assert list(planned(source, recipe).items()) == written_by_peer(source, recipe), recipe


@pytest.mark.peer
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--pure"], {"pure": True}),
        (["--output-tensor-type", "q8_0"], {"output_tensor_type": "q8_0"}),
        (["--token-embedding-type", "q5_1"], {"token_embedding_type": "q5_1"}),
        (
            ["--tensor-type", r"blk\.[02]\.(attn_v|ffn_down)=q3_k"],
            {"tensor_types": {r"blk\.[02]\.(attn_v|ffn_down)": "q3_k"}},
        ),
    ],
)
def test_options_give_llama_quantizes_types(tmp_path, tied, flags, options):
    source = skeleton(tmp_path / "m.gguf", tied=tied)
    assert list(planned(source, "Q4_K_M", **options).items()) == written_by_peer(source, "Q4_K_M", *flags)


def test_an_architecture_with_rules_of_its_own_is_reported(tmp_path, caplog):
    planned(skeleton(tmp_path / "m.gguf", "zaya1"), "Q4_0")
    assert "zaya1's small tensors" in caplog.text
