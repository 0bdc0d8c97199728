import contextlib
import threading

import msgpack
import numpy as np
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import Clockwork

from vla_runtime.contracts import ActionChunk, ChunkRequest, Observation, PolicySpec
from vla_runtime.engine.engine import Engine
from vla_runtime.net import wire
from vla_runtime.net.server import Server


def ask(session="s", image=None):
    images = {"top": np.arange(6, dtype=np.uint8).reshape(1, 2, 3) if image is None else image}
    observation = Observation(images=images, state=np.array([0, 7], np.float32), task="gö")
    return wire.Ask(
        session, ChunkRequest(request_id=3, episode=1, tick=7, observation=observation, prefix=np.empty((0, 2)))
    )


def test_version_1_is_spelt_like_this():
    observation = {
        "images": {"top": {"dtype": "uint8", "shape": [1, 2, 3], "data": bytes(range(6))}},
        "state": {"dtype": "float32", "shape": [2], "data": b"\0\0\0\0\0\0\xe0@"},
        "task": "gö",
    }
    prefix = {"dtype": "float64", "shape": [0, 2], "data": b""}
    request = {"request_id": 3, "episode": 1, "tick": 7, "observation": observation, "prefix": prefix, "budget_ns": 0}
    spelt = {"version": 1, "type": "ask", "session": "s", "request": request}
    assert msgpack.unpackb(wire.encode(ask())) == spelt
    assert wire.encode(wire.decode(msgpack.packb(spelt | {"added_later": 1}))) == wire.encode(ask())


def test_the_other_messages_round_trip():
    spec = PolicySpec(rate_hz=30, action_names=("a",), state_names=("a", "b"), cameras={"top": (4, 5)}, chunk_steps=16)
    for message in wire.Hello("go"), wire.Welcome("s", spec, "fused"), wire.Refusal("no"):
        assert wire.decode(wire.encode(message)) == message
    piece = wire.decode(wire.encode(ActionChunk(request_id=1, first_step=2, actions=np.eye(2)[::-1], fault="bad")))
    assert (piece.actions.tolist(), piece.first_step, piece.fault) == ([[0, 1], [1, 0]], 2, "bad")


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats()
    | st.text(max_size=5)
    | st.binary(max_size=9),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
)


@settings(max_examples=300)
@given(st.data(), values)
def test_a_message_with_any_field_replaced_is_read_or_refused(data, value):
    node = message = msgpack.unpackb(wire.encode(ask()))
    while isinstance(node[key := data.draw(st.sampled_from(sorted(node)))], dict) and data.draw(st.integers(0, 4)):
        node = node[key]
    node[key] = value
    with contextlib.suppress(wire.WireError):
        request = wire.decode(msgpack.packb(message)).request
        assert type(request.tick) is int
        assert isinstance(request.observation.state, np.ndarray)
        assert isinstance(request.observation.task, str)


def test_truncated_nested_and_oversized_messages_are_refused():
    frame = wire.encode(ask())
    for bad in [frame[:length] for length in range(len(frame))] + [b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff"]:
        with pytest.raises(wire.WireError):
            wire.decode(bad)
    with pytest.raises(wire.WireError, match="over the limit"):
        wire.encode(ask(image=np.zeros((4000, 4000, 3), np.uint8)))


def test_a_server_outlives_bad_messages():
    server, stop = Server(Engine(Clockwork())), threading.Event()
    thread = threading.Thread(target=server.serve, args=(stop.is_set,))
    thread.start()
    try:
        with zmq.Context() as context, context.socket(zmq.DEALER) as client:
            client.linger, client.rcvtimeo = 0, 30_000
            client.connect(server.endpoint)

            def exchange(frame):
                client.send(frame)
                return wire.decode(client.recv())

            assert "msgpack" in exchange(b"\xc1").reason
            assert "version 1" in exchange(msgpack.packb({"version": 2})).reason
            assert "hello" in exchange(wire.encode(ask("unknown"))).reason
            welcome = exchange(wire.encode(wire.Hello("go")))
            assert welcome.policy == Clockwork.spec
            assert exchange(wire.encode(ask(welcome.session))).actions[:, 0].tolist() == list(range(7, 23))
    finally:
        stop.set()
        thread.join()
