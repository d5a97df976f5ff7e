"""Which format each tensor gets. A name such as Q4_K_M is a recipe (llama.cpp's ftype, or quant mix):
one base format for most tensors, and more bits for the most sensitive (output, `attn_v` and `ffn_down`).

The choices are llama.cpp's, so that a name means the same file size in both programs.
Counterpart: `llama_tensor_get_type` in llama-quant.cpp.
"""

import logging
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import ModelFile
from refllm.quant import FORMATS, Format, get_format
from refllm.quant.registry import register_installed

__all__ = ["Choice", "Recipe", "choose_formats", "get_recipe", "recipe_names"]

log = logging.getLogger(__name__)

# Each recipe's `general.file_type`.
_FILE_TYPES = {
    "F32": 0, "F16": 1, "BF16": 32, "F8_E4M3": 42, "Q8_0": 7, "Q6_K": 18, "Q5_K_M": 17, "Q5_K_S": 16,
    "Q5_1": 9, "Q5_0": 8, "Q4_K_M": 15, "Q4_K_S": 14, "Q4_1": 3, "Q4_0": 2, "IQ4_NL": 25, "IQ4_XS": 30,
    "MXFP4_MOE": 38, "Q3_K_L": 13, "Q3_K_M": 12, "Q3_K_S": 11, "Q2_K": 10, "Q2_K_S": 21, "TQ2_0": 37,
    "TQ1_0": 36, "Q2_0": 41, "Q2_0_G128": 41, "Q1_0": 40, "NVFP4": 39, "IQ3_M": 27, "IQ3_S": 26, "IQ3_XS": 22,
    "IQ3_XXS": 23, "IQ2_M": 29, "IQ2_S": 28, "IQ2_XS": 20, "IQ2_XXS": 19, "IQ1_M": 31, "IQ1_S": 24,
}  # fmt: skip
_SHORT_NAMES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
# The base formats that a recipe's name does not give. IQ2_S is a format too, but its recipe does not use it.
_BASES = {"IQ3_M": "IQ3_S", "IQ3_XS": "IQ3_S", "IQ2_M": "IQ2_S", "IQ2_S": "IQ2_XS"}
_UNDER_3_BITS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M")
_TERNARY = ("TQ1_0", "TQ2_0", "Q2_0", "Q2_0_G128", "PQ2_0")

# For rows that the chosen format's blocks do not divide. If these do not fit either, F16 does.
_FALLBACKS = {"Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0", "IQ4_XS": "IQ4_NL"}
_FALLBACKS |= dict.fromkeys(("Q3_K", "Q2_K", "Q1_0", *_TERNARY), "Q4_0")
_FALLBACKS |= dict.fromkeys(("IQ3_S", "IQ3_XXS", *_UNDER_3_BITS), "IQ4_NL")

# Never quantized: matrices that are tiny, MoE routers, and those that no matmul uses.
_NEVER_QUANTIZED = re.compile(
    r"_norm\.weight|ffn_gate_(inp|tid2eid)\.weight|^(position_embd|token_types)\.weight|attn_rel_b\.weight"
    r"|ssm_conv1d|shortconv\.conv\.weight|conv2d_spatial\.weight|conv_dw|^a\.conv1d\.|^a\.gen\.wav\.quant\."
    r"|altup|laurel|per_layer_model_proj|engram_gate\.weight|indexer\.[kq]_proj\.weight"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    r"|\.position_embd|\.rel_pos|\.patch_(embd|merger)|sam\.(pos_embd|neck\.|net_)|a\.rvq\.codebook|mm\.a\.code_embd"
)
# For these architectures llama.cpp leaves more tensors unquantized, by rules that are not repeated here.
_WITH_OWN_RULES = (
    "glm5-next", "inkling2", "inkling2_loop", "kimi-k31", "limite", "metis16", "muse-spark",
    "vllm-decision2", "xing4_0", "zaya1",
)  # fmt: skip
_LAYERS_OF_70B = {"qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}
_ROLES = {
    "output": r"^output\.weight$",
    "embedding": r"^(per_layer_)?token_embd\.weight$",
    "attn_v": r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    "attn_k": r"attn_k\.weight",
    "attn_q": r"attn_q\.weight",
    "attn_output": r"attn_output\.weight",
    "ffn_up": r"ffn_up",
    "ffn_gate": r"ffn_gate",
    "ffn_down": r"ffn_down",
}


@dataclass(frozen=True)
class Recipe:
    name: str
    base: Format | None  # None copies every tensor
    file_type: int | None  # None if llama.cpp has no number for it


@dataclass(frozen=True)
class Choice:
    """What becomes of one tensor."""

    name: str
    shape: tuple[int, ...]
    source: Format
    wanted: Format
    format: Format  # differs from `wanted` where the rows do not fit that
    by_recipe: bool = False  # rather than by an override, or because such tensors are never quantized


def recipe_names() -> list[str]:
    """Every format that has an encoder is also a recipe."""
    register_installed()
    plain = [name for name, format in FORMATS.items() if format.encode and name not in _SHORT_NAMES]
    return list(dict.fromkeys([*_FILE_TYPES, *plain, "COPY"]))


def get_recipe(name: str) -> Recipe:
    """The recipe with this name, in any letter case, or with this `general.file_type` number."""
    key = {str(number): known for known, number in reversed(_FILE_TYPES.items())}.get(name, name.upper())
    key = _SHORT_NAMES.get(key, key)
    if key == "COPY":
        return Recipe(key, None, None)
    if key in _FILE_TYPES:
        base_name = _BASES.get(key) or re.sub("(?<=_K)_[SML]$|_MOE$", "", key)
        return Recipe(key, get_format(base_name), _FILE_TYPES[key])
    choices = f"choose from {', '.join(recipe_names())}"
    try:
        base = get_format(key)
    except UnsupportedError:
        raise UnsupportedError(f"there is no type {name!r}; {choices}") from None
    if base.encode is None:
        raise UnsupportedError(f"refllm reads {key} but cannot write it; {choices}")
    return Recipe(base.name, base, _FILE_TYPES.get(base.name))


def choose_formats(
    model: ModelFile,
    recipe: Recipe,
    *,
    has_imatrix: bool = False,
    pure: bool = False,
    tensor_types: Mapping[str, str] | None = None,
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
) -> list[Choice]:
    """A choice for every tensor, in llama.cpp's order. `quantize_model` describes the options."""
    names = sorted(model.tensors, key=lambda name: (layer_index(name), name))
    roles = {name: _role(name) for name in names}
    tied = "output" not in roles.values()  # then the embedding is the output matrix too
    overrides = [
        _override(_ROLES["embedding"], token_embedding_type),
        _override(_ROLES["output"], None if tied else output_tensor_type),
        *(_override(pattern, type_name) for pattern, type_name in (tensor_types or {}).items()),
        _override(_ROLES["embedding"], output_tensor_type if tied else None),
    ]
    rules = [rule for rule in overrides if rule]
    mix = _MixRules(model, recipe, has_imatrix, tied, Counter(roles.values())["attn_v"])
    unused = list(rules)
    choices = []
    for name in names:
        tensor = model.tensors[name]
        quantizable = _is_quantizable(name, tensor.shape)
        rule = next((rule for rule in rules if rule[0].search(name)), None)
        if not quantizable:
            wanted = tensor.format
        elif rule:
            wanted = rule[1]
            unused = [other for other in unused if other is not rule]
        elif recipe.base and recipe.base.bits_per_weight < 16 and not pure:
            wanted = get_format(mix.format_for(name, roles[name]) or recipe.base)
        else:
            wanted = recipe.base or tensor.format
        fitting = _fitting(wanted, tensor.shape[-1])
        choices.append(Choice(name, tensor.shape, tensor.format, wanted, fitting, quantizable and not rule))
    for pattern, format in unused:
        log.warning("no tensor was left for the override %s=%s", pattern.pattern, format.name)
    return choices


class _MixRules:
    """The exceptions to a recipe's base format. Each method gives a format's name, or None for the base."""

    def __init__(self, model: ModelFile, recipe: Recipe, has_imatrix: bool, tied: bool, v_count: int) -> None:
        architecture = model.get("general.architecture", str)
        if architecture in _WITH_OWN_RULES and recipe.base:
            log.warning(
                "llama-quantize keeps more of %s's small tensors exact; see --tensor-type", architecture
            )

        def number(key: str, default: int) -> int:  # some models list a value per layer: take the first
            value = np.ravel(model.metadata.get(f"{architecture}.{key}", default))
            return int(value[0]) if value.size and value.dtype.kind in "iu" else default

        heads = number("attention.head_count", 0)
        kv_heads = number("attention.head_count_kv", heads)
        self.recipe = recipe.name
        self.has_imatrix = has_imatrix
        self.tied = tied
        self.v_count = v_count
        self.layers = number("block_count", 0)
        self.experts = number("expert_count", 0)
        self.falcon = architecture == "falcon"
        # GQA: when many query heads share one KV head, `attn_v` is small, and more bits for it cost little.
        self.shares_kv = kv_heads > 0 and heads // kv_heads >= 4
        self.is_70b = _LAYERS_OF_70B.get(architecture) == self.layers
        self.is_70b |= (architecture, self.layers) == ("llama", 80) and heads != kv_heads
        self.width = number("embedding_length", 0)
        self.seen: Counter[str] = Counter()

    def format_for(self, name: str, role: str) -> str | None:
        index = self.seen[role]
        self.seen[role] += 1
        if self.recipe == "MXFP4_MOE":
            return None if re.search(r"_(ch)?exps\.", name) else "Q8_0"
        if role == "output" or (role == "embedding" and self.tied):
            return self._output()
        if role == "embedding":
            return self._embedding()
        if self.recipe in _UNDER_3_BITS:
            return self._under_3_bits(role, index)
        if role in ("attn_k", "attn_v") and self.experts == 8:
            return "Q8_0"  # in Mixtral, these are a tiny part of the file
        if role == "attn_v":
            chosen = self._attn_v(index)
            return "Q5_K" if self.is_70b and (chosen or self.recipe)[:4] in ("Q3_K", "Q4_K") else chosen
        if role == "ffn_down":
            return self._ffn_down(layer_index(name) if self.experts > 1 else index)
        if role in ("attn_q", "attn_k"):
            return {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}.get(self.recipe)
        if role in ("ffn_gate", "ffn_up") and self.recipe == "IQ3_XS":
            layer = layer_index(name) if self.experts > 1 else index
            return "IQ3_XXS" if self.layers // 8 <= layer < 7 * self.layers // 8 else None
        return self._attn_output() if role == "attn_output" else None

    def _output(self) -> str:
        if self.falcon or self.recipe in ("Q8_0", "F8_E4M3"):
            return "Q8_0"
        if self.recipe in ("IQ3_XXS", *_UNDER_3_BITS):
            return "Q8_0" if self.width % 256 else "Q5_K"
        return "Q6_K"

    def _embedding(self) -> str | None:
        if self.recipe in ("IQ3_XXS", "IQ2_M", "IQ2_S"):
            return "IQ3_S"
        if self.recipe in _UNDER_3_BITS:
            return "Q2_K"
        return "Q4_K" if self.recipe in _TERNARY else None

    def _under_3_bits(self, role: str, index: int) -> str | None:
        is_larger = self.recipe in ("IQ2_S", "IQ2_M")
        raised = "IQ3_S" if is_larger else "Q2_K"
        match role:
            case "attn_v":
                return "Q4_K" if self.shares_kv or self.experts >= 4 else raised
            case "attn_k" if self.experts == 8:
                return "Q4_K"
            case "ffn_down" if index < self.layers // 8:
                return raised
            case "attn_output" if self.experts == 8:
                return "Q5_K"
            case "attn_output" if is_larger:
                return "IQ3_S"
            case "attn_output" if self.recipe in ("IQ1_S", "IQ1_M"):
                return "IQ2_XXS"
        return None

    def _attn_v(self, index: int) -> str | None:
        match self.recipe:
            case "Q2_K" | "Q2_K_S" | "IQ3_XXS" | "IQ3_XS" | "IQ3_S" if self.shares_kv:
                return "Q4_K"
            case "IQ3_XXS" if not self.has_imatrix:
                return "IQ3_S"
            case "IQ3_M":
                return "Q4_K"
            case "Q2_K":
                return "Q3_K"
            case "Q3_K_M":
                return "Q5_K" if index < 2 else "Q4_K"
            case "Q3_K_L":
                return "Q5_K"
            case "IQ4_NL" | "IQ4_XS" if self.shares_kv:
                return "Q5_K"
            case "Q4_K_S" if index < 4:
                return "Q5_K"
            case "Q4_K_M" | "Q5_K_M" if _gets_more_bits(index, self.v_count):
                return "Q6_K"
        return None

    def _ffn_down(self, layer: int) -> str | None:
        early = layer < self.layers // 8
        earliest = layer < self.layers // 16
        more_bits = _gets_more_bits(layer, self.layers)
        match self.recipe:
            case "Q2_K":
                return "Q3_K"
            case "Q2_K_S" if early:
                return "Q4_K"
            case "IQ3_XXS" if not self.has_imatrix:
                return "Q4_K" if early else "Q3_K"
            case "IQ3_M" if early or (self.experts == 8 and more_bits):
                return "Q4_K"
            case "Q3_K_M" if more_bits or not self.falcon:
                return "Q5_K" if earliest else "Q4_K"
            case "Q3_K_L":
                return "Q4_K" if self.falcon else "Q5_K"
            case "IQ4_NL" | "IQ4_XS" if early and not self.has_imatrix:
                return "Q5_K"
            case "Q4_K_S" if early and not self.falcon:
                return "Q5_K"
            case "Q4_K_M" if more_bits and self.falcon and not earliest:
                return "Q5_K"
            case "Q4_K_M" | "Q5_K_M" if more_bits:
                return "Q6_K"
            case "Q4_0" | "Q5_0" if early and self.has_imatrix:
                return self.recipe.replace("_0", "_1")
        return None

    def _attn_output(self) -> str | None:
        if self.falcon:
            return "Q4_K" if self.recipe == "Q3_K_L" else None
        if self.experts == 8:
            raised = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS")
            return "Q5_K" if self.recipe in raised or self.recipe.startswith("IQ3") else None
        by_recipe = {"Q2_K": "Q3_K", "IQ3_XXS": "IQ3_S", "IQ3_M": "Q4_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
        return by_recipe.get(self.recipe)


def _gets_more_bits(layer: int, layers: int) -> bool:
    """The first and last eighth of the layers, and every third one between."""
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def _is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    return math.prod(shape[:-1]) > 1 and name.endswith("weight") and not _NEVER_QUANTIZED.search(name)


def _fitting(wanted: Format, width: int) -> Format:
    options = wanted, get_format(_FALLBACKS.get(wanted.name, "F16")), get_format("F16")
    return next(format for format in options if width % format.block_size == 0)


def _role(name: str) -> str:
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), "other")


def layer_index(name: str) -> int:
    """Of a tensor, or -1 if it belongs to no layer."""
    found = re.match(r"blk\.(\d+)", name)
    return int(found[1]) if found else -1


def _override(pattern: str, type_name: str | None) -> tuple[re.Pattern[str], Format] | None:
    if type_name is None:
        return None
    try:
        return re.compile(pattern, re.IGNORECASE), get_format(type_name)
    except re.error as error:
        raise InvalidInputError(f"{pattern!r} is not a regular expression: {error}") from None
