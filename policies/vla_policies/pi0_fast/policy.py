"""pi0_fast's prompt and codec, as LeRobot makes them."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from vla_policies.codecs.fast import FastCodec, FastTokenizer
from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.releases import BAR, PROMPT_STATE_WIDTH
from vla_policies.lerobot.saved import ACTION, STATE
from vla_policies.lerobot.scale import Scale
from vla_policies.pi0_fast.network import Network
from vla_policies.reading import count, small_files
from vla_policies.tasks import check_plain
from vla_runtime.contracts import Image, Observation, Prompt
from vla_runtime.errors import InputError
from vla_runtime.models.graphs import Record

STATE_BINS = 256
RELAX = ". To pad or cut them as LeRobot does, give --policy-option relaxed_decoding=true"


class Pi0FastText:
    """The prompt's words and the codec, which need no weights."""

    def __init__(self, checkpoint: Checkpoint, action_tokenizer: str, relaxed: bool = False) -> None:
        saved = checkpoint.saved
        spec = checkpoint.spec
        axes = len(spec.action_names)
        states = len(spec.state_names)
        if not states or not spec.cameras:
            raise ValueError("it must read a state and at least one camera")
        self._state, action = Scale.of(checkpoint, STATE, states), Scale.of(checkpoint, ACTION, axes)
        self._state_padding = max(PROMPT_STATE_WIDTH - states, 0) if checkpoint.as_04 else 0
        self.relative_axes = _relative_axes(saved.settings("relative_actions_processor"), axes, states)
        self._longest = count("max_length", saved.settings("tokenizer_processor").get("max_length", 200))
        words = small_files(saved.config["text_tokenizer_name"], "tokenizer")
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(words, trust_remote_code=False)
        first_id = self._tokenizer.vocab_size - 1 - count("fast_skip_tokens", saved.config["fast_skip_tokens"], 0)
        self.codec = FastCodec(
            FastTokenizer.load(small_files(action_tokenizer, "action_tokenizer")),
            action.centre,
            action.spread,
            spec.chunk_steps,  # LeRobot takes n_action_steps here, which is right only where the two are equal
            first_id=first_id,
            end_id=self._tokenizer.get_vocab()["|"],
            descending=True,
            lead_ids=self._tokenizer.encode("Action: ", add_special_tokens=False),
            relaxed=relaxed,
            remedy=RELAX,
        )

    def check_vocabulary(self, known: int) -> None:
        if self._tokenizer.vocab_size > known:
            raise ValueError(f"its tokenizer has {self._tokenizer.vocab_size} tokens, and its weights have {known}")

    def check_task(self, task: str) -> None:
        check_plain(task, self._tokenizer.added_tokens_decoder)
        if (length := len(self._tokenizer.encode(f"Task: {task}, State:"))) >= self._longest:
            raise InputError(f"The task takes {length} of the prompt's {self._longest} tokens. Shorten it.")

    def prompt_ids(self, observation: Observation) -> list[int]:
        edges = np.linspace(-1, 1, STATE_BINS + 1)[:-1]
        state = np.pad(self._state.normalised(observation.state), (0, self._state_padding))
        levels = np.digitize(state, edges) - 1  # so -1, below the range
        task = observation.task.strip().replace("_", " ").replace("\n", " ")
        text = f"Task: {task}, State: {' '.join(map(str, levels))};\n"
        return [*self._tokenizer.encode(text, max_length=self._longest, truncation=True), self._tokenizer.bos_token_id]


class Pi0FastPolicy:
    def __init__(self, checkpoint: Checkpoint, text: Pi0FastText, device: str, dtype: torch.dtype) -> None:
        self.spec = checkpoint.spec
        self.codec = text.codec
        self._text = text
        self._bar = BAR if checkpoint.as_04 else 0.0
        self._network = Network(checkpoint.saved.folder, device, dtype)
        self.decoder = self._network.decoder
        text.check_vocabulary(self.decoder.config.vocab_size)

    def record_vision(self, record: Record) -> None:
        self._network.record_vision(record, len(self.spec.cameras))

    def check_task(self, task: str) -> None:
        self._text.check_task(task)

    @torch.inference_mode()
    def prompt(self, observation: Observation) -> Prompt:
        # LeRobot's padding and its empty cameras are masked and take no position, so they are left out.
        ids = self._text.prompt_ids(observation)
        words = self.decoder.get_input_embeddings()(torch.tensor(ids, device=self.decoder.device))
        pixels = torch.cat([self._letterboxed(observation.images[name]) for name in self.spec.cameras])
        origin = np.zeros(len(self.spec.action_names))
        origin[self._text.relative_axes] = observation.state[self._text.relative_axes]
        rows = torch.cat([self._network.see(pixels).to(words.dtype), words])
        return Prompt(rows=rows, two_way=True, origin=origin, constrained=False)

    def _letterboxed(self, frame: Image) -> Tensor:
        """[1, 3, side, side], from -1 to 1, between bars."""
        side, pixels = self._network.side, torch.from_numpy(frame.copy()).to(self.decoder.device)
        height, width = (max(int(own / (max(frame.shape[:2]) / side)), 1) for own in frame.shape[:2])
        resized = F.interpolate(pixels.permute(2, 0, 1)[None] / 255, (height, width), mode="bilinear").clamp(0, 1)
        top, left = (side - height) // 2, (side - width) // 2
        return F.pad(resized, (left, side - width - left, top, side - height - top), value=self._bar) * 2 - 1


def _relative_axes(settings: dict[str, Any], axes: int, states: int) -> list[int]:
    """Each is measured from the state's value in the same place. An exclusion matches any part of a name."""
    if not settings.get("enabled"):
        return []
    if states < axes:
        raise ValueError(f"its {axes} actions are relative to a state of {states} values")
    excluded = [str(part).lower() for part in settings.get("exclude_joints") or () if part]
    names = dict(enumerate(settings.get("action_names") or ()))
    return [axis for axis in range(axes) if not any(part in str(names.get(axis, "")).lower() for part in excluded)]
