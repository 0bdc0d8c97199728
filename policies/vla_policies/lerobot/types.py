"""What becomes of each policy type that LeRobot registers. A test holds these lists to LeRobot's registry."""

from importlib.util import find_spec

from vla_policies.lerobot.saved import FLOW_TYPES, Saved, name_of

TOKEN_TYPES = ("pi0_fast", "vla0")  # Other families read these.
BATCHED_TYPES = ("act", "diffusion", *FLOW_TYPES)
STEPPED_TYPES = ("vqbet", "tdmpc", "multi_task_dit")  # The tests compare these with LeRobot's loop.
WATCHING_TYPES = ("lingbot_va", "longwam", "praxis")  # They update their state from the observation of every tick.
# We have read these types' loops. Like any plug-in, each is compared with its own loop when it is loaded.
PROVED_TYPES = (
    *("cosmos3_edge", "cosmos3_nano", "dm05", "eo1", "evo1", "fastwam", "fineart_vla", "flux3", "g05"),
    *("gaussian_actor", "groot", "lawam", "lingbot_vla_v2", "molmoact2", "nat_vla", "vla_jepa"),
    *("wall_oss_05", "wall_x", "xvla"),
)
OWN_TYPES = (*TOKEN_TYPES, *BATCHED_TYPES, *STEPPED_TYPES, *WATCHING_TYPES, *PROVED_TYPES)
TEXT_TYPES = ("eo1", "fineart_vla", "g05", "wall_oss_05", "wall_x")  # These have a `generate_text`.
# LeRobot has dropped these types and steps, and nothing that it has now gives the same actions.
RETIRED = {
    "sac": ("the type sac", "0.5.1"),
    "groot_pack_inputs_v3": ("GR00T N1.5", "0.5.1"),
    "render_messages_processor": ("the step render_messages_processor", "0.6.1"),
}
# LeRobot asks for these packages only once the weights are there. Each is a module, and the name to install it by.
PACKAGES = {
    "groot": {"tree": "dm-tree"},
    "molmoact2": {"peft": "peft"},
    "wall_x": {"peft": "peft", "qwen_vl_utils": "qwen-vl-utils"},
}
OWN_LOOP = "Run it with LeRobot's own loop."


def refusal(saved: Saved) -> str | None:
    """Why no engine can run this checkpoint a chunk at a time, as far as its settings show."""
    for name in (saved.type, *map(name_of, saved.steps)):
        if name in RETIRED:
            what, last_release = RETIRED[name]
            return f"LeRobot no longer has {what}. Its last release that runs this checkpoint is {last_release}."
    if saved.type in WATCHING_TYPES:
        need = "must see every tick's observation"
    elif saved.type == "flux3" and _reads_its_commands(saved):
        need = "with deltas or past actions must see every tick's command"
    elif saved.type == "flux3" and saved.config.get("use_relative_actions"):
        return "LeRobot itself cannot run a flux3 policy with relative actions."
    else:
        return None
    return f"A {saved.type} policy {need}, and an engine is asked once for each chunk. {OWN_LOOP}"


def missing_packages(saved: Saved) -> list[str]:
    if saved.type == "molmoact2" and saved.config.get("train_mode_vlm", "lora") != "lora":
        return []
    return [name for module, name in PACKAGES.get(saved.type, {}).items() if find_spec(module) is None]


def _reads_its_commands(saved: Saved) -> bool:
    config = saved.config
    takes_deltas = config.get("action_representation", "delta") == "delta"
    has_history = config.get("conditioning", "history") == "history"
    return has_history and (takes_deltas or bool(config.get("condition_on_past_actions")))
