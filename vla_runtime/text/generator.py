"""A language model, ready to write."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from vla_runtime.decode.decoder import Decoder
from vla_runtime.decode.depth import resolve_depth
from vla_runtime.decode.devices import resolve_device, resolve_dtype
from vla_runtime.decode.draft_model import ModelDrafter
from vla_runtime.decode.errors import DecodeError
from vla_runtime.decode.lookup import LookupDrafter
from vla_runtime.decode.runner import Runner
from vla_runtime.decode.sampling import Sampling
from vla_runtime.decode.sequence import Drafter, Sequence
from vla_runtime.text.checkpoint import Checkpoint
from vla_runtime.text.detokenizer import Detokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
AUTO_DEPTH = 5  # measured: see docs/benchmarks.md


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    token_ids: list[int]  # with the end token, if the model wrote one
    finish_reason: str  # "stop" or "length"
    seed: int
    tokens_per_second: float  # the prompt's pass included
    tokens_per_pass: float


class TextGenerator:
    """`model` and `draft` are folders or Hugging Face ids; `draft` may also be "lookup". Use from one thread."""

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        *,
        draft: str = "lookup",
        device: str = "auto",
        dtype: str = "auto",
        portable: bool = False,
    ) -> None:
        place = resolve_device(device)
        precision = resolve_dtype(dtype, place)
        self._checkpoint = Checkpoint(model)
        small = None if draft == "lookup" else Checkpoint(draft)
        if small is not None:
            small.require_same_tokenizer(self._checkpoint)
        runner = Runner(self._checkpoint.load_model(precision), place, precision, portable=portable)
        self._decoder = Decoder(runner)
        self._drafter: Drafter = LookupDrafter()
        if small is not None:
            small_runner = Runner(small.load_model(precision), place, precision, portable=portable, int8=True)
            self._drafter = ModelDrafter(small_runner, runner.vocabulary)

    def generate(
        self,
        prompt: str,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        speculation: str | int = "auto",
        raw: bool = False,
        on_text: Callable[[str], object] | None = None,
    ) -> Completion:
        """Applies the model's chat template, if it has one, unless `raw`. `on_text` gets the text as it comes."""
        seed = secrets.randbelow(2**31) if seed is None else seed
        started = time.perf_counter()
        prompt_ids = self._checkpoint.encode(prompt, raw)
        sequence = Sequence(
            prompt=prompt_ids,
            max_tokens=max_tokens,
            sampling=Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed),
            stop_tokens=self._checkpoint.stop_tokens,
            drafter=self._drafter,
            depth=resolve_depth(speculation, AUTO_DEPTH),
        )
        detokenizer, text = Detokenizer(self._checkpoint.tokenizer, prompt_ids), ""
        self._decoder.add(sequence)
        try:
            while sequence.finish_reason is None:
                self._decoder.step()
                spoken = sequence.output[:-1] if sequence.finish_reason == "stop" else sequence.output
                piece = detokenizer.advance(spoken, final=sequence.finish_reason is not None)
                text += piece
                if piece and on_text is not None:
                    on_text(piece)
        finally:
            self._decoder.cancel(sequence)
        if sequence.finish_reason == "error":
            raise DecodeError(f"The model gave NaN after {len(sequence.output)} tokens. Try the dtype float32.")
        return Completion(
            text=text,
            token_ids=sequence.output,
            finish_reason=sequence.finish_reason,
            seed=seed,
            tokens_per_second=len(sequence.output) / (time.perf_counter() - started),
            tokens_per_pass=sequence.chosen_tokens / sequence.passes,
        )
