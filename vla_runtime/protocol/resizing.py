"""Brings a camera's frames to the size that the policy was trained on, in the way that the user has named."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from vla_runtime.common.compatibility import check_robot
from vla_runtime.contracts import Image, PolicySpec, RobotSpec
from vla_runtime.errors import InputError

Resizing = Literal["stretch", "crop", "pad"]


def resize(image: Image, shape: tuple[int, int], how: Resizing) -> Image:
    """`crop` keeps the centre. `pad` adds black to both sides, and gives the pixels of openpi's `resize_with_pad`."""
    if image.shape[:2] == tuple(shape):
        return image
    from PIL import Image as Pillow  # A robot that sends its frames as they are need not wait for this import.
    from PIL import ImageOps

    height, width = shape
    picture = Pillow.fromarray(image)
    bilinear = Pillow.Resampling.BILINEAR
    if how == "stretch":
        return np.asarray(picture.resize((width, height), bilinear))
    if how == "crop":
        return np.asarray(ImageOps.fit(picture, (width, height), bilinear))
    ratio = max(picture.width / width, picture.height / height)
    inner = picture.resize((max(int(picture.width / ratio), 1), max(int(picture.height / ratio), 1)), bilinear)
    padded = Pillow.new("RGB", (width, height))
    padded.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
    return np.asarray(padded)


def choose_policy(robot: RobotSpec, served: Mapping[str, PolicySpec], name: str | None) -> tuple[str, RobotSpec]:
    """The policy that fits the robot once its frames are resized, and the robot as that policy will see it."""
    if name is not None and name not in served:
        raise InputError(f"The engine has no policy {name!r}. It has: {', '.join(served)}.")
    fitting: dict[str, RobotSpec] = {}
    misfits = []
    for candidate in served if name is None else [name]:
        policy = served[candidate]
        # A policy that takes any size says (0, 0), and gets the camera's own.
        sizes = {camera: size for camera, size in policy.cameras.items() if any(size) and camera in robot.cameras}
        resized = replace(robot, cameras={**robot.cameras, **sizes})
        try:
            check_robot(policy, resized)
            fitting[candidate] = resized
        except InputError as error:
            misfits.append(f"{candidate}: {error}" if len(served) > 1 else str(error))
    if not fitting:
        raise InputError(" ".join(misfits) or "The engine serves no policy.")
    if len(fitting) > 1:
        raise InputError(f"Several policies fit this robot: {', '.join(fitting)}. Name one with --policy.")
    return fitting.popitem()
