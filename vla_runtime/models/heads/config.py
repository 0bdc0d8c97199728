"""A head as this package holds it, whichever format it was saved in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Target:
    """The model that a head drafts for."""

    name: str
    layers: int
    hidden: int
    vocabulary: int


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    kind: Literal["eagle3", "dflash"]
    layer: Any  # A transformers configuration, Llama's or Qwen 3's, of the head's own layers.
    # The target's residual streams that it reads, in the order of `fc`. Tap i is what enters layer i, so tap 0 is the
    # embedding, and the tap after the last layer is what enters the final norm.
    taps: tuple[int, ...]
    is_foreign: bool = False  # Another project trained it, so it never saw how our own passes keep a tap.
    # These four are EAGLE-3's.
    norm_before_fc: bool = False  # One norm over the joined taps.
    fc_norm: bool = False  # One norm for each tap.
    norm_before_residual: bool = False  # The residual stream starts from the normalised state.
    norm_output: bool = False  # The next step reads the state after the final norm.
    # These four are DFlash's.
    block_size: int = 0  # The rows of a block, the newest token's included.
    mask_token: int = 0
    sample_from_anchor: bool = False  # Each row guesses the token after its own place, and not the one at it.
    sliding_is_causal: bool = True  # In a layer with a window, a block's rows see only those before them.


@dataclass(frozen=True)
class HeadCheckpoint:
    """The tensors have the names that vllm-project/speculators gives them, and their shapes have been checked.

    They are `fc.weight`, `norm.weight` and `layers.N.*`. EAGLE-3 adds `layers.0.hidden_norm.weight`, and by its flags
    `input_norm.weight` or `fc_norm.N.weight`. DFlash adds `hidden_norm.weight`. Without `embed_tokens.weight` or
    `lm_head.weight`, the target's is used. With `d2t`, draft token i is the target's token i + d2t[i].
    """

    config: HeadConfig
    tensors: Mapping[str, Tensor]
