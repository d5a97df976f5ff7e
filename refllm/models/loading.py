"""From a file to a model: pick its architecture, and load all of its layers or some."""

import re
import sys
from functools import cache
from importlib.metadata import EntryPoints, entry_points

from refllm.backends import Backend
from refllm.errors import InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.files.ollama import refuse_ollama_layout
from refllm.models.arcee import ArceeModel
from refllm.models.bert import BertModel
from refllm.models.cohere import Cohere2Model, CommandRModel
from refllm.models.config import Config
from refllm.models.deepseek2 import DeepSeek2Model, Mistral4Model
from refllm.models.experts import MixtralModel
from refllm.models.gemma import GemmaModel
from refllm.models.gemma2 import Gemma2Model
from refllm.models.gemma3 import Gemma3Model
from refllm.models.gemma4 import Gemma4Model
from refllm.models.gemma_embedding import GemmaEmbeddingModel
from refllm.models.glm4 import Glm4Model
from refllm.models.glm4moe import Glm4MoeModel
from refllm.models.gpt2 import Gpt2Model
from refllm.models.gpt_oss import GptOssModel
from refllm.models.granite import GraniteModel, GraniteMoeModel
from refllm.models.granite_hybrid import GraniteHybridModel
from refllm.models.lfm2 import Lfm2Model, Lfm2MoeModel
from refllm.models.llama import LlamaModel
from refllm.models.llama4 import Llama4Model
from refllm.models.llama_variants import Ernie45Model, HunyuanModel, SeedOssModel, SmolLM3Model
from refllm.models.mamba2 import Mamba2Model
from refllm.models.minimax import MiniMaxM2Model
from refllm.models.mistral3 import Mistral3Model
from refllm.models.model import Model
from refllm.models.modern_bert import ModernBertModel
from refllm.models.muse_glimmer import MuseGlimmerModel
from refllm.models.nemotron_h import NemotronHModel
from refllm.models.nomic_bert import NomicBertModel, NomicBertMoeModel
from refllm.models.olmo2 import Exaone4Model, Olmo2Model
from refllm.models.phi3 import Phi3Model
from refllm.models.pooling import Pooler
from refllm.models.qwen import (
    MellumModel,
    Qwen2Model,
    Qwen2MoeModel,
    Qwen2VLModel,
    Qwen3Model,
    Qwen3MoeModel,
    Qwen3VLModel,
    Qwen3VLMoeModel,
)
from refllm.models.qwen3next import Qwen3NextModel
from refllm.models.qwen35 import Qwen35Model, Qwen35MoeModel
from refllm.models.rotations import read_rotations
from refllm.models.settings import Settings
from refllm.models.starcoder2 import Phi2Model, StarCoder2Model
from refllm.models.weights import DryRunWeights, Weights
from refllm.quant import PackedTensor

GROUP = "refllm.architectures"
_COMPANIONS = {  # files that go with a model: what each is, and its flag
    "clip": ("an image projector", "--mmproj"),
    "controlvector": ("a control vector", "--control-vector"),
    "dflash": ("a drafter", "-md"),
    "dspark": ("a drafter", "-md"),
}

ARCHITECTURES: dict[str, type[Model]] = {
    "arcee": ArceeModel,
    "bert": BertModel,
    "cohere2": Cohere2Model,
    "command-r": CommandRModel,
    "deepseek2": DeepSeek2Model,
    "ernie4_5": Ernie45Model,
    "exaone4": Exaone4Model,
    "gemma": GemmaModel,
    "gemma2": Gemma2Model,
    "gemma-embedding": GemmaEmbeddingModel,
    "gemma3": Gemma3Model,
    "gemma4": Gemma4Model,
    "glm4": Glm4Model,
    "glm4moe": Glm4MoeModel,
    "gpt-oss": GptOssModel,
    "gpt2": Gpt2Model,
    "granite": GraniteModel,
    "granitehybrid": GraniteHybridModel,
    "granitemoe": GraniteMoeModel,
    "hunyuan-dense": HunyuanModel,
    "lfm2": Lfm2Model,
    "lfm2moe": Lfm2MoeModel,
    "llama": LlamaModel,
    "llama4": Llama4Model,
    "mamba2": Mamba2Model,
    "mellum": MellumModel,
    "minimax-m2": MiniMaxM2Model,
    "mistral3": Mistral3Model,
    "mistral4": Mistral4Model,
    "modern-bert": ModernBertModel,
    "muse-glimmer": MuseGlimmerModel,
    "nemotron_h": NemotronHModel,
    "nemotron_h_moe": NemotronHModel,
    "nomic-bert": NomicBertModel,
    "nomic-bert-moe": NomicBertMoeModel,
    "olmo2": Olmo2Model,
    "phi2": Phi2Model,
    "phi3": Phi3Model,
    "qwen2": Qwen2Model,
    "qwen2moe": Qwen2MoeModel,
    "qwen2vl": Qwen2VLModel,
    "qwen3": Qwen3Model,
    "qwen35": Qwen35Model,
    "qwen35moe": Qwen35MoeModel,
    "qwen3moe": Qwen3MoeModel,
    "qwen3next": Qwen3NextModel,
    "qwen3vl": Qwen3VLModel,
    "qwen3vlmoe": Qwen3VLMoeModel,
    "seed_oss": SeedOssModel,
    "smollm3": SmolLM3Model,
    "starcoder2": StarCoder2Model,
}
_BUILT_IN = dict(ARCHITECTURES)


def register_architecture(name: str, model_class: type[Model]) -> None:
    """Run files whose `general.architecture` is `name` with this class, in place of any other.

    An installed package can instead list the class under the entry-point group `refllm.architectures`.
    """
    if not (isinstance(model_class, type) and issubclass(model_class, Model)):
        raise InvalidInputError(f"the architecture {name!r} must be a subclass of Model, not {model_class!r}")
    ARCHITECTURES[name] = model_class


def architecture_of(file: ModelFile) -> type[Model]:
    name = file.get("general.architecture", str)
    refuse_ollama_layout(file)
    # A package keeps its architecture even if refllm gains one of that name.
    is_built_in = name in _BUILT_IN and ARCHITECTURES.get(name) is _BUILT_IN[name]
    if name not in ARCHITECTURES or (is_built_in and name in _installed(*sys.path).names):
        _register_installed(name, file)
    if ARCHITECTURES[name] is LlamaModel and Settings(file).get("expert_count", int, 0):
        return MixtralModel  # GGUF gives it no name of its own
    return ARCHITECTURES[name]


def load_model(
    file: ModelFile, backend: Backend, layers: range | None = None, n_ctx: int | None = None
) -> Model:
    """Load the model, or only a range of its layers, with the embedding or the head if the range has an end.

    `n_ctx` is the context that will be used, by default the longest. A few models choose their RoPE by it.
    """
    architecture = architecture_of(file)
    config = architecture.read_config(file).for_context(n_ctx)
    return architecture(config, Weights(tensors_of(file, layers), backend, read_rotations(file)), layers)


def tensors_of(file: ModelFile, layers: range | None = None) -> dict[str, PackedTensor]:
    """The tensors that these layers need. The whole file is checked, and no weight is read."""
    architecture = architecture_of(file)
    if not file.tensors:
        raise ModelFileError(f"{file.path} holds no weights; a vocabulary alone can only tokenize")
    config = architecture.read_config(file)
    tensors = {name: tensor for name, tensor in file.tensors.items() if not _in_mtp_block(name, config)}
    for name in Pooler(file, config).tensor_names:  # no layer needs these
        tensors.pop(name, None)
    architecture(config, DryRunWeights(tensors)).weights.refuse_unused()
    read_rotations(file)
    Settings(file).warn_of_unread_keys(architecture.ignored_keys)
    used = architecture(config, DryRunWeights(tensors), layers).weights.used()
    return {name: tensor for name, tensor in tensors.items() if name in used}


def _in_mtp_block(name: str, config: Config) -> bool:
    block = re.match(r"blk\.(\d{1,9})\.", name)
    return block is not None and 0 <= int(block[1]) - config.n_layers < config.n_draft_layers


@cache
def _installed(*search_path: str) -> EntryPoints:
    """The arguments only key the cache: a search reads every installed package's metadata."""
    return entry_points(group=GROUP)


def _register_installed(name: str, file: ModelFile) -> None:
    installed = entry_points(group=GROUP)
    if name in _COMPANIONS:
        what, flag = _COMPANIONS[name]
        raise ModelFileError(f"{file.path} is {what}, not a model; pass it with {flag}")
    if name not in installed.names:
        known = ", ".join(sorted({*ARCHITECTURES, *installed.names}))
        raise UnsupportedError(f"{file.path} has the architecture {name!r}; refllm runs {known}")
    try:
        register_architecture(name, installed[name].load())
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(f"the architecture {name!r} cannot be loaded: {error}") from error
