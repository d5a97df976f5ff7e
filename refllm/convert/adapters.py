"""LoRA adapters: convert PEFT's folders to GGUF, and merge adapters into their base model.

Counterparts: llama.cpp's convert_lora_to_gguf.py and llama-export-lora.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from refllm.convert.checkpoint import ADAPTER_CONFIG, CONFIG, Checkpoint, JsonConfig
from refllm.convert.conversion import open_source, write_converted
from refllm.convert.peft import read_peft
from refllm.convert.resolve import folder_stamp, resolve_config
from refllm.convert.vocabulary import chat_templates
from refllm.errors import DownloadError, InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import LazyTensor, ModelFile, check_output, open_model
from refllm.files.gguf_writer import Tensor, parts_of
from refllm.files.safetensors import FLOAT_TYPES
from refllm.files.stored_models import conversion_path
from refllm.models import Settings, architecture_of
from refllm.models.gemma3 import query_divisor
from refllm.models.lora import EMBEDDINGS, check_adapter, read_pairs
from refllm.quant import Format, PackedTensor, dequantize, get_format, quantize

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

_OUTPUT = "output.weight"
_CHUNK_WEIGHTS = 1 << 22
# For these, a GGUF file's metadata says all that converting an adapter needs.
_HUGGING_FACE_CLASSES = {
    "llama": "LlamaForCausalLM",
    "arcee": "ArceeForCausalLM",
    "gemma3": "Gemma3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}


def convert_adapter(
    source: PathLike, outfile: PathLike, base: PathLike | None = None, *, offline: bool = False
) -> Path:
    """Write a PEFT folder as a GGUF adapter.

    `base` is the base model's GGUF file, folder or repository. By default the adapter names it.
    """
    check_output(outfile)
    write_converted(outfile, open_peft(Path(source), base, offline))
    return Path(outfile)


def merge_adapters(
    base: PathLike, adapters: Sequence[tuple[PathLike, float]], outfile: PathLike, *, offline: bool = False
) -> Path:
    """Write a model file or checkpoint folder with these adapters added in, each at its scale."""
    check_output(outfile)
    model = open_source(Path(base), "auto", None, None)
    write_converted(outfile, merged(model, Path(base), adapters, offline=offline))
    return Path(outfile)


def open_peft(folder: Path, base: PathLike | None, offline: bool) -> ModelFile:
    lora = _only_lora(folder, _base_config(folder, base, offline))
    if base is not None and Path(base).is_file():
        lora.paths += (Path(base),)  # so that the output cannot replace it
    return lora


def open_adapter(path: PathLike, base: ModelFile) -> ModelFile:
    """What `--lora` names: a GGUF adapter, or a PEFT folder, which is converted once. It needs no network."""
    folder = Path(os.path.realpath(path))
    if not folder.is_dir():
        return open_model(path)
    config = _config_from_metadata(base) or _base_config(folder, None, offline=True)
    target = conversion_path(folder, folder_stamp(folder) + repr(config.values), "LoRA")
    if not target.exists():
        write_converted(target, _only_lora(folder, config))
    return open_model(target)


def merged(
    model: ModelFile,
    source: Path,
    adapters: Sequence[tuple[PathLike, float]],
    *,
    offline: bool = False,
    exact: bool = False,
) -> ModelFile:
    """`model`, which came from `source`, with W + B @ A computed as each adapted matrix is written.

    A float matrix keeps its type. A quantized one becomes F16, since its own rounding would swamp the change.
    With `exact` they all become F32, for a caller that quantizes the result.
    """
    tensors: dict[str, Any] = dict(model.tensors)
    model = replace(model, tensors=tensors)
    trained: dict[str, Tensor] = {}
    pairs: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for path, scale in adapters:
        if Path(path).is_dir():
            peft = read_peft(Path(path), _base_config(Path(path), source, offline))
            lora = peft.lora
            if peft.trained and (scale != 1 or trained.keys() & peft.trained.keys()):
                raise InvalidInputError(f"{path} replaces whole tensors, which cannot be scaled or added up")
            trained |= peft.trained
            _take_chat_template(model, Path(path))
        else:
            lora = open_model(path)
        check_adapter(lora, model, scale)
        touched = {name.rpartition(".")[0] for name in lora.tensors} | trained.keys()
        if touched & {EMBEDDINGS, _OUTPUT} and architecture_of(model).read_config(model).causal:
            tensors.setdefault(_OUTPUT, tensors[EMBEDDINGS])  # tied no longer: PEFT adapts each by itself
        for name, a, b in read_pairs(lora, model, scale):
            pairs.setdefault(name, []).append((a, b))
        model.paths += lora.paths
    for name in pairs.keys() | trained.keys():
        if name not in tensors or name.replace(".weight", ".scale") in tensors.keys() - {name}:
            raise UnsupportedError(f"cannot merge an adapter into {name}, which is absent or has a scale")
        stored = tensors[name].format.name
        format = get_format("F32" if exact else stored if stored in FLOAT_TYPES else "F16")
        produce = partial(_merged_chunks, trained.get(name, tensors[name]), pairs.get(name, []), format)
        tensors[name] = LazyTensor(name, format, tensors[name].shape, produce)
    return model


def _take_chat_template(model: ModelFile, folder: Path) -> None:
    """Trainers save the template that they tuned with beside the adapter. A base model may have none."""
    adapter = Checkpoint(folder, ADAPTER_CONFIG)
    for key, value in chat_templates(adapter, adapter.settings("tokenizer_config.json")).items():
        if model.metadata.get(key) != value:
            log.info("taking %s from %s", key, folder)
            model.set(key, value)
    model.paths += tuple(adapter.paths)


def _merged_chunks(
    base: Tensor, pairs: list[tuple[np.ndarray, np.ndarray]], format: Format
) -> Iterator[PackedTensor]:
    done = 0
    step = max(1, _CHUNK_WEIGHTS // base.shape[-1])
    for part in parts_of(base):
        for start in range(0, len(part.blocks), step):
            rows = dequantize(part.take_rows(slice(start, start + step)))
            for a, b in pairs:
                rows += b[done : done + len(rows)] @ a
            done += len(rows)
            yield quantize(rows, format, name=base.name)
        part.release(0, len(part.data))


def _only_lora(folder: Path, base_config: JsonConfig) -> ModelFile:
    peft = read_peft(folder, base_config)
    if peft.trained:
        raise UnsupportedError(
            f"{folder} replaces all of {min(peft.trained)}, which a GGUF adapter cannot hold; merge it with "
            f"`refllm convert BASE --lora {folder}`"
        )
    return peft.lora


def _base_config(adapter: Path, base: PathLike | None, offline: bool) -> JsonConfig:
    """The base model's config.json, which says how its matrices were converted."""
    named = Checkpoint(adapter, ADAPTER_CONFIG).config.get("base_model_name_or_path", str, "")
    if base is not None and Path(base).is_file():
        if config := _config_from_metadata(open_model(base)):
            return config
        base = None
    if base is None and (adapter / CONFIG).is_file():
        base = adapter
    source = named if base is None else os.fspath(base)
    if source and Path(source).is_dir():
        return Checkpoint(Path(source)).config
    try:
        return resolve_config(source, offline=offline)
    except (DownloadError, InvalidInputError) as error:
        raise ModelFileError(
            f"{adapter} needs its base model's {CONFIG} ({error}); put a copy in that folder, or run "
            f"`refllm convert {adapter} --base FOLDER_OR_REPO`"
        ) from None


def _config_from_metadata(base: ModelFile) -> JsonConfig | None:
    name = _HUGGING_FACE_CLASSES.get(base.get("general.architecture", str))
    if name is None or EMBEDDINGS not in base.tensors:
        return None
    settings = Settings(base)
    width = settings.count("embedding_length")
    heads = settings.count("attention.head_count")
    values: dict[str, Any] = {
        "architectures": [name],
        "vocab_size": base.tensors[EMBEDDINGS].shape[0],
        "hidden_size": width,
        "intermediate_size": settings.count("feed_forward_length"),
        "num_hidden_layers": settings.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.count("attention.head_count_kv", heads),
        "head_dim": settings.count("attention.key_length", width // heads),
    }
    # Only Gemma 3 reads this. It is the value that its GGUF files imply.
    values["query_pre_attn_scalar"] = query_divisor(
        values["num_hidden_layers"], width, heads, values["head_dim"]
    )
    return JsonConfig(str(base.path), values)
