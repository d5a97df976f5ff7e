"""A LoRA adapter as Hugging Face's PEFT saves it, in GGUF's names and row order.

The base model's conversion plan says where each of its matrices goes and how rows and columns are reordered.
The adapter's B follows the rows and its A the columns. Counterpart: llama.cpp's convert_lora_to_gguf.py.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from refllm.convert.checkpoint import ADAPTER_CONFIG, Checkpoint, JsonConfig
from refllm.convert.conversion import plan_conversion
from refllm.convert.plan import ConversionPlan, Transform, Weight
from refllm.convert.weights import check_source, encode_weight, usual_name
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import LazyTensor, ModelFile
from refllm.files.safetensors import StoredTensor
from refllm.models.lora import EMBEDDINGS
from refllm.quant import dequantize, get_format, quantize

# With any of these set, the adapted matrix is something other than W + B @ A.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "arrow_config"),
    *("layer_replication", "target_parameters", "trainable_token_indices", "ensure_weight_tying"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(\.default)?(\.weight)?")
_ADVICE = "merge it with PEFT's merge_and_unload, and convert the result"


@dataclass(frozen=True)
class PeftAdapter:
    lora: ModelFile  # the low-rank pairs, as a GGUF adapter
    trained: dict[str, LazyTensor]  # tensors that were trained in full: `modules_to_save`, and biases


def read_peft(folder: Path, base_config: JsonConfig) -> PeftAdapter:
    checkpoint = Checkpoint(folder, ADAPTER_CONFIG)
    config = checkpoint.config
    _refuse_variants(config)
    # An adapter that was trained on a quantized base (QLoRA) fits the plain one too.
    plan = plan_conversion(JsonConfig(base_config.source, base_config.values | {"quantization_config": None}))
    weights_of = defaultdict(list)
    for weight in plan.weights:
        for source in weight.sources:
            weights_of[source].append(weight)

    lora = ModelFile((), "PEFT")
    trained = {}
    pairs: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in checkpoint.tensors().items():
        name = name.removeprefix("base_model.model.")
        factor = _FACTOR.fullmatch(name)
        source = usual_name(f"{factor['module']}.weight" if factor else name, plan)
        if source not in weights_of and re.search(plan.ignored, source):
            continue  # such as the image encoder
        if not weights_of.get(source) or any(len(weight.sources) > 1 for weight in weights_of[source]):
            raise UnsupportedError(
                f"{folder} has the tensor {tensor.name}, which refllm cannot place in a {plan.architecture} "
                f"model. If that is the right base model, {_ADVICE}"
            )
        if factor:
            if factor["embedding"] and weights_of[source][0].name != EMBEDDINGS:
                raise UnsupportedError(f"{folder} adapts the table {source}; {_ADVICE}")
            pairs[factor["module"]][factor["side"]] = tensor
            continue
        for weight in weights_of[source]:
            _check_trained(tensor, source, weight)
            if not name.endswith(".base_layer.weight"):  # PEFT's copy of an adapted table, which is frozen
                trained[weight.name] = encode_weight(weight, [tensor], get_format("F32"))
    for module, pair in pairs.items():
        weights = weights_of[usual_name(f"{module}.weight", plan)]
        _add_pair(lora, module, pair, weights, config)
    if not pairs:
        raise ModelFileError(f"{folder} holds no LoRA matrices")
    lora.paths = tuple(checkpoint.paths)
    _describe(lora, plan, config, folder.resolve().name)
    return PeftAdapter(lora, trained)


def _refuse_variants(config: JsonConfig) -> None:
    config.expect("peft_type", "LORA")
    found = [key for key in _VARIANTS if config.values.get(key)]
    if str(start := config.values.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        found.append(f"init_lora_weights = {start}")
    if found:
        raise UnsupportedError(f"{config.source} has {found[0]}, so it is not plain LoRA; {_ADVICE}")


def _check_trained(tensor: StoredTensor, source: str, weight: Weight) -> None:
    shape = weight.sources[source]
    if weight.name in (EMBEDDINGS, "output.weight") and tensor.shape[0] != shape[0]:
        raise UnsupportedError(
            f"{tensor.name} has {tensor.shape[0]} tokens, and the base model {shape[0]}; {_ADVICE}"
        )
    check_source(tensor, shape, weight)


def _add_pair(
    lora: ModelFile, module: str, pair: dict[str, StoredTensor], weights: Iterable[Weight], config: JsonConfig
) -> None:
    if len(pair) != 2:
        raise ModelFileError(f"the adapter lacks the other half of {next(iter(pair.values())).name}")
    a, b = (dequantize(pair[side].packed()) for side in "AB")  # [rank, in], [out, rank]
    if a.ndim != 2 or b.ndim != 2 or not 0 < len(a) == b.shape[1]:
        raise ModelFileError(f"the adapter's {module} has A {a.shape} and B {b.shape}, which do not multiply")
    b = b * np.float32(_extra_scale(module, len(a), config))
    for weight in weights:
        (shape,) = weight.sources.values()
        order = _reordering(weight.transform, shape) if len(shape) == len(weight.shape) == 2 else None
        if order is None:
            raise UnsupportedError(f"refllm cannot adapt {weight.name}; {_ADVICE}")
        rows, columns, transposed = order
        # PEFT treats a table [tokens, width] as a matrix whose input is the token.
        expected = shape[::-1] if transposed or weight.name == EMBEDDINGS else shape
        if (len(b), a.shape[1]) != expected:
            raise ModelFileError(
                f"the adapter's {module} is {(len(b), a.shape[1])}, and the base model's {expected}; "
                "is it for another model?"
            )
        factors = (a.T[rows], b[columns]) if weight.name == EMBEDDINGS else (a[:, columns], b[rows])
        for suffix, factor in zip((".lora_a", ".lora_b"), factors, strict=True):
            name = weight.name + suffix
            lora.tensors[name] = quantize(np.ascontiguousarray(factor), "F32", name=name)


def _extra_scale(module: str, rank: int, config: JsonConfig) -> float:
    """Engines scale every pair by alpha / rank. This is the rest: a module's own alpha, and rsLoRA."""
    alphas = config.section("alpha_pattern")
    try:
        own = next((key for key in alphas.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
    except re.error as error:
        raise ModelFileError(f"{alphas.source}: {error}") from None
    scale = 1.0 if own is None else alphas.get(own, float) / config.positive("lora_alpha", float)
    return scale * math.sqrt(rank) if config.get("use_rslora", bool, False) else scale


@cache
def _reordering(
    transform: Transform | None, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, bool] | None:
    """Which output and input each row and column of the converted matrix is, and if it was transposed.

    Found by converting matrices that hold their own indices. None if the transform does more than reorder.
    """
    if transform is None:
        return np.arange(shape[0]), np.arange(shape[1]), False
    first, second = (transform(index) for index in np.indices(shape, np.float32))
    probe = np.random.default_rng(0).random(shape, np.float32)
    converted = transform(probe)
    for rows, columns, source in ((first[:, 0], second[0], probe), (second[:, 0], first[0], probe.T)):
        if np.isin(rows, range(len(source))).all() and np.isin(columns, range(source.shape[1])).all():
            rows, columns = rows.astype(int), columns.astype(int)
            if np.array_equal(converted, source[np.ix_(rows, columns)]):
                return rows, columns, source is not probe
    return None


def _describe(lora: ModelFile, plan: ConversionPlan, config: JsonConfig, name: str) -> None:
    lora.set("general.architecture", plan.architecture)
    lora.set("general.type", "adapter")
    lora.set("general.name", name)
    lora.set("adapter.type", "lora")
    lora.set("adapter.lora.alpha", config.positive("lora_alpha", float))
