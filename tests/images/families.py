"""A tiny transformers checkpoint for each type of projector, and the logits of text that follows an image.

Their layouts and a sample of transformers' and llama.cpp's logits are stored, for tests that have neither.
To regenerate: python -m tests.images.families [PATTERN]
"""

import copy
import io
import json
import re
import sys
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from refllm.api import LoadOptions, TextModel
from refllm.convert import convert_model
from refllm.engine.job import Listener, Request
from refllm.files.safetensors import read_safetensors
from tests.convert.checkpoints import bpe_files, safetensors, write_files
from tests.images.helpers import user
from tests.logits import peer_logits
from tests.models import hf_models
from tests.models.agreement import draw
from tests.models.hf_models import COLOURS, noise_png
from tests.tiny_vocab import N_VOCAB

RESULTS = Path(__file__).with_name("results")
TOKENS = hf_models.TOKENS[:40].tolist()
TEMPLATE = "Q:{% for message in messages %}{{ message.content }}{% endfor %}"
FILLER = N_VOCAB  # the first of a family's `markers`


class Family(NamedTuple):
    model_class: str
    config: dict
    processor: dict  # the image processor's settings
    markers: str
    size: tuple[int, int]  # of an image that llama.cpp scales as transformers does
    peer_prompt: str = "Q:<__media__>"


def _text(name, **changes):
    config = hf_models.MODELS[name][1]
    return config.get("text_config", config) | changes


_SIZES = {"hidden_size": 48, "intermediate_size": 80, "patch_size": 16}
_VIT = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_VIT = _SIZES | {"depth": 3, "num_heads": 2, "out_hidden_size": 96}
_QWEN_MARKERS = "<|image_pad|> <|vision_start|> <|vision_end|>"
_QWEN_IDS = {"image_token_id": FILLER, "vision_start_token_id": FILLER + 1, "vision_end_token_id": FILLER + 2}
_GEMMA4_VIT = _VIT | {
    "num_key_value_heads": 2,
    "head_dim": 24,
    "position_embedding_size": 900,
    "patch_size": 4,
}
_GEMMA4 = {"image_token_id": FILLER, "tie_word_embeddings": False}
_PIXTRAL = {
    "text_config": _text("mistral3-vision", rms_norm_eps=1e-5),
    "vision_config": _VIT
    | {"model_type": "pixtral", "patch_size": 14, "image_size": 280, "hidden_act": "silu"},
    "image_token_index": FILLER,
    "tie_word_embeddings": False,
}


def _qwen_sizes(unit):
    return {"size": {"shortest_edge": 8 * unit**2, "longest_edge": 4096 * unit**2}, "patch_size": unit // 2}


FAMILIES = {
    "idefics3": Family(
        "Idefics3ForConditionalGeneration",
        {
            "text_config": _text("mistral", model_type="llama"),
            "vision_config": _VIT | {"image_size": 64},
            "image_token_id": FILLER,
            "pad_token_id": 0,
        },
        COLOURS | {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}},
        "<image> <fake_token_around_image> <global-img> <row_1_col_1> <row_2_col_3>",
        (230, 100),
    ),
    "gemma3": Family(
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _text("gemma3-vision", tie_word_embeddings=False),
            "vision_config": _VIT | {"image_size": 144, "patch_size": 8},
            "mm_tokens_per_image": 36,
            "image_token_index": FILLER,
            "tie_word_embeddings": False,
        },
        COLOURS | {"size": {"height": 144, "width": 144}},
        "<image_soft_token> <start_of_image> <end_of_image>",
        (100, 100),  # llama.cpp pads other shapes to a square
        "Q:\n\n<__media__>\n\n",
    ),
    "gemma4v": Family(
        "Gemma4ForConditionalGeneration",
        _GEMMA4
        | {
            "text_config": _text("gemma4", use_bidirectional_attention="vision"),
            "vision_config": _GEMMA4_VIT | {"standardize": True, "use_clipped_linears": True},
        },
        {"patch_size": 4},
        "<|image|> <|image> <image|>",
        (240, 168),  # llama.cpp does not scale an image up to the budget
    ),
    "gemma4v-e2b": Family(
        "Gemma4ForConditionalGeneration",
        _GEMMA4 | {"text_config": _text("gemma4-ple"), "vision_config": _GEMMA4_VIT},
        {"patch_size": 4},
        "<|image|> <|image> <image|>",
        (240, 168),
        "",  # llama.cpp knows E2B, whose image tokens are causal, only by its true width
    ),
    "qwen3vl": Family(
        "Qwen3VLForConditionalGeneration",
        _QWEN_IDS
        | {
            "text_config": _text("qwen3vl", num_hidden_layers=3),
            "vision_config": _QWEN_VIT | {"deepstack_visual_indexes": [0, 2], "num_position_embeddings": 25},
        },
        COLOURS | _qwen_sizes(32),
        _QWEN_MARKERS,
        (420, 230),
    ),
    "qwen2.5vl": Family(
        "Qwen2_5_VLForConditionalGeneration",
        _QWEN_IDS
        | {
            "text_config": _text("qwen2vl"),
            "vision_config": _QWEN_VIT | {"patch_size": 14, "fullatt_block_indexes": [1]},
        },
        COLOURS | _qwen_sizes(28),
        _QWEN_MARKERS,
        (370, 200),
    ),
    "mistral3": Family(
        "Mistral3ForConditionalGeneration",
        _PIXTRAL,
        COLOURS | {"size": {"longest_edge": 280}},
        "[IMG] [IMG_BREAK] [IMG_END]",
        (330, 150),
    ),
    "pixtral": Family(
        "LlavaForConditionalGeneration",
        _PIXTRAL | {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"},
        COLOURS | {"size": {"longest_edge": 280}},
        "[IMG] [IMG_BREAK] [IMG_END]",
        (100, 60),
    ),
    "lfm2": Family(
        "Lfm2VlForConditionalGeneration",
        {
            "text_config": _text("lfm2", model_type="lfm2"),
            "vision_config": _VIT | {"num_patches": 196, "vision_use_head": False},
            "projector_hidden_size": 64,
            "image_token_id": FILLER,
        },
        COLOURS | {"tile_size": 128, "max_tiles": 6},
        "<image> <|image_start|> <|image_end|> <|img_thumbnail|> <|img_row_1_col_1|>",
        (1000, 640),
    ),
}


def write_checkpoint(folder, name, layout):
    family = FAMILIES[name]
    weights = {key: _weight(key, shape, name) for key, shape in layout["shapes"].items()}
    settings = bpe_files() | {"config.json": layout["config"], "preprocessor_config.json": family.processor}
    for token, text in enumerate([*family.markers.split(), "\n\n"], N_VOCAB):
        settings["tokenizer.json"]["added_tokens"].append(
            {"id": token, "content": text, "special": text != "\n\n"}
        )
    files = {key: json.dumps(content).encode() for key, content in settings.items()}
    return write_files(folder, files | {"model.safetensors": safetensors(weights)})


def _weight(key, shape, name):
    mean, spread = (key.endswith(("weight", "std_scale")), 0.3) if len(shape) == 1 else (0, 0.12)
    if key.endswith(("_min", "_max")):  # a clamp's bound
        shape = ()
        mean = 1.2 if key.endswith("max") else -1.2
    elif name.startswith("gemma4") and "q_norm" in key:  # a sharp softmax would magnify rounding
        mean, spread = 0.2, 0.06
    elif len(shape) > 1 and re.search("patch_embed|patch_conv", key):
        spread = 0.04 if np.prod(shape[1:]) > 500 else 0.12
    return np.random.default_rng(zlib.crc32(key.encode())).normal(mean, spread, tuple(shape)).astype("f")


def converted(folder):
    """The paths of the model and its projector."""
    return convert_model(folder, folder / "model.gguf"), convert_model(
        folder, folder / "mmproj.gguf", mmproj=True
    )


def stored(name):
    return np.load(RESULTS / f"{name}.npz")


def stored_checkpoint(folder, name):
    return write_checkpoint(folder, name, json.loads(stored(name)["layout"].item()))


def opened(paths, backend="reference", **options):
    usual = {"threads": 1, "n_ctx": 1024, "type_k": "f32", "type_v": "f32", "chat_template": TEMPLATE}
    return TextModel(paths[0], LoadOptions(backend=backend, mmproj=paths[1], **usual | options))


class _Rows(Listener):
    def __init__(self):
        self.rows = []

    def on_rows(self, index, rows):
        self.rows.append(rows.copy())


def our_logits(model, data):
    prompt = model.chat_prompt([user(data)])
    request = Request([*prompt.tokens, *TOKENS], rows_from=len(prompt.tokens), images=prompt.images)
    job = model.engine.submit(request, _Rows())
    model.engine.run_until(lambda: False, job)
    if job.error:
        raise job.error
    return np.concatenate(job.listener.rows)


def llama_cpp_logits(name, paths, data):
    (image := paths[0].with_name("image.png")).write_bytes(data)
    return peer_logits(paths[0], TOKENS, "exact", (paths[1], image, FAMILIES[name].peer_prompt))


def transformers_model(name, folder):
    """Write a checkpoint in the layout that transformers saves. Returns it loaded, and the layout."""
    import torch
    import transformers

    torch.set_num_threads(1)
    model_class = getattr(transformers, FAMILIES[name].model_class)
    model_class(model_class.config_class(**copy.deepcopy(FAMILIES[name].config))).save_pretrained(folder)
    shapes = {key: tensor.shape for key, tensor in read_safetensors(folder / "model.safetensors").items()}
    layout = {"config": json.loads((folder / "config.json").read_text()), "shapes": shapes}
    model = model_class.from_pretrained(write_checkpoint(folder, name, layout), attn_implementation="eager")
    return model.requires_grad_(False), layout


def transformers_logits(name, model, ours, data):
    """The pixels come from transformers' image processor, and the markers from our prompt."""
    import torch

    prompt = ours.chat_prompt([user(data)])
    ids = np.array([*prompt.tokens, *TOKENS])
    inputs = _pixel_inputs(name, Image.open(io.BytesIO(data)), prompt.images.values())
    if "[IMG_BREAK]" in FAMILIES[name].markers:
        ((start, tile),) = prompt.images.items()
        ids[start + tile.columns : start + tile.n_tokens : tile.columns + 1] = FILLER + 1
    ids = torch.tensor(ids[None])
    if name.startswith(("gemma", "qwen")):
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (ids == FILLER).int()
    return model(input_ids=ids, **inputs).logits[0, -len(TOKENS) :].numpy()


def _pixel_inputs(name, picture, our_tiles):
    import torch
    import transformers

    settings = FAMILIES[name].processor
    if name == "lfm2":  # its own processor needs torchvision, so only llama.cpp checks the tiling
        processor = transformers.Siglip2ImageProcessorPil(do_resize=False, max_num_patches=1024, **COLOURS)
        return dict(processor([Image.fromarray(tile.pixels) for tile in our_tiles], return_tensors="pt"))
    if name in ("mistral3", "pixtral"):
        side = 28 if name == "mistral3" else 14
        settings = settings | {"patch_size": {"height": side, "width": side}}
    kinds = {"idef": "Idefics3", "gemma3": "Gemma3", "gemma4": "Gemma4", "qwen": "Qwen2VL", "": "Pixtral"}
    kind = next(kind for start, kind in kinds.items() if name.startswith(start))
    inputs = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)(picture, return_tensors="pt")
    return {key: torch.as_tensor(value) for key, value in inputs.items() if not key.startswith("num_")}


def regenerate(pattern=""):
    """For the families whose names match."""
    RESULTS.mkdir(exist_ok=True)
    for name in filter(re.compile(pattern).search, FAMILIES):
        data = noise_png(*FAMILIES[name].size)
        with tempfile.TemporaryDirectory() as folder:
            model, layout = transformers_model(name, Path(folder))
            paths = converted(Path(folder))
            with opened(paths) as ours:
                results = {"transformers": transformers_logits(name, model, ours, data)}
            if FAMILIES[name].peer_prompt:
                results["llama.cpp"] = llama_cpp_logits(name, paths, data)
        arrays = {"layout": np.array(json.dumps(layout).encode())}
        for oracle, logits in results.items():
            arrays[f"{oracle}:drawn"], arrays[f"{oracle}:log_probs"] = draw(logits)
        np.savez_compressed(RESULTS / f"{name}.npz", **arrays)


if __name__ == "__main__":
    regenerate(*sys.argv[1:])
