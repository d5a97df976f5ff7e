"""Run a model's original checkpoint in transformers: an oracle that does not depend on our converter.

Its modules are matched with our intermediates through the gguf package's table of tensor names.
"""

import math
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from refllm.engine.hooks import Intermediate
from refllm.errors import BackendError, InvalidInputError, RefllmError
from refllm.files import ModelFile
from refllm.models import Model
from refllm.text import ChatTemplate, Tokenizer
from refllm.tools.diff.file_text import AWKWARD_TEXTS, CHATS, first_difference
from refllm.tools.diff.report import Check
from refllm.tools.diff.running import dry_run
from refllm.tools.diff.trace import Trace
from refllm.tools.diff.tracer import Tracer

# transformers runs in float32, so its activations are not rounded to a weight's format.
FLOAT_TOLERANCES = {"matmul": 5e-5}
_LOCAL = {"local_files_only": True, "trust_remote_code": False}
_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h)\.(\d+)$")
_TEXT_MODEL = re.compile(r"^(model\.language_model|language_model\.model)\.")
_NOT_TEXT = re.compile(r"vision|visual|audio")
_REORDERED = ".linear_attn."  # the converter reorders the value heads inside these blocks
_RETURNS_SCORES = "feed_forward.router"  # Llama 4's also chooses the experts


def record_transformers(
    file: ModelFile, folder: Path, tokens: Sequence[int], steps: int, threads: int | None
) -> Trace:
    """Trace the prompt and `steps` greedy tokens, in one pass."""
    ours, intermediates = dry_run(file, threads)
    with _libraries(folder) as (torch, transformers):
        if threads:
            torch.set_num_threads(threads)
        loader = _loader(transformers, folder) if ours.config.causal else transformers.AutoModel
        model = loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **_LOCAL)
        qk_order = "hf" if _rotates_halves(model, torch) else "gguf"
        tracer = Tracer("transformers", cache_type="f32", qk_order=qk_order, weights="original")
        ids = list(tokens)
        with torch.inference_mode():
            for _ in range(steps):
                ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
            with tracer.watch(model, *_module_names(file, model, ours, intermediates)):
                result = model(torch.tensor([ids]), use_cache=False)
        if ours.config.causal:
            tracer.add("logits", result.logits)
    trace = tracer.trace(ids)
    return _with_our_shapes(trace, ours, intermediates, folder)


def check_text(file: ModelFile, folder: Path) -> tuple[list[Check], list[str]]:
    """The file's tokenizer, chat template and end token against the checkpoint's. Also returns notes."""
    ours = Tokenizer(file)
    if not ours.has_text or not any(folder.glob("tokenizer*")):
        return [], ["The tokenizer and chat template were not compared, since one side has none"]
    with _libraries(folder) as (_, transformers):
        # AutoTokenizer may build the pre-tokenizer from its class's defaults, and not from tokenizer.json.
        has_json = (folder / "tokenizer.json").is_file()
        loader = transformers.PreTrainedTokenizerFast if has_json else transformers.AutoTokenizer
        theirs = loader.from_pretrained(folder, **_LOCAL)
        pairs = [(repr(text), ours.encode(text, True, True), theirs.encode(text)) for text in AWKWARD_TEXTS]
        checks = [_check("tokenizer", "tokenize", pairs)]
        if theirs.chat_template:
            checks.append(_check("chat template", "template", list(_renderings(file, ours, theirs))))
    if (eos := theirs.eos_token_id) is not None and ours.eos is not None:
        wrong = eos not in ours.end_of_generation
        detail = f"{theirs.eos_token!r} ({eos}) does not end generation" if wrong else ""
        checks.append(Check("end tokens", "tokenize", None, "", int(wrong), 0, 0, detail))
    return checks, []


@contextmanager
def _libraries(folder: Path) -> Iterator[tuple[Any, Any]]:
    try:
        import torch
        import transformers
    except ImportError as error:
        raise BackendError(f"{error.name} is not installed: pip install 'refllm[transformers]'") from None
    try:
        yield torch, transformers
    except RefllmError:
        raise
    except Exception as error:  # the tokenizers package raises nothing more specific
        reason = str(error).strip().partition("\n")[0]
        raise BackendError(f"transformers could not run {folder}: {reason}") from error


def _loader(transformers: Any, folder: Path) -> Any:
    """Some models that also see images have no class for text alone."""
    config = transformers.AutoConfig.from_pretrained(folder, **_LOCAL)
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def _rotates_halves(model: Any, torch: Any) -> bool:
    """Most models' RoPE pairs i with i + Dh/2. The few that pair neighbours are already in GGUF's order."""
    layer = next((module for name, module in model.named_modules() if _is_text_layer(name)), model)
    rotate = getattr(sys.modules[type(layer).__module__], "rotate_half", None)
    return rotate is not None and rotate(torch.arange(4.0)).tolist() == [-2, -3, 0, 1]


def _is_text_layer(name: str) -> bool:
    return bool(_LAYER.search(name)) and not _NOT_TEXT.search(name)


def _module_names(
    file: ModelFile, model: Any, our_model: Model, intermediates: list[Intermediate]
) -> tuple[dict[str, str], dict[str, str]]:
    """Which modules return one of our intermediates, and which are given one."""
    import gguf

    architectures = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    architecture = architectures.get(file.get("general.architecture", str))
    n_layers = 1 + max(tensor.layer or 0 for tensor in intermediates)
    table = None if architecture is None else gguf.get_tensor_name_map(architecture, n_layers)
    by_name = {tensor.name: tensor for tensor in intermediates}
    modules = [name for name, _ in model.named_modules() if not _NOT_TEXT.search(name)]
    outputs = {name: f"blk.{found[1]}.out" for name in modules if (found := _LAYER.search(name))}
    inputs = {}
    scaled_queries = _has_folded_scale(model, our_model)
    for module in modules:
        usual = _TEXT_MODEL.sub("model.", module)
        older = usual.replace("model.", "backbone.", 1)  # as Mamba and Nemotron checkpoints have it
        ours = by_name.get((table and (table.get_name(usual) or table.get_name(older))) or "")
        if ours is None or ours.op not in ("matmul", "rms_norm", "layer_norm"):
            continue
        if ours.values.ndim > 2:  # a norm of each head: some models put the heads before the tokens
            continue
        if _REORDERED in module and not module.endswith("out_proj"):
            continue
        differs = module.endswith(_RETURNS_SCORES) or (scaled_queries and ours.name.endswith(".attn_q"))
        if ours.name not in outputs.values() and ours.name != "output" and not differs:
            outputs[module] = ours.name
        if _REORDERED not in module:
            inputs[module] = ours.inputs[0]
    # Each name once: a result that one module returns is also given to the next, or to several.
    unique = {name: module for module, name in inputs.items() if name not in outputs.values()}
    return outputs, {module: name for name, module in unique.items()}


def _has_folded_scale(model: Any, ours: Model) -> bool:
    """GGUF has no key for Gemma's attention scale, so the converter folds an unusual one into the queries."""
    divisor = getattr(model.config, "query_pre_attn_scalar", None)
    return divisor is not None and not math.isclose(divisor**-0.5, ours.config.attention_scale, rel_tol=1e-6)


def _with_our_shapes(trace: Trace, model: Model, intermediates: list[Intermediate], folder: Path) -> Trace:
    """Drop what is not the same tensor after all, as when a module computes several of ours at once."""
    sizes = {tensor.name: tensor.values.size for tensor in intermediates}
    layers = [name for name in trace.tensors if name.endswith(".out")]
    essential = [*layers, *(["logits"] if model.config.causal else [])]
    if len(layers) != model.config.n_layers or any(trace.tensors[n].shape[1] != sizes[n] for n in essential):
        raise InvalidInputError(
            f"{folder} has other layers, widths or tokens than this file; "
            "to see how they differ, give it as --against"
        )
    tensors = {
        n: trace.tensors[n] for n in sizes if n in trace.tensors and trace.tensors[n].shape[1] == sizes[n]
    }
    return replace(trace, tensors=tensors)


def _renderings(file: ModelFile, ours: Tokenizer, theirs: Any) -> Iterator[tuple[str, str, str]]:
    from jinja2 import TemplateError

    template = ChatTemplate(file, ours)
    for name, chat in CHATS.items():
        try:
            right = theirs.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        except TemplateError:  # the original refuses this chat, as some do a system prompt
            continue
        try:
            yield f"a chat with {name}", template.render(chat), right
        except RefllmError as error:
            yield f"a chat with {name}", f"error: {error}", right


def _check(name: str, op: str, cases: Sequence[tuple[str, Any, Any]]) -> Check:
    wrong = [case for case in cases if case[1] != case[2]]
    detail = ""
    if wrong:
        label, found, right = wrong[0]
        detail = f"{label} gives {first_difference(found, right, 30 if isinstance(right, str) else 6)}"
    return Check(name, op, None, "", len(wrong), 0, 0, detail)
