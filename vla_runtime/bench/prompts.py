"""What the text benchmarks ask."""

import json
from collections import defaultdict
from itertools import zip_longest

from vla_runtime.common.encoding import read_text
from vla_runtime.errors import InputError

MAX_FILE_BYTES = 64 * 2**20
MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")  # one group
CHAT = (
    "Explain how a suction gripper picks up a box.",
    "Write a Python function that returns the n-th Fibonacci number, and explain it.",
    "Write a short story about a lighthouse keeper.",
    "A train covers 180 km in 2.5 hours. What is its average speed? Show your steps.",
    "Write an email asking a supplier when our order of motors will arrive.",
    "What are the main differences between Mars and Earth?",
    "Give me a recipe for lentil soup.",
    "How does a hash table work?",
    "Plan a weekend in a city by the sea.",
    "Write a shell script that renames all text files in a folder.",
    "Why do leaves change colour in autumn?",
    "List five ways to make a workshop safer, with a reason for each.",
)
EASY = tuple(
    f"Repeat this text exactly, twice: {text}"
    for text in (
        "The arm lifts each carton from the belt, turns it until the label faces out, and sets it on the pallet.",
        "Before each shift, check the air pressure, wipe the camera's lens, and press the emergency stop once.",
        "for joint in arm.joints: joint.target = min(max(joint.target, joint.lowest), joint.highest)",
    )
)
HARD = (  # sampled, at temperature 1
    "Write a strange poem about rust and rain.",
    "Invent a myth about the first clock.",
    "Describe a dream in which a city floats away.",
)


def read_spec_bench(file: str) -> list[tuple[str, str]]:
    """Each question's group and first turn. Groups take turns, and so do the categories within one."""
    by_category = defaultdict(list)
    for number, line in enumerate(read_text(file, MAX_FILE_BYTES).split("\n"), 1):
        if line.strip():
            try:
                question = json.loads(line)
                turns = question["turns"]
                if not isinstance(turns, list) or not turns[0].strip():
                    raise ValueError
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise InputError(f'Line {number} of {file} is not a JSON object like {{"turns": ["..."]}}.') from None
            by_category[str(question.get("category"))].append(turns[0])
    if not by_category:
        raise InputError(f"{file} holds no questions.")
    by_group = defaultdict(list)
    for category, prompt in _in_turns(by_category):
        by_group["conversation" if category in MT_BENCH else category].append(prompt)
    return _in_turns(by_group)


def _in_turns(prompts: dict[str, list[str]]) -> list[tuple[str, str]]:
    """So that any first few are a fair sample."""
    rows = zip_longest(*prompts.values())
    return [(name, prompt) for row in rows for name, prompt in zip(prompts, row, strict=True) if prompt is not None]
