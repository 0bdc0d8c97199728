"""Chooses how a checkpoint runs, and loads it so."""

import logging
from dataclasses import replace
from typing import Any

import torch

from vla_policies.lerobot import coverage, releases
from vla_policies.lerobot.batched import BatchedPolicy
from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.diffusion import DiffusionPolicy
from vla_policies.lerobot.flow import FlowPolicy
from vla_policies.lerobot.loading import guarded, load_config, load_network, load_processors
from vla_policies.lerobot.saved import FLOW_TYPES, TOKENIZER
from vla_policies.lerobot.statistics import OLD_BUFFER
from vla_policies.lerobot.stepped import SteppedPolicy
from vla_policies.lerobot.subtask_support import cannot_write
from vla_policies.lerobot.tuning import Tuning
from vla_policies.lerobot.types import BATCHED_TYPES
from vla_policies.tensors import check_values, weight_files
from vla_runtime.contracts import BatchPolicy
from vla_runtime.models.denoiser import default_tolerance
from vla_runtime.models.flow import FlowParts
from vla_runtime.models.graphs import recording_device
from vla_runtime.models.reader import Mismatch, WeightReader
from vla_runtime.models.weights import WeightFiles


def assemble(checkpoint: Checkpoint, tuning: Tuning, device: str, dtype: torch.dtype, backend: str) -> BatchPolicy:
    kind = checkpoint.saved.type
    if tuning.tolerance is None:
        tuning = replace(tuning, tolerance=default_tolerance(torch.device(device), dtype))

    if checkpoint.as_04 is not False and checkpoint.options.as_lerobot_04 is None:
        release = releases.facts(checkpoint.saved, checkpoint.as_04)["release"]
        logging.getLogger(__name__).warning("%s: %s.", checkpoint.saved.folder, release)
    reason = coverage.uncovered(checkpoint)
    if kind in FLOW_TYPES and reason is None:
        config = load_config(checkpoint, "cpu", dtype, **tuning.changes)
        processors = _load_processors(checkpoint, config)
        with guarded(checkpoint):
            parts = _read_flow(checkpoint, config, device, dtype, backend, writes=tuning.subtasks is not None)
        if isinstance(parts, FlowParts):
            return FlowPolicy(checkpoint, config, replace(parts, most_robots=tuning.max_batch), processors, tuning)
        if tuning.subtasks is not None:
            check_values(checkpoint.saved.folder)
            raise cannot_write(checkpoint.saved, parts)
        reason = parts
    config = load_config(checkpoint, device, dtype, **tuning.changes)
    processors = _load_processors(checkpoint, config)  # It is quicker to fail than the network.
    # If the weights are damaged, LeRobot's network is compared with them here, and that says how.
    network = load_network(checkpoint, config, dtype)
    if checkpoint.as_04 and kind == "smolvla":
        from vla_policies.lerobot.inputs_04 import shift_patches

        shift_patches(network)
    recorder = recording_device(backend, torch.device(device))
    if kind not in BATCHED_TYPES:
        return SteppedPolicy(checkpoint, network, processors, tuning, recorder)
    if reason is not None:
        logging.getLogger(__name__).warning("Running %s, which is slower: %s.", coverage.fallback(kind), reason)
    policy_class = DiffusionPolicy if kind == "diffusion" else BatchedPolicy
    return policy_class(checkpoint, network, processors, tuning, recorder)


def _load_processors(checkpoint: Checkpoint, config: Any) -> tuple[Any, Any]:
    preprocessor, postprocessor = load_processors(checkpoint, config)
    if checkpoint.as_04:
        from vla_policies.lerobot.inputs_04 import adapt_preprocessor

        adapt_preprocessor(preprocessor, config)
    return preprocessor, postprocessor


def _read_flow(
    checkpoint: Checkpoint, config: Any, device: str, dtype: torch.dtype, backend: str, writes: bool
) -> FlowParts | str:
    """The parts, or why the weights do not fit them. Each family's module imports its own part of LeRobot."""
    family: Any
    options = {}
    if config.type == "smolvla":
        from vla_policies.lerobot import smolvla as family

        options["shifted_patches"] = bool(checkpoint.as_04)
    else:
        from vla_policies.lerobot import pi as family

        options["writes"] = writes
    files = WeightFiles(weight_files(checkpoint.saved.folder))
    names = {family.plain_name(name): name for name in files if not OLD_BUFFER.fullmatch(name)}
    try:
        # These networks were trained in bfloat16, and may overflow float16.
        reader = WeightReader(files, names, backend, device, dtype if dtype == torch.float32 else torch.bfloat16)
        parts: FlowParts = family.read(reader, config, len(checkpoint.wiring.cameras), **options)
    except Mismatch as error:
        return f"our own transformer does not fit its weights ({error})"
    if checkpoint.as_04 and config.type != "smolvla":
        from vla_policies.lerobot.inputs_04 import DarkBars

        parts = replace(parts, senses=DarkBars(parts.senses))
    # It is the saved tokenizer step that cuts a prompt, and its limit need not be the configuration's.
    return replace(parts, most_tokens=checkpoint.saved.settings(TOKENIZER).get("max_length", parts.most_tokens))
