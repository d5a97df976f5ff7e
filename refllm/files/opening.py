"""Detect a file's kind from its magic bytes, and open it or say what it really holds."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from refllm.errors import UnsupportedError
from refllm.files import gguf_reader, legacy, ollama
from refllm.files.mapped import MappedFile
from refllm.files.model_file import ModelFile

log = logging.getLogger(__name__)

ModelSource = ModelFile | str | os.PathLike[str]  # what the tools take

_GET_THE_MODEL = "get the model with `refllm download OWNER/REPO`"
_CONVERT = "run `refllm convert` on a folder with the model's safetensors, config.json and tokenizer"
_WRONG_FILES = {
    (b"version ",): f"is a Git LFS pointer, not the model; run `git lfs pull`, or {_GET_THE_MODEL}",
    (b"<!doctype", b"<html", b"<?xml"): f"is a web page, not the model; {_GET_THE_MODEL}",
    (b"pk\x03\x04",): f"is a zip archive or a PyTorch checkpoint; unpack it, or {_CONVERT}",
    (b"\x1f\x8b",): "is compressed with gzip; unpack it first",
    (b"algg",): "is a GGLA file, a legacy LoRA adapter, not a model",
    (b"ccgg",): "is a GGCC file, a Falcon fork's legacy format, which refllm cannot read; get it as GGUF",
    (b"nsgg", b"qsgg"): "is a saved llama.cpp session, not a model",
    (b"{",): f"is JSON, perhaps a server's error message; {_GET_THE_MODEL}",
}


def open_model(
    path: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    allow_unknown_types: bool = False,
) -> ModelFile:
    """Map a model file, or all shards of a split one. No weight is read until it is used.

    `overrides` replace or add metadata. With `allow_unknown_types`, a tensor that we cannot decode
    is no error: it appears in `.directory` but not in `.tensors`.
    """
    file = MappedFile(path)
    magic = file.bytes[:4]
    if magic == gguf_reader.MAGIC:
        model = gguf_reader.read_gguf(file)
        ollama.translate_gemma3(model)
    elif magic in legacy.CONTAINERS:
        model = legacy.read_legacy(file)
    else:
        raise file.error(
            explain_wrong_file(file) or f"is not a GGUF or GGML model file: it starts with {magic!r}"
        )
    model.override(overrides or {})
    if model.assumed:
        log.warning(
            "%s files do not store these, so assuming --override-kv %s",
            model.container,
            ",".join(_as_override(key, model.metadata[key]) for key in model.assumed),
        )
    unknown = [entry for entry in model.directory.values() if entry.format is None]
    if unknown and not allow_unknown_types:
        raise UnsupportedError(
            f"{file.path}: {unknown[0].name} has tensor type {unknown[0].type_id}, which refllm cannot "
            "decode; `refllm inspect` still shows the file"
        )
    return model


def as_model_file(source: ModelSource) -> ModelFile:
    """An open file is taken as it is, edited tensors and all."""
    return source if isinstance(source, ModelFile) else open_model(source)


def _as_override(key: str, value: int | float) -> str:
    return f"{key}={type(value).__name__}:{value:g}"


def explain_wrong_file(file: MappedFile) -> str | None:
    """What the file really is, if it is a common mistake such as a Git LFS pointer or a web page."""
    head = file.bytes[:256]
    if head[5:10] == b'\0\0\0{"':
        return f"is a safetensors file; {_CONVERT}"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for prefixes, explanation in _WRONG_FILES.items():
        if text.startswith(prefixes):
            return explanation
    return None
