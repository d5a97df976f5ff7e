"""The models in `--models-dir`, laid out as for llama-server."""

from pathlib import Path
from typing import NamedTuple

from refllm.errors import RefllmError
from refllm.files.gguf_reader import peek_metadata, shard_names
from refllm.server.failures import printable


class ModelPaths(NamedTuple):
    model: Path
    projector: Path | None = None


def find_models(folder: Path) -> dict[str, ModelPaths]:
    """Each GGUF file, named by its stem, and each subfolder with one model and perhaps its mmproj file."""
    found = {}
    for subfolder in sorted(folder.glob("[!.]*/")):
        models = _models_in(subfolder)
        projectors = [path for path in sorted(subfolder.glob("*.gguf")) if _is_projector(path)]
        for stem, path in models.items():
            found[subfolder.name if len(models) == 1 else stem] = ModelPaths(path, *projectors[:1])
    found |= {stem: ModelPaths(path) for stem, path in _models_in(folder).items()}
    return {printable(name): paths for name, paths in found.items()}


def only_embeds(path: Path) -> bool:
    """Whether the file is an embedding or reranking model, which is of no use in a chat."""
    try:
        metadata = peek_metadata(path)
    except RefllmError:  # loading it will say what is wrong
        return False
    architecture = metadata.get("general.architecture")
    pooling = metadata.get(f"{architecture}.pooling_type")
    pools = isinstance(pooling, int) and pooling > 0
    return pools or metadata.get(f"{architecture}.attention.causal") is False


def _models_in(folder: Path) -> dict[str, Path]:
    """A split model is listed once, by its first shard, without the shard's numbers in its name."""
    models = {}
    for path in sorted(folder.glob("[!.]*.gguf")):
        shards = shard_names(path.name)
        if path.name == shards[0] and path.is_file() and not _is_projector(path):
            models[path.stem.removesuffix(f"-00001-of-{len(shards):05d}")] = path
    return models


def _is_projector(path: Path) -> bool:
    return "mmproj" in path.name.lower()
