"""A flow policy such as pi0: a transformer caches the observation as a prefix, and an action expert reads its keys.

Time runs from 1, all noise, to 0. The cache is addressed slot by slot, since several windows of the expert continue
one prefix, which may end anywhere. Slot 0 takes the writes of padding, then come the robots' prefixes end to end, and
then each row's own keys.
"""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from vla_runtime.backends.base import Backend, BatchBuffer
from vla_runtime.backends.batch import Batch, BlockTable, Segment
from vla_runtime.backends.cache import KVCache, LayerShape
from vla_runtime.backends.cuda.device import Work
from vla_runtime.backends.reference.backend import TorchBackend
from vla_runtime.backends.transfers import Eager, send
from vla_runtime.errors import DecodeError, named
from vla_runtime.models.denoiser import MAX_ROWS, Denoiser, Schedule
from vla_runtime.models.expert import ActionExpert, PrefixTransformer
from vla_runtime.models.graphs import Function, graphed
from vla_runtime.models.subtasks import Sight
from vla_runtime.models.transformer import Transformer

GROUPS = (4, 2, 1)  # So many robots' prefixes go into one pass. Four fill a GPU.
PADDED_TOKENS = 32  # A graph is recorded for each multiple of this many tokens for a robot.


class Senses(Protocol):
    """Turns the frames and the state into rows of the prefix."""

    rows: int  # For each robot.
    rows_after_tokens: int  # So many of them follow the instruction, and the others do not see them.
    pixel_shape: tuple[int, ...]  # For each robot: cameras first.

    def pixels(self, frames: Tensor) -> Tensor:
        """uint8 [frames, height, width, 3], of any size -> float32 [frames, *pixel_shape[1:]]."""

    def encode(self, pixels: Tensor, states: Tensor) -> Tensor:
        """[robots, rows, hidden]. It reads nothing back from the device, so that it can be recorded."""


@dataclass(frozen=True, kw_only=True)
class FlowParts:
    backend: Backend  # It holds the weights.
    senses: Senses
    prefix: PrefixTransformer
    expert: ActionExpert
    shape: tuple[int, int]  # The chunk's steps and its axes, padded as the network has them.
    state_size: int
    most_tokens: int
    steps: int
    most_guidance: float = 0.0  # The limit of real-time chunking's gain.
    most_robots: int = MAX_ROWS  # In one batch.


class FlowInput(NamedTuple):
    """One robot's observation, and how real-time chunking continues its last chunk. All is normalised."""

    frames: Sequence[np.ndarray]
    tokens: list[int]  # Without padding.
    state: np.ndarray  # It is padded with zeros.
    target: np.ndarray | None = None  # [steps, axes], likewise.
    guidance: np.ndarray | None = None  # [steps]: how strongly each step is pulled to the target, from 0 to 1.
    given_steps: int = 0  # In place of guidance, the network is shown so many steps of the target, free of noise.
    sight: Sight | None = None  # It is given if a subtask may be written from the same frames.


class FlowNetwork:
    def __init__(self, parts: FlowParts, backend: Backend) -> None:
        most_robots = parts.most_robots
        self.shape = parts.shape
        self.backend = backend.name
        self._parts = parts
        self._backend = backend
        self._device = backend.recorder or Eager()
        self._own_rows = parts.shape[0] + parts.expert.state_rows
        self._longest_prefix = parts.senses.rows + parts.most_tokens
        sizes = parts.prefix.weights.architecture
        shapes = dict.fromkeys(range(parts.prefix.layer_count), LayerShape(sizes.kv_heads, *[sizes.head_dim] * 2))
        self._cache = KVCache(shapes, backend.device, backend.dtype, 1)
        if backend.device.type == "cuda" or backend.recorder is not None:
            self._cache.slots = 1 + most_robots * self._longest_prefix + MAX_ROWS * self._own_rows
            self._cache.allocate()

        times = flow_times(parts.steps).double()
        pull = (1 / parts.steps / times).float().numpy()
        self.schedule = Schedule(keep=1 - pull, pull=pull, spread=np.zeros_like(pull))
        gains = ((times**2 + (1 - times) ** 2) / (times * (1 - times))).clamp(max=parts.most_guidance)
        self._by_step = torch.stack([times, times * gains], dim=1).to(backend.device, torch.float32)

        zeros = partial(torch.zeros, dtype=torch.float32, device=backend.device)
        self._states = zeros(most_robots, parts.state_size)
        self._targets = zeros(most_robots, parts.shape[0], parts.shape[1] + 2)  # Then its guidance, and if it is given.
        self._sensed = zeros(GROUPS[0] * parts.senses.rows, sizes.hidden)
        self._prefix_slots: list[range] = []
        self._encoders: dict[int, Function] = {}
        self._prefix_passes: dict[int, dict[int, tuple[BatchBuffer, Tensor, Work]]] = {}  # By robots, then by rows.
        self._expert_batches: dict[int, tuple[BatchBuffer, BatchBuffer]] = {}  # By rows: for own and cross attention.
        if backend.recorder is not None:
            self._record()

    @torch.inference_mode()
    def condition(self, inputs: Sequence[FlowInput]) -> None:
        """Queues the robots' vision passes and prefixes, and does not wait for them."""
        parts = self._parts
        for own in inputs:
            self._check_tokens(own.tokens)
        stops = list(accumulate([parts.senses.rows + len(own.tokens) for own in inputs], initial=1))
        self._prefix_slots = [range(start, stop) for start, stop in pairwise(stops)]
        self._make_room(stops[-1] + len(inputs) * self._own_rows)
        with self._device.current():
            self._send_vectors(inputs)
            first = 0
            while first < len(inputs):
                count = next(size for size in GROUPS if size <= len(inputs) - first)
                group = slice(first, first + count)
                sensed = self._sense(inputs[group], self._states[group])
                self._sensed[: count * parts.senses.rows] = sensed.flatten(0, 1)
                self._cache_prefixes(inputs[group], self._prefix_slots[group])
                first += count

    @torch.inference_mode()
    def see(self, frames: Sequence[np.ndarray], sight: Sight | None) -> Tensor:
        """One robot's rows, for senses that read no state. A batch that is being denoised is left as it is."""
        with self._device.current():
            own = FlowInput(frames, [], np.zeros(0), sight=sight)
            return self._sense([own], torch.zeros_like(self._states[:1]))[0]

    def decoder(self, output_tokens: int) -> Transformer:
        """The prefix's transformer as one that writes, on the same weights. They must have been read with a head."""
        return Transformer(self._parts.prefix.weights, self._backend, self._longest_prefix + output_tokens)

    def assign(self, robots: list[int]) -> None:
        expert = self._parts.expert
        own_rows = self._own_rows
        first_slot = self._prefix_slots[-1].stop
        self._make_room(first_slot + len(robots) * own_rows)
        segments = []
        for row, robot in enumerate(robots):
            prefix = self._prefix_slots[robot]
            start = first_slot + row * own_rows
            table = BlockTable([*prefix, *range(start, start + own_rows)], len(prefix))
            two_way_rows = 0 if expert.is_causal else len(prefix) + own_rows
            segments.append(Segment(table, [0] * own_rows, 0, two_way_rows=two_way_rows))
        batch = Batch(segments, block_tokens=1)
        if expert.state_rows:  # The state does not see the actions.
            for first_row, _, cached in batch.spans:
                batch.visible[first_row] = cached + 1
        if len(robots) not in self._expert_batches:
            buffers = (self._buffer(expert, len(robots) * own_rows, len(robots)) for _ in range(2))
            self._expert_batches[len(robots)] = (next(buffers), next(buffers))
        own, cross = self._expert_batches[len(robots)]
        own.load(batch)
        if expert.has_cross_attention:  # Its queries see only the prefix, and count their positions from 0.
            batch = Batch(segments, block_tokens=1)
            batch.positions = [*range(own_rows)] * len(robots)
            batch.visible = [cached for _, _, cached in batch.spans for _ in range(own_rows)]
            cross.load(batch)

    def aims(self, points: Tensor, steps: Tensor, robots: Tensor) -> Tensor:
        """Guidance passes no gradient through the network, so it just moves the aim towards the target."""
        own, cross = self._expert_batches[len(points)]
        targets, guidance, given = self._targets[robots].split([self.shape[1], 1, 1], dim=2)
        times, gains = self._by_step[steps][:, :, None, None].unbind(1)
        is_given = given > 0
        # The tables that depend on the step have a last row for time 0, which is that of a given action.
        row_steps = torch.where(is_given[:, :, 0], self._parts.steps, steps[:, None])
        shown = torch.where(is_given, targets, points)
        velocities = self._parts.expert.forward(own, cross, shown, row_steps, self._states[robots])
        return torch.addcmul(points, times, velocities, value=-1).lerp_(targets, torch.addcmul(given, gains, guidance))

    def _sense(self, inputs: Sequence[FlowInput], states: Tensor) -> Tensor:
        """[robots, rows, hidden]. Frames that have been encoded before are not encoded again."""
        known = [None if own.sight is None else own.sight.rows for own in inputs]
        if any(rows is not None for rows in known):
            alone = (
                self._sense([own], state[None])[0] if rows is None else rows
                for own, state, rows in zip(inputs, states, known, strict=True)
            )
            return torch.stack(list(alone))
        encode = self._encoders.get(len(inputs), self._parts.senses.encode)
        sensed = encode(self._pixels(inputs), states)
        for robot, own in enumerate(inputs):
            if own.sight is not None:
                own.sight.rows = sensed[robot]
        return sensed

    def _send_vectors(self, inputs: Sequence[FlowInput]) -> None:
        states = np.zeros((len(inputs), self._parts.state_size), np.float32)
        targets = np.zeros((len(inputs), *self._targets.shape[1:]), np.float32)
        for own, state, target in zip(inputs, states, targets, strict=True):
            state[: len(own.state)] = own.state
            if own.target is not None:
                target[: len(own.target), : own.target.shape[1]] = own.target
                target[:, -2] = 0 if own.guidance is None else own.guidance
                target[: own.given_steps, -1] = 1
        send(self._device, self._states, states)
        send(self._device, self._targets, targets)

    def _pixels(self, inputs: Sequence[FlowInput]) -> Tensor:
        """Frames go to the device as bytes, and are resized there."""
        senses = self._parts.senses
        frames = [frame for own in inputs for frame in own.frames]
        by_size: dict[tuple[int, ...], list[int]] = {}
        for index, frame in enumerate(frames):
            by_size.setdefault(frame.shape, []).append(index)
        resized = [senses.pixels(self._upload([frames[index] for index in indices])) for indices in by_size.values()]
        if len(resized) == 1:
            return torch.unflatten(resized[0], 0, (len(inputs), -1))
        by_index = dict(zip(chain(*by_size.values()), chain(*resized), strict=True))
        return torch.stack([by_index[index] for index in range(len(frames))]).view(len(inputs), *senses.pixel_shape)

    def _upload(self, frames: list[np.ndarray]) -> Tensor:
        device = self._backend.device
        host = torch.empty(len(frames), *frames[0].shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
        np.stack(frames, out=host.numpy())
        uploaded = torch.empty_like(host, device=device)
        self._device.upload(uploaded, host)
        return uploaded

    def _cache_prefixes(self, inputs: Sequence[FlowInput], slots: list[range]) -> None:
        senses = self._parts.senses
        before = senses.rows - senses.rows_after_tokens
        segments = []
        for robot, (own, own_slots) in enumerate(zip(inputs, slots, strict=True)):
            sensed = range(-1 - robot * senses.rows, -1 - (robot + 1) * senses.rows, -1)
            tokens = [*sensed[:before], *own.tokens, *sensed[before:]]
            segments.append(Segment(BlockTable([*own_slots]), tokens, 0, two_way_rows=before + len(own.tokens)))
        batch = Batch(segments, block_tokens=1)
        if recorded := self._prefix_passes.get(len(inputs)):
            sizes = sorted(recorded)
            buffer, slots_of_rows, work = recorded[sizes[bisect_left(sizes, batch.rows)]]
        else:
            buffer, slots_of_rows, work = self._prefix_pass(len(inputs), batch.rows)
        buffer.load(batch)
        # The robots' slots lie end to end, and padding writes to slot 0.
        row_slots = np.zeros(len(slots_of_rows), np.int64)
        row_slots[: batch.rows] = np.arange(slots[0].start, slots[-1].stop)
        send(self._device, slots_of_rows, row_slots)
        work()

    def _prefix_pass(self, robots: int, rows: int) -> tuple[BatchBuffer, Tensor, Work]:
        prefix = self._parts.prefix
        buffer = self._buffer(prefix, rows, robots)
        slots = torch.zeros(rows, dtype=torch.int64, device=self._backend.device)
        return buffer, slots, partial(prefix.forward, buffer, self._sensed, self._cache, slots)

    def _buffer(self, network: PrefixTransformer | ActionExpert, rows: int, sequences: int) -> BatchBuffer:
        longest = self._longest_prefix + self._own_rows
        return self._backend.batch_buffer(network.weights, self._cache, rows, sequences, longest)

    def _make_room(self, slots: int) -> None:
        self._cache.slots = max(self._cache.slots, slots)

    def _check_tokens(self, tokens: list[int]) -> None:
        """Kernels trust their indices."""
        vocabulary = self._parts.prefix.weights.architecture.vocabulary
        if len(tokens) > self._parts.most_tokens:
            raise DecodeError(
                f"The instruction has {len(tokens)} tokens, and there is room for {self._parts.most_tokens}."
            )
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise DecodeError(f"The tokenizer gave the id {max(tokens)}, and the policy has {vocabulary} tokens.")

    @torch.inference_mode()
    def _record(self) -> None:
        """The prefixes' graphs are recorded on padding alone, which writes nothing to the cache."""
        parts = self._parts
        for robots in (size for size in GROUPS if size <= parts.most_robots):
            pixels = self._states.new_zeros(robots, *parts.senses.pixel_shape)
            states = self._states.new_zeros(robots, parts.state_size)
            self._encoders[robots] = graphed(self._device, parts.senses.encode, (pixels, states), "The vision tower")
            self._prefix_passes[robots] = {}
            for tokens in range(parts.most_tokens, 0, -PADDED_TOKENS):
                rows = robots * (parts.senses.rows + tokens)
                with self._device.current():
                    buffer, slots, work = self._prefix_pass(robots, rows)
                self._prefix_passes[robots][rows] = (buffer, slots, self._device.record(work))


def flow_times(steps: int) -> Tensor:
    """float32 [steps], rounded as LeRobot rounds them."""
    return torch.tensor([1 + step * (-1 / steps) for step in range(steps)], dtype=torch.float32)


def checked_denoiser(parts: FlowParts) -> tuple[FlowNetwork, Denoiser]:
    """On the back end, if it compiles and agrees with torch's on these weights. Otherwise it says so, and uses that."""
    backend = parts.backend
    plain = TorchBackend(backend.device, backend.dtype)
    # The cpu back end has checked each of its products, and the other operations are torch's.
    if backend.name != "cuda":
        network = FlowNetwork(parts, backend)
        _probe(network, parts, 1)
        return network, Denoiser(network, backend.device, None)
    # On a GPU the check takes a group of each size, since each has graphs of its own.
    robots = min(sum(GROUPS), parts.most_robots) if backend.device.type == "cuda" else 1
    expected = _probe(FlowNetwork(replace(parts, most_robots=robots), plain), parts, robots)
    try:
        network = FlowNetwork(parts, backend)
        share = float(((_probe(network, parts, robots) - expected).norm(dim=1) / expected.norm(dim=1)).max())
        if share <= (2e-4 if backend.dtype == torch.float32 else 0.1):
            return network, Denoiser(network, backend.device, backend.recorder)
        problem = f"differs from torch's by {share:.2%}"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A compiler or a driver may raise anything.
        problem = f"failed ({named(error)})"
    logging.getLogger(__name__).warning("Using the torch back end, which is slower: the cuda back end %s.", problem)
    return checked_denoiser(replace(parts, backend=plain))


@torch.inference_mode()
def _probe(network: FlowNetwork, parts: FlowParts, robots: int) -> Tensor:
    """Conditions the network on random observations, and gives a row for each robot: its first step's velocity."""
    backend = parts.backend
    random = np.random.default_rng(0)
    inputs = []
    for robot in range(robots):
        frames = random.integers(0, 256, (parts.senses.pixel_shape[0], 48, 64, 3), np.uint8)
        tokens = random.integers(0, parts.prefix.weights.architecture.vocabulary, min(parts.most_tokens, 5 + robot))
        inputs.append(FlowInput(list(frames), tokens.tolist(), random.uniform(-1, 1, parts.state_size)))
    network.condition(inputs)
    points = torch.from_numpy(random.standard_normal((robots, *parts.shape), np.float32)).to(backend.device)
    rows = torch.arange(robots, device=backend.device)
    with (backend.recorder or Eager()).current():
        network.assign(list(range(robots)))
        velocity = points - network.aims(points, torch.zeros_like(rows), rows)
    if network.backend != "cuda" and not velocity.isfinite().all():
        raise DecodeError(f"This policy gives NaN in {backend.dtype}. Check its weights and the dtype.")
    return velocity.flatten(1)
