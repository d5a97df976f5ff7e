"""llama-cpp-python's arguments, turned into ours. docs/python.md has the table."""

import fnmatch
import os
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from refllm.api.llama_types import LlamaGrammar
from refllm.backends import is_gpu_backend
from refllm.convert import resolve_model
from refllm.engine.grammar import Grammar
from refllm.engine.sampling import Sampling, check_number
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import atomic_write, hub, open_model
from refllm.files.listing import saved_listings
from refllm.quant import get_format

ROPE_SCALINGS = {None: None, -1: None, 0: "none", 1: "linear", 2: "yarn"}

# These only say where or how fast llama.cpp computes the same thing.
NO_EFFECT = {
    *("split_mode", "main_gpu", "offload_kqv", "op_offload", "flash_attn"),
    *("use_mmap", "use_mlock", "numa", "n_ubatch", "n_threads_batch", "no_perf", "lora_base"),
    *("f16_kv", "n_parts", "device"),  # LangChain passes these, and llama-cpp-python ignores them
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


def rope_scaling(number: int | None) -> str | None:
    if number not in ROPE_SCALINGS:
        raise UnsupportedError(f"rope_scaling_type {number} is not supported; use -1 to 2")
    return ROPE_SCALINGS[number]


def template_from(chat_format: str | None) -> str | None:
    """Tools work with every template here, so they need no format of their own."""
    return {"chat_template.default": None, "chatml-function-calling": "chatml"}.get(
        chat_format or "", chat_format
    )


def sampling_from(
    temperature: float, *, top_k: int, top_p: float, min_p: float, typical_p: float, tfs_z: float,
    mirostat_mode: int, mirostat_tau: float, mirostat_eta: float,
    repeat_penalty: float, frequency_penalty: float, presence_penalty: float,
    logit_bias: Mapping[int, float] | None = None,
) -> Sampling:  # fmt: skip
    """llama-cpp-python's sampler chain differs a little from llama.cpp's."""
    check_number("temperature", temperature)
    try:
        bias = {int(token): float(value) for token, value in (logit_bias or {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise InvalidInputError("logit_bias must map token ids to numbers") from None
    penalties = Sampling(
        repeat_penalty=repeat_penalty, frequency_penalty=frequency_penalty, presence_penalty=presence_penalty,
        penalize_prompt=False, logit_bias=bias,
    )  # fmt: skip
    if temperature <= 0:  # below zero means the model's own distribution
        return replace(
            penalties, temperature=1.0 if temperature else 0.0, samplers=("penalties", "temperature")
        )
    return replace(
        penalties, temperature=1.0 if mirostat_mode else temperature,
        top_k=top_k, top_p=top_p, min_p=min_p, typical_p=typical_p, tfs_z=tfs_z,
        mirostat=mirostat_mode, mirostat_tau=mirostat_tau, mirostat_eta=mirostat_eta,
    )  # fmt: skip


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
    if not set(pattern) & set("*?["):
        return pattern
    for listing in chain(saved_listings(repo), map(hub.fetch_listing, [repo])):  # ask the hub last
        names = sorted(listing.files) if companions else listing.model_files()
        if len(found := fnmatch.filter(names, pattern)) == 1:
            return found[0]
    raise InvalidInputError(f"{len(found)} files of {repo} match {pattern!r}; it has: {', '.join(names)}")


def gpu_layers(count: int | str, backend: str | None, ray: str | None) -> int | str:
    """llama-cpp-python's default is 0, which must not undo a GPU `backend`, or a node's own choice."""
    if ray and not (count or backend):
        return "auto"
    everything = isinstance(count, int) and (count < 0 or (not count and is_gpu_backend(backend)))
    return "all" if everything else count


def cache_type(kind: int | str | None) -> str:
    """llama-cpp-python takes ggml's number for a type."""
    return "f16" if kind is None else get_format(kind).name.lower()
