"""Clients of openpi's and GR00T's protocols, written from their formats and sharing no code with the gateways."""

import io
import json
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgpack
import numpy as np
import zmq
from websockets.sync.client import connect

from vla_runtime.common.addresses import Address
from vla_runtime.engine.fleet import Fleet
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.server.config import make_config
from vla_runtime.server.gateways.groot import GrootGateway
from vla_runtime.server.gateways.openpi import OpenpiGateway
from vla_runtime.server.loop import Loop
from vla_runtime.server.zeromq import Server

OPENPI_PYTHON = Path(__file__).parents[2] / ".venv-openpi/bin/python"


def as_openpi(value):
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def as_npy(value):
    np.save(file := io.BytesIO(), value)
    return {"__ndarray_class__": True, "as_npy": file.getvalue()}


def as_msgpack_numpy(value):
    if isinstance(value, np.generic):
        return {b"nd": False, b"type": value.dtype.str, b"data": value.tobytes()}
    return {b"nd": True, b"type": value.dtype.str, b"kind": b"", b"shape": value.shape, b"data": value.tobytes()}


def unpack(frame, encoding):
    """Like the real clients, it reads only its own encoding."""

    def array(raw):
        if encoding is as_npy and "__ndarray_class__" in raw:
            return np.load(io.BytesIO(raw["as_npy"]))
        if encoding is as_msgpack_numpy and b"nd" in raw:
            return np.ndarray(raw[b"shape"], raw[b"type"], raw[b"data"])
        if encoding is as_openpi and b"__ndarray__" in raw:
            return np.ndarray(raw[b"shape"], raw[b"dtype"], raw[b"data"])
        return raw

    return msgpack.unpackb(frame, object_hook=array)


class Openpi:
    def __init__(self, socket):
        self.socket, self.metadata = socket, msgpack.unpackb(socket.recv(60))

    def send(self, observation):
        packed = isinstance(observation, bytes | str)
        self.socket.send(observation if packed else msgpack.packb(observation, default=as_openpi))

    def receive(self):
        """The actions, or the error's text."""
        return reply if isinstance(reply := self.socket.recv(60), str) else unpack(reply, as_openpi)["actions"]

    def infer(self, observation):
        self.send(observation)
        return self.receive()


class Groot:
    def __init__(self, socket, encoding):
        self.socket, self.encoding = socket, encoding

    def send(self, endpoint, **rest):
        self.socket.send(msgpack.packb({"endpoint": endpoint, **rest}, default=self.encoding))

    def receive(self):
        return unpack(self.socket.recv(), self.encoding)

    def call(self, endpoint, **rest):
        self.send(endpoint, **rest)
        return self.receive()

    def act(self, observation):
        """The actions, or the error's text."""
        reply = self.call("get_action", data={"observation": observation, "options": None})
        return reply["error"] if isinstance(reply, dict) else reply[0]


class Lab:
    """A server and its gateways in this process. Its engine steps while `running` is set."""

    def __init__(self, stack, policy, api_key, max_robots, tables):
        self._stack, self.running, done = stack, threading.Event(), threading.Event()
        config = make_config(None, {name: {"bind": "127.0.0.1:0"} | table for name, table in tables.items()})
        self.server = stack.enter_context(Server(Address("127.0.0.1", 0)))
        self.fleet = self.server.fleet = Fleet({"toy": PolicyRunner(policy)}, max_robots)
        kinds = {"openpi": OpenpiGateway, "groot": GrootGateway}
        self.gateways = {own.name: stack.enter_context(kinds[own.name](own, api_key)) for own in config.gateways}
        loop = Loop(self.server)

        def serve():
            while not done.wait(0.001):
                if self.running.is_set():
                    loop.step()

        (thread := threading.Thread(target=serve)).start()
        stack.callback(thread.join)
        stack.callback(done.set)

    def open(self):
        for gateway in self.gateways.values():
            gateway.attach(self.server)
            gateway.open()
        self.running.set()

    def openpi(self, **options):
        return Openpi(self._stack.enter_context(connect(self.gateways["openpi"].endpoint, proxy=None, **options)))

    def groot(self, encoding=as_npy, kind=zmq.REQ):
        return self._stack.enter_context(groot_client(self.gateways["groot"].endpoint, encoding, kind))


@contextmanager
def lab(policy, api_key=None, max_robots=64, opened=True, **tables):
    with ExitStack() as stack:
        made = Lab(stack, policy, api_key, max_robots, tables)
        if opened:
            made.open()
        yield made


@contextmanager
def groot_client(endpoint, encoding, kind=zmq.REQ):
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        socket.connect(endpoint)
        yield Groot(socket, encoding)


@contextmanager
def real_openpi(endpoint, api_key, horizon):
    """Yields the server's metadata, and a function from an observation of the conveyor to the client's next step."""
    command = [OPENPI_PYTHON, "-I", Path(__file__).with_name("openpi_robot.py"), endpoint, api_key, str(horizon)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def step(seen, first):
            told = {"image": seen.images["front"].tobytes().hex(), "state": seen.state.tolist(), "task": seen.task}
            print(json.dumps(told | {"first": first}), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        try:
            yield json.loads(process.stdout.readline()), step
        finally:
            process.kill()
