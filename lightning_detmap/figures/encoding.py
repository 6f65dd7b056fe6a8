"""Drawn figures as files that are small enough to log at every epoch."""

import io
from typing import NamedTuple

from PIL import Image

_JPEG_BYTES = 105_000


class EncodedFigure(NamedTuple):
    size: tuple[int, int]
    png: bytes
    compact: bytes  # the PNG, or a JPEG if that is smaller


def encode(image: Image.Image, has_photographs: bool = False) -> EncodedFigure:
    if not has_photographs:
        png = _saved(image.quantize(96, method=Image.Quantize.FASTOCTREE), "png")
        return EncodedFigure(image.size, png, png)
    png = _saved(image, "png", compress_level=1)
    for quality in (70, 50, 35, 20):
        # Without subsampling, thin coloured outlines stay sharp.
        jpeg = _saved(image, "jpeg", quality=quality, subsampling=0, optimize=True)
        if len(jpeg) <= _JPEG_BYTES:
            break
    return EncodedFigure(image.size, png, min(png, jpeg, key=len))


def _saved(image: Image.Image, kind: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()
