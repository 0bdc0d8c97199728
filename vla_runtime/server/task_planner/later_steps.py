"""What a task planner is shown once a task is done, and the shape of its answer.

Asked only for the next task, a small model tends to repeat the first. So here it lists the goal's tasks from the start.
The schema fills in those that are done, and the model adds one more, or ends the list if the goal is met. For the first
task this form does worse than that of `prompt.py`.
"""

import json
from collections.abc import Sequence
from typing import Any

from vla_runtime.control.goals import MAX_GOAL_TASKS, Question
from vla_runtime.server.task_planner import prompt
from vla_runtime.server.task_planner.prompt import IMPOSSIBLE, TOWELS
from vla_runtime.text.pictures import Picture
from vla_runtime.text.prompts import Turn

MEANING_CHARACTERS = 300
SYSTEM = prompt.SYSTEM.replace("next task", "tasks")
# Each has a goal, what it means, all its tasks, and how many of them are done.
EXAMPLES: tuple[tuple[str, str, tuple[str, ...], int], ...] = (
    (
        "Stow whatever matches a crow in the southern spot.",
        "The colour of a crow is black. On a map, southern is lower.",
        (TOWELS[3],),
        0,
    ),
    (
        prompt.TWO_STEPS,
        "The colour of snow is white. On a map, north is upper. "
        "The colour of a bear is brown. On a map, south is lower.",
        (TOWELS[0], TOWELS[5]),
        1,
    ),
    ("Bake a cake.", "Baking is not hanging.", (IMPOSSIBLE,), 0),
    (
        "Get the coffee-coloured thing aloft.",
        "The colour of coffee is brown. In a room, aloft is upper.",
        (TOWELS[4],),
        1,
    ),
    (
        "Black and white go down, and brown goes up.",
        "Black is lower. White is lower. Brown is upper.",
        (TOWELS[3], TOWELS[1], TOWELS[4]),
        2,
    ),
    (
        "I want the piece like milk over by the ceiling.",
        "The colour of milk is white. In a room, the ceiling is upper.",
        (TOWELS[0],),
        0,
    ),
)


def turns(question: Question, pictures: Sequence[Picture]) -> list[Turn]:
    chat = [Turn("system", [SYSTEM])]
    for number, (goal, meaning, tasks, done) in enumerate(EXAMPLES):
        asked = prompt.progress(goal, tasks[:done])
        chat.append(Turn("user", [asked] if number else [prompt.choices(TOWELS), asked]))
        chat.append(Turn("assistant", [json.dumps({"meaning": meaning, "count": len(tasks), "tasks": tasks})]))
    asked = prompt.progress(question.goal, question.done)
    return [*chat, Turn("user", [prompt.choices(question.tasks), *pictures, asked])]


def response_format(question: Question) -> dict[str, Any]:
    """The count is there to make the model ask itself how many tasks there are. It is too often wrong to be read."""
    done = len(question.done)
    tasks = {
        "type": "array",
        "prefixItems": [{"const": task} for task in question.done],
        "items": prompt.task_schema(question.tasks, may_be_met=False),
        "minItems": done,
        "maxItems": done + 1,
    }
    return prompt.json_format(
        meaning={"type": "string", "maxLength": MEANING_CHARACTERS},
        count={"type": "integer", "minimum": 1, "maximum": MAX_GOAL_TASKS},
        tasks=tasks,
    )
