"""ACT, and a flow policy that our own transformer does not cover: one call of LeRobot's network for a batch."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.processed import Memory, ProcessedPolicy
from vla_policies.lerobot.realtime import Delays
from vla_policies.lerobot.recording import RecordedCall, blank_request
from vla_policies.lerobot.saved import ACTION, FLOW_TYPES, TOKEN_MASK, TOKENS
from vla_policies.lerobot.tuning import Tuning
from vla_runtime.contracts import ChunkRequest, Floats
from vla_runtime.models.graphs import Device

# These go to the network beside its batch.
NOISE = "noise"
GUIDANCE = "guidance"
GIVEN = "given"


class BatchedPolicy(ProcessedPolicy):
    def __init__(
        self, checkpoint: Checkpoint, network: Any, processors: tuple[Any, Any], tuning: Tuning, recorder: Device | None
    ) -> None:
        super().__init__(checkpoint, network.config, processors, tuning)
        # LeRobot calls eval() on every module for each chunk, which costs more than all that the engine adds.
        self.network = copy(network)
        self.network.eval = lambda: self.network
        if self._guidance is not None:
            network.model.rtc_processor = self._guidance
        self._pads_tokens = recorder is not None
        self._call = RecordedCall(self._call_network, "LeRobot's network")
        if recorder is not None:
            with torch.inference_mode():
                example = self._tensors([blank_request(checkpoint)], [self.new_memory()])
            self._call.record(recorder, example, self.max_batch)

    @property
    def is_recorded(self) -> bool:
        return self._call.is_recorded

    def _predict(self, requests: Sequence[ChunkRequest], memories: Sequence[Memory]) -> list[Floats]:
        return self._postprocess(requests, memories, self._call(self._tensors(requests, memories)))

    def _tensors(self, requests: Sequence[ChunkRequest], memories: Sequence[Memory]) -> dict[str, Tensor]:
        batch, delays = self._preprocess(requests, memories)
        tensors = {key: value for key, value in batch.items() if key.startswith("observation.")}
        config = self._config
        if config.type in FLOW_TYPES:
            shape = (config.chunk_size, config.max_action_dim)
            noise = torch.stack([torch.randn(shape, generator=generator) for generator in self._generators(requests)])
            tensors[NOISE] = noise.to(self._inputs.device)
            if self._pads_tokens:  # A graph takes one length, and the network masks the padding.
                padding = (0, max(config.tokenizer_max_length - tensors[TOKENS].shape[1], 0))
                tensors |= {key: F.pad(tensors[key], padding) for key in (TOKENS, TOKEN_MASK)}
        if delays is not None:
            tensors |= {ACTION: batch[ACTION], GUIDANCE: delays.weights}
            if delays.given is not None:
                tensors[GIVEN] = delays.given
        return tensors

    def _call_network(self, tensors: dict[str, Tensor]) -> Tensor:
        batch = dict(tensors)
        options: dict[str, Any] = {NOISE: batch.pop(NOISE)} if NOISE in batch else {}
        is_aloha = getattr(self._config, "adapt_to_pi_aloha", False)
        if is_aloha:  # LeRobot converts the state and the actions in place.
            batch = {key: value.clone() for key, value in batch.items()}
        if GUIDANCE in batch:
            target = batch.pop(ACTION)
            options["inference_delay"] = Delays(batch.pop(GUIDANCE), batch.pop(GIVEN, None))
            options["prev_chunk_left_over"] = self.network._pi_aloha_encode_actions_inv(target) if is_aloha else target
        actions: Tensor = self.network.predict_action_chunk(batch, **options)
        return actions
