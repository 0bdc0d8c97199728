"""A server whose policy, model or tokenizer waits for as long as a test likes."""

import json
import sys
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import numpy as np
import pytest
import torch
from processes import eventually

from vla_runtime import serve
from vla_runtime.contracts import PolicySpec
from vla_runtime.server import loading, loop


class Stall:
    """Whoever passes it while it is closed waits there."""

    def __init__(self):
        self.reached = threading.Event()
        self._open = threading.Event()
        self._open.set()

    def __call__(self):
        if not self._open.is_set():
            self.reached.set()
            self._open.wait()

    @contextmanager
    def closed(self):
        self.reached.clear()
        self._open.clear()
        try:
            yield self
        finally:
            self._open.set()


POLICY_STALL = Stall()


class Stalling:
    spec = PolicySpec(rate_hz=30, action_names=("x",), state_names=("x",), cameras={}, chunk_steps=16)

    def check_task(self, task):
        pass

    def predict(self, observation, prefix):
        POLICY_STALL()
        return np.zeros((16, 1))


class Stop(BaseException):
    pass


@contextmanager
def served_here(**options):
    """Runs `serve` on a thread. Yields what it announced, with its text models' `services`."""
    ready = {}
    stopping = threading.Event()
    step = loop.Loop.step
    load_texts = loading.load_texts

    def stoppable_step(self):
        if stopping.is_set() and threading.current_thread() is thread:
            raise Stop
        return step(self)

    def noted_texts(*arguments):
        ready["services"] = load_texts(*arguments)
        return ready["services"]

    def run():
        with suppress(Stop):
            serve(http="127.0.0.1:0", threads=torch.get_num_threads(), on_ready=ready.update, **options)

    thread = threading.Thread(target=run, daemon=True)
    interval_s = sys.getswitchinterval()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop.Loop, "step", stoppable_step)
        patch.setattr(loading, "load_texts", noted_texts)
        thread.start()
        try:
            eventually(lambda: "http" in ready or not thread.is_alive())
            yield ready
        finally:
            stopping.set()
            thread.join(60)
            sys.setswitchinterval(interval_s)


def send(url, path, body=None):
    connection = HTTPConnection(url.partition("//")[2], timeout=60)
    connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
    return connection


def answer(connection):
    with closing(connection), connection.getresponse() as response:
        return response.status, response.read().decode()


def fetch(url, path, body=None):
    return answer(send(url, path, body))
