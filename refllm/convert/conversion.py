"""Write a GGUF file from a checkpoint folder or from another model file.

Counterparts: llama.cpp's convert_hf_to_gguf.py and convert_llama_ggml_to_gguf.py.
"""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from refllm.convert.checkpoint import Checkpoint, Settings
from refllm.convert.llama import plan_llama
from refllm.convert.plan import Plan
from refllm.convert.vocabulary import convert_vocabulary
from refllm.convert.weights import encode_weight, match_weights
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import LazyTensor, ModelFile, check_output, open_model, write_gguf
from refllm.files.gguf_writer import Tensor, parts_of
from refllm.files.model_file import QUANTIZATION_VERSION
from refllm.files.progress import progress_bar
from refllm.quant import PackedTensor, get_format, quantize

log = logging.getLogger(__name__)

# Keyed by the class that config.json names.
ARCHITECTURES: dict[str, Callable[[Settings], Plan]] = {
    "LlamaForCausalLM": plan_llama,
    "LLaMAForCausalLM": plan_llama,
    "MistralForCausalLM": plan_llama,
}
FILE_TYPES = {"F32": 0, "F16": 1, "Q8_0": 7, "BF16": 32}  # general.file_type


def convert_model(
    source: str | os.PathLike[str],
    outfile: str | os.PathLike[str],
    outtype: str = "auto",
    *,
    overrides: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Path:
    """Convert a checkpoint folder, a legacy file or a split GGUF to one GGUF file.

    `outtype` is the type of a checkpoint's matrices: F32, F16, BF16 or Q8_0. "auto" keeps the source's,
    and is the only choice for a file. `overrides` replace metadata, and `name` is the model's own name.
    """
    check_output(outfile)
    write_converted(outfile, open_source(Path(source), outtype, overrides, name))
    return Path(outfile)


def open_source(
    source: Path, outtype: str, overrides: Mapping[str, Any] | None, name: str | None
) -> ModelFile:
    """The model as it will be written. A checkpoint's tensors are `LazyTensor`s, converted when asked for."""
    outtype = outtype.upper()
    if outtype != "AUTO" and not (outtype in FILE_TYPES and source.is_dir()):
        choices = f"auto, {', '.join(FILE_TYPES)}" if source.is_dir() else "auto, as this is not a folder"
        raise InvalidInputError(f"for {outtype}, quantize the result; the converter takes only {choices}")
    if source.is_dir():
        model = _from_checkpoint(Checkpoint(source), outtype, name or source.resolve().name)
        model.override(overrides or {})
        return model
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


def plan_conversion(config: Settings) -> Plan:
    """Everything that can be refused from config.json alone is refused here, before any weight is read."""
    classes = [str(name) for name in config.get("architectures", list)]
    planner = next((ARCHITECTURES[name] for name in classes if name in ARCHITECTURES), None)
    if planner is None:
        raise UnsupportedError(
            f"cannot convert the architecture {', '.join(classes)}; supported: {', '.join(ARCHITECTURES)}"
        )
    if config.get("quantization_config", dict, None):
        raise UnsupportedError(f"{config.source} is for quantized weights; convert the original checkpoint")
    return planner(config)


def _from_checkpoint(checkpoint: Checkpoint, outtype: str, model_name: str) -> ModelFile:
    plan = plan_conversion(checkpoint.config)
    matched = match_weights(checkpoint, plan)
    if outtype == "AUTO":
        stored = {source.format.name for _, source in matched.values() if len(source.shape) > 1}
        outtype = stored.pop() if len(stored) == 1 else "F32"
    tensors: list[Any] = [quantize(values, "F32", name=name) for name, values in plan.computed.items()]
    tensors += [encode_weight(name, *match, get_format(outtype)) for name, match in matched.items()]
    if misfits := [t.name for t in tensors if len(t.shape) > 1 and t.format.name != outtype]:
        log.warning(
            "%d matrices, such as %s, do not fit %s's blocks and are F16", len(misfits), misfits[0], outtype
        )

    metadata = {
        "general.architecture": plan.architecture,
        "general.type": "model",
        "general.name": model_name,
        "general.file_type": FILE_TYPES[outtype],
        "general.quantization_version": QUANTIZATION_VERSION,
        **{f"{plan.architecture}.{key}": value for key, value in plan.hyperparameters.items()},
        **convert_vocabulary(checkpoint, plan.hyperparameters["vocab_size"]),
    }
    model = ModelFile(tuple(checkpoint.paths), "safetensors", tensors={t.name: t for t in tensors})
    for key, value in metadata.items():
        model.set(key, value)
    return model
