"""OpenVLA's two vision towers, DINOv2 and SigLIP, and its projector, run straight from their saved tensors."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from PIL import Image as Pillow
from torch import Tensor

from vla_runtime.contracts import Image
from vla_runtime.models.graphs import Function, Record

TOWERS = ("vision_backbone.featurizer", "vision_backbone.fused_featurizer")
HEADS, NORM_EPS = 16, 1e-6  # in both towers; their other sizes are read from the weights


class Eyes:
    def __init__(self, weights: Mapping[str, Tensor], settings: Mapping[str, Any], crop_area: float) -> None:
        """`settings` is preprocessor_config.json."""
        self._weights, self._settings, self._crop_area = weights, settings, crop_area
        self._rows: Function = self._encode

    def record(self, record: Record, frame: Image) -> None:
        """Every frame is resized to the same pixels, so any will do."""
        self._rows = record(self._encode, *self._inputs(frame))

    def __call__(self, frame: Image) -> Tensor:
        """The image's rows of the prompt."""
        return self._rows(*self._inputs(frame))

    def _inputs(self, frame: Image) -> list[Tensor]:
        """Each tower's pixels, on the device."""
        image = Pillow.fromarray(frame if self._crop_area == 1 else _cropped(frame, self._crop_area))
        return [self._pixels(image, index).to(self._weights["projector.fc1.weight"]) for index in range(len(TOWERS))]

    def _encode(self, *pixels: Tensor) -> Tensor:
        x = torch.cat([self._patches(*pair) for pair in zip(TOWERS, pixels, strict=True)], dim=1)
        for layer in ("projector.fc1", "projector.fc2"):
            x = F.gelu(self._linear(layer, x))
        return self._linear("projector.fc3", x)

    def _pixels(self, image: Any, tower: int) -> Tensor:
        """The saved steps count, not the `means` and `stds` beside them, as in OpenVLA's own processor."""
        settings = self._settings
        if settings["tvf_do_letterbox"]:
            image = TF.pad(
                image, [(max(image.size) - s) // 2 for s in image.size], tuple(settings["tvf_letterbox_fill"])
            )
        resize, crop, scale = (settings[f"tvf_{step}_params"][tower] for step in ("resize", "crop", "normalize"))
        image = TF.center_crop(TF.resize(image, resize["size"], resize["interpolation"]), crop["output_size"])
        pixels: Tensor = TF.normalize(TF.to_tensor(image), scale["mean"], scale["std"])
        return pixels

    def _patches(self, tower: str, pixels: Tensor) -> Tensor:
        """What the next-to-last block makes of them, [patches, width]."""
        weights, (kernel, bias) = self._weights, self._pair(f"{tower}.patch_embed.proj")
        patches = F.conv2d(pixels, kernel, bias, stride=kernel.shape[-1]).flatten(1).T
        is_dino = tower == TOWERS[0]  # which has a class token, registers, and a scale on each branch
        leading = [weights[f"{tower}.{name}"][0] for name in ("cls_token", "reg_token") if is_dino]
        x = torch.cat([*leading, patches + weights[f"{tower}.pos_embed"][0]])
        blocks = 1 + max(int(name.split(".")[3]) for name in weights if name.startswith(f"{tower}.blocks."))
        for block in (f"{tower}.blocks.{index}" for index in range(blocks - 1)):
            scales = [weights[f"{block}.{name}.scale_factor"] if is_dino else 1 for name in ("ls1", "ls2")]
            joined = self._linear(f"{block}.attn.qkv", self._norm(f"{block}.norm1", x))
            attended = F.scaled_dot_product_attention(*joined.view(1, len(x), 3, HEADS, -1).permute(2, 0, 3, 1, 4))
            x = x + self._linear(f"{block}.attn.proj", attended[0].transpose(0, 1).flatten(1)) * scales[0]
            hidden = F.gelu(self._linear(f"{block}.mlp.fc1", self._norm(f"{block}.norm2", x)))
            x = x + self._linear(f"{block}.mlp.fc2", hidden) * scales[1]
        return x[-len(patches) :]

    def _pair(self, layer: str) -> tuple[Tensor, Tensor]:
        return self._weights[f"{layer}.weight"], self._weights[f"{layer}.bias"]

    def _linear(self, layer: str, x: Tensor) -> Tensor:
        return F.linear(x, *self._pair(layer))

    def _norm(self, layer: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *self._pair(layer), NORM_EPS)


def _cropped(frame: Image, area: float) -> Image:
    """The centre, enlarged to the frame's size again."""
    pixels = torch.from_numpy(frame.copy()).permute(2, 0, 1)[None].float()
    grid = F.affine_grid(torch.eye(2, 3)[None] * area**0.5, list(pixels.shape), align_corners=True)
    return F.grid_sample(pixels, grid, align_corners=True)[0].permute(1, 2, 0).round().to(torch.uint8).numpy()
