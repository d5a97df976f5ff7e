"""A Hugging Face checkpoint folder: JSON settings, and tensors in one or more safetensors files."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import REQUIRED, read_text
from refllm.files.safetensors import StoredTensor, read_safetensors

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = re.compile(
    r"tokenizer\.(json|model)|(tokenizer_config|added_tokens|special_tokens_map)\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
    r"|modules\.json|1_Pooling/config\.json|preprocessor_config\.json"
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


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / CONFIG).is_file():
            raise ModelFileError(f"{folder} has no {CONFIG}, so it is not a Hugging Face checkpoint")
        self.paths: list[Path] = []  # every file read so far: the output must not replace one
        self.config = self.settings(CONFIG)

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

    def weight_files(self) -> list[str]:
        """Names only, so that a download can ask before it has the weights."""
        weight_map = self.settings(WEIGHT_INDEX).section("weight_map")
        names = sorted({weight_map.get(tensor, str) for tensor in weight_map.values})
        for name in names:
            if Path(name).name != name:
                raise ModelFileError(f"{weight_map.source} names {name!r}, which is outside its folder")
        return [WEIGHTS] if not names or (self.folder / WEIGHTS).exists() else names

    def tensors(self) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for name in self.weight_files():
            path = self.find(name)
            if path is None:
                hint = "; refllm reads safetensors, not PyTorch's pickles" if name == WEIGHTS else ""
                raise ModelFileError(f"{self.folder / name} is missing{hint}")
            shard = read_safetensors(path)
            if repeated := shard.keys() & tensors.keys():
                raise ModelFileError(f"{path} repeats {min(repeated)}, which an earlier shard holds")
            tensors |= shard
        return tensors
