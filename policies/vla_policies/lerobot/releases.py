"""Tells whether LeRobot 0.4 saved a checkpoint. It gave some networks other inputs, and no file names its release.

A SmolVLA that was trained on transformers 4.53 has no shifted patches, and needs as_lerobot_04=false.
"""

from vla_policies.lerobot.saved import Saved
from vla_policies.tensors import read_small, weight_files
from vla_runtime.common.checkpoints import read_json
from vla_runtime.errors import InputError

DARK_BARS = "the bars around a frame are -3, not -1"
PADDED_STATE = "the state in the prompt is padded to 32 values"
DIFFERENCES = {
    "pi0": DARK_BARS,
    "pi05": f"{DARK_BARS}, and {PADDED_STATE}",
    "pi0_fast": f"{DARK_BARS}, and {PADDED_STATE}",
    "smolvla": "the rows and columns of patches have the positions 0, 0, 1, 2 and so on",
}
BAR = -1.0  # It was meant to be black, but frames were still from 0 to 1 when they were padded.
PROMPT_STATE_WIDTH = 32  # The step saved no settings, so it was loaded with its default, whatever max_state_dim said.
LATER_SETTINGS = ("use_relative_actions", "pretrained_revision", "trust_remote_code")  # These came with 0.5.1 or later.
UNKNOWN = (
    "its files do not say whether LeRobot 0.4 trained it, and it is run as later releases do. "
    "If 0.4 did, give --policy-option as_lerobot_04=true"
)


def runs_as_04(saved: Saved, chosen: bool | None) -> bool | None:
    """None if it would matter, and the files do not say."""
    # SmolVLA's patches were shifted by transformers 4.57 in float32 alone, and a loaded backbone is in bfloat16.
    differs = saved.type in DIFFERENCES and not saved.config.get("load_vlm_weights")
    if chosen and not differs:
        raise InputError(f"LeRobot 0.4 ran this {saved.type} policy as later releases do. Leave as_lerobot_04 out.")
    if chosen is not None:
        return chosen
    if not differs or not saved.pipelines or any(key in saved.config for key in LATER_SETTINGS):
        return False
    try:
        training = read_json(saved.folder / "train_config.json")
        if "cudnn_deterministic" in training:  # It came with 0.5.0.
            return False
        if "seed" in training:  # Every release's trainer wrote this.
            return True
        # With no record of a training, 0.4 may only have saved it: LeRobot's ports of openpi's weights are such.
        return None if saved.type == "smolvla" or _ties_its_embedding(saved) else False
    except InputError:  # The training's settings are only a hint, and damaged weights are refused elsewhere.
        return None


def facts(saved: Saved, as_04: bool | None) -> dict[str, str]:
    if as_04 is None:
        return {"release": UNKNOWN}
    return {"release": f"as in LeRobot 0.4, {DIFFERENCES[saved.type]}"} if as_04 else {}


def _ties_its_embedding(saved: Saved) -> bool:
    """Since 0.5 the embedding and the head are two tensors. Until then they were one, which was saved as the head."""
    names: list[str] = []
    for file in weight_files(saved.folder):
        read_small(file, names.append)  # No tensor is wanted, so only the header is read.
    return not any(name.endswith("language_model.embed_tokens.weight") for name in names)
