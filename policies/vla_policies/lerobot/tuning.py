"""How a checkpoint will be run, from its type, its settings and the user's options. Needs no torch."""

from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import Self

from vla_policies.denoising import checked_tolerance
from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.ensembling import PAPER_COEFFICIENT
from vla_policies.lerobot.layout import HORIZON_TYPES
from vla_policies.lerobot.options import Options
from vla_policies.lerobot.saved import FLOW_TYPES, Saved
from vla_policies.subtasks import SubtaskSettings, subtask_settings
from vla_runtime.errors import InputError

DENOISING_KEYS = {"smolvla": "num_steps"} | dict.fromkeys(("diffusion", "pi0", "pi05"), "num_inference_steps")
MAX_DENOISING_STEPS = 1000
MAX_BATCH = 64
# Only these types take each of these options.
TYPES_OF_OPTION = {
    "temporal_ensemble": ("act",),
    "rtc": FLOW_TYPES,
    "rtc_horizon": FLOW_TYPES,
    "denoising_steps": tuple(DENOISING_KEYS),
    "tolerance": tuple(DENOISING_KEYS),
}


@dataclass(frozen=True, kw_only=True)
class Tuning:
    seed: int
    ensemble_coefficient: float | None
    tolerance: float | None  # With None, the device and the dtype decide.
    rtc: bool
    trained_delay_ticks: int  # the longest for which the network has learnt to take a prefix as it is
    changes: dict[str, Any]  # to config.json
    max_batch: int = MAX_BATCH  # Caches and graphs are made for so many robots.
    subtasks: SubtaskSettings | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint, options: Options) -> Self:
        saved, changes = checkpoint.saved, dict[str, Any]()
        _check_applies(saved, "temporal_ensemble", options.temporal_ensemble)
        _check_applies(saved, "rtc", options.rtc or None)
        _check_applies(saved, "rtc_horizon", options.rtc_horizon)
        _check_applies(saved, "denoising_steps", options.denoising_steps)
        _check_applies(saved, "tolerance", options.tolerance)
        if options.denoising_steps is not None:
            most = saved.count("num_train_timesteps", default=MAX_DENOISING_STEPS)
            changes[DENOISING_KEYS[saved.type]] = _within("denoising_steps", options.denoising_steps, most)
        if saved.type in HORIZON_TYPES:  # the steps that LeRobot throws away cover a robot's delay
            changes["n_action_steps"] = checkpoint.spec.chunk_steps
        trained_delay_ticks = 0
        if saved.type in FLOW_TYPES and options.rtc is not False:
            if options.rtc != "guided" and saved.config.get("rtc_training_max_delay"):
                trained_delay_ticks = saved.count("rtc_training_max_delay")
            own = saved.config.get("rtc_config")
            if not isinstance(own, dict | None):
                raise InputError(f"rtc_config in {saved.folder / 'config.json'} must be a table or null, not {own!r}.")
            rtc = (own or {}) | {"enabled": True, "mode": "guided", "debug": False}
            if options.rtc_horizon is not None:
                rtc["execution_horizon"] = _within("rtc_horizon", options.rtc_horizon, checkpoint.spec.chunk_steps)
            changes["rtc_config"] = rtc
        return cls(
            seed=options.seed,
            ensemble_coefficient=_coefficient(saved, options),
            tolerance=checked_tolerance(options.tolerance),
            rtc="rtc_config" in changes,
            trained_delay_ticks=trained_delay_ticks,
            changes=changes,
            subtasks=subtask_settings(options),
        )

    def paced(self, checkpoint: Checkpoint) -> Checkpoint:
        """An ensemble needs a new chunk at every tick, unless the user says otherwise."""
        if self.ensemble_coefficient is None or checkpoint.options.replan_steps is not None:
            return checkpoint
        return replace(checkpoint, spec=replace(checkpoint.spec, replan_steps=1))


def _coefficient(saved: Saved, options: Options) -> float | None:
    own, chosen = saved.config.get("temporal_ensemble_coeff"), options.temporal_ensemble
    if saved.type != "act" or chosen is False or (chosen is None and own is None):
        return None
    if chosen is None or chosen is True:
        chosen = PAPER_COEFFICIENT if own is None else own
    if not isinstance(chosen, int | float) or not -1 <= chosen <= 1:
        raise InputError(f"temporal_ensemble must be true, false or a coefficient from -1 to 1, not {chosen!r}.")
    return float(chosen)


def _check_applies(saved: Saved, option: str, value: Any) -> None:
    types = TYPES_OF_OPTION[option]
    if value is not None and saved.type not in types:
        raise InputError(f"{option} is for {', '.join(types)}, and this is {saved.type}. Leave the option out.")


def _within(option: str, value: int, most: int) -> int:
    if not 0 < value <= most:
        raise InputError(f"{option} must be from 1 to {most}, not {value}.")
    return value
