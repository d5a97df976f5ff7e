"""The images of a chat, from `image_url` parts to runs of tokens in its prompt. Counterpart: `mtmd_tokenize`.

The template sees text only. Each image goes through it as a random number, which no user can have typed, and
the image's tokens then take that number's place. So any template will do.
"""

import hashlib
import secrets
import threading
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from refllm.api.image_sources import ImageSources
from refllm.errors import ChatTemplateError, ContextOverflowError, InvalidInputError, ModelFileError
from refllm.machine import after_fork
from refllm.models.projector import ImageEmbedding, PreparedImage, Projector
from refllm.text import Tokenizer
from refllm.text.messages import text_of

# Every turn of a chat sends its images again. The latest stay decoded and encoded, up to this many tokens.
REMEMBERED_TOKENS = 8192


class ImageReader:
    """A projector, with the text model's markers for images. Safe to use from several threads."""

    def __init__(self, projector: Projector, tokenizer: Tokenizer, n_ctx: int) -> None:
        self.projector = projector
        self.n_ctx = n_ctx
        self._tokenizer = tokenizer
        markers = projector.preprocessor.markers
        if missing := [marker for marker in markers if tokenizer.token_id(marker) is None]:
            raise ModelFileError(f"the model cannot take images: its vocabulary lacks {missing[0]}")
        # Any token can stand for an embedding, and some vocabularies leave the usual one out.
        has_filler = tokenizer.token_id(projector.preprocessor.filler) is not None
        self._filler = projector.preprocessor.filler if has_filler else markers[0]
        self._recent: dict[bytes, PreparedImage] = {}  # by the file's digest, least recently used first
        self._lock = threading.Lock()
        after_fork(self, lambda owner: setattr(owner, "_lock", threading.Lock()))

    def read(self, data: bytes) -> PreparedImage:
        key = hashlib.sha256(data).digest()
        image = self._recent.get(key) or self.projector.prepare(data)
        with self._lock:
            image = self._recent[key] = self._recent.pop(key, image)
            while sum(each.n_tokens for each in self._recent.values()) > REMEMBERED_TOKENS:
                del self._recent[next(iter(self._recent))]
        return image

    def tokens_of(self, part: str | ImageEmbedding) -> list[int]:
        if isinstance(part, str):
            return self._tokenizer.encode(part, add_special=False, parse_special=True)
        return self.tokens_of(self._filler) * part.n_tokens

    def describe(self) -> str:
        projector = self.projector
        sizes = f"{projector.min_tokens} to {projector.max_tokens} tokens each"
        return f"{sizes}, through {projector.file.path}, which is loaded for the first one"


class ChatImages:
    """Takes the images out of one conversation, and puts them back into its prompt."""

    def __init__(self, reader: ImageReader | None, sources: ImageSources) -> None:
        self._reader = reader
        self._sources = sources
        self._images: list[PreparedImage] = []
        self._opening: list[str] = []  # the placeholders that open a message
        self.placeholders: dict[str, int] = {}  # for `ChatTemplate.encode`; image i is the id -1 - i

    def take_out(self, messages: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        """What is not a list of messages is left for the template to refuse."""
        if not isinstance(messages, list | tuple):
            return messages
        return [self._as_text(f"messages[{index}]", message) for index, message in enumerate(messages)]

    def with_spacing(self, prompt: str) -> str:
        """The rendered prompt, with the white space around its images that the model was trained on."""
        if self._reader is None:
            return prompt
        preprocessor = self._reader.projector.preprocessor
        for placeholder in self._opening if preprocessor.follows_role_closely else ():
            prompt = prompt.replace(" " + placeholder, placeholder)
        for placeholder in self.placeholders:
            prompt = prompt.replace(placeholder, preprocessor.margin + placeholder + preprocessor.margin)
        return prompt

    def put_back(self, encoded: list[int]) -> tuple[list[int], dict[int, ImageEmbedding]]:
        """The prompt's tokens, and its images' tiles by the index of their first."""
        if self._reader is None or not self._images:
            return encoded, {}
        if not set(self.placeholders.values()) <= set(encoded):
            raise ChatTemplateError("the chat template has no place for an image in that message")
        tokens = list[int]()
        images = {}
        for token in encoded:
            if token >= 0:
                tokens.append(token)
                continue
            for part in self._images[-1 - token].parts:
                if isinstance(part, ImageEmbedding):
                    images[len(tokens)] = part
                tokens += self._reader.tokens_of(part)
        return tokens, images

    def _as_text(self, where: str, message: Any) -> Any:
        """A line end parts two texts, but not a text and an image."""
        parts = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(parts, list | tuple) or not any(map(_is_image, parts)):
            return message
        text = ""
        for are_images, run in groupby(enumerate(parts), lambda numbered: _is_image(numbered[1])):
            if are_images:
                text += "".join(self._placeholder(f"{where}.content[{index}]", part) for index, part in run)
            else:
                text += text_of(where, [part for _, part in run])
        self._opening += filter(text.startswith, self.placeholders)
        return {**message, "content": text}

    def _placeholder(self, where: str, part: Mapping[str, Any]) -> str:
        if self._reader is None:
            raise InvalidInputError(f"{where} is an image, which needs the model's projector (--mmproj)")
        match part:
            case {"image_url": {"url": str() | bytes() as url}} | {"image_url": str() | bytes() as url}:
                try:
                    image = self._reader.read(url if isinstance(url, bytes) else self._sources.read(url))
                except InvalidInputError as error:
                    raise InvalidInputError(f"{where}: {error}") from None
            case _:
                raise InvalidInputError(f'{where} needs "image_url": {{"url": "..."}}')
        self._images.append(image)
        n_tokens = sum(each.n_tokens for each in self._images)
        n_ctx = self._reader.n_ctx
        if n_tokens >= n_ctx:  # before any more are decoded
            raise ContextOverflowError(
                f"the images up to {where} take {n_tokens} tokens, too many for a context of {n_ctx} "
                "(--image-max-tokens makes them smaller)"
            )
        placeholder = f"{secrets.randbelow(10**24):024d}"  # digits come through any filter of a template
        self.placeholders[placeholder] = -len(self._images)
        return placeholder


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image_url"
