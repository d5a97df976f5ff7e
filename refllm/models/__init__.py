"""Architectures: each reads its config and weights from a file, and defines a forward pass on the ops."""

from refllm.backends import Backend
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.llama import LlamaModel
from refllm.models.model import Model
from refllm.models.weights import Weights

ARCHITECTURES: dict[str, type[Model]] = {"llama": LlamaModel}


def architecture_of(file: ModelFile) -> type[Model]:
    name = file.get("general.architecture", str)
    if name not in ARCHITECTURES:
        raise UnsupportedError(
            f"{file.path} has the architecture {name!r}; refllm runs {', '.join(sorted(ARCHITECTURES))}"
        )
    return ARCHITECTURES[name]


def load_model(file: ModelFile, backend: Backend) -> Model:
    architecture = architecture_of(file)
    if not file.tensors:
        raise ModelFileError(f"{file.path} holds no weights; a vocabulary alone can only tokenize")
    return architecture(architecture.read_config(file), Weights(file.tensors, backend))
