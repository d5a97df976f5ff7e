"""Image projectors: each is a `Preprocessor`, which lays an image out in the prompt, and a `VisionEncoder`.

Read `encoder` first: the families say only how they differ. `models/projector.py` runs them.
"""

from refllm.models.vision.config import VisionConfig
from refllm.models.vision.encoder import VisionEncoder
from refllm.models.vision.masks import Mask
from refllm.models.vision.preprocessor import Preprocessor
from refllm.models.vision.registry import PROJECTORS, ProjectorType, projector_type_of, register_projector

__all__ = [
    "PROJECTORS",
    "Mask",
    "Preprocessor",
    "ProjectorType",
    "VisionConfig",
    "VisionEncoder",
    "projector_type_of",
    "register_projector",
]
