"""How a vision-language model of the SmolVLM or Idefics3 family cuts an image into tiles, and encodes those."""

from collections import OrderedDict
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vla_runtime.models.vision import VisionTower
from vla_runtime.text.pictures import Picture

FAMILIES = ("smolvlm", "idefics3")
MARKERS = ("<fake_token_around_image>", "<image>", "<global-img>")
IMAGES_REMEMBERED = 16  # so that a conversation's next turn does not look at its images again


class Tiling:
    """How an image is cut up and spelt in a prompt. Needs no weights."""

    def __init__(self, folder: Path, config: Any) -> None:
        # These imports take seconds, which a model without images should not pay.
        from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil
        from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

        self._prompt_string: Callable[..., str] = get_image_prompt_string
        self._processor: Any = SmolVLMImageProcessorPil.from_pretrained(folder)
        patches = config.vision_config.image_size // config.vision_config.patch_size
        self._tile_tokens = patches**2 // config.scale_factor**2
        self.image_token: int = config.image_token_id

    def spell(self, picture: Picture) -> str:
        _, rows, columns = self._processor.get_number_of_image_patches(
            picture.height, picture.width, self._options(picture)
        )
        return self._prompt_string(rows, columns, self._tile_tokens, *MARKERS)

    def tiles(self, picture: Picture) -> Tensor:
        """[tiles, 3, height, width]"""
        processed = self._processor([[picture.pixels()]], return_tensors="pt", do_pad=False, **self._options(picture))
        tiles: Tensor = processed["pixel_values"][0]
        return tiles

    def _options(self, picture: Picture) -> dict[str, bool]:
        return {} if picture.tiled else {"do_image_splitting": False}


class ImageEncoder:
    def __init__(self, tower: VisionTower, tiling: Tiling) -> None:
        self._tower = tower
        self._tiling = tiling
        self._cutter = ThreadPoolExecutor(1, "vla-tiles")  # Resizing cannot be sliced, but it leaves the GIL free.
        self._seen: OrderedDict[bytes, Tensor] = OrderedDict()

    def encode(self, picture: Picture) -> Generator[None, None, Tensor]:
        """Gives the image's rows of the prompt. It yields often, so that other work can run in between."""
        if picture.digest not in self._seen:
            cutting = self._cutter.submit(self._tiling.tiles, picture)
            while not wait([cutting], timeout=0.002).done:
                yield
            features = []
            for tile in cutting.result():
                features.append((yield from self._tower.encode(tile)))
            self._seen[picture.digest] = torch.cat(features)
        self._seen.move_to_end(picture.digest)
        while len(self._seen) > IMAGES_REMEMBERED:
            self._seen.popitem(last=False)
        return self._seen[picture.digest]
