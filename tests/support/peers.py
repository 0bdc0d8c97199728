"""Hand-driven ends of the wire, and a link that misbehaves."""

import secrets
import threading
import time
from contextlib import contextmanager

import numpy as np
import zmq
from probes import SPEC, Probe

from vla_runtime.common.compatibility import Layout
from vla_runtime.contracts import ChunkRequest, Observation
from vla_runtime.protocol import wire


class Peer:
    def __init__(self, socket):
        self.socket, self.session = socket, secrets.token_hex(16)

    def send(self, message, *pictures):
        self.socket.send_multipart([message if isinstance(message, bytes) else wire.encode(message), *pictures])

    def receive(self):
        return wire.decode(self.socket.recv())

    def exchange(self, message, *pictures):
        self.send(message, *pictures)
        return self.receive()

    def hello(self, **changes):
        return self.exchange(wire.Hello(**{"session": self.session, "robot": Layout.of(SPEC), "task": "go"} | changes))

    def ask(self, request_id, session=None, **framing):
        seen = Probe().observe()
        observation = Observation(images=seen.images, state=seen.state, task="go")
        request = ChunkRequest(
            request_id=request_id, episode=0, tick=0, observation=observation, prefix=np.empty((0, 4))
        )
        return wire.Ask(session or self.session, request, **framing)


@contextmanager
def peer(endpoint, **options):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        for name, value in options.items():
            setattr(socket, name, value)
        socket.connect(endpoint)
        yield Peer(socket)


class Relay:
    """`up` and `down` give the delays after which to deliver a message: none drops it, and two repeat it."""

    def __init__(self, endpoint):
        self._context, self._done = zmq.Context(), threading.Event()
        self._front, self._back = self._context.socket(zmq.ROUTER), self._context.socket(zmq.DEALER)
        self.endpoint = f"tcp://127.0.0.1:{self._front.bind_to_random_port('tcp://127.0.0.1')}"
        self._back.connect(endpoint)
        self.mend()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def mend(self):
        self.up = self.down = lambda: [0]

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        self._context.destroy(linger=100)

    def _run(self):
        held, robot = [], None
        while not self._done.is_set():
            for socket in zmq.select([self._front, self._back], [], [], 0.002)[0]:
                frames = socket.recv_multipart()
                sender = [frames.pop(0)] if socket is self._front else []
                robot, delays = (sender[0], self.up()) if sender else (robot, self.down())
                held += [(time.monotonic() + delay, bool(sender), frames) for delay in delays]
            held.sort(key=lambda item: item[0])
            while held and held[0][0] <= time.monotonic():
                _, upward, frames = held.pop(0)
                self._back.send_multipart(frames) if upward else self._front.send_multipart([robot, *frames])
