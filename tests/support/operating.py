"""Policies to swap for, an engine that has them installed, and an operator's raw requests."""

import json
import time
from contextlib import ExitStack, chdir, closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from probes import Stamper
from processes import ANY_PORTS, eventually, serving

from vla_runtime.protocol.fleet_client import FleetClient

POLICY = "operating:First"
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>\x1b[2J\x07\nbold</b>"
SUBTASK = "reach <img src=x onerror=alert(1)>"


class First(Stamper):
    """In place of the pixel, its steps say which policy made them. Some tasks make it wait for a file."""

    mark = 1

    def predict(self, observation, prefix):
        import torch

        if observation.task == "dawdle" and not Path("hurry").exists():
            Path("dawdling").touch()
            eventually(Path("hurry").exists)
        chunk = super().predict(observation, prefix)
        chunk[:, 3] = self.mark if torch.get_default_dtype() == torch.float32 else -1
        return chunk


class Second(First):
    mark = 2


class Longer(Second):
    spec = replace(Stamper.spec, chunk_steps=32)

    def predict(self, observation, prefix):
        return np.tile(super().predict(observation, prefix), (2, 1))


class Picky(Second):
    def check_task(self, task):
        raise ValueError("This policy only stacks.")


class Talker(First):
    subtask_writer = SimpleNamespace(every_s=1.0, waits=True, check_subtask=lambda _: None, write=lambda _: SUBTASK)


class Dazzled(Second):
    """It does well on the grey frames of a warm-up."""

    def predict(self, observation, prefix):
        return super().predict(observation, prefix) * (np.nan if observation.images["top"].max() == 200 else 1)


def crashing():
    raise RuntimeError("The weights are upside down.")


def lingering():
    Path("loading").touch()
    eventually(Path("loaded").exists)
    return Second()


def in_half_precision():
    """This is what transformers does while it builds a model."""
    import torch

    torch.set_default_dtype(torch.bfloat16)
    time.sleep(0.6)
    torch.set_default_dtype(torch.float32)
    return Second()


def install(folder):
    """An engine that starts in this folder finds the policies as a plug-in's."""
    (package := folder / "swappable-1.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: swappable\nVersion: 1\n")
    names = "First", "Second", "Longer", "Picky", "Talker", "Dazzled", "crashing", "lingering", "in_half_precision"
    entries = [f"{name.lower()} = operating:{name}" for name in names]
    (package / "entry_points.txt").write_text("\n".join(["[vla_runtime.policies]", *entries]))


@contextmanager
def lab(folder, *arguments, operator_key=None):
    install(folder)
    keyed = () if operator_key is None else ("--operator-key", operator_key)
    options = "--policy", POLICY, "--max-robots", "8", "--event-log", "engine.jsonl", *ANY_PORTS, *keyed, *arguments
    with ExitStack() as stack:
        with chdir(folder):
            process = stack.enter_context(serving(*options))
        process.folder = folder
        process.bind = process.ready["bind"]
        process.http = process.ready["http"]
        process.fleet = FleetClient(process.http, operator_key=operator_key)
        yield process


def robot_named(fleet, name):
    return next((robot for robot in fleet.status()["robots"] if robot["name"] == name), {})


def events_in(file, kind=None):
    events = [json.loads(line) for line in file.read_text().splitlines()]
    return [event for event in events if kind in (None, event["event"])]


def sent(url, path, body=None, **headers):
    """The connection, with the request on its way."""
    connection = HTTPConnection(url.removeprefix("http://"), timeout=60)
    headers = {"content-type": "application/json"} | {name.replace("_", "-"): own for name, own in headers.items()}
    body = body if body is None or isinstance(body, bytes) else json.dumps(body)
    connection.request("GET" if body is None else "POST", path, body, headers)
    return connection


def answer(connection):
    with closing(connection):
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read())


def call(url, path, body=None, **headers):
    return answer(sent(url, path, body, **headers))
