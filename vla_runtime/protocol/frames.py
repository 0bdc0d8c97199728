"""Camera frames as they travel: raw, or as JPEG."""

import io
from typing import Literal

import numpy as np

from vla_runtime.contracts import Image
from vla_runtime.errors import InputError

Frames = Literal["auto", "raw", "jpeg"]  # auto: raw on loopback, JPEG elsewhere
JPEG_QUALITY = 90
MAX_FRAME_PIXELS = 4096 * 4096
THUMBNAIL_SIDE = 320
THUMBNAIL_QUALITY = 70
MAX_THUMBNAIL_BYTES = 128 * 1024
PLANNER_SIDE = 512  # A vision-language model sees a frame as one tile, of about this size.
MAX_PLANNER_JPEG_BYTES = 2**20


def to_jpeg(image: Image) -> bytes:
    import PIL.Image  # a robot that sends raw frames need not wait for it

    PIL.Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()


def to_thumbnail(image: Image) -> bytes:
    """A small JPEG for the operator. Pixels are skipped, since averaging them would cost more than the rest."""
    import PIL.Image

    stride = -(-max(image.shape[:2]) // THUMBNAIL_SIDE)
    rows = PIL.Image.fromarray(image[::stride])
    small = rows.resize((max(rows.width // stride, 1), rows.height), PIL.Image.Resampling.NEAREST)
    small.save(buffer := io.BytesIO(), "JPEG", quality=THUMBNAIL_QUALITY)
    return buffer.getvalue()


def to_planner_jpeg(image: Image) -> bytes:
    import PIL.Image

    small = PIL.Image.fromarray(image)
    small.thumbnail((PLANNER_SIDE, PLANNER_SIDE))
    small.save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()


def from_raw(data: memoryview, camera: str, shape: tuple[int, int]) -> Image:
    if len(data) != shape[0] * shape[1] * 3:
        raise InputError(f"The camera {camera!r} must give uint8 {(*shape, 3)}, and gave {len(data)} bytes.")
    return np.frombuffer(data, np.uint8).reshape(*shape, 3)


def from_jpeg(data: bytes | memoryview, camera: str, shape: tuple[int, int] | None = None) -> Image:
    """The size is checked from the header, before any pixel is decoded."""
    from PIL.JpegImagePlugin import JpegImageFile

    try:
        image = JpegImageFile(io.BytesIO(data))
        found = image.height, image.width
        if found == shape or (shape is None and image.height * image.width <= MAX_FRAME_PIXELS):
            return np.array(image if image.mode == "RGB" else image.convert("RGB"))
    except Exception as error:  # a damaged file raises nearly anything
        raise InputError(f"The camera {camera!r} gave no JPEG that can be read.") from error
    raise InputError(
        f"The camera {camera!r} must give {shape or f'{MAX_FRAME_PIXELS} pixels at most'}, and gave {found}."
    )
