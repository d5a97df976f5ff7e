"""From an image file's bytes to upright RGB pixels, and to a size that suits a projector.

The bytes may come from anyone, so the size is checked from the header before anything is decoded.
Counterpart: llama.cpp's `mtmd_image_preprocessor_dyn_size`.
"""

import contextlib
import io
import math
from typing import TYPE_CHECKING

import numpy as np

from refllm.errors import InvalidInputError

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_BYTES = 64 << 20
MAX_PIXELS = 1 << 26  # a 64-megapixel photo fits
MAX_ASPECT_RATIO = 200


def fit_grid(height: int, width: int, unit: int, min_units: int, max_units: int) -> tuple[int, int]:
    """Qwen-VL's smart resize: the nearest grid of squares, scaled evenly if it has too many or too few."""
    rows, columns = max(1, round(height / unit)), max(1, round(width / unit))
    if rows * columns < min_units:
        growth = math.sqrt(min_units * unit * unit / (height * width))
        rows, columns = math.ceil(height * growth / unit), math.ceil(width * growth / unit)
    if rows * columns > max_units:
        excess = math.sqrt(height * width / (max_units * unit * unit))
        rows, columns = (min(max(1, int(side / excess / unit)), max_units) for side in (height, width))
    return rows, columns


def decode_picture(data: bytes) -> "Image":
    from PIL import Image, ImageOps

    if len(data) > MAX_BYTES:
        raise InvalidInputError(f"the image file has {len(data)} bytes; the limit is {MAX_BYTES >> 20} MiB")
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
        _check_size(*picture.size)
        picture.load()
        with contextlib.suppress(Exception):  # damaged EXIF data leaves the picture itself good
            ImageOps.exif_transpose(picture, in_place=True)
        return _as_rgb(picture)
    except InvalidInputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidInputError(f"the image has too many pixels; the limit is {MAX_PIXELS}") from None
    except Image.UnidentifiedImageError:
        raise InvalidInputError(f"the image is damaged, or is none of {', '.join(FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InvalidInputError(f"the image is damaged: {error}") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InvalidInputError(
            f"the image has too many pixels ({width} x {height}); the limit is {MAX_PIXELS}"
        )
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidInputError(
            f"the image is too narrow ({width} x {height}); the limit is {MAX_ASPECT_RATIO} to 1"
        )


def _as_rgb(picture: "Image") -> "Image":
    from PIL import Image

    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    # On white, as a viewer shows it: dropping the alpha would leave black text on a black ground.
    picture = picture.convert("RGBA")
    page = Image.new("RGB", picture.size, "white")
    page.paste(picture, mask=picture)
    return page
