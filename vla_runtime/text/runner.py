"""Text jobs on one model. It does no I/O, and is used from one thread."""

from collections.abc import Iterator
from weakref import WeakValueDictionary

import torch

from vla_runtime.backends.cache import Taps
from vla_runtime.config import Batching, resolve_depth
from vla_runtime.models import budget
from vla_runtime.models.model import Model
from vla_runtime.runners.base import Runner, WorkItem
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.drafters.head import HeadDrafter
from vla_runtime.speculation.drafters.lookup import LookupDrafter
from vla_runtime.speculation.drafters.model import ModelDrafter
from vla_runtime.speculation.sequence import Sequence
from vla_runtime.text.detokenizer import Detokenizer, TokenBytes
from vla_runtime.text.job import Delta, TextJob
from vla_runtime.text.model import TextModel
from vla_runtime.text.prompts import Prompt, Prompter
from vla_runtime.text.settings import Settings
from vla_runtime.text.structured.compiler import Compiled, Compiler

VISION_SHARE = 2  # The vision tower gets this many seconds for each that the decoding of other jobs gets.
VISION_ITEM_S = 0.2  # The longest that it runs at a time.


class TextRunner(Runner[tuple[TextJob, Delta]]):
    """Its work items are slices of the vision tower's passes, and the items of the token runner inside it."""

    def __init__(
        self, model: TextModel, batching: Batching, memory_share: float = 0.5, taps: tuple[int, ...] = ()
    ) -> None:
        """Several of these may share one model's weights, each with a cache of its own. `taps` are for training."""
        networks = [network for network in (model.network, model.draft_network) if network is not None]
        head = model.head
        head_bytes = Taps(taps, model.network.hidden_size).token_bytes(model.network.backend.dtype)
        if head is not None:
            taps = head.taps.layers
            head_bytes = head.token_bytes
        blocks = budget.cache_blocks(networks, batching.max_batch, batching.kv_cache_mb, memory_share, head_bytes)
        sizes = blocks, budget.start_blocks(networks), batching.max_batch, "--kv-cache-mb"
        target = Model(model.network, *sizes, taps=taps)
        drafter: ModelDrafter | HeadDrafter | None = None
        if model.draft_network is not None:
            drafter = ModelDrafter(Model(model.draft_network, *sizes), target.vocabulary)
        elif head is not None:
            drafter = HeadDrafter(head, target, batching.max_batch)
        self.tokens = TokenRunner(target, drafter, batching)
        self.prompter = Prompter(model.checkpoint.tokenizer, model.checkpoint.tiling, self.tokens.context_tokens)
        self.token_bytes = TokenBytes(model.checkpoint.tokenizer)
        self.compiler = Compiler(model.checkpoint.tokenizer, model.checkpoint.stop_tokens, target.vocabulary)
        self.jobs: dict[TextJob, None] = {}  # The unfinished ones, by age.
        self._checkpoint = model.checkpoint
        self._images = model.images
        self._embedding: dict[TextJob, Iterator[None]] = {}  # The jobs whose images are not yet embedded.
        self._embedded = WeakValueDictionary[tuple[int, ...], torch.Tensor]()  # A request's choices share one entry.
        self._vision_credit_s = 0.0
        self._vision_slice_s = 0.0  # What the last one took.
        self._decoding_since: float | None = None  # It is set between the launch and the finish of a token item.

    def prepare(self, prompt: Prompt, settings: Settings, compiled: Compiled | None = None) -> TextJob:
        """Refuses what cannot run. It changes nothing, so another thread may call it."""
        self.tokens.check_length(len(prompt.ids))
        self.tokens.check_tokens([token for token in prompt.ids if token >= 0 or not prompt.pictures])
        self.tokens.check_tokens(settings.logit_bias)
        if compiled is not None:
            compiled.shape.check_stops(settings.stops)
        sequence = Sequence(
            prompt=prompt.ids,
            max_tokens=min(settings.max_tokens, self.tokens.context_tokens - len(prompt.ids)),
            sampling=settings.sampling(),
            stop_tokens=self._checkpoint.stop_tokens,
            grammar=None if compiled is None else compiled.grammar(),
            drafter=LookupDrafter(),
            depth=resolve_depth(settings.speculation),
            top_logprobs=settings.logprobs,
        )
        sequence.follow_grammar()  # What a schema fixes first may take long, and no robot waits for this thread.
        detokenizer = Detokenizer(self._checkpoint.tokenizer, prompt.ids)
        calls = None if compiled is None else compiled.call_reader()
        return TextJob(prompt, sequence, settings.stops, detokenizer, calls)

    def submit(self, job: TextJob) -> None:
        if job.sequence.finish_reason is None:  # A schema may have fixed the whole answer.
            if job.prompt.pictures:
                self._embedding[job] = self._embed(job)
            else:
                self.tokens.add(job.sequence)
        self.jobs[job] = None

    def cancel(self, job: TextJob) -> None:
        self.jobs.pop(job, None)
        self._embedding.pop(job, None)
        self.tokens.cancel(job.sequence)

    def propose(self, now_ns: int) -> WorkItem | None:
        if self._is_turn_of_vision():
            return WorkItem(self, self._vision_slice_s)
        return WorkItem(self, self.tokens.next_item_s) if self.tokens.sequences else None

    def launch(self, work: WorkItem) -> bool:
        if self._is_turn_of_vision():
            self._run_vision(work.budget_s or VISION_ITEM_S)
            return False
        self._decoding_since = self.tokens.model.clock()
        return self.tokens.launch(work)

    def finish(self) -> None:
        if self._decoding_since is not None:
            self.tokens.finish()
            earned_s = VISION_SHARE * (self.tokens.model.clock() - self._decoding_since)
            self._vision_credit_s = self._vision_credit_s + earned_s if self._embedding else 0.0
            self._decoding_since = None

    def collect(self) -> list[tuple[TextJob, Delta]]:
        """Detokenises what is new. It may be called while the device works on the next pass."""
        deltas = [(job, delta) for job in self.jobs if job.has_news and (delta := job.collect()) is not None]
        for job, delta in deltas:
            if delta.finish_reason is not None:
                self.cancel(job)
        return deltas

    def _is_turn_of_vision(self) -> bool:
        return bool(self._embedding) and (self._vision_credit_s >= 0 or not self.tokens.sequences)

    def _run_vision(self, budget_s: float) -> None:
        """The shortest prompt goes first."""
        clock = self.tokens.model.clock
        job, slices = min(self._embedding.items(), key=lambda item: len(item[0].prompt.ids))
        if self.tokens.sequences:
            budget_s = min(budget_s, self._vision_credit_s)
        started = last = clock()
        try:
            with torch.inference_mode():
                for _ in slices:
                    self._vision_slice_s = clock() - last
                    last += self._vision_slice_s
                    if last + self._vision_slice_s > started + budget_s:
                        break
        except Exception as error:
            job.sequence.fail(error)
            self._embedding.pop(job, None)
        if self.tokens.sequences:
            self._vision_credit_s -= clock() - started

    def _embed(self, job: TextJob) -> Iterator[None]:
        assert self._images is not None
        key = tuple(job.prompt.ids)
        if (rows := self._embedded.get(key)) is None:
            features = []
            for picture in job.prompt.pictures:
                features.append((yield from self._images.encode(picture)))
            ids = torch.tensor(job.prompt.ids, device=self.tokens.model.device)
            rows = self.tokens.model.network.embed(ids.clamp(min=0))
            rows[ids < 0] = torch.cat(features).to(rows.dtype)
        job.sequence.prompt = self._embedded[key] = rows
        self.tokens.add(job.sequence)
        del self._embedding[job]
