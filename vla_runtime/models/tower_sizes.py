"""The sizes of a vision tower. They are apart from the tower, so that a checkpoint can be checked without torch."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TowerSizes:
    width: int
    mlp_width: int
    layers: int
    heads: int
    patch: int  # Pixels along a patch's side.
