"""The FAST action codec: a cosine transform along time, rounded, written as characters, then byte-pair encoded."""

import json
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from vla_runtime.contracts import Floats
from vla_runtime.errors import InputError

LAST_CHARACTER = 0xD7FF  # surrogates follow, which no text may hold
BROKEN = "\ufffd"  # what bytes decode to that are not a whole character


def cosine_basis(steps: int) -> Floats:
    """The orthonormal DCT-II, [frequencies, steps]."""
    basis = np.cos(np.pi / steps * np.arange(steps)[:, None] * (np.arange(steps) + 0.5))
    return np.asarray(basis / np.linalg.norm(basis, axis=1, keepdims=True))


@dataclass(frozen=True)
class FastTokenizer:
    """A coefficient is multiplied by `scale` and rounded; less `min_token`, that is its character's number."""

    bpe: Tokenizer
    scale: float
    min_token: int

    @classmethod
    def load(cls, folder: Path) -> "FastTokenizer":
        """Reads `tokenizer.json` and `processor_config.json`. The folder's Python file is never run."""
        # Newer releases of transformers save the BPE in a folder named after the processor's attribute.
        nested = folder / "bpe_tokenizer" / "tokenizer.json"
        path = folder / "processor_config.json"
        try:
            settings = json.loads(path.read_bytes())
            scale, min_token = float(settings["scale"]), int(settings["min_token"])
            if not 0 < scale < math.inf:
                raise ValueError(f"its scale is {scale}")
            path = nested if nested.exists() else folder / "tokenizer.json"
            bpe = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
            if not isinstance(bpe.pre_tokenizer, pre_tokenizers.ByteLevel):
                raise ValueError("it is not a byte-level BPE")
        except Exception as error:  # tokenizers raises the base class
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"Cannot read {path}: {cause}. Name the folder of a FAST action tokenizer.") from error
        bpe.no_padding()
        bpe.no_truncation()
        return cls(bpe, scale, min_token)

    @classmethod
    def fit(cls, chunks: Iterable[Floats], *, scale: float = 10.0, codes: int = 1024) -> "FastTokenizer":
        """`chunks` are [steps, axes], from -1 to 1. Every such chunk can be encoded, seen or not."""
        spectra = [cosine_basis(len(chunk)) @ chunk for chunk in chunks]
        bpe = Tokenizer(models.BPE())
        bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        fitted = cls(bpe, scale, -math.ceil(scale * math.sqrt(max(map(len, spectra)))))
        trainer = trainers.BpeTrainer(
            vocab_size=codes, min_frequency=2, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
        )
        bpe.train_from_iterator(map(fitted.text, spectra), trainer)
        return fitted

    def save(self, folder: Path) -> None:
        """Writes the two files that `load` reads."""
        settings = {"scale": self.scale, "min_token": self.min_token, "vocab_size": self.bpe.get_vocab_size()}
        (folder / "processor_config.json").write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")
        (folder / "tokenizer.json").write_text(self.bpe.to_str(), encoding="utf-8")

    def text(self, coefficients: Floats) -> str:
        numbers = (np.rint(coefficients * self.scale) - self.min_token).clip(0, LAST_CHARACTER)
        return "".join(map(chr, numbers.astype(int).ravel().tolist()))

    def coefficients(self, text: str) -> Floats:
        return (np.array([ord(character) for character in text], dtype=np.float64) + self.min_token) / self.scale


class FastCodec:
    """`lead_ids`, the codes, then `end_id`. Code c has the id `first_id + c`, or `first_id - c` if `descending`.

    The model's values are `(action - offset) / spread`. Each code bears on every step, so nothing decodes before the
    end, and no first steps can be forced. The grammar does not mend a wrong count of coefficients: that is a fault,
    whose message ends with `remedy`. If `relaxed`, the highest frequencies are cut or taken as zero, as in LeRobot.
    """

    streams = False

    def __init__(
        self,
        tokenizer: FastTokenizer,
        offset: Sequence[float] | Floats,
        spread: Sequence[float] | Floats,
        chunk_steps: int,
        *,
        first_id: int,
        end_id: int,
        descending: bool = False,
        lead_ids: Sequence[int] = (),
        relaxed: bool = False,
        remedy: str = "",
    ) -> None:
        self._relaxed = relaxed
        self._remedy = remedy
        self._has_warned = False
        self._offset, self._spread = np.array(offset, dtype=np.float64), np.array(spread, dtype=np.float64)
        if self._offset.ndim != 1 or self._offset.shape != self._spread.shape:
            raise ValueError("offset and spread must each hold one number for each axis")
        if not (np.isfinite(self._offset + self._spread).all() and (self._spread >= 0).all()):
            raise ValueError("offset and spread must be finite, and spread not negative")
        self.tokenizer, self.basis = tokenizer, cosine_basis(chunk_steps)
        self.axes, self.chunk_steps = len(self._offset), chunk_steps
        direction = -1 if descending else 1
        self._ids = range(first_id, first_id + direction * tokenizer.bpe.get_vocab_size(), direction)
        if end_id in self._ids or min(self._ids[0], self._ids[-1]) < 0:
            raise ValueError(f"the {len(self._ids)} codes need ids of their own, from {first_id} on")
        self._lead = list(lead_ids)
        self._end_id = end_id
        choices = sorted([*self._ids, end_id])
        # A back end holds its choice to a range at no cost, and needs a mask for any other set.
        span = range(choices[0], choices[-1] + 1)
        self._choices: Sequence[int] = span if len(span) == len(choices) else choices

    def encode(self, actions: Floats) -> list[int]:
        """A whole chunk, or no steps at all."""
        if not len(actions):
            return []
        if len(actions) != self.chunk_steps or not np.isfinite(actions).all():
            raise ValueError(f"FAST encodes only whole chunks of {self.chunk_steps} finite steps")
        return self.finish([], self.transform(actions))

    def decode(self, tokens: Sequence[int]) -> Floats:
        """No steps until the output has ended."""
        text, wanted = self._text(tokens), self.chunk_steps * self.axes
        if not self._ended(tokens) and len(text) <= wanted:
            return np.empty((0, self.axes))
        if BROKEN in text[:wanted]:
            raise ValueError("the codes spell bytes that are no coefficient")
        if len(text) != wanted:
            self._check_mendable(len(text), wanted)
        coefficients = self.tokenizer.coefficients(text[:wanted])
        values = self.basis.T @ np.pad(coefficients, (0, wanted - len(coefficients))).reshape(-1, self.axes)
        return np.asarray(self._offset + values * self._spread)

    def allowed(self, tokens: Sequence[int]) -> Sequence[int]:
        if len(tokens) < len(self._lead):
            return self._lead[len(tokens) : len(tokens) + 1]
        return () if self._ended(tokens) or len(self._text(tokens)) > self.chunk_steps * self.axes else self._choices

    def transform(self, actions: Floats) -> Floats:
        """[steps, axes] -> coefficients, [frequencies, axes], not yet rounded."""
        return np.asarray(self.basis @ ((actions - self._offset) / np.maximum(self._spread, 1e-9)))

    def known(self, tokens: Sequence[int]) -> Floats:
        """The coefficients that `tokens` spell so far: each axis's lowest frequency, then each one's next."""
        return self.tokenizer.coefficients(self._text(tokens).removesuffix(BROKEN))

    def finish(self, tokens: Sequence[int], coefficients: Floats) -> list[int]:
        """The tokens after `tokens`, if the coefficients that they do not yet spell are these."""
        bpe, said = self.tokenizer.bpe, self._text(tokens).removesuffix(BROKEN)
        # A code may end inside a character, so the join is found in bytes: one for each letter of a code's name.
        skip = sum(len(bpe.id_to_token(code) or "") for code in self._codes(tokens))
        rest = self._lead[len(tokens) :]
        for word, _ in bpe.pre_tokenizer.pre_tokenize_str(said + self.tokenizer.text(coefficients)[len(said) :]):
            rest += [self._ids[piece.id] for piece in bpe.model.tokenize(word[skip:])]
            skip = max(skip - len(word), 0)
        return [*rest, self._end_id]

    def _check_mendable(self, count: int, wanted: int) -> None:
        mistake = f"the codes spell {count} coefficients, not {wanted}"
        if count < self.axes:  # With zeros for its lowest frequency too, an axis would go to its mean position.
            raise ValueError(f"{mistake}, which leaves an axis with none")
        if not self._relaxed:
            raise ValueError(f"{mistake}{self._remedy}")
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger(__name__).warning("A chunk was padded or cut: %s. Later ones are not logged.", mistake)

    def _ended(self, tokens: Sequence[int]) -> bool:
        return len(tokens) > len(self._lead) and tokens[-1] == self._end_id

    def _codes(self, tokens: Sequence[int]) -> list[int]:
        body = tokens[len(self._lead) : len(tokens) - self._ended(tokens)]
        if list(tokens[: len(self._lead)]) != self._lead[: len(tokens)] or not all(t in self._ids for t in body):
            raise ValueError("a token is not one of FAST's codes")
        return [abs(token - self._ids.start) for token in body]

    def _text(self, tokens: Sequence[int]) -> str:
        text: str = self.tokenizer.bpe.decode(self._codes(tokens), skip_special_tokens=False)
        return text
