"""Runs a head's passes over its own cache. On the cuda back end a whole draft is one replay of a graph."""

import logging
from bisect import bisect_left
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from vla_runtime.backends.base import Backend, DraftBuffer, Stage
from vla_runtime.backends.batch import BLOCK_TOKENS, Batch, BlockTable, Segment
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.cuda.device import Device, Work
from vla_runtime.backends.memory import to_device
from vla_runtime.backends.reference.backend import TorchBackend
from vla_runtime.backends.transfers import send
from vla_runtime.errors import named
from vla_runtime.models.heads.eagle import Eagle
from vla_runtime.models.heads.network import WIDTH, HeadNetwork, Noise

PADDED_SEQUENCES = (1, 4, 16, 64, 256)
ENTRY_ROWS = 256  # The most that one call of `write_entries` takes.
Candidates = list[list[list[float]]]  # For one sequence, [levels][WIDTH][3], as `HeadNetwork.draft` gives them.


@dataclass(slots=True)
class Entries:
    """The next entries of one sequence's cache. Its table must have room for them, and for the draft."""

    table: BlockTable
    tokens: list[int]  # For each, the token that came after its state.
    slots: list[int]  # For each, where its state lies in the target's cache.
    temperature: float = 0.0
    noise_keys: list[int] = field(default_factory=list)  # For each level, if the temperature is above 0.


def context_rows(sequences: int) -> int:
    """The entries that a draft can take along. They are the tokens that the last pass accepted, so they are few."""
    return 32 + 6 * (sequences - 1)


def make_passes(
    head: HeadNetwork, cache: KVCache, target_cache: KVCache, longest: int, max_batch: int
) -> "EagerPasses | RecordedPasses":
    backend = head.backend
    if backend.recorder is not None:
        try:
            return RecordedPasses(head, cache, target_cache, longest, max_batch, backend.recorder)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A compiler or a driver may raise anything.
            message = "The head uses the torch back end, which is slower: the %s back end failed (%s)."
            logging.getLogger(__name__).warning(message, backend.name, named(error))
            backend = TorchBackend(backend.device, backend.dtype)
    if backend.name == "cpu":
        from vla_runtime.models.heads import compiled  # It needs llvmlite.

        if compiled.can_compile(head):
            try:
                return compiled.CompiledPasses(cast(Eagle, head), cache, target_cache, max_batch)
            except RuntimeError as error:  # This is how llvmlite reports code that it cannot compile.
                message = "The head drafts one operation at a time, which is slower: compiling it failed (%s)."
                logging.getLogger(__name__).warning(message, named(error))
    return EagerPasses(head, cache, target_cache, backend)


class EagerPasses:
    def __init__(self, head: HeadNetwork, cache: KVCache, target_cache: KVCache, backend: Backend) -> None:
        self._head = head
        self._target_cache = target_cache
        self._device = cache.device
        self._context, *self._buffers = (backend.draft_buffer(head.weights, cache, 0, 0, 0, 0) for _ in range(3))

    @torch.inference_mode()
    def write_entries(self, entries: list[Entries]) -> None:
        self._context.load(context_batch(self._head, entries, logit_rows=0))
        self._head.write_entries(self._context, self._states(entries))

    def draft(self, entries: list[Entries], levels: int, least: float) -> Generator[Stage, None, list[Candidates]]:
        """It may stop before `levels`, once no path's probability is `least` or more."""
        with torch.inference_mode():
            self._context.load(context_batch(self._head, entries, logit_rows=1))
            buffers = _load_draft(self._head, self._buffers, entries)
            noise = None
            if any(own.temperature for own in entries):
                temperatures = to_device([own.temperature for own in entries], self._device, np.float32)
                noise = Noise(to_device(_noise_keys(entries, levels), self._device), temperatures)
            candidates = self._head.draft(self._context, self._states(entries), buffers, levels, noise)
        if not candidates.is_cpu:
            yield Stage.IN_FLIGHT
        return candidates.tolist()

    def _states(self, entries: list[Entries]) -> Tensor:
        return self._target_cache.states().index_select(0, to_device(_slots(entries), self._device))


class RecordedPasses:
    """All graphs are recorded here, on padding, so that no request waits for one."""

    def __init__(
        self, head: HeadNetwork, cache: KVCache, target_cache: KVCache, longest: int, max_batch: int, device: Device
    ) -> None:
        self._head = head
        self._device = device
        self._states = target_cache.states()
        self._sequences = (*(count for count in PADDED_SEQUENCES if count < max_batch), max_batch)
        cache.allocate()
        zeros = partial(torch.zeros, device=cache.device)
        buffer = partial(head.backend.draft_buffer, head.weights, cache, longest=longest)
        deepest = max(head.levels)
        self._slots = zeros(max(ENTRY_ROWS, context_rows(max_batch)), dtype=torch.int64)
        self._noise = Noise(zeros(max_batch, deepest, dtype=torch.int64), zeros(max_batch, dtype=torch.float32))
        self._results = zeros(max_batch, deepest, WIDTH, 3, dtype=torch.float32)
        self._host_results = torch.zeros(self._results.shape, dtype=torch.float32, pin_memory=self._results.is_cuda)
        batches = len(head.draft_batches([BlockTable([0] * (head.draft_rows // BLOCK_TOKENS + 1))], [0]))
        self._buffers: dict[int, list[DraftBuffer]] = {}  # By the count of sequences. The context's is first.
        self._drafts: dict[tuple[int, int, bool], Work] = {}  # By that count, the levels, and whether any samples.
        with device.current():
            self._entries = buffer(ENTRY_ROWS, max_batch, 0)
            self._write_entries = device.record(self._work_of_entries)
            for count in reversed(self._sequences):
                rows = count * head.draft_rows
                drafting = [buffer(rows, count, rows) for _ in range(batches)]
                self._buffers[count] = [buffer(context_rows(count), count, count), *drafting]
                for key in ((count, levels, samples) for levels in reversed(head.levels) for samples in (True, False)):
                    self._drafts[key] = device.record(partial(self._work_of_draft, *key))
        device.wait()

    @torch.inference_mode()
    def write_entries(self, entries: list[Entries]) -> None:
        with self._device.current():
            self._entries.load(context_batch(self._head, entries, logit_rows=0))
            send(self._device, self._slots, np.array(_slots(entries)))
            self._write_entries()

    def draft(self, entries: list[Entries], levels: int, least: float) -> Generator[Stage, None, list[Candidates]]:
        count = len(entries)
        padded = self._sequences[bisect_left(self._sequences, count)]
        context, *buffers = self._buffers[padded]
        samples = any(own.temperature for own in entries)
        try:
            with self._device.current(), torch.inference_mode():
                context.load(context_batch(self._head, entries, logit_rows=1))
                _load_draft(self._head, buffers, entries)
                send(self._device, self._slots, np.array(_slots(entries)))
                if samples:
                    send(self._device, self._noise.keys, np.array(_noise_keys(entries, self._noise.keys.shape[1])))
                    send(self._device, self._noise.temperatures, np.array([own.temperature for own in entries], float))
                self._drafts[padded, levels, samples]()
                self._device.download(self._host_results[:count], self._results[:count])
            yield Stage.IN_FLIGHT
        finally:
            self._device.wait()
        candidates: list[Candidates] = self._host_results.numpy()[:count, :levels].tolist()
        return candidates

    def _work_of_entries(self) -> None:
        self._head.write_entries(self._entries, self._states.index_select(0, self._slots[:ENTRY_ROWS]))

    def _work_of_draft(self, count: int, levels: int, samples: bool) -> None:
        context, *buffers = self._buffers[count]
        states = self._states.index_select(0, self._slots[: context_rows(count)])
        noise = Noise(self._noise.keys[:count], self._noise.temperatures[:count]) if samples else None
        self._results[:count, :levels] = self._head.draft(context, states, buffers, levels, noise)


def context_batch(head: HeadNetwork, entries: list[Entries], logit_rows: int) -> Batch:
    """It moves the tables on."""
    batch = Batch([Segment(own.table, _readable(head, own.tokens), logit_rows) for own in entries])
    for own in entries:
        own.table.length += len(own.tokens)
    return batch


def _load_draft(head: HeadNetwork, buffers: list[DraftBuffer], entries: list[Entries]) -> list[DraftBuffer]:
    newest_tokens = _readable(head, [own.tokens[-1] for own in entries])
    batches = head.draft_batches([own.table for own in entries], newest_tokens)
    for buffer, batch in zip(buffers, batches, strict=False):
        buffer.load(batch)
    return buffers[: len(batches)]


def _readable(head: HeadNetwork, tokens: list[int]) -> list[int]:
    """Kernels trust their indices, and the head sees a token that a grammar fixed before the target has checked it.

    One that is outside the vocabulary counts as token 0 here. The target's pass then fails its sequence alone.
    """
    vocabulary = head.weights.embedding.shape[0]
    return [token if 0 <= token < vocabulary else 0 for token in tokens]


def _slots(entries: list[Entries]) -> list[int]:
    return [slot for own in entries for slot in own.slots]


def _noise_keys(entries: list[Entries], levels: int) -> list[list[int]]:
    return [own.noise_keys + [0] * (levels - len(own.noise_keys)) for own in entries]
