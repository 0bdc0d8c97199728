"""The conveyor's instructions."""

import re
from dataclasses import dataclass

import numpy as np

from vla_runtime.errors import InputError

COLOURS = ("red", "green", "blue", "yellow", "purple")
BINS = ("left", "right")  # as the camera sees them
PHRASINGS = (
    "{verb} the {colour} {block} {into} the {bin} {box}",
    "{verb} the {colour} {block} {into} the {box} on the {bin}",
    "{take} the {colour} {block} and {verb} it {into} the {bin} {box}",
    "please {verb} the {colour} one {into} the {bin} {box}",
    "{colour} {block} {into} {bin} {box}",
)
SYNONYMS = {
    "verb": ("put", "place", "drop", "move"),
    "take": ("pick up", "pick", "take", "grab"),
    "block": ("block", "cube"),
    "into": ("in", "into", "to"),
    "box": ("bin", "box"),
}


@dataclass(frozen=True)
class Task:
    text: str
    colour: str
    bin: str

    @classmethod
    def parse(cls, text: str) -> "Task":
        words = set(re.findall(r"\w+", text.casefold()))
        colours, bins = words.intersection(COLOURS), words.intersection(BINS)
        if len(colours) != 1 or len(bins) != 1:
            raise InputError(
                f"The task {text!r} must name one colour ({', '.join(COLOURS)}) and one bin ({', '.join(BINS)}), "
                "as in 'put the red block in the left bin'."
            )
        return cls(text, colours.pop(), bins.pop())

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Task":
        colour, bin_name = str(rng.choice(COLOURS)), str(rng.choice(BINS))
        wording = {slot: rng.choice(words) for slot, words in SYNONYMS.items()}
        return cls(str(rng.choice(PHRASINGS)).format(colour=colour, bin=bin_name, **wording), colour, bin_name)
