"""The projector types, by the name in an mmproj file's `clip.projector_type`."""

from typing import NamedTuple

from refllm.errors import InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.vision import gemma, pixtral, qwen, siglip
from refllm.models.vision.encoder import VisionEncoder
from refllm.models.vision.preprocessor import Preprocessor


class ProjectorType(NamedTuple):
    preprocessor: type[Preprocessor]
    encoder: type[VisionEncoder]


PROJECTORS: dict[str, ProjectorType] = {
    "gemma3": ProjectorType(gemma.Gemma3Preprocessor, gemma.Gemma3Encoder),
    "gemma4v": ProjectorType(gemma.Gemma4Preprocessor, gemma.Gemma4Encoder),
    "idefics3": ProjectorType(siglip.Idefics3Preprocessor, siglip.Idefics3Encoder),
    "lfm2": ProjectorType(siglip.Lfm2Preprocessor, siglip.Lfm2Encoder),
    "pixtral": ProjectorType(pixtral.PixtralPreprocessor, pixtral.PixtralEncoder),
    "qwen2.5vl_merger": ProjectorType(qwen.QwenPreprocessor, qwen.Qwen25Encoder),
    "qwen3vl_merger": ProjectorType(qwen.QwenPreprocessor, qwen.Qwen3Encoder),
}


def register_projector(name: str, preprocessor: type[Preprocessor], encoder: type[VisionEncoder]) -> None:
    """Run mmproj files of the type `name` with these classes, in place of any others."""
    for given, base in ((preprocessor, Preprocessor), (encoder, VisionEncoder)):
        if not (isinstance(given, type) and issubclass(given, base)):
            raise InvalidInputError(
                f"the projector {name!r} needs a subclass of {base.__name__}, not {given!r}"
            )
    PROJECTORS[name] = ProjectorType(preprocessor, encoder)


def projector_type_of(file: ModelFile) -> ProjectorType:
    if file.get("general.architecture", str) != "clip":
        raise ModelFileError(f"{file.path} is not an image projector; their names usually hold 'mmproj'")
    name = file.get("clip.projector_type", str, "") or file.get("clip.vision.projector_type", str, "")
    if name not in PROJECTORS:
        raise UnsupportedError(
            f"{file.path} is a projector of type {name!r}; refllm has {', '.join(PROJECTORS)}"
        )
    return PROJECTORS[name]
