"""Reads the images of a prompt, within limits."""

import hashlib
import io
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import Image, ImageOps

from vla_runtime.errors import DecodeError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_IMAGE_BYTES = 10 * 2**20
MAX_IMAGE_PIXELS = 25_000_000
MAX_IMAGES = 8  # in one prompt

ImageSource: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray


@dataclass(frozen=True)
class Picture:
    """Kept compressed while it waits its turn."""

    data: bytes
    height: int
    width: int
    tiled: bool  # seen in full detail, piece by piece, as well as whole
    digest: bytes

    @classmethod
    def read(cls, source: ImageSource, tiled: bool = True) -> "Picture":
        """From a file's path or content, a Pillow image or a uint8 array [height, width, 3]."""
        if isinstance(source, str | os.PathLike):
            try:
                with Path(os.path.expanduser(source)).open("rb") as file:
                    source = file.read(MAX_IMAGE_BYTES + 1)
            except OSError as error:
                raise DecodeError(f"Cannot read the image {source!s}: {error.strerror}.") from error
        if isinstance(source, bytes) and len(source) > MAX_IMAGE_BYTES:
            raise DecodeError(f"An image may have {MAX_IMAGE_BYTES // 2**20} MiB at most. Scale it down.")
        data = source if isinstance(source, bytes) else _uncompressed(source)
        width, height = _decode(data).size
        return cls(data, height, width, tiled, hashlib.blake2b(bytes([tiled]) + data, digest_size=16).digest())

    def pixels(self) -> Image.Image:
        return _decode(self.data)


def _uncompressed(source: Image.Image | np.ndarray) -> bytes:
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] == (3,) and source.size:
        source = Image.fromarray(source)
    if not isinstance(source, Image.Image):
        raise DecodeError("An image is a path, a file's bytes, a Pillow image or a uint8 array [height, width, 3].")
    _upright_rgb(source).save(buffer := io.BytesIO(), "BMP")
    return buffer.getvalue()


def _decode(data: bytes) -> Image.Image:
    too_large = DecodeError(f"An image may have {MAX_IMAGE_PIXELS:,} pixels at most. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height <= MAX_IMAGE_PIXELS:  # known from the header, before any is decoded
            return _upright_rgb(image)
    except Image.DecompressionBombError:
        pass
    except Exception as error:  # a damaged file raises nearly anything
        raise DecodeError(f"The image is damaged, or is not one of {', '.join(FORMATS)}.") from error
    raise too_large


def _upright_rgb(image: Image.Image) -> Image.Image:
    """As a viewer would show it: turned as the camera was held, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
