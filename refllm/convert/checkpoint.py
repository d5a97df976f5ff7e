"""A Hugging Face checkpoint folder: JSON settings, and tensors in safetensors or PyTorch files."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import REQUIRED, read_text
from refllm.files.pytorch import read_pytorch
from refllm.files.safetensors import StoredTensor, read_safetensors

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
PROCESSOR_CONFIG = "processor_config.json"
INDEX_SUFFIX = ".index.json"  # after the name of a weight file, it lists that file's shards
# The weight files that go with each config, in order of preference.
WEIGHT_FILES = {
    CONFIG: ("model.safetensors", "pytorch_model.bin"),
    ADAPTER_CONFIG: ("adapter_model.safetensors", "adapter_model.bin"),
}
SMALL_FILES = re.compile(
    r"(adapter_|generation_|preprocessor_|tokenizer_|\d+_\w+/)?config\.json|tokenizer\.(json|model)"
    r"|(added_tokens|special_tokens_map|modules)\.json|vocab\.(json|txt)|merges\.txt"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
    r"|(model\.safetensors|pytorch_model\.bin)\.index\.json"
    r"|\d+_Dense/(model\.safetensors|pytorch_model\.bin)"
)


@dataclass(frozen=True)
class JsonConfig:
    """A JSON object whose getters name the file and key when something is missing or mistyped."""

    source: str
    values: dict[str, Any]

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        value = self.values.get(key)
        if value is None:
            if default is REQUIRED:
                raise ModelFileError(f"{self.source} lacks {key}")
            return default
        if kind is float and type(value) is int and abs(value) < 1 << 64:
            return float(value)
        if type(value) is not kind:
            raise ModelFileError(f"{self.source}: {key} should be of type {kind.__name__}, not {value!r:.60}")
        return value

    def positive(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        value = self.get(key, kind, default)
        if value is not None and not 0 < value < (1 << 31 if kind is int else math.inf):
            raise ModelFileError(f"{self.source}: {key} is {value}, which is out of range")
        return value

    def section(self, key: str) -> "JsonConfig":
        return JsonConfig(f"{self.source} ({key})", self.get(key, dict, {}))

    def sections(self, key: str) -> list["JsonConfig"]:
        """A list of objects."""
        return [JsonConfig(self.source, {key: item}).section(key) for item in self.get(key, list, [])]

    def with_defaults(self, **defaults: Any) -> "JsonConfig":
        return JsonConfig(self.source, defaults | {k: v for k, v in self.values.items() if v is not None})

    def text_model(self) -> "JsonConfig":
        """A vision-language model keeps the text model's settings in `text_config`."""
        return JsonConfig(self.source, self.values | self.section("text_config").values)

    def expect(self, key: str, *allowed: Any) -> None:
        """Refuse a setting that changes the maths, unless it is absent or one of `allowed`."""
        if self.values.get(key) not in (None, *allowed):
            raise UnsupportedError(f"{self.source}: refllm cannot convert {key} = {self.values[key]!r:.60}")


def has_weights(config_name: str, exists: Callable[[str], bool]) -> bool:
    """Whether a folder or repository holds a checkpoint (`CONFIG`) or an adapter (`ADAPTER_CONFIG`)."""
    names = WEIGHT_FILES[config_name]
    return exists(config_name) and any(exists(name) or exists(name + INDEX_SUFFIX) for name in names)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not has_weights(CONFIG, lambda n: (folder / n).is_file())


class Checkpoint:
    def __init__(self, folder: Path, config_name: str = CONFIG) -> None:
        self.folder = folder
        self._weight_names = WEIGHT_FILES[config_name]
        if config_name == CONFIG and is_adapter(folder):
            raise ModelFileError(f"{folder} is a LoRA adapter, not a model; pass it with --lora")
        if not (folder / config_name).is_file():
            kind = "Hugging Face checkpoint" if config_name == CONFIG else "PEFT adapter"
            inner = sorted(path.parent for path in folder.glob(f"*/{config_name}"))
            inner = inner[-1:] or sorted(folder.glob("*.gguf"))
            hint = f"; did you mean {inner[0]}?" if inner else ""
            raise ModelFileError(f"{folder} has no {config_name}, so it is not a {kind}{hint}")
        self.paths: list[Path] = []  # every file read so far: the output must not replace one
        self.config = self.settings(config_name)

    def find(self, name: str) -> Path | None:
        path = self.folder / name
        if not path.is_file():
            return None
        self.paths.append(path)
        return path

    def settings(self, name: str, list_key: str | None = None) -> JsonConfig:
        """A JSON file's contents; nothing if there is no such file. A list is put under `list_key`."""
        path = self.find(name)
        text = read_text(path) if path else "{}"
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            if text.startswith("version "):
                raise ModelFileError(f"{path} is a Git LFS pointer; run `git lfs pull`") from None
            raise ModelFileError(f"{path} is not valid JSON: {error}") from None
        if list_key and isinstance(values, list):
            values = {list_key: values}
        if not isinstance(values, dict):
            raise ModelFileError(f"{path} should hold a JSON object")
        return JsonConfig(str(self.folder / name), values)

    def weight_files(self, exists: Callable[[str], bool] | None = None) -> tuple[list[str], list[str]]:
        """Their names, and the tensors' if an index gives them. A download asks before it has the weights.

        Saving over an older checkpoint leaves files behind. An index decides, unless its shards are all gone.
        """
        exists = exists or (lambda name: (self.folder / name).is_file())
        for single in self._weight_names:
            weight_map = self.settings(single + INDEX_SUFFIX).section("weight_map")
            shards = sorted({weight_map.get(tensor, str) for tensor in weight_map.values})
            for name in shards:
                if Path(name).name != name:
                    raise ModelFileError(f"{weight_map.source} names {name!r}, which is outside its folder")
            if any(map(exists, shards)):
                return shards, list(weight_map.values)
            if exists(single):
                return [single], []
            if shards and not exists(self._weight_names[-1]):
                return shards, list(weight_map.values)  # so that the error names the missing shard
        return [self._weight_names[0]], []

    def tensors(self) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for name in self.weight_files()[0]:
            path = self.find(name)
            if path is None:
                raise ModelFileError(f"{self.folder / name} is missing")
            shard = read_pytorch(path) if path.suffix == ".bin" else read_safetensors(path)
            if repeated := shard.keys() & tensors.keys():
                raise ModelFileError(f"{path} repeats {min(repeated)}, which an earlier shard holds")
            tensors |= shard
        return tensors
