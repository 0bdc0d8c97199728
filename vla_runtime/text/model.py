"""A text model's parts, loaded: tokenizer, network, draft network and vision tower."""

from dataclasses import dataclass, replace

from vla_runtime.backends.base import Backend
from vla_runtime.backends.choose import INT8, make_backend, resolve_placement
from vla_runtime.config import Placement
from vla_runtime.models import budget
from vla_runtime.models.heads.config import Target
from vla_runtime.models.heads.formats import names_head
from vla_runtime.models.heads.loading import load_head, target_of
from vla_runtime.models.heads.network import HeadNetwork
from vla_runtime.models.loading import AnyNetwork, from_files, from_module, language_half
from vla_runtime.models.vision import VisionTower
from vla_runtime.text.checkpoint import Checkpoint
from vla_runtime.text.tiling import ImageEncoder

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_VISION_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@dataclass(frozen=True)
class TextModel:
    checkpoint: Checkpoint
    network: AnyNetwork
    draft_network: AnyNetwork | None
    images: ImageEncoder | None
    head: HeadNetwork | None = None

    @property
    def target(self) -> Target:
        return target_of(self.checkpoint.ref, self.network)

    def with_head(self, ref: str) -> "TextModel":
        return replace(self, head=load_head(ref, self.checkpoint.ref, self.network))

    @classmethod
    def load(cls, model: str, draft: str = "lookup", placement: Placement | None = None) -> "TextModel":
        placement = placement or Placement()
        device, dtype = resolve_placement(placement)
        checkpoint = Checkpoint(model)
        is_head_named = draft != "lookup" and names_head(draft)
        small = None if draft == "lookup" or is_head_named else Checkpoint(draft)
        if small is not None:
            small.require_same_tokenizer(checkpoint)
        wanted = placement.wanted_backend
        backend = make_backend(wanted, device, dtype, "int8" if placement.dtype == INT8 else None)
        network, images = _load(checkpoint, backend, with_images=True)
        if small is None:
            plain = cls(checkpoint, network, None, images)
            return plain.with_head(draft) if is_head_named else plain
        draft_network, _ = _load(small, make_backend(wanted, device, dtype, "int6"), with_images=False)
        return cls(checkpoint, network, draft_network, images)


def _load(checkpoint: Checkpoint, backend: Backend, with_images: bool) -> tuple[AnyNetwork, ImageEncoder | None]:
    files = checkpoint.weight_files
    size = budget.gigabytes(files.element_count * backend.dtype.itemsize)
    remedy = "Choose a smaller --dtype or model, or a --device with more memory."
    with budget.memory_for(f"the {size} of weights of {checkpoint.ref}", backend.device, remedy):
        if (network := from_files(checkpoint.config, files, backend)) is not None:
            return network, None
        module = checkpoint.load_model(backend.dtype)
        if checkpoint.tiling is None:
            return from_module(module, backend), None
        language = from_module(language_half(module), backend)
        return language, ImageEncoder(VisionTower(module, backend), checkpoint.tiling) if with_images else None
