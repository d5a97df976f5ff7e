"""Ollama's blobs are GGUF files, but its own converter names some keys and tensors its own way.

Its Gemma 3 is translated to llama.cpp's layout when opened. Its other layouts are refused by name.
"""

import logging

import numpy as np

from refllm.errors import UnsupportedError
from refllm.files.model_file import ModelFile

log = logging.getLogger(__name__)

_RENAMED_KEYS = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}
_OMITTED_KEYS = {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4, "attention.layer_norm_rms_epsilon": 1e-6}
_IMAGE_KEYS = ("gemma3.vision.", "gemma3.mm.")
_IMAGE_TENSORS = ("v.", "mm.")


def translate_gemma3(model: ModelFile) -> None:
    """Any other file is left as it is."""
    own_keys = (*_IMAGE_KEYS, *(f"gemma3.{key}" for key in _RENAMED_KEYS))
    found = [key for key in model.metadata if key.startswith(own_keys)]
    if not found or model.metadata.get("general.architecture") != "gemma3":
        return
    settings = dict(_OMITTED_KEYS)
    for theirs, ours in _RENAMED_KEYS.items():
        settings[ours] = model.get(f"gemma3.{theirs}", float, settings[ours])
    has_images = any(key.startswith("gemma3.vision.") for key in found)
    if has_images and "gemma3.rope.scaling.type" not in model.metadata:
        settings["rope.scaling.factor"] = 8.0  # of 4B, 12B and 27B, the sizes that take images
        model.set("gemma3.rope.scaling.type", "linear")
    if "gemma3.rope.global.freq_base" in found and model.metadata.get("gemma3.final_logit_softcapping") == 30:
        found.append("gemma3.final_logit_softcapping")  # that converter's default; Gemma 3 has no softcap
    for key, value in settings.items():
        if f"gemma3.{key}" not in model.metadata:
            model.set(f"gemma3.{key}", value)
    for key in found:
        del model.metadata[key], model.metadata_types[key]

    if image_tensors := [name for name in model.directory if name.startswith(_IMAGE_TENSORS)]:
        log.warning("%s is Ollama's Gemma 3; its image encoder is left out", model.path)
    for name in image_tensors:
        del model.directory[name]
        model.tensors.pop(name, None)
    if table := model.directory.get("token_embd.weight"):  # the vocabulary may list image tokens beyond it
        for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
            if isinstance(model.metadata.get(key), list | np.ndarray):
                model.metadata[key] = model.metadata[key][: table.shape[0]]


def refuse_ollama_layout(model: ModelFile) -> None:
    """llama.cpp's converter keeps an image encoder in a file of its own, and spells gpt-oss with a hyphen."""
    name = model.get("general.architecture", str)
    if name == "gptoss" or (name != "clip" and f"{name}.vision.block_count" in model.metadata):
        raise UnsupportedError(
            f"{model.path} is {name} in Ollama's own layout; get a GGUF file made for llama.cpp, as with -hf"
        )
