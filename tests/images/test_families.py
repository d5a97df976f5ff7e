"""Every type of projector, from a checkpoint and an image file to the logits of the text after it."""

import numpy as np
import pytest

from refllm.errors import InvalidInputError, ModelFileError
from refllm.files import open_model, write_gguf
from refllm.models.vision import PROJECTORS, encoding, register_projector
from refllm.models.vision.siglip import Idefics3Preprocessor
from tests.images import families
from tests.images.families import FAMILIES, opened, our_logits
from tests.images.helpers import plain, user
from tests.logits import kl
from tests.models.agreement import estimated_kl
from tests.models.hf_models import noise_png

LIMITS = {"transformers": 1e-9, "llama.cpp": 1e-5}  # llama.cpp's GELU is a table
# Pillow 13 scales these images' heights first, and llama.cpp their widths, which rounds differently.
HEIGHT_FIRST = {"qwen3vl": (61, 333), "mistral3": (61, 333), "pixtral": (61, 333), "qwen2.5vl": (333, 61)}
COSTLY = ("gemma4v", "gemma4v-e2b", "lfm2")  # their images have thousands of patches
CASES = [pytest.param(name, marks=[pytest.mark.slow] if name in COSTLY else []) for name in FAMILIES]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    made = {}

    def paths(name):
        if name not in made:
            made[name] = families.converted(families.stored_checkpoint(tmp_path_factory.mktemp("vl"), name))
        return made[name]

    return paths


def spelled(model, *parts):
    """The prompt, with a tile as its height and width in tokens."""
    prompt = model.chat_prompt([user(*parts)])
    pieces = [model.tokenizer.decode([token], special=True).decode() for token in prompt.tokens]
    for start, tile in prompt.images.items():
        pieces[start : start + tile.n_tokens] = [f"({tile.rows}x{tile.columns})"] + [""] * (tile.n_tokens - 1)
    return "".join(pieces).partition("Q:")[2]


def test_every_type_has_a_family(paths):
    assert {open_model(paths(name)[1]).get("clip.projector_type", str) for name in FAMILIES} == set(
        PROJECTORS
    )


@pytest.mark.parametrize("name", CASES)
def test_logits_agree_with_stored_results(paths, name):
    stored = families.stored(name)
    with opened(paths(name), n_batch=16) as model:  # smaller than an image
        logits = our_logits(model, noise_png(*FAMILIES[name].size))
    for oracle in LIMITS if FAMILIES[name].peer_prompt else ["transformers"]:
        assert estimated_kl(stored[f"{oracle}:drawn"], stored[f"{oracle}:log_probs"], logits) < LIMITS[oracle]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_cpu_agrees_too_and_another_image_does_not(paths, name):
    sample = [families.stored(name)[f"transformers:{part}"] for part in ("drawn", "log_probs")]
    with opened(paths(name), "cpu") as model:
        assert estimated_kl(*sample, our_logits(model, noise_png(*FAMILIES[name].size))) < 1e-8
        assert estimated_kl(*sample, our_logits(model, plain("red", size=FAMILIES[name].size))) > 1e-4


@pytest.mark.peer
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_agree_with_transformers_and_llama_cpp(name, tmp_path):
    theirs, _ = families.transformers_model(name, tmp_path)
    paths = families.converted(tmp_path)
    with opened(paths) as model:
        for size in (FAMILIES[name].size, (61, 333), (333, 61), (33, 20)):
            logits = our_logits(model, data := noise_png(*size))
            assert kl(families.transformers_logits(name, theirs, model, data), logits).mean() < 1e-9
            same_scaling = size == FAMILIES[name].size or not name.startswith("gemma")
            same_scaling &= size != HEIGHT_FIRST.get(name)
            if FAMILIES[name].peer_prompt and same_scaling:
                assert kl(families.llama_cpp_logits(name, paths, data), logits).mean() < 1e-5


@pytest.mark.parametrize("name", ["qwen2.5vl", "qwen3vl"])
def test_the_size_of_the_pieces_changes_no_bit(paths, name, monkeypatch):
    with opened(paths(name), "cpu") as model:
        projector = model.images.projector
        (tile,) = projector.prepare(noise_png(230, 170)).tiles
        whole = projector.encode(tile.pixels)
        monkeypatch.setattr(encoding, "CHUNK_ROWS", 23)
        assert np.array_equal(projector.encode(tile.pixels), whole)


TILE = "<fake_token_around_image><row_{}_col_{}>(2x2)"
OVERVIEW = "<fake_token_around_image><global-img>(2x2)<fake_token_around_image>"


@pytest.mark.parametrize(
    ("name", "size", "limits", "expected"),
    [
        ("idefics3", (300, 20), {}, "".join(TILE.format(1, n) for n in (1, 2, 3)) + "\n\n" + OVERVIEW),
        ("idefics3", (20, 90), {"max": 12}, f"{TILE.format(1, 1)}\n{TILE.format(2, 1)}\n\n{OVERVIEW}"),
        ("idefics3", (90, 90), {"max": 12}, OVERVIEW),
        ("gemma3", (300, 20), {}, "\n\n<start_of_image>(6x6)<end_of_image>\n\n"),
        ("gemma4v", (64, 48), {}, "<|image>(14x19)<image|>"),
        ("gemma4v", (2000, 10), {"max": 70}, "<|image>(1x70)<image|>"),
        ("gemma4v", (64, 48), {"min": 4}, "<|image>(4x5)<image|>"),
        ("mistral3", (29, 28), {}, "(1x2)[IMG_END]"),
        ("mistral3", (900, 300), {"max": 12}, "(2x5)[IMG_END]"),
        ("lfm2", (640, 640), {}, "<|image_start|>(16x16)<|image_end|>"),
        (
            "lfm2",
            (1600, 800),
            {},
            "<|image_start|><|img_row_1_col_1|>(4x4)<|img_row_1_col_2|>(4x4)"
            "<|img_thumbnail|>(11x22)<|image_end|>",
        ),
    ],
)
def test_an_image_is_laid_out_as_its_family_wants(paths, name, size, limits, expected):
    with opened(paths(name), **{f"image_{end}_tokens": n for end, n in limits.items()}) as model:
        assert spelled(model, plain("red", size=size)) == expected


def test_smolvlms_template_gets_a_list_and_writes_no_space_before_an_opening_image(paths):
    template = (
        "Q:{% for message in messages %}{{ '' if message.content[0].type == 'image' else ' ' }}"
        "{% for part in message.content %}{{ part.text }}{% endfor %}{% endfor %}"
    )
    with opened(paths("idefics3"), chat_template=template, image_max_tokens=4) as model:
        assert spelled(model, plain("red"), "a") == f"{OVERVIEW}a"
        assert spelled(model, "a ", plain("red")) == f" a {OVERVIEW}"


def test_what_a_family_cannot_do_is_refused(paths):
    for name, limits in [("idefics3", {"image_max_tokens": 3}), ("gemma3", {"image_min_tokens": 37})]:
        with pytest.raises(InvalidInputError, match="tokens each"):
            opened(paths(name), **limits)
    with pytest.raises(InvalidInputError, match="positions for 300 tokens"):
        opened(paths("gemma4v"), image_max_tokens=301)
    with pytest.raises(ModelFileError, match="lacks <start_of_image>"):
        opened((paths("idefics3")[0], paths("gemma3")[1]))


def test_an_early_file_with_up_and_down_swapped_gives_the_same_logits(paths, tmp_path):
    model_path, mmproj = paths("idefics3")
    file = open_model(mmproj)
    swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    tensors = {
        ".".join(swap.get(word, word) for word in name.split(".")): t for name, t in file.tensors.items()
    }
    write_gguf(tmp_path / "early.gguf", file.metadata, tensors, file.metadata_types)
    with opened((model_path, mmproj)) as usual, opened((model_path, tmp_path / "early.gguf")) as early:
        assert np.array_equal(our_logits(usual, plain("red")), our_logits(early, plain("red")))


def test_a_projector_of_ones_own_can_be_registered(paths, monkeypatch):
    class Bare(Idefics3Preprocessor):
        def layout(self, picture):
            return ["[", np.asarray(picture.resize((64, 64))), "]"]

    monkeypatch.setitem(PROJECTORS, "idefics3", usual := PROJECTORS["idefics3"])
    register_projector("idefics3", Bare, usual.encoder)
    with opened(paths("idefics3")) as model:
        assert spelled(model, plain("red")) == "[(2x2)]"
        assert np.isfinite(our_logits(model, plain("red"))).all()
    with pytest.raises(InvalidInputError, match="subclass of VisionEncoder"):
        register_projector("mine", Bare, Bare)


@pytest.mark.parametrize("name", ["gemma4v", "lfm2"])
def test_projectors_load_as_other_converters_wrote_them(paths, name, tmp_path):
    """Early Gemma 4 files name no activation, and an LFM2-VL file may hold one layer more than it uses."""
    model, projector = paths(name)
    file = open_model(projector)
    metadata = dict(file.metadata)
    if name == "lfm2":
        metadata["clip.vision.block_count"] -= 1
    else:
        del metadata["clip.use_gelu"]
    write_gguf(tmp_path / "other.gguf", metadata, file.tensors)
    with opened((model, tmp_path / "other.gguf")) as loaded:
        assert loaded.chat_prompt([user(plain("red"))]).images
