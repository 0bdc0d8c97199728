"""Builds LeRobot's own configuration, network and processors from a checkpoint that has been read."""

import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import draccus
import torch
import transformers
from lerobot.configs import PreTrainedConfig
from lerobot.policies import PreTrainedPolicy, get_policy_class, make_pre_post_processors
from lerobot.utils.import_utils import register_third_party_plugins
from transformers import dynamic_module_utils

from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.references import CONSENT, replacing_options
from vla_policies.lerobot.saved import FLOW_TYPES, KNOWN_TYPES, PIPELINES, name_of
from vla_policies.lerobot.shapes import COMPARED_TYPES, check_shapes, empty_network
from vla_policies.lerobot.subtask_writers import rehearse_writer
from vla_policies.lerobot.weights import check_weights, copy_weights, load_compiled_parts, read_weights
from vla_policies.subtasks import SubtaskSettings
from vla_policies.tensors import weight_files
from vla_runtime.common.checkpoints import MissingWeights
from vla_runtime.common.overrides import overridden
from vla_runtime.errors import InputError, one_line

# The checkpoint overwrites a backbone's weights, and a compiled network would stall at each new batch size.
FOR_INFERENCE = {
    "pretrained_backbone_weights": None,
    "load_vlm_weights": False,
    "compile_model": False,
    "gradient_checkpointing": False,
    "use_amp": False,
    "rtc_config": None,
    "rtc_steps": 0,
}
FOR_TRAINING = ("optimizer_", "scheduler_")  # such settings may come and go between LeRobot's releases
RETIRED = {"vqbet": ("mlp_hidden_dim",)}  # Older checkpoints have these, and no network reads them.
PLAINLY_STORED_TYPES = ("act", "diffusion")  # LeRobot renames and converts none of their weights.
PI_TYPES = ("pi0", "pi05", "pi0_fast")
# In LeRobot's own mix of precisions these run only on a GPU, so in float32 they are built and converted whole.
MIXED_TYPES = ("fastwam", "lawam", "lingbot_vla_v2")


def load_config(checkpoint: Checkpoint, device: str, dtype: torch.dtype, **changes: Any) -> Any:
    """`changes` replace settings of config.json, and are plain data like them."""
    checkpoint.check()
    saved = checkpoint.saved
    with guarded(checkpoint):
        if saved.type not in PreTrainedConfig.get_known_choices():
            register_third_party_plugins()
        if saved.type not in (types := PreTrainedConfig.get_known_choices()):
            raise InputError(
                f"LeRobot has no policy type {saved.type!r}. Install its plug-in (lerobot_policy_*). "
                f"It has: {', '.join(sorted(types))}."
            )
        known = {field.name for field in fields(types[saved.type])}
        settings = {key: value for key, value in saved.config.items() if key in known}
        harmless = (*known, "type", *RETIRED.get(saved.type, ()))
        if unknown := [key for key in saved.config if key not in harmless and not key.startswith(FOR_TRAINING)]:
            raise InputError(
                f"{saved.folder / 'config.json'} has settings that this LeRobot's {saved.type} lacks: "
                f"{', '.join(unknown)}. Remove them if they do not change the network's output."
            )
        settings |= {key: value for key, value in FOR_INFERENCE.items() if key in known}
        if saved.type in PI_TYPES:
            settings["dtype"] = "float32" if dtype == torch.float32 else "bfloat16"
        elif saved.type in MIXED_TYPES and dtype == torch.float32 and "dtype" in known:
            settings["dtype"] = "float32"
        device = device if device.startswith("cuda") else device.partition(":")[0]  # LeRobot knows no mps:0
        settings |= {"device": device, "pretrained_path": str(saved.folder), "pretrained_revision": None}
        settings["trust_remote_code"] = checkpoint.options.trust_remote_code
        return draccus.decode(types[saved.type], settings | changes)


def rehearse_loading(checkpoint: Checkpoint, changes: dict[str, Any], subtasks: SubtaskSettings | None = None) -> None:
    config = load_config(checkpoint, "cpu", torch.float32, **changes)
    with guarded(checkpoint):
        get_policy_class(config.type)
    if checkpoint.saved.pipelines:  # An older checkpoint's statistics are among its weights.
        preprocessor, _ = load_processors(checkpoint, config)
        if subtasks is not None:
            rehearse_writer(checkpoint, subtasks, config, preprocessor)
    if config.type in COMPARED_TYPES:
        with guarded(checkpoint), suppress(MissingWeights):
            if (network := _rehearse_network(config)) is not None:
                check_shapes(network, weight_files(checkpoint.saved.folder), checkpoint.saved.folder)


def _rehearse_network(config: Any) -> Any:
    """None if only LeRobot's constructor fails, which our own transformer does not need."""
    if config.type not in FLOW_TYPES:
        return empty_network(config)
    if config.type == "smolvla":
        from vla_policies.lerobot.smolvla import read_backbone

        read_backbone(config)
    with suppress(Exception):
        return empty_network(config)
    return None


def load_network(checkpoint: Checkpoint, config: Any, dtype: torch.dtype) -> Any:
    """LeRobot's policy. float32 converts all of it; with another dtype it has LeRobot's own mix of precisions."""
    folder = checkpoint.saved.folder
    with guarded(checkpoint), ExitStack() as stack:
        if config.type == "multi_task_dit":  # it has no setting to leave CLIP's weights alone
            for clip in (transformers.CLIPVisionModel, transformers.CLIPTextModel):
                stack.enter_context(overridden(clip, "from_pretrained", classmethod(_without_weights)))
        kind, weights = get_policy_class(config.type), read_weights(weight_files(folder))
        if config.type in PLAINLY_STORED_TYPES:
            network = kind(config)
            copy_weights(network, weights)
        else:
            network = kind.from_pretrained(str(folder), config=config, strict=False)
            load_compiled_parts(network, weights)
        own_loader = any(
            getattr(kind, name).__func__ is not getattr(PreTrainedPolicy, name).__func__
            for name in ("from_pretrained", "_load_checkpoint")
        )
        check_weights(network, weights, folder, may_drop=own_loader)
        # Another type may cast its inputs to its own precision.
        if dtype == torch.float32 and config.type in (*KNOWN_TYPES, *MIXED_TYPES):
            network.float()
        elif config.type == "smolvla":  # loading the backbone's weights is what would have made it bfloat16
            for name, parameter in network.named_parameters():
                parameter.data = parameter.data.to(weights.get(name, parameter).dtype)
        return network.to(config.device).eval()


def load_processors(checkpoint: Checkpoint, config: Any) -> tuple[Any, Any]:
    """The preprocessor and the postprocessor. An older checkpoint's are made from the statistics among its weights."""
    saved = checkpoint.saved
    with guarded(checkpoint), tempfile.TemporaryDirectory() as staged:
        if not saved.pipelines:
            statistics = {
                key: {part: torch.from_numpy(values) for part, values in own.items()}
                for key, own in checkpoint.statistics.items()
            }
            pre, post = make_pre_post_processors(config, dataset_stats=statistics)
            return pre, post
        # LeRobot reads pipelines only from a folder, so it gets one with ours in place of the saved ones.
        for path in saved.folder.absolute().iterdir():
            if path.name not in PIPELINES:
                Path(staged, path.name).symlink_to(path)
        for file, device in zip(PIPELINES, (config.device, "cpu"), strict=True):
            steps = [step | {"config": _settings(checkpoint, step, device)} for step in saved.pipelines[file]]
            Path(staged, file).write_text(json.dumps({"name": Path(file).stem, "steps": steps}))
        pre, post = make_pre_post_processors(config, pretrained_path=staged)
        return pre, post


@contextmanager
def guarded(checkpoint: Checkpoint) -> Iterator[None]:
    """In here nothing is unpickled, transformers does not offer to run code, and whatever fails is an InputError."""
    folder = checkpoint.saved.folder

    def refuse(file: Any, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"{folder} needs {file}, a pickle, which is never opened. Convert it to safetensors.")

    try:
        with (
            redirect_stdout(io.StringIO()),  # LeRobot prints its progress, and standard output may be JSON
            overridden(torch, "load", refuse),
            overridden(dynamic_module_utils, "TIME_OUT_REMOTE_CODE", 0),
        ):
            yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # LeRobot, draccus, transformers and torch each raise their own
        raise InputError(f"LeRobot cannot load {folder}: {_explained(error, checkpoint)}") from error


def _explained(error: BaseException, checkpoint: Checkpoint) -> str:
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    if ours := next((own for own in chain if isinstance(own, InputError)), None):
        return str(ours)
    if any("trust_remote_code=True" in str(own) for own in chain):
        refused = "LeRobot has no way to allow that here. Name a stock backbone or tokenizer with those options."
        return f"it names code of its own. {refused if checkpoint.options.trust_remote_code else CONSENT}"
    telling = next((own for own in chain if isinstance(own, ImportError | OSError)), error)
    cause = one_line(telling) or type(telling).__name__
    if "not found in registry" in cause:
        return f"{cause.partition('. Available')[0]}. Install the package that has this step."
    if isinstance(telling, ImportError):
        return cause + ("." if "pip install" in cause else f'. Try: pip install "lerobot[{checkpoint.saved.type}]"')
    if isinstance(telling, OSError):
        options = " or ".join(replacing_options(checkpoint.saved))
        remedy = f"The policy option {options} names another" if options else "Check what its config.json names"
        return f"{cause}. {remedy}; a gated one needs `hf auth login`."
    return f"{cause}. Check its config.json, and that its files all come from one training run."


def _settings(checkpoint: Checkpoint, step: dict[str, Any], device: str) -> dict[str, Any]:
    settings = dict(step["config"])
    if "device" in settings:
        settings["device"] = device
    if checkpoint.options.statistics is not None and name_of(step) in checkpoint.statistics_by_step:
        chosen = checkpoint.statistics_by_step[name_of(step)]
        settings["stats"] = {
            key: {part: values.tolist() for part, values in own.items()} for key, own in chosen.items()
        }
    return settings


def _without_weights(kind: Any, name: str) -> Any:
    return kind(kind.config_class.from_pretrained(name))
