"""A checkpoint's vision encoder, as an mmproj file. Counterpart: `convert_hf_to_gguf.py --mmproj`."""

from collections.abc import Callable

from refllm.convert.checkpoint import Checkpoint, JsonConfig
from refllm.convert.plan import ConversionPlan
from refllm.convert.projectors import gemma4, pixtral, qwen, siglip
from refllm.errors import UnsupportedError

Planner = Callable[[Checkpoint], ConversionPlan]

# Keyed by the class that config.json names.
PLANNERS: dict[str, Planner] = {
    "Gemma3ForConditionalGeneration": siglip.plan_gemma3,
    "Gemma4ForConditionalGeneration": gemma4.plan_gemma4,
    "Idefics3ForConditionalGeneration": siglip.plan_idefics3,
    "Lfm2VlForConditionalGeneration": siglip.plan_lfm2,
    "LlavaForConditionalGeneration": pixtral.plan_pixtral,
    "Mistral3ForConditionalGeneration": pixtral.plan_mistral3,
    "Qwen2_5_VLForConditionalGeneration": qwen.plan_qwen25,
    "Qwen3VLForConditionalGeneration": qwen.plan_qwen3,
    "Qwen3VLMoeForConditionalGeneration": qwen.plan_qwen3,
    "Qwen3_5ForConditionalGeneration": qwen.plan_qwen3,
    "Qwen3_5MoeForConditionalGeneration": qwen.plan_qwen3,
    "SmolVLMForConditionalGeneration": siglip.plan_idefics3,
}


def projector_planner(config: JsonConfig) -> Planner:
    classes = [str(name) for name in config.get("architectures", list, [])]
    for name in classes:
        if name in PLANNERS:
            return PLANNERS[name]
    raise UnsupportedError(
        f"cannot make an image projector from {', '.join(classes) or config.source}, "
        f"only {', '.join(PLANNERS)}"
    )


def plan_projector(checkpoint: Checkpoint) -> ConversionPlan:
    return projector_planner(checkpoint.config)(checkpoint)
