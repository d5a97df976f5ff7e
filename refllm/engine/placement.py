"""Load a model with each range of its layers on a backend of its own. Counterpart: `n_gpu_layers`."""

from collections.abc import Sequence

from refllm.backends import Backend
from refllm.engine.stage import LocalStage
from refllm.errors import InvalidInputError
from refllm.files import ModelFile
from refllm.models import architecture_of, load_model
from refllm.models.lora import apply_adapters

Plan = Sequence[tuple[Backend, range]]


def load_stages(
    file: ModelFile, plan: Plan, adapters: Sequence[tuple[ModelFile, float]] = (), n_ctx: int | None = None
) -> list[LocalStage]:
    """Each backend gets only its own tensors. The first also embeds, and the last also runs the head."""
    n_layers, ranges = architecture_of(file).read_config(file).n_layers, [layers for _, layers in plan]
    if not all(ranges) or [layer for layers in ranges for layer in layers] != list(range(n_layers)):
        raise InvalidInputError(f"the ranges must each hold a layer, and run from 0 to {n_layers}: {ranges}")
    stages = []
    for backend, layers in plan:
        model = load_model(file, backend, layers, n_ctx)
        if adapters:
            apply_adapters(model, file, adapters)
        stages.append(LocalStage(model))
    return stages
