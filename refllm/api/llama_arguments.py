"""llama-cpp-python's arguments, turned into ours. docs/python.md has the table."""

import fnmatch
import os
import shutil
import warnings
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from refllm.api.chat_handler import projector_path
from refllm.api.drafting import drafting_from
from refllm.api.llama_types import LlamaGrammar
from refllm.api.loading import LoadOptions
from refllm.backends import is_gpu_backend
from refllm.engine.grammar import Grammar
from refllm.engine.sampling import Sampling, check_number
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import atomic_write, open_model
from refllm.quant import get_format

ROPE_SCALINGS = {None: None, -1: None, 0: "none", 1: "linear", 2: "yarn"}

# These only say where or how fast llama.cpp computes the same thing.
NO_EFFECT = {
    *("split_mode", "main_gpu", "offload_kqv", "op_offload", "flash_attn", "swa_full"),
    *("use_mmap", "use_mlock", "numa", "n_ubatch", "n_threads_batch", "no_perf", "lora_base"),
}
# These would change the result, so only the values that mean "as the model says" are accepted.
NOT_IMPLEMENTED = {
    "attention_type": (-1, 0),
    "yarn_ext_factor": (-1.0,),
    "yarn_attn_factor": (1.0, -1.0),
    "yarn_beta_fast": (32.0, -1.0),
    "yarn_beta_slow": (1.0, -1.0),
    "tokenizer": (),
}


def check_other_arguments(arguments: Mapping[str, Any]) -> list[str]:
    """Refuse or warn of the arguments that `Llama` does not use. Returns those that cannot matter."""
    for name, value in arguments.items():
        if name in NOT_IMPLEMENTED:
            if value is not None and value not in NOT_IMPLEMENTED[name]:
                raise UnsupportedError(f"Llama's argument {name}={value!r:.40} is not supported")
        elif name not in NO_EFFECT:
            warnings.warn(f"Llama has no argument {name!r}; it is ignored", stacklevel=3)
    return sorted(NO_EFFECT & arguments.keys())


def load_options(a: Mapping[str, Any]) -> LoadOptions:
    """From the arguments of `Llama`, by name."""
    if a["rope_scaling_type"] not in ROPE_SCALINGS:
        raise UnsupportedError(f"rope_scaling_type {a['rope_scaling_type']} is not supported; use -1 to 2")
    same = ("backend", "n_ctx", "n_batch", "rope_freq_base", "rope_freq_scale", "yarn_orig_ctx")
    return LoadOptions(
        **{name: a[name] for name in (*same, "vocab_only", "ray")},
        n_gpu_layers=_gpu_layers(a["n_gpu_layers"], a["backend"], a["ray"]),
        tensor_split=() if a["tensor_split"] is None else a["tensor_split"],
        threads=None if a["n_threads"] in (0, -1) else a["n_threads"],
        type_k=_cache_type(a["type_k"]),
        type_v=_cache_type(a["type_v"]),
        kv_overrides=a["kv_overrides"] or {},
        rope_scaling=ROPE_SCALINGS[a["rope_scaling_type"]],
        lora=[(a["lora_path"], a["lora_scale"])] if a["lora_path"] else [],
        drafting=drafting_from(a["draft_model"]),
        mmproj=projector_path(a["mmproj"], a["chat_handler"]),
        image_min_tokens=a["image_min_tokens"],
        image_max_tokens=a["image_max_tokens"],
        chat_template=template_from(a["chat_format"]),
    )


def template_from(chat_format: str | None) -> str | None:
    """Tools work with every template here, so they need no format of their own."""
    return {"chat_template.default": None, "chatml-function-calling": "chatml"}.get(
        chat_format or "", chat_format
    )


def sampling_from(a: Mapping[str, Any], temperature: float, last_n: int, seed: int | None) -> Sampling:
    """From a call's arguments, by name. llama-cpp-python's chain differs a little from llama.cpp's."""
    check_number("temperature", temperature)
    try:
        bias = {int(token): float(value) for token, value in (a.get("logit_bias") or {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise InvalidInputError("logit_bias must map token ids to numbers") from None
    common: dict[str, Any] = {
        name: a[name] for name in ("repeat_penalty", "frequency_penalty", "presence_penalty")
    }
    common |= {"repeat_last_n": last_n, "penalize_prompt": False, "logit_bias": bias, "seed": seed}
    if temperature <= 0:  # below zero means the model's own distribution
        return Sampling(
            **common, temperature=0.0 if temperature == 0 else 1.0, samplers=("penalties", "temperature")
        )
    names = ("top_k", "top_p", "min_p", "typical_p", "tfs_z", "mirostat_tau", "mirostat_eta")
    return Sampling(
        **common,
        **{name: a[name] for name in names},
        mirostat=a["mirostat_mode"],
        temperature=1.0 if a["mirostat_mode"] else temperature,
    )


def grammar_from(grammar: LlamaGrammar | None) -> Grammar | None:
    if grammar is not None and not isinstance(grammar, LlamaGrammar):
        raise InvalidInputError("grammar must be a LlamaGrammar, such as LlamaGrammar.from_string(text)")
    return grammar.grammar if grammar else None


def listed(functions: Any) -> list[Any]:
    """Logits processors or stopping criteria, which may come as one, as a list or as None."""
    if functions is None:
        return []
    functions = list(functions) if isinstance(functions, list | tuple) else [functions]
    if not all(map(callable, functions)):
        raise InvalidInputError("logits processors and stopping criteria must be functions of (ids, logits)")
    return functions


def metadata_texts(metadata: Mapping[str, Any]) -> dict[str, str]:
    """The values that are not arrays, spelled as llama.cpp spells them."""
    texts = {}
    for key, value in metadata.items():
        if isinstance(value, float | np.floating):
            texts[key] = f"{value:f}"
        elif not isinstance(value, list | np.ndarray):
            texts[key] = str(value).lower() if isinstance(value, bool | np.bool_) else str(value)
    return texts


def fetch_pretrained(
    repo: str, pattern: str | None, local_dir: str | os.PathLike[str] | None, companions: bool = False
) -> Path:
    """The repository's model file whose name matches a pattern, copied to `local_dir` if one is given.

    With `companions`, the pattern may match any file, such as a projector.
    """
    from refllm.convert import resolve_model

    path = resolve_model(
        repo=repo, file=None if pattern is None else _matching_file(repo, pattern, companions)
    )
    if local_dir is None:
        return path
    Path(local_dir).mkdir(parents=True, exist_ok=True)
    for shard in open_model(path).paths:
        target = Path(local_dir) / shard.name
        if not target.exists():
            with shard.open("rb") as source, atomic_write(target) as copy:
                shutil.copyfileobj(source, copy)
    return Path(local_dir) / path.name


def _matching_file(repo: str, pattern: str, companions: bool) -> str:
    from refllm.files import hub
    from refllm.files.listing import saved_listings

    if not set(pattern) & set("*?["):
        return pattern
    for listing in chain(saved_listings(repo), map(hub.fetch_listing, [repo])):  # ask the hub last
        names = sorted(listing.files) if companions else listing.model_files()
        if len(found := fnmatch.filter(names, pattern)) == 1:
            return found[0]
    raise InvalidInputError(f"{len(found)} files of {repo} match {pattern!r}; it has: {', '.join(names)}")


def _gpu_layers(count: int | str, backend: str | None, ray: str | None) -> int | str:
    """llama-cpp-python's default is 0, which must not undo a GPU `backend`, or a node's own choice."""
    if ray and not (count or backend):
        return "auto"
    everything = isinstance(count, int) and (count < 0 or (not count and is_gpu_backend(backend)))
    return "all" if everything else count


def _cache_type(kind: int | str | None) -> str:
    """llama-cpp-python takes ggml's number for a type."""
    return "f16" if kind is None else get_format(kind).name.lower()
