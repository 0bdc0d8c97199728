"""Subtasks from LeRobot's checkpoints: pi0.5's on our own transformer, and other types' by their `generate_text`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from lerobot.policies import PreTrainedPolicy, get_policy_class

from vla_policies.denoising import noise_seed
from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.inputs import Inputs
from vla_policies.lerobot.recording import blank_request
from vla_policies.lerobot.saved import STATE, TOKENIZER
from vla_policies.lerobot.sessions import copy_state
from vla_policies.lerobot.subtask_support import cannot_write
from vla_policies.pi.subtask_prompts import SubtaskPrompts, action_prompt
from vla_policies.pi.subtask_writer import PiSubtaskWriter
from vla_policies.subtasks import SubtaskSettings
from vla_runtime.contracts import ChunkRequest, Floats, Observation
from vla_runtime.errors import named
from vla_runtime.models.flow import FlowNetwork

# These are LeRobot's names for a request for text, which its preprocessors read beside the observation.
QUERY_KIND = "query_kind"
QUERY_TEXT = "query_text"


class TransformersVocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.end_token: int | None = tokenizer.eos_token_id
        self._tokenizer = tokenizer
        self._special = frozenset(tokenizer.all_special_ids)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text)["input_ids"])

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def is_special(self, token: int) -> bool:
        return token in self._special or self._tokenizer.convert_ids_to_tokens(token) is None

    def piece(self, token: int) -> str:
        return str(self._tokenizer.convert_ids_to_tokens(token) or f"<{token}>")

    def token(self, piece: str) -> int | None:
        token: int | None = self._tokenizer.convert_tokens_to_ids(piece)
        return None if token in self._special else token


def rehearse_writer(checkpoint: Checkpoint, settings: SubtaskSettings, config: Any, preprocessor: Any) -> None:
    """Raises what making the writer would, as far as that shows without the weights."""
    if config.type == "pi05":
        _pi05_prompts(checkpoint, settings, config, _vocabulary_of(checkpoint, preprocessor))
    elif get_policy_class(config.type).generate_text is PreTrainedPolicy.generate_text:
        raise cannot_write(checkpoint.saved, "its class has no generate_text")
    else:
        _check_query(checkpoint, preprocessor, Inputs(checkpoint, config.device))


def pi05_writer(
    checkpoint: Checkpoint,
    settings: SubtaskSettings,
    config: Any,
    preprocessor: Any,
    network: FlowNetwork,
    cameras: Sequence[str],
) -> PiSubtaskWriter:
    vocabulary = _vocabulary_of(checkpoint, preprocessor)
    most_tokens = _most_tokens(checkpoint, config)
    longest_state = np.ones(_prompted_state_size(checkpoint, config))
    # A text may begin between two passes of a batch of chunks, whose relative actions' anchors are in the original.
    (own_preprocessor,) = copy_state(preprocessor)
    inputs = Inputs(checkpoint, config.device)
    inputs.cameras = {}

    def normalised_state(observation: Observation) -> Floats:
        state: Floats = own_preprocessor(inputs([observation]))[STATE][0].numpy()
        return state

    def check_subtask(text: str) -> None:
        """LeRobot would cut a long prompt short, and with it the state."""
        if (count := len(vocabulary.encode(action_prompt(text, longest_state)))) > most_tokens:
            raise ValueError(f"it makes a prompt of {count} tokens, and the policy reads {most_tokens}")

    prompts = _pi05_prompts(checkpoint, settings, config, vocabulary)
    return PiSubtaskWriter(network, settings, prompts, cameras, normalised_state, check_subtask)


class OwnSubtaskWriter:
    """Asks for the next subtask as LeRobot's own rollout does. `generate_text` leaves the network's state alone."""

    def __init__(
        self, checkpoint: Checkpoint, settings: SubtaskSettings, network: Any, preprocessor: Any, seed: int
    ) -> None:
        if not network.supports_text_generation():
            raise cannot_write(checkpoint.saved, "its network says that it generates no text")
        self.waits = settings.waits
        self.every_s = settings.every_s
        self._network = network
        self._seed = seed
        self._inputs = Inputs(checkpoint, network.config.device)
        self._prepare = partial(_prepared_query, preprocessor, self._inputs)
        _check_query(checkpoint, preprocessor, self._inputs)

    def check_subtask(self, text: str) -> None:
        """Any will do, as any task does."""

    def write(self, request: ChunkRequest) -> str:
        device = self._inputs.device
        devices = [] if device.type == "cpu" else [device.index or 0]
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type):
            torch.manual_seed(noise_seed(self._seed, request))
            text: str = self._network.generate_text(self._prepare(request.observation))
        return text


def _prepared_query(preprocessor: Any, inputs: Inputs, observation: Observation) -> Any:
    """A step may keep state, so each text has a copy of its own."""
    (own,) = copy_state(preprocessor)
    own.reset()
    return own(inputs([observation]) | {QUERY_KIND: "next_subtask", QUERY_TEXT: observation.task})


def _check_query(checkpoint: Checkpoint, preprocessor: Any, inputs: Inputs) -> None:
    try:
        _prepared_query(preprocessor, inputs, blank_request(checkpoint).observation)
    except Exception as error:  # A step may raise anything.
        raise cannot_write(checkpoint.saved, f"its preprocessor cannot ask for one ({named(error)})") from error


def _vocabulary_of(checkpoint: Checkpoint, preprocessor: Any) -> TransformersVocabulary:
    for step in preprocessor.steps:
        if (tokenizer := getattr(step, "input_tokenizer", None)) is not None:
            return TransformersVocabulary(tokenizer)
    raise cannot_write(checkpoint.saved, "its preprocessor has no tokenizer")


def _pi05_prompts(
    checkpoint: Checkpoint, settings: SubtaskSettings, config: Any, vocabulary: TransformersVocabulary
) -> SubtaskPrompts:
    most_tokens = _most_tokens(checkpoint, config)
    return SubtaskPrompts(settings.prompt, vocabulary, most_tokens, len(checkpoint.spec.state_names))


def _most_tokens(checkpoint: Checkpoint, config: Any) -> int:
    return int(checkpoint.saved.settings(TOKENIZER).get("max_length", config.tokenizer_max_length))


def _prompted_state_size(checkpoint: Checkpoint, config: Any) -> int:
    """LeRobot 0.4 wrote the state's padding into the prompt too."""
    return int(config.max_state_dim) if checkpoint.as_04 else len(checkpoint.spec.state_names)
