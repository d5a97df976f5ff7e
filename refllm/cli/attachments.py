"""The images that wait for a chat's next message, from `--image` and `/image`."""

import argparse
import logging
import shlex
from contextlib import suppress
from os.path import expanduser, lexists
from typing import Any

from refllm.api import TextModel
from refllm.api.image_sources import read_image_file
from refllm.cli.image_flags import may_find_projector
from refllm.errors import InvalidInputError

logger = logging.getLogger(__name__)


def first_images(args: argparse.Namespace, chatting: bool) -> list[tuple[str, bytes]]:
    """The files of `--image`, read before the model is, so that a wrong name costs no wait."""
    if args.image and not may_find_projector(args):
        raise InvalidInputError("--image needs the model's projector: give it with --mmproj")
    if args.image and not chatting:
        raise InvalidInputError("--image needs a chat, and this is raw text: use `refllm cli`, or -cnv")
    names = [name for given in args.image for name in ([given] if lexists(given) else given.split(","))]
    return [(name, read_image_file(name)) for name in names]


class Attachments:
    def __init__(self, model: TextModel) -> None:
        self._model = model
        self.waiting: list[bytes] = []

    def add(self, name: str, data: bytes) -> None:
        """The chat keeps the bytes, so the file may change or go."""
        if self._model.images is None:
            raise InvalidInputError("an image needs the model's projector: start with --mmproj FILE")
        try:
            n_tokens = self._model.images.read(data).n_tokens
        except InvalidInputError as error:
            raise InvalidInputError(f"{name}: {error}") from None
        self.waiting.append(data)
        logger.info("%s goes with the next message, as %d tokens", name, n_tokens)

    def add_typed(self, text: str) -> None:
        """A terminal quotes or escapes the name of a file that is dropped on it."""
        if not (name := text.strip()):
            raise InvalidInputError("/image needs the name of a file")
        if not lexists(name):
            with suppress(ValueError):
                (name,) = shlex.split(name)
        self.add(name, read_image_file(expanduser(name)))  # noqa: PTH111 (pathlib's can raise)

    def content_with(self, text: str) -> str | list[dict[str, Any]]:
        """A message's content, with the waiting images, which are then cleared."""
        images = [{"type": "image_url", "image_url": data} for data in self.waiting]
        self.waiting = []
        return [*images, {"type": "text", "text": text}] if images else text
