"""pi0.5 writes its subtask with the transformer and the encoded images that its action expert reads."""

from collections.abc import Callable, Sequence

import torch

from vla_policies.pi.subtask_prompts import SubtaskPrompts
from vla_policies.subtasks import SubtaskSettings
from vla_runtime.contracts import Floats, Observation, Prompt
from vla_runtime.models.flow import FlowNetwork
from vla_runtime.models.limits import check_ids
from vla_runtime.models.subtasks import MAX_SUBTASK_TOKENS, sight_of


class PiSubtaskWriter:
    def __init__(
        self,
        network: FlowNetwork,
        settings: SubtaskSettings,
        prompts: SubtaskPrompts,
        cameras: Sequence[str],
        normalised_state: Callable[[Observation], Floats],
        check_subtask: Callable[[str], None],
    ) -> None:
        self.waits = settings.waits
        self.every_s = settings.every_s
        self.decoder = network.decoder(MAX_SUBTASK_TOKENS)
        self.stop_tokens = prompts.stop_tokens
        self.text = prompts.text
        self.check_task = prompts.check_task
        self.check_subtask = check_subtask
        self._network = network
        self._prompts = prompts
        self._cameras = cameras
        self._normalised_state = normalised_state

    @torch.inference_mode()
    def prompt(self, observation: Observation) -> Prompt:
        state = self._normalised_state(observation) if self._prompts.reads_state else None
        tokens = self._prompts.tokens(observation.task, state)
        check_ids(tokens, self.decoder.vocabulary)
        images = self._network.see([observation.images[name] for name in self._cameras], sight_of(observation))
        words = self.decoder.embed(torch.tensor(tokens, device=images.device))
        return Prompt(rows=torch.cat([images.to(words.dtype), words]), two_way=True, token_ids=tokens)
