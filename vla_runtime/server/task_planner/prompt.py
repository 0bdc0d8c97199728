"""What a task planner is shown for a goal's first task, and how its answers are read.

A small model chooses badly when it must answer at once. So it first says what the goal's words mean in the words of
the tasks, as the worked examples do. They are about another robot, and are the same in every prompt, so the KV cache
keeps them.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from vla_runtime.control.goals import Answer, Question
from vla_runtime.errors import InputError
from vla_runtime.text.pictures import Picture
from vla_runtime.text.prompts import Turn

MET = "goal met"
IMPOSSIBLE = "cannot be met"
MEANING_CHARACTERS = 200
FREE_TASK_CHARACTERS = 200  # Of a task that the model writes itself.
SYSTEM = (
    "You choose a robot's next task. A goal is in everyday words. "
    "Say what its words mean in the words of the tasks, then choose."
)
NO_LIST = "This robot has no list of tasks. Write a short instruction for one step."
TOWELS = tuple(
    f"hang the {colour} towel on the {hook} hook"
    for colour in ("white", "black", "brown")
    for hook in ("upper", "lower")
)
TWO_STEPS = "The snowy one goes north, and then the one like a bear goes south."
# Each has a goal, the tasks done, and the answer's meaning and task.
EXAMPLES: tuple[tuple[str, tuple[str, ...], str, str], ...] = (
    (
        "Stow whatever matches a crow in the southern spot.",
        (),
        "The colour of a crow is black. On a map, southern is lower.",
        TOWELS[3],
    ),
    (TWO_STEPS, (), "The colour of snow is white. On a map, north is upper.", TOWELS[0]),
    (
        TWO_STEPS,
        (TOWELS[0],),
        "The goal has 2 parts, and 1 is done. The colour of a bear is brown. On a map, south is lower.",
        TOWELS[5],
    ),
    (TWO_STEPS, (TOWELS[0], TOWELS[5]), "The goal has 2 parts, and 2 are done.", MET),
    ("Bake a cake.", (), "Baking is not hanging.", IMPOSSIBLE),
    ("Get the coffee-coloured thing aloft.", (TOWELS[4],), "The goal has 1 part, and 1 is done.", MET),
    (
        "I want the piece like milk over by the ceiling.",
        (),
        "The colour of milk is white. In a room, the ceiling is upper.",
        TOWELS[0],
    ),
)


def turns(question: Question, pictures: Sequence[Picture]) -> list[Turn]:
    """What changes from one question to the next comes last."""
    chat = [Turn("system", [SYSTEM])]
    for number, (goal, done, meaning, task) in enumerate(EXAMPLES):
        asked = _goal(goal, done)
        chat.append(Turn("user", [asked] if number else [choices(TOWELS), asked]))
        chat.append(Turn("assistant", [json.dumps({"meaning": meaning, "task": task})]))
    return [*chat, Turn("user", [choices(question.tasks), *pictures, _goal(question.goal, question.done)])]


def response_format(tasks: Sequence[str], may_be_met: bool) -> dict[str, Any]:
    return json_format(meaning={"type": "string", "maxLength": MEANING_CHARACTERS}, task=task_schema(tasks, may_be_met))


def task_schema(tasks: Sequence[str], may_be_met: bool) -> dict[str, Any]:
    if not tasks:
        return {"type": "string", "minLength": 1, "maxLength": FREE_TASK_CHARACTERS}
    return {"enum": list(dict.fromkeys([*tasks, *([MET] if may_be_met else []), IMPOSSIBLE]))}


def json_format(**properties: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "decision", "schema": schema}}


def most_tokens(question: Question) -> int:
    """The schema bounds the answer, so this only has to be enough: a character is six tokens at worst, as an escape."""
    task = max(map(len, question.tasks), default=FREE_TASK_CHARACTERS)
    return 6 * (2 * MEANING_CHARACTERS + sum(len(done) + 1 for done in question.done) + task) + 64


def parse(text: str, done: int = 0) -> Answer:
    """Once some tasks are `done`, the answer has the form of `later_steps.py`."""
    try:
        fields = json.loads(text)
        meaning = fields["meaning"].strip() or None
        task = ([*fields["tasks"], MET][done] if done else fields["task"]).strip()
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"Its answer is not a decision: {text[:100]!r}") from error
    # Without a list the model spells these itself, and a near miss must not reach the policy as a task.
    ending = re.fullmatch(r"(?:the )?(?:goal )?(?:(cannot be|can't be)|is|has been)? ?met\W*", task, re.IGNORECASE)
    if ending is not None:
        return Answer(verdict="impossible" if ending[1] else "met", reason=meaning)
    return Answer(verdict="task", task=task, reason=meaning)


def choices(tasks: Sequence[str]) -> str:
    return "\n".join(["Tasks:", *tasks, ""]) if tasks else f"{NO_LIST}\n"


def progress(goal: str, done: Sequence[str]) -> str:
    return "\n".join([f"Goal: {goal}", *(f"Already done: {task}" for task in done)])


def _goal(goal: str, done: Sequence[str]) -> str:
    return progress(goal, done) + ("\nDoes any part of the goal remain?" if done else "")
