"""Text jobs on one model. It does no I/O: its owner calls `submit` and `step`, from one thread."""

import time
from collections.abc import Callable, Iterator
from weakref import WeakValueDictionary

import torch

from vla_runtime.config import Batching, resolve_depth
from vla_runtime.decode.costs import Load
from vla_runtime.decode.decoder import Decoder
from vla_runtime.decode.draft_model import ModelDrafter
from vla_runtime.decode.lookup import LookupDrafter
from vla_runtime.decode.memory import with_budget
from vla_runtime.decode.sequence import Sequence
from vla_runtime.text.detokenizer import Detokenizer, TokenBytes
from vla_runtime.text.job import Delta, TextJob
from vla_runtime.text.model import TextModel
from vla_runtime.text.prompts import Prompt, Prompter
from vla_runtime.text.settings import Settings

LOOKING_PASSES = 2  # the vision tower may take as long as this many passes, between two for the other jobs
LOOKING_S = 0.2  # with no other job
PAUSE_EVERY_S = 0.025


class TextEngine:
    """Several engines may share one model's weights, each with a cache of its own."""

    def __init__(self, model: TextModel, batching: Batching, clock: Callable[[], float] = time.perf_counter) -> None:
        self._checkpoint, self._tower = model.checkpoint, model.tower
        runner, *small = with_budget(list(filter(None, (model.runner, model.draft_runner))), batching.kv_cache_mb)
        drafter = ModelDrafter(small[0], runner.vocabulary, clock) if small else None
        self.decoder = Decoder(runner, drafter, batching, clock=clock)
        self._runners, self._clock = [runner, *small], clock
        self.prompter = Prompter(model.checkpoint.tokenizer, model.checkpoint.tiling, self.decoder.context_tokens)
        self.token_bytes = TokenBytes(model.checkpoint.tokenizer)
        self.jobs: dict[TextJob, None] = {}  # the unfinished ones, by age
        self._looking: dict[TextJob, Iterator[None]] = {}  # those whose images are not yet embedded
        self._embedded = WeakValueDictionary[tuple[int, ...], torch.Tensor]()  # so that a request's choices share one

    def give_way_to(self, pause: Callable[[], None]) -> None:
        """`pause` is then called in each layer, and layers are kept short. Its time must not show on our clock."""
        for runner in self._runners:
            runner.pause = pause
        self.decoder.longest_piece_s = PAUSE_EVERY_S * self.decoder.runner.layer_count

    def prepare(self, prompt: Prompt, settings: Settings) -> TextJob:
        """Refuses what cannot run. It changes nothing, so another thread may call it."""
        self.decoder.check_length(len(prompt.ids))
        self.decoder.check_tokens([token for token in prompt.ids if token >= 0 or not prompt.pictures])
        self.decoder.check_tokens(settings.logit_bias)
        sequence = Sequence(
            prompt=prompt.ids,
            max_tokens=settings.max_tokens,
            sampling=settings.sampling(),
            stop_tokens=self._checkpoint.stop_tokens,
            drafter=LookupDrafter(),
            depth=resolve_depth(settings.speculation),
            top_logprobs=settings.logprobs,
        )
        return TextJob(prompt, sequence, settings.stops, Detokenizer(self._checkpoint.tokenizer, prompt.ids))

    def submit(self, job: TextJob) -> None:
        if job.prompt.pictures:
            self._looking[job] = self._embed(job)
        else:
            self.decoder.add(job.sequence)
        self.jobs[job] = None

    def cancel(self, job: TextJob) -> None:
        self.jobs.pop(job, None)
        self._looking.pop(job, None)
        self.decoder.cancel(job.sequence)

    def step(self) -> list[tuple[TextJob, Delta]]:
        """A spell of the vision tower for the shortest prompt that needs it, and one pass for the others together."""
        if self._looking:
            job, work = min(self._looking.items(), key=lambda item: len(item[0].prompt.ids))
            pass_s = self.decoder.speculator.costs.seconds(Load(len(self.decoder.sequences) + 1))
            until = self._clock() + (LOOKING_PASSES * pass_s if self.decoder.sequences else LOOKING_S)
            try:
                with torch.inference_mode():
                    for _ in work:
                        self.decoder.runner.pause()
                        if self._clock() > until:
                            break
            except Exception as error:
                job.sequence.fail(error)
        self.decoder.step()
        deltas = [(job, delta) for job in self.jobs if (delta := job.collect()) is not None]
        for job, delta in deltas:
            if delta.finish_reason is not None:
                self.cancel(job)
        return deltas

    def _embed(self, job: TextJob) -> Iterator[None]:
        assert self._tower is not None
        if (rows := self._embedded.get(key := tuple(job.prompt.ids))) is None:
            features = []
            for picture in job.prompt.pictures:
                features.append((yield from self._tower.look(picture)))
            ids = torch.tensor(job.prompt.ids, device=self.decoder.runner.device)
            rows = self.decoder.runner.embed(ids.clamp(min=0))
            rows[ids < 0] = torch.cat(features).to(rows.dtype)
        job.sequence.prompt = self._embedded[key] = rows
        self.decoder.add(job.sequence)
        del self._looking[job]
