"""Brings a camera's frames to the size that the policy was trained on, in the way that the user has named."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from vla_runtime.common.compatibility import fitting_policy
from vla_runtime.contracts import Image, PolicySpec, RobotSpec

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

    def resized_for(policy: PolicySpec) -> RobotSpec:
        # A policy that takes any size says (0, 0), and gets the camera's own.
        sizes = {camera: size for camera, size in policy.cameras.items() if any(size) and camera in robot.cameras}
        return replace(robot, cameras={**robot.cameras, **sizes})

    chosen = fitting_policy(served, name, resized_for)
    return chosen, resized_for(served[chosen])
