"""Write a GGUF file from a checkpoint folder or from another model file.

Counterparts: llama.cpp's convert_hf_to_gguf.py and convert_llama_ggml_to_gguf.py.
"""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from refllm.convert import (
    deepseek,
    gemma_family,
    layer_norm_family,
    llama_family,
    mamba_family,
    moe_family,
    qwen_family,
)
from refllm.convert.bert import plan_bert, plan_roberta
from refllm.convert.checkpoint import ADAPTER_CONFIG, Checkpoint, JsonConfig, is_adapter
from refllm.convert.encoders import plan_modern_bert, plan_nomic_bert
from refllm.convert.gemma import plan_gemma3
from refllm.convert.generation import add_generation_config
from refllm.convert.gpt2 import plan_gpt2
from refllm.convert.gpt_oss import plan_gpt_oss
from refllm.convert.llama import plan_arcee, plan_llama, plan_llama_with_vision, plan_mixtral, plan_phi3
from refllm.convert.llama4 import plan_llama4
from refllm.convert.mtp import with_mtp_block
from refllm.convert.plan import ConversionPlan
from refllm.convert.pooling import convert_pooling
from refllm.convert.projectors import plan_projector
from refllm.convert.qwen import plan_qwen2, plan_qwen3, plan_qwen3moe, plan_qwen35
from refllm.convert.qwen3_reranker import is_qwen3_reranker, plan_qwen3_classifier, with_yes_no_head
from refllm.convert.vocabulary import convert_vocabulary
from refllm.convert.weights import encode_weight, is_matrix, match_names, match_weights
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import LazyTensor, ModelFile, check_output, open_model, write_gguf
from refllm.files.gguf_writer import Tensor, parts_of
from refllm.files.model_file import QUANTIZATION_VERSION
from refllm.files.progress import progress_bar
from refllm.quant import PackedTensor, get_format, quantize

log = logging.getLogger(__name__)

# Keyed by the class that config.json names.
PLANNERS: dict[str, Callable[[JsonConfig], ConversionPlan]] = {
    "LlamaForCausalLM": plan_llama,
    "LLaMAForCausalLM": plan_llama,
    "MistralForCausalLM": plan_llama,
    "MixtralForCausalLM": plan_mixtral,
    "ArceeForCausalLM": plan_arcee,
    "Phi3ForCausalLM": plan_phi3,
    "Qwen2ForCausalLM": plan_qwen2,
    "Qwen3ForCausalLM": plan_qwen3,
    "Qwen3MoeForCausalLM": plan_qwen3moe,
    "Qwen3_5ForCausalLM": plan_qwen35,
    "Qwen3_5ForConditionalGeneration": plan_qwen35,
    "Gemma3ForCausalLM": plan_gemma3,
    "Gemma3ForConditionalGeneration": plan_gemma3,
    "GptOssForCausalLM": plan_gpt_oss,
    "GPT2LMHeadModel": plan_gpt2,
    "BertModel": plan_bert,
    "BertForMaskedLM": plan_bert,
    "BertForSequenceClassification": plan_bert,
    "RobertaModel": plan_roberta,
    "RobertaForMaskedLM": plan_roberta,
    "RobertaForSequenceClassification": plan_roberta,
    "XLMRobertaModel": plan_roberta,
    "XLMRobertaForMaskedLM": plan_roberta,
    "XLMRobertaForSequenceClassification": plan_roberta,
    "NomicBertModel": plan_nomic_bert,
    "ModernBertModel": plan_modern_bert,
    "ModernBertForMaskedLM": plan_modern_bert,
    "ModernBertForSequenceClassification": plan_modern_bert,
    "Qwen3ForSequenceClassification": plan_qwen3_classifier,
    "GemmaForCausalLM": gemma_family.plan_gemma,
    "Gemma2ForCausalLM": gemma_family.plan_gemma2,
    "Gemma4ForCausalLM": gemma_family.plan_gemma4,
    "Gemma4ForConditionalGeneration": gemma_family.plan_gemma4,
    "DeepseekV2ForCausalLM": deepseek.plan_deepseek_v2,
    "DeepseekV3ForCausalLM": deepseek.plan_deepseek_v3,
    "Glm4MoeLiteForCausalLM": deepseek.plan_glm4_moe_lite,
    "Mistral4ForCausalLM": deepseek.plan_mistral4,
    "Llama4ForCausalLM": plan_llama4,
    "Llama4ForConditionalGeneration": plan_llama4,
    "Qwen2MoeForCausalLM": qwen_family.plan_qwen2moe,
    "Qwen2VLForConditionalGeneration": qwen_family.plan_qwen2vl,
    "Qwen2_5_VLForConditionalGeneration": qwen_family.plan_qwen2vl,
    "Qwen3VLForConditionalGeneration": qwen_family.plan_qwen3vl,
    "Qwen3VLMoeForConditionalGeneration": qwen_family.plan_qwen3vlmoe,
    "Qwen3NextForCausalLM": qwen_family.plan_qwen3next,
    "Qwen3_5MoeForCausalLM": qwen_family.plan_qwen35moe,
    "Qwen3_5MoeForConditionalGeneration": qwen_family.plan_qwen35moe,
    "MellumForCausalLM": qwen_family.plan_mellum,
    "Ernie4_5ForCausalLM": llama_family.plan_ernie4_5,
    "Ernie4_5_ForCausalLM": llama_family.plan_ernie4_5,
    "Exaone4ForCausalLM": llama_family.plan_exaone4,
    "Glm4ForCausalLM": llama_family.plan_glm4,
    "GraniteForCausalLM": llama_family.plan_granite,
    "GraniteMoeForCausalLM": llama_family.plan_granitemoe,
    "GraniteMoeSharedForCausalLM": llama_family.plan_granitemoe,
    "HunYuanDenseV1ForCausalLM": llama_family.plan_hunyuan_dense,
    "Idefics3ForConditionalGeneration": plan_llama_with_vision,
    "SmolVLMForConditionalGeneration": plan_llama_with_vision,
    "LlavaForConditionalGeneration": plan_llama_with_vision,
    "Lfm2ForCausalLM": llama_family.plan_lfm2,
    "Lfm2VlForConditionalGeneration": llama_family.plan_lfm2,
    "Ministral3ForCausalLM": llama_family.plan_mistral3,
    "Mistral3ForConditionalGeneration": llama_family.plan_mistral3,
    "MuseGlimmerForConditionalGeneration": llama_family.plan_muse_glimmer,
    "Olmo2ForCausalLM": llama_family.plan_olmo2,
    "Olmo3ForCausalLM": llama_family.plan_olmo2,
    "SeedOssForCausalLM": llama_family.plan_seed_oss,
    "SmolLM3ForCausalLM": llama_family.plan_smollm3,
    "Glm4MoeForCausalLM": moe_family.plan_glm4moe,
    "Glm4vMoeForConditionalGeneration": moe_family.plan_glm4moe,
    "Lfm2MoeForCausalLM": moe_family.plan_lfm2moe,
    "MiniMaxM2ForCausalLM": moe_family.plan_minimax_m2,
    "Mamba2ForCausalLM": mamba_family.plan_mamba2,
    "GraniteMoeHybridForCausalLM": mamba_family.plan_granitehybrid,
    "NemotronHForCausalLM": mamba_family.plan_nemotron_h,
    "CohereForCausalLM": layer_norm_family.plan_command_r,
    "Cohere2ForCausalLM": layer_norm_family.plan_cohere2,
    "PhiForCausalLM": layer_norm_family.plan_phi2,
    "Starcoder2ForCausalLM": layer_norm_family.plan_starcoder2,
}
FILE_TYPES = {"F32": 0, "F16": 1, "Q8_0": 7, "BF16": 32}  # general.file_type


def convert_model(
    source: str | os.PathLike[str],
    outfile: str | os.PathLike[str],
    outtype: str = "auto",
    *,
    overrides: Mapping[str, Any] | None = None,
    name: str | None = None,
    mmproj: bool = False,
    mtp: bool = True,
) -> Path:
    """Convert a checkpoint folder, a legacy file or a split GGUF to one GGUF file.

    `outtype` is the type of a checkpoint's matrices: F32, F16, BF16 or Q8_0. "auto" keeps the source's,
    and is the only choice for a file. `overrides` replace metadata, and `name` is the model's own name.
    With `mmproj`, a checkpoint's image encoder is written in place of its text model. Without `mtp`, its
    multi-token prediction block is left out.
    """
    check_output(outfile)
    write_converted(outfile, open_source(Path(source), outtype, overrides, name, mmproj, mtp))
    return Path(outfile)


def open_source(
    source: Path,
    outtype: str,
    overrides: Mapping[str, Any] | None,
    name: str | None,
    mmproj: bool = False,
    mtp: bool = True,
) -> ModelFile:
    """The model as it will be written. A checkpoint's tensors are `LazyTensor`s, converted when asked for."""
    outtype = outtype.upper()
    if outtype != "AUTO" and not (outtype in FILE_TYPES and source.is_dir()):
        choices = f"auto, {', '.join(FILE_TYPES)}" if source.is_dir() else "auto, as this is not a folder"
        raise InvalidInputError(f"for {outtype}, quantize the result; the converter takes only {choices}")
    if source.is_dir():
        if (source / ADAPTER_CONFIG).is_file() and not is_adapter(source):
            log.warning("%s also holds a LoRA adapter, which applies only if --lora names it", source)
        model = _from_checkpoint(Checkpoint(source), outtype, name or source.resolve().name, mmproj, mtp)
        model.override(overrides or {})
        return model
    if mmproj:
        raise InvalidInputError(
            f"an image projector is made from a checkpoint folder, and {source} is not one"
        )
    if not mtp:
        raise InvalidInputError(f"--no-mtp applies to a checkpoint folder, and {source} is not one")
    model = open_model(source, overrides)
    if name:
        model.set("general.name", name)
    return model


def write_converted(outfile: str | os.PathLike[str], model: ModelFile) -> None:
    total = sum(tensor.format.nbytes(tensor.shape) for tensor in model.tensors.values())
    with progress_bar("converting", total) as bar:

        def counted(tensor: Tensor) -> Iterator[PackedTensor]:
            for part in parts_of(tensor):
                yield part
                bar.update(len(part.data))

        tensors = [
            LazyTensor(name, t.format, t.shape, partial(counted, t)) for name, t in model.tensors.items()
        ]
        write_gguf(outfile, model.metadata, tensors, model.metadata_types, inputs=model.paths)


def plan_conversion(config: JsonConfig) -> ConversionPlan:
    """Everything that can be refused from config.json alone is refused here, before any weight is read."""
    classes = [str(name) for name in config.get("architectures", list, [])]
    model_type = config.get("model_type", str, "")
    planner = next((PLANNERS[name] for name in classes if name in PLANNERS), None)
    has_own_code = "auto_map" in config.values  # whose maths may differ from that of its namesake
    if planner is None and not has_own_code and (name := _full_class(classes, model_type)):
        planner = PLANNERS[name]
        if classes:  # it has no output matrix, so the embedding table stands in
            config = JsonConfig(config.source, config.values | {"tie_word_embeddings": True})
    if planner is None:
        raise UnsupportedError(
            f"cannot convert the architecture {', '.join(classes) or model_type or '(none is named)'}; "
            f"supported: {', '.join(PLANNERS)}"
        )
    if config.get("quantization_config", dict, None) and planner is not plan_gpt_oss:
        raise UnsupportedError(f"{config.source} is for quantized weights; convert a BF16 copy of the model")
    return planner(config)


def check_small_files(checkpoint: Checkpoint, tensor_names: list[str]) -> None:
    """Raise what converting would, as far as that shows without the weights."""
    plan = _with_pooling(checkpoint, plan_conversion(checkpoint.config))
    if tensor_names:
        match_names(checkpoint, with_mtp_block(plan, tensor_names), tensor_names)
    convert_vocabulary(checkpoint, plan.hyperparameters["vocab_size"])


def _with_pooling(checkpoint: Checkpoint, plan: ConversionPlan) -> ConversionPlan:
    """A decoder that is published as an embedder, as Qwen3-Embedding is, may have no output matrix."""
    keys, tensors = convert_pooling(checkpoint, plan.hyperparameters["embedding_length"])
    if not keys:
        return plan
    weights = (replace(w, required=False) if w.name == "output.weight" else w for w in plan.weights)
    return replace(
        plan, hyperparameters=plan.hyperparameters | keys, weights=weights, computed=plan.computed | tensors
    )


def _full_class(classes: list[str], model_type: str) -> str | None:
    """For a config that names no class, or one with no head, such as sentence-transformers' Qwen3Model."""
    stems = (
        [name.removesuffix("Model") for name in classes if name.endswith("Model")]
        if classes
        else [model_type]
    )
    stems = [stem.replace("_", "").lower().removesuffix("text") for stem in stems]
    for name in PLANNERS:
        if re.sub("(ForCausalLM|LMHeadModel|Model)$", "", name).replace("_", "").lower() in stems:
            return name
    return None


def _from_checkpoint(
    checkpoint: Checkpoint, outtype: str, model_name: str, mmproj: bool, mtp: bool
) -> ModelFile:
    if mmproj:
        plan = plan_projector(checkpoint)
    else:
        plan = _with_pooling(checkpoint, plan_conversion(checkpoint.config))
        plan = with_mtp_block(plan, checkpoint.tensors()) if mtp else plan
    matched = match_weights(checkpoint, plan)
    vocabulary = {} if mmproj else convert_vocabulary(checkpoint, plan.hyperparameters["vocab_size"])
    if is_qwen3_reranker(checkpoint, plan, model_name):
        plan = with_yes_no_head(checkpoint, plan, vocabulary["tokenizer.ggml.tokens"])
    matrices = {weight.name: sources for weight, sources in matched if is_matrix(weight)}
    if outtype == "AUTO":
        stored = {source.dtype for sources in matrices.values() for source in sources}
        outtype = stored.pop() if len(stored) == 1 else "F32"
    tensors: list[Any] = [quantize(values, "F32", name=name) for name, values in plan.computed.items()]
    tensors += [encode_weight(*match, get_format(outtype)) for match in matched]
    if fallbacks := [t.name for t in tensors if t.name in matrices and t.format.name != outtype]:
        log.warning(
            "%d matrices, such as %s, do not fit %s's blocks and are F16",
            len(fallbacks),
            fallbacks[0],
            outtype,
        )

    metadata = {
        "general.architecture": plan.architecture,
        "general.type": "model",
        "general.name": model_name,
        "general.file_type": FILE_TYPES[outtype],
        "general.quantization_version": QUANTIZATION_VERSION,
        **{f"{plan.architecture}.{key}": value for key, value in plan.hyperparameters.items()},
        **vocabulary,
        **plan.metadata,
    }
    model = ModelFile((checkpoint.folder,), "safetensors", tensors={t.name: t for t in tensors})
    for key, value in metadata.items():
        model.set(key, value)
    if not mmproj:
        add_generation_config(checkpoint, model)
    model.paths = tuple(checkpoint.paths)
    return model
