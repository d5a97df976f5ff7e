"""SmolLM2 in several formats, and SmolVLM, made once and kept in refllm's cache."""

from refllm.convert import resolve_model, resolve_projector
from refllm.machine import cache_dir
from tests.outside import SMOLLM2, run_peer


def smollm2(type_name="Q8_0"):
    """Converted and quantized by refllm."""
    return resolve_model(repo=f"{SMOLLM2}:{type_name}")


def smolvlm():
    """The text model and its projector."""
    repo = "HuggingFaceTB/SmolVLM-256M-Instruct:Q8_0"
    return resolve_model(repo=repo), resolve_projector(repo=repo)


def smollm2_from_peer(type_name):
    """Quantized by llama-quantize."""
    path = cache_dir("tests") / f"smollm2-peer-{type_name}.gguf"
    if not path.exists():
        run_peer("llama-quantize", smollm2("F16"), path.with_suffix(".part"), type_name)
        path.with_suffix(".part").replace(path)
    return path
