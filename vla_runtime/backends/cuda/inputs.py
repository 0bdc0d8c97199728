"""Packs a batch and its choices into one buffer of int64, so that a step is one upload.

The buffer starts with the columns, padded to the shape. Then comes a tail of any length, with the block tables and the
sampler's lists and masks, of which only the part in use is uploaded.
"""

import numpy as np
from torch import Tensor

from vla_runtime.backends.batch import Batch
from vla_runtime.backends.choices import LOWEST_TEMPERATURE, Choices, RowRule
from vla_runtime.backends.cuda.sampler import SETTINGS
from vla_runtime.backends.cuda.shapes import Shape

ROW_COLUMNS = ("tokens", "indices", "positions", "visible", "hidden", "table_starts")
COLUMN = {name: number for number, name in enumerate(SETTINGS)}


class Layout:
    """Where each column of one shape lies. Each starts on 16 bytes, or Triton would compile its kernels again."""

    def __init__(self, shape: Shape, vocabulary: int, three_axes: bool) -> None:
        self.shape = shape
        self._vocabulary = vocabulary
        self._three_axes = three_axes
        sizes = dict.fromkeys(ROW_COLUMNS, shape.rows)
        sizes["rope_positions"] = 3 * shape.rows if three_axes else 0
        sizes["tiles"] = 2 * shape.tiles
        sizes["logit_rows"] = shape.logit_rows
        sizes["settings"] = len(SETTINGS) * shape.logit_rows
        sizes["wants_probabilities"] = 1
        self._places: dict[str, slice] = {}
        self.tail_start = 0
        for name, size in sizes.items():
            self._places[name] = slice(self.tail_start, self.tail_start + size)
            self.tail_start += size + size % 2
        self._padding = np.zeros(self.tail_start, np.int64)
        self._padding[self._places["indices"]] = -1
        settings = self._padding[self._places["settings"]].reshape(-1, len(SETTINGS))
        settings[:, [COLUMN["count"], COLUMN["list_start"], COLUMN["mask_start"]]] = -1

    def size(self, batch: Batch, choices: Choices) -> int:
        """How much of a buffer they take."""
        lists = sum(len(rule.allowed or ()) + 3 * len(rule.edits) for rule in choices.rules)
        masks = sum(rule.mask is not None for rule in choices.rules)
        return self.tail_start + len(batch.blocks) + lists + masks * mask_words(self._vocabulary)

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        return {name: buffer[place] for name, place in self._places.items()} | {"tail": buffer[self.tail_start :]}

    def pad(self, buffer: np.ndarray) -> None:
        buffer[: self.tail_start] = self._padding

    def fill(self, buffer: np.ndarray, batch: Batch, choices: Choices) -> None:
        self.pad(buffer)
        for name in (*ROW_COLUMNS, "logit_rows"):
            self._write(buffer, name, getattr(batch, name))
        if self._three_axes:
            self._write(buffer, "rope_positions", batch.rope_positions().T.ravel())
        self._write(buffer, "tiles", self._tiles(batch))
        self._write(buffer, "wants_probabilities", [int(choices.want_probabilities)])
        tail = buffer[self.tail_start :]
        used = len(batch.blocks)
        tail[:used] = batch.blocks
        settings = buffer[self._places["settings"]].reshape(-1, len(SETTINGS))[: len(choices.low)]
        settings[:, COLUMN["low"]] = choices.low
        counts = np.minimum(choices.high, self._vocabulary) - settings[:, COLUMN["low"]]
        settings[:, COLUMN["count"]] = np.maximum(counts, 0)
        for rule in choices.rules:
            used = _write_rule(rule, settings[rule.row], tail, used, self._vocabulary)

    def _write(self, buffer: np.ndarray, name: str, values: list[int] | np.ndarray) -> None:
        start = self._places[name].start
        buffer[start : start + len(values)] = values

    def _tiles(self, batch: Batch) -> list[int]:
        tile_rows = self.shape.tile_rows
        tiles: list[int] = []
        for first_row, rows, _ in batch.spans:
            for done in range(0, rows, tile_rows):
                tiles += (first_row + done, min(tile_rows, rows - done))
        return tiles


def mask_words(vocabulary: int) -> int:
    """How much of the tail one row's mask takes."""
    return -(-vocabulary // 64)


def _write_rule(rule: RowRule, settings: np.ndarray, tail: np.ndarray, used: int, vocabulary: int) -> int:
    """Returns how much of the tail is then in use."""
    if rule.temperature:
        settings[COLUMN["top_k"]] = min(rule.top_k, 2**62)
        settings[COLUMN["noise_key"]] = rule.noise_key
        floats = settings.view(np.float64)
        floats[COLUMN["temperature"]] = max(rule.temperature, LOWEST_TEMPERATURE)
        floats[COLUMN["top_p"]] = rule.top_p
    if rule.allowed is not None:
        settings[COLUMN["list_start"]] = used
        settings[COLUMN["count"]] = len(rule.allowed)
        tail[used : used + len(rule.allowed)] = rule.allowed
        used += len(rule.allowed)
    if rule.mask is not None:
        settings[COLUMN["mask_start"]] = used
        bits = tail[used : used + mask_words(vocabulary)].view(np.uint8)
        bits[: len(rule.mask.bits)] = rule.mask.bits[: len(bits)]
        bits[len(rule.mask.bits) :] = 0
        used += mask_words(vocabulary)
    if count := len(rule.edits):
        settings[COLUMN["edit_start"]] = used
        settings[COLUMN["edit_count"]] = count
        edits = tail[used : used + 3 * count].reshape(3, count)
        edits[0] = list(rule.edits)
        edits[1:].view(np.float64).T[:] = list(rule.edits.values())
        used += 3 * count
    return used
