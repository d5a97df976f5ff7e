"""llama-cpp-python's way to name a projector: `Llama(..., chat_handler=MTMDChatHandler(path))`."""

import os
from dataclasses import dataclass
from typing import Any, Self

from refllm.api.llama_arguments import fetch_pretrained
from refllm.errors import InvalidInputError, UnsupportedError


@dataclass(frozen=True)
class MTMDChatHandler:
    """The same as `Llama(..., mmproj=clip_model_path)`. The other two fields follow the model's."""

    clip_model_path: str | os.PathLike[str]
    verbose: bool = True
    use_gpu: bool = True

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None = None,
        local_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        """A projector from Hugging Face, fetched once. `filename` may be a pattern."""
        return cls(fetch_pretrained(repo_id, filename or "*mmproj*", local_dir, companions=True), **kwargs)


Qwen25VLChatHandler = MTMDChatHandler  # scripts use it for the later Qwen models too


def projector_path(mmproj: str | os.PathLike[str] | None, handler: Any) -> str | os.PathLike[str] | None:
    """From `Llama`'s two arguments."""
    if handler is None:
        return mmproj
    if not isinstance(handler, MTMDChatHandler):
        raise UnsupportedError("chat_handler must be one of those in refllm.llama_chat_format")
    if mmproj is not None:
        raise InvalidInputError("name the projector either by mmproj or by chat_handler, not both")
    return handler.clip_model_path
