"""The sizes of models and image projectors, by name."""

from collections.abc import Mapping
from typing import Any

from refllm.errors import InvalidInputError
from refllm.tools.shapes.real import SHAPES
from refllm.tools.shapes.shape import Shape
from refllm.tools.shapes.tiny import TINY_SHAPES

_PROJECTOR_KEYS = "block_count embedding_length feed_forward_length attention.head_count projection_dim"
PROJECTOR_SHAPES: dict[str, dict[str, Any]] = {
    name: dict(zip([*_PROJECTOR_KEYS.split(), "patch_size", "image_size"], sizes, strict=True))
    for name, sizes in {
        # As awkward as the real one: heads of 72, F = 16 n.
        "tiny": (2, 288, 336, 4, TINY_SHAPES["llama"].width, 16, 80),
        "bonsai-27b": (27, 1152, 4304, 16, 5120, 16, 768),
    }.items()
}


def named_shape(name: str) -> Shape:
    return _named(name, SHAPES, "shape")


def tiny_shape(architecture: str) -> Shape:
    return _named(architecture, TINY_SHAPES, "tiny model for")


def _named(name: str, shapes: Mapping[str, Shape], what: str) -> Shape:
    if name.lower() not in shapes:
        raise InvalidInputError(f"there is no {what} {name!r}; choose from {', '.join(shapes)}")
    return shapes[name.lower()]
