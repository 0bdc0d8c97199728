"""A fixed pinhole camera made of MuJoCo's ray casts, so that no GL is needed."""

import math
from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from vla_envs.conveyor.scene import BELT_SPEED, MOVING_GROUP
from vla_runtime.contracts import Floats, Image

LIGHT = (-0.9, -0.7, 2.2)
STRIPE_M = 0.06
CORNERS = np.indices((2, 2, 2)).reshape(3, 8).T * 2.0 - 1


class Camera:
    """What stands still is cast once; each frame casts only the arm and the blocks."""

    def __init__(
        self,
        model: Any,
        data: Any,
        *,
        eye: tuple[float, float, float],
        target: tuple[float, float, float],
        fov_deg: float,  # horizontal
        shape: tuple[int, int],
    ) -> None:
        self.model, self.data, self.shape = model, data, shape
        self.eye = np.array(eye)
        forward = _unit(np.array(target) - self.eye)
        right = _unit(np.cross(forward, [0.0, 0.0, 1.0]))
        self.axes = np.stack([right, np.cross(forward, right), forward])  # image x, image y, depth
        height, width = shape
        self.focal_px = width / 2 / math.tan(math.radians(fov_deg) / 2)
        y, x = np.mgrid[:height, :width] + 0.5
        rays = np.stack([x - width / 2, y - height / 2, np.full(shape, self.focal_px)], axis=-1)
        self.rays = _unit(rays.reshape(-1, 3) @ self.axes)

        geoms, self.still_distance = self._cast_still()
        self.still_points = self.eye + self.rays * self.still_distance[:, None]
        colours = self._shade(geoms, self.still_points)
        self.still_colours = _as_bytes(colours)
        self.belt_pixels = np.flatnonzero(geoms == model.geom("belt_skin").id)
        self.belt_x = self.still_points[self.belt_pixels, 0] / STRIPE_M
        self.stripe_colour = _as_bytes(1.3 * colours[self.belt_pixels].max(axis=0, initial=0))

    def project(self, points: Floats) -> Floats:
        """World points [..., 3] -> pixel coordinates (x, y), from the image's top left corner."""
        local = (points - self.eye) @ self.axes.T
        return np.asarray(local[..., :2] / local[..., 2:] * self.focal_px + np.array(self.shape[::-1]) / 2)

    def capture(self, light: "Camera | None" = None) -> Image:
        """With `light`, a camera placed at the lamp, whatever that one cannot see is in shadow."""
        colours = self.still_colours.copy()
        stripes = self.belt_x - BELT_SPEED * self.data.time / STRIPE_M
        colours[self.belt_pixels[stripes - np.floor(stripes) < 0.2]] = self.stripe_colour
        pixels, geoms, distance = self._moving_hits()
        moving_points = self.eye + self.rays.take(pixels, 0) * distance[:, None]
        colours[pixels] = _as_bytes(self._shade(geoms, moving_points))
        if light is not None:
            points = self.still_points.copy()
            points[pixels] = moving_points
            shadow = light.hides(points)
            colours[shadow] = colours[shadow] * 0.78
        return colours.reshape(*self.shape, 3)

    def hides(self, points: Floats) -> NDArray[np.bool_]:
        depth = self.still_distance.copy()
        pixels, _, distance = self._moving_hits()
        depth[pixels] = distance
        x, y = np.floor(self.project(points)).astype(int).T
        height, width = self.shape
        in_view = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        nearest = depth[np.where(in_view, y * width + x, 0)]
        return np.asarray(in_view & (np.linalg.norm(points - self.eye, axis=1) > nearest + 0.015))

    def _moving_hits(self) -> tuple[NDArray[np.intp], NDArray[np.int32], Floats]:
        """Pixels that show a moving geom, with the geom and its distance."""
        moving = self.model.geom_group == MOVING_GROUP
        centres = self.data.geom_xpos[moving]
        half = np.einsum(
            "gij,gj->gi", abs(self.data.geom_xmat[moving].reshape(-1, 3, 3)), self.model.geom_aabb[moving, 3:]
        )
        corners = self.project(centres[:, None] + half[:, None] * CORNERS)  # [geoms, 8, 2]
        boxes = np.concatenate([corners.min(axis=1), corners.max(axis=1) + 1], axis=1).clip(0, max(self.shape))
        covered = np.zeros(self.shape, dtype=bool)
        for left, top, right, bottom in boxes.astype(int).tolist():
            covered[top:bottom, left:right] = True
        pixels = np.flatnonzero(covered)
        geoms, distance = self._cast(pixels, MOVING_GROUP)
        seen = (geoms >= 0) & (distance < self.still_distance[pixels])
        return pixels[seen], geoms[seen], distance[seen]

    def _cast_still(self) -> tuple[NDArray[np.int32], Floats]:
        """MuJoCo 3.3's batched cast misses parts of a long box. Where a sample shows that, rays go one by one."""
        geoms, distance = self._cast(np.arange(len(self.rays)), group=0)
        groups, hit = (np.arange(6) == 0).astype(np.uint8), np.zeros(1, np.int32)

        def alone(pixel: int) -> tuple[int, float]:
            length = mujoco.mj_ray(self.model, self.data, self.eye, self.rays[pixel], groups, True, -1, hit)
            return int(hit[0]), length

        if any(alone(pixel)[0] != geoms[pixel] for pixel in range(0, len(geoms), len(geoms) // 500 | 1)):
            for pixel in range(len(geoms)):
                geoms[pixel], distance[pixel] = alone(pixel)
        return geoms, distance

    def _cast(self, pixels: NDArray[np.intp], group: int) -> tuple[NDArray[np.int32], Floats]:
        geoms, distance = np.empty(len(pixels), np.int32), np.empty(len(pixels))
        groups = (np.arange(6) == group).astype(np.uint8)
        # Newer MuJoCo has one more argument here, for normals.
        normals = [None] if "normal:" in mujoco.mj_multiRay.__doc__ else []
        rays = self.rays.take(pixels, 0).ravel()
        mujoco.mj_multiRay(
            self.model, self.data, self.eye, rays, groups, True, -1, geoms, distance, *normals, len(pixels), 100.0
        )
        return geoms, distance

    def _shade(self, geoms: NDArray[np.int32], points: Floats) -> Floats:
        rotation = self.data.geom_xmat.take(geoms, 0).reshape(-1, 3, 3)
        local = np.einsum("pij,pi->pj", rotation, points - self.data.geom_xpos.take(geoms, 0))
        normals = np.einsum("pij,pj->pi", rotation, _normals(self.model, geoms, local))
        lit = (normals @ _unit(np.array(LIGHT))).clip(0)
        facing = (normals @ -self.axes[2]).clip(0)
        return np.asarray(self.model.geom_rgba.take(geoms, 0)[:, :3] * (0.48 + 0.42 * lit + 0.2 * facing)[:, None])


def _normals(model: Any, geoms: NDArray[np.int32], local: Floats) -> Floats:
    """Surface normals at points given in each geom's own frame."""
    kind, size = model.geom_type[geoms], model.geom_size.take(geoms, 0)
    normals = local * (abs(local) > size - 1e-6)  # a box: the face that the point lies on
    x, y, z = local.T
    past_end = z - np.minimum(np.maximum(z, -size[:, 1]), size[:, 1])
    cap = (kind == int(mujoco.mjtGeom.mjGEOM_CYLINDER)) & (abs(z) > size[:, 1] - 1e-6)
    flat = cap | (kind == int(mujoco.mjtGeom.mjGEOM_PLANE))
    rounded = np.stack([x * ~flat, y * ~flat, np.where(flat, np.where(cap, z, 1), past_end)], axis=1)
    normals = np.where((kind == int(mujoco.mjtGeom.mjGEOM_BOX))[:, None], normals, rounded)
    return _unit(normals)


def _as_bytes(colours: Floats) -> Image:
    return np.asarray(np.minimum(colours, 1) * 255, dtype=np.uint8)


def _unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.sqrt(np.einsum("...i,...i", vectors, vectors) + 1e-24)[..., None])
