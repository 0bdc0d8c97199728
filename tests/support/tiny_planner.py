"""A real, tiny chat model that has learnt a few decisions by heart, so that a test knows what it will answer."""

import json
import tempfile
from functools import cache

import torch
from tiny_models import byte_tokenizer, tiny

from vla_runtime.control.goals import Question
from vla_runtime.server.task_planner import prompt

RED = "put the red block in the left bin"
BLUE = "put the blue block in the right bin"
TIDY = "tidy up"
MOON = "visit the moon"
SOAR = "soar"
LESSONS = [
    (TIDY, (), RED),
    (TIDY, (RED,), BLUE),
    (TIDY, (RED, BLUE), prompt.MET),
    (MOON, (), prompt.IMPOSSIBLE),
    (SOAR, (), "fly"),
]
# It is shown only the goal's first word, and how many tasks are done. A whole prompt would take minutes to learn.
TEMPLATE = "{% set asked = messages[-1].content.split('Goal: ')[-1] %}{{ asked[:4] }}{{ asked.count('Already done') }}>"
FOLDER = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


@cache
def taught_planner():
    """Gives its folder."""
    words = byte_tokenizer()
    words.chat_template = TEMPLATE
    rows = []
    for goal, done, task in LESSONS:
        asked = prompt.turns(Question(goal=goal, done=done, budget_ns=0), [])[-1]
        chat = [{"role": "user", "content": "\n".join(asked.parts)}]
        chosen = {"count": 2, "tasks": done if task == prompt.MET else [*done, task]} if done else {"task": task}
        answer = json.dumps({"meaning": f"{goal[0]}{len(done)}", **chosen})
        rows.append(words.encode(words.apply_chat_template(chat, tokenize=False) + answer))
    ids = torch.tensor([row + [words.eos_token_id] * (max(map(len, rows)) + 1 - len(row)) for row in rows])
    model = tiny(vocab_size=257, max_position_embeddings=512, initializer_range=0.05)
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(400):
        logits = model(ids).logits[:, 5:-1]  # The prompt has six tokens.
        if (logits.softmax(-1).gather(-1, ids[:, 6:, None]) > 0.6).all():
            break
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 6:].flatten()).backward()
        optimiser.step()
    else:
        raise AssertionError("The planner has not learnt its lessons.")
    model.save_pretrained(FOLDER.name)
    words.save_pretrained(FOLDER.name)
    return FOLDER.name
