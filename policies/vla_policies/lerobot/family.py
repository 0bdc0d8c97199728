"""Recognises, describes and loads LeRobot's policies that have no tokens."""

from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from vla_policies.denoising import SPECULATION_ADVICE
from vla_policies.lerobot import coverage, releases
from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.options import Options
from vla_policies.lerobot.references import backbone_keys
from vla_policies.lerobot.saved import ACTION, FLOW_TYPES, Saved, read_config
from vla_policies.lerobot.subtask_support import check_can_write, refused_subtask_options
from vla_policies.lerobot.tuning import DENOISING_KEYS, MAX_BATCH, TYPES_OF_OPTION, Tuning
from vla_policies.lerobot.types import BATCHED_TYPES, STEPPED_TYPES, TOKEN_TYPES, missing_packages, refusal
from vla_policies.reading import noting
from vla_policies.tensors import check_values
from vla_runtime.common import extras, tables
from vla_runtime.common.checkpoints import MANIFEST, Description, read_json
from vla_runtime.contracts import BatchPolicy
from vla_runtime.errors import InputError

FEW_DENOISING_STEPS = 10


def recognises(folder: Path) -> bool:
    config = {} if (folder / MANIFEST).exists() else read_config(folder)
    return "output_features" in config and config.get("type") not in TOKEN_TYPES


def describe(folder: Path, **options: Any) -> Description:
    checkpoint, tuning = _read(folder, options)
    problems = [*checkpoint.problems]
    try:
        _check_runnable(checkpoint)
    except InputError as error:
        problems.append(error)
    return Description(
        kind=f"LeRobot {checkpoint.saved.type}",
        spec=checkpoint.spec,
        facts=_facts(checkpoint, tuning),
        speed=_speed(checkpoint, tuning),
        options=_options(checkpoint.saved),
        problems=tuple(problems),
    )


def rehearse(folder: Path, **options: Any) -> None:
    """Raises what `load` would raise before it reads the weights' values. They need not be there yet."""
    checkpoint, tuning = _read(folder, options)
    _check_runnable(checkpoint)
    checkpoint = checkpoint.before_download()
    checkpoint.check()

    from vla_policies.lerobot.loading import rehearse_loading

    rehearse_loading(checkpoint, tuning.changes, tuning.subtasks)


def check_weights(folder: Path) -> None:
    check_values(folder)


def load(
    folder: Path,
    *,
    device: str = "cpu",
    dtype: Any = None,
    engine_backend: str = "auto",
    engine_max_batch: int = MAX_BATCH,
    **options: Any,
) -> BatchPolicy:
    checkpoint, tuning = _read(folder, options)
    tuning = replace(tuning, max_batch=min(engine_max_batch, MAX_BATCH))
    _check_runnable(checkpoint)
    checkpoint.check()  # before the slow imports

    import torch

    from vla_policies.lerobot.assembly import assemble

    return assemble(checkpoint, tuning, device, dtype or torch.float32, engine_backend)


def direct_call(folder: Path, device: str, dtype: Any, compiled: bool = False, **options: Any) -> Callable[..., Any]:
    """For benchmarks: LeRobot's own call, from a batch of requests to their chunks."""
    checkpoint, tuning = _read(folder, options)
    if checkpoint.saved.type not in BATCHED_TYPES:
        raise InputError(f"There is a direct call to compare with only for {', '.join(BATCHED_TYPES)}.")

    from vla_policies.lerobot.direct import DirectCall

    # Its requests continue no chunk, so real-time chunking has nothing to do.
    changes = {name: value for name, value in tuning.changes.items() if name != "rtc_config"}
    return DirectCall(checkpoint, device, dtype, changes | ({"compile_model": True} if compiled else {}))


def compiles(folder: Path) -> bool:
    """Whether LeRobot has the setting `compile_model` for this type."""
    return "compile_model" in read_json(folder / "config.json")


def sample(kind: str, tiny: bool) -> Any:
    """For benchmarks: something that saves a checkpoint of this type with random weights."""
    from vla_policies.lerobot.samples import Sample

    return Sample(kind, tiny)


def _read(folder: Path, given: dict[str, Any]) -> tuple[Checkpoint, Tuning]:
    options = tables.build(Options, given)
    checkpoint = Checkpoint.read(folder, options)
    tuning = Tuning.of(checkpoint, options)
    if tuning.subtasks is not None and not checkpoint.before_download().problems:
        problems = [*checkpoint.problems]
        with noting(problems):
            check_can_write(checkpoint, options)
        checkpoint = replace(checkpoint, problems=tuple(problems))
    return tuning.paced(checkpoint), tuning


def _check_runnable(checkpoint: Checkpoint) -> None:
    if (reason := refusal(checkpoint.saved)) is not None:
        raise InputError(reason)
    extras.require("engine", "lerobot")
    if missing := missing_packages(checkpoint.saved):
        raise InputError(f"A {checkpoint.saved.type} policy needs more packages: pip install {' '.join(missing)}")


def _facts(checkpoint: Checkpoint, tuning: Tuning) -> dict[str, str]:
    saved, wiring = checkpoint.saved, checkpoint.wiring
    modes = saved.config.get("normalization_mapping")
    relative = saved.settings("relative_actions_processor").get("enabled", saved.config.get("use_relative_actions"))
    rtc = "guided" if tuning.rtc else "off"
    if tuning.trained_delay_ticks:
        rtc = f"as trained, up to a delay of {tuning.trained_delay_ticks} ticks; guided beyond"
    read = {ACTION, *wiring.cameras, *wiring.vectors}
    runs_on = "our own transformer" if saved.type in FLOW_TYPES else "LeRobot's network, in graphs on the cuda back end"
    if (reason := coverage.uncovered(checkpoint)) is not None:
        runs_on = f"{coverage.fallback(saved.type)}, since {reason}"
    facts = {
        "runs on": runs_on,
        "actions": "relative to the state, and sent as absolute ones" if relative else "",
        "normalisation": ", ".join(f"{kind} {mode}" for kind, mode in modes.items()) if isinstance(modes, dict) else "",
        "renamed": ", ".join(
            f"{saved.source_key(key)} to {key}" for key in saved.features if saved.source_key(key) != key
        ),
        "listed, but not given": ", ".join(key for key in saved.features if key not in read),
        "backbone": next(
            (str(saved.config[key]) for key in (*backbone_keys(saved), "vision_backbone") if key in saved.config), ""
        ),
        "format": "" if saved.pipelines else "older, without processor files; it is migrated in memory",
        "real-time chunking": "" if saved.type not in FLOW_TYPES else rtc,
        "subtask": str(tuning.subtasks or ""),
        "temporal ensembling": "" if tuning.ensemble_coefficient is None else f"{tuning.ensemble_coefficient:g}",
    }
    if saved.type not in (*BATCHED_TYPES, *STEPPED_TYPES):
        facts["at load"] = "it must equal LeRobot's loop, and its network settles the chunk's length"
    if saved.type in FLOW_TYPES and not checkpoint.statistics:
        facts["state"] = "without the statistics, its width and the cameras may be the base model's"
    return {name: text for name, text in facts.items() if text} | releases.facts(saved, checkpoint.as_04)


def _options(saved: Saved) -> tuple[str, ...]:
    """The options that this checkpoint takes."""
    refused = refused_subtask_options(saved)
    refused |= {option for option, types in TYPES_OF_OPTION.items() if saved.type not in types}
    return tuple(field.name for field in fields(Options) if field.name not in refused)


def _speed(checkpoint: Checkpoint, tuning: Tuning) -> tuple[str, ...]:
    saved = checkpoint.saved
    speculation = "Speculation will not help: this policy has no tokens to verify."
    if saved.type in DENOISING_KEYS and coverage.uncovered(checkpoint) is None:
        speculation = SPECULATION_ADVICE
    advice = [
        speculation,
        "Asynchronous execution, which is on by default, hides a delay of up to "
        f"{checkpoint.spec.chunk_steps // 2} ticks.",
    ]
    if saved.type not in BATCHED_TYPES:
        advice.append("Batching will not help: this type may keep state, so each robot's chunk is computed alone.")
    elif steps := saved.unusual_steps():
        advice.append(
            f"Batching will not help: the step {steps[0]} may keep state, so each robot's chunk is computed alone."
        )
    else:
        advice.append("One `vla serve` for several robots: their chunks are computed in one batch.")
    if key := DENOISING_KEYS.get(saved.type):
        count = tuning.changes.get(key) or saved.count(key, "num_train_timesteps", default=FEW_DENOISING_STEPS)
        advice.append(
            f"Fewer than its {count} denoising steps, which changes the actions: "
            f"--policy-option denoising_steps={max(min(count // 2, FEW_DENOISING_STEPS), 1)}."
        )
    if saved.type in FLOW_TYPES:
        advice.append("A GPU. On a CPU keep --dtype float32, the default there: few have fast bfloat16.")
    if tuning.ensemble_coefficient is not None:
        advice.append("--policy-option temporal_ensemble=false with a larger replan_steps: it needs fewer chunks.")
    return tuple(advice)
