"""Checks a back end on a tiny model: against torch's, against transformers, and with speculation against without."""

from typing import Any

import torch
from torch import Tensor

from vla_runtime.backends.base import Backend
from vla_runtime.backends.batch import BlockTable, Segment
from vla_runtime.backends.choose import make_backend
from vla_runtime.bench.device_counts import CountingDevice
from vla_runtime.bench.device_models import Workload, random_model, random_prompt
from vla_runtime.errors import EngineError
from vla_runtime.models.blocks import blocks_for
from vla_runtime.models.loading import from_module
from vla_runtime.models.model import Model
from vla_runtime.models.sampling import Sampling
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.draft import Draft
from vla_runtime.speculation.sequence import Sequence

SPREAD = 0.1  # With the usual 0.02 a tiny model repeats two tokens, and equal answers would prove nothing.
TREE = [-1, 0, 1, 1]


class Knowing:
    """Drafts the answer, with every third token wrong and the right one on a branch."""

    def __init__(self, answer: list[int]) -> None:
        self._answer = answer

    def propose(self, sequence: Sequence, depth: int) -> Draft:
        right = self._answer[len(sequence.output) :][:3]
        if len(right) < 3:
            return Draft("knowing", right, [0] * len(right))
        return Draft("knowing", [*right[:2], right[2] ^ 1, right[2]], [0] * 4, TREE)

    def observe(self, sequence: Sequence, predicted: list[int]) -> None:
        pass


class DeviceChecks:
    def __init__(self, backend: Backend, workload: Workload) -> None:
        self._workload = workload
        self._device = backend.device
        self._dtype = backend.dtype
        self._counter: CountingDevice | None = None
        if backend.name == "cuda":
            from vla_runtime.backends.cuda.backend import CudaBackend

            self._counter = CountingDevice(backend.device)
            backend = CudaBackend(backend.device, backend.dtype, self._counter)
        self.model = self._model(backend)
        self._runner = TokenRunner(self.model)
        lengths = workload.checked_prompts
        self._prompts = [random_prompt(length, self.model.vocabulary, seed) for seed, length in enumerate(lengths)]

    def step_counts(self) -> list[dict[str, int]]:
        """For one step of each batch, with sampling. Only the cuda back end has anything to count."""
        rows: list[dict[str, int]] = []
        if self._counter is None or self.model.backend != "cuda":
            return rows
        for requests in self._workload.requests:
            for number in range(requests):
                self._runner.add(Sequence(prompt=[number], max_tokens=1, sampling=_sampling(number)))
            rows.append({"sequences": requests} | self._counter.count(self._runner.step))
        return rows

    def exactness(self) -> dict[str, Any]:
        """The shares of sequences that agree. Only in float32 must they be 1: in 16 bits near-ties fall either way."""
        numbers = range(len(self._prompts))
        plain = [self._decode([self._sequence(number)])[0] for number in numbers]
        speculated = self._decode([self._sequence(n, drafter=Knowing(plain[n]), depth=len(TREE)) for n in numbers])
        stock = self._module()
        theirs = [self._generate(stock, prompt) for prompt in self._prompts[::2]]
        expected = self._tree_logits(self._model(make_backend("torch", self._device, self._dtype)))
        return {
            "dtype": str(self._dtype).removeprefix("torch."),
            "path": self.model.path,
            "difference_from_torch": float((self._tree_logits(self.model) - expected).norm() / expected.norm()),
            "plain_equals_transformers": _share_equal(plain[::2], theirs),
            "speculated_equals_plain": _share_equal(speculated, plain),
        }

    def _module(self) -> Any:
        return random_model("tiny", SPREAD, self._workload.context_tokens, self._device, self._dtype)

    def _model(self, backend: Backend) -> Model:
        blocks = max(self._workload.requests) * blocks_for(self._workload.context_tokens)
        return Model(from_module(self._module(), backend), blocks)

    def _sequence(self, number: int, **options: Any) -> Sequence:
        tokens = self._workload.checked_tokens
        return Sequence(prompt=self._prompts[number], max_tokens=tokens, sampling=_sampling(number), **options)

    def _decode(self, sequences: list[Sequence]) -> list[list[int]]:
        for sequence in sequences:
            self._runner.add(sequence)
        while self._runner.sequences:
            self._runner.step()
        require_no_errors(sequences)
        return [sequence.output for sequence in sequences]

    def _generate(self, stock: Any, prompt: list[int]) -> list[int]:
        ids = torch.tensor([prompt], device=self._device)
        output = stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=self._workload.checked_tokens)
        tokens: list[int] = output[0, len(prompt) :].tolist()
        return tokens

    def _tree_logits(self, model: Model) -> Tensor:
        """One pass of all prompts, each with a tree after it."""
        segments = [Segment(BlockTable(), [*prompt, 1, 2, 3, 4], 1 + len(TREE), TREE) for prompt in self._prompts]
        logits = model.logits(segments).float()
        for segment in segments:
            model.pool.release(segment.table)
        return logits


def require_no_errors(sequences: list[Sequence]) -> None:
    """A pass that fails ends only its sequences, and two empty answers would pass for equal ones."""
    for sequence in sequences:
        if sequence.error is not None:
            raise EngineError(f"Decoding failed on this device: {sequence.error}. Try --portable, and tell us.")


def _sampling(number: int) -> Sampling:
    """The even ones are greedy, so that transformers can be asked for the same answer."""
    return Sampling(temperature=0.9 * (number % 2), top_p=0.9, seed=number)


def _share_equal(ours: list[list[int]], theirs: list[list[int]]) -> float:
    return sum(a == b for a, b in zip(ours, theirs, strict=True)) / len(ours)
