import contextlib
from dataclasses import fields, replace

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vla_runtime.common.compatibility import Layout
from vla_runtime.contracts import MAX_SUBTASK_CHARACTERS, ActionChunk, ChunkRequest, Observation, PolicySpec
from vla_runtime.control.goals import Answer, Question
from vla_runtime.protocol import wire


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
    request = {
        "request_id": 3,
        "episode": 1,
        "tick": 7,
        "observation": observation,
        "prefix": prefix,
        "history": [],
        "slipped_ticks": 0,
        "budget_ns": 0,
        "link_ns": 0,
        "prefix_steps": 0,
    }
    spelt = {"version": 1, "type": "ask", "session": "s", "request": request, "cameras": [], "jpeg": False}
    assert msgpack.unpackb(wire.encode(ask())) == spelt
    assert wire.encode(wire.decode(msgpack.packb(spelt | {"added_later": 1}))) == wire.encode(ask())


SIZES = {"rate_hz": 30, "action_names": ("a",), "state_names": ("a", "b"), "cameras": {"top": (4, 5)}}
PLAIN = [
    wire.Hello("s", Layout(**SIZES), "go", "pick"),
    wire.Welcome("pick", PolicySpec(**SIZES, chunk_steps=16), "fused"),
    wire.Ping("s"),
    wire.Pong(),
    wire.Bye("s"),
    wire.Refusal("full", "no"),
    wire.View("s", ("top",)),
    wire.Order(order_id=1, action="task", by="me", expires_ns=5, task="go"),
    wire.Receipt("s", 1, wire.Report(state="paused", task="go", clock_ns=4, reason="Paused.")),
    wire.Consult("s", 1, Question(goal="tidy", done=("go",), tasks=("go", "stop"), budget_ns=5), ("top",)),
    wire.Advice(1, Answer(verdict="task", task="stop", reason="It has gone.", planner="small")),
]
MESSAGES = [*PLAIN, ask(), ActionChunk(request_id=1, first_step=2, actions=np.eye(2))]


def test_the_other_messages_round_trip():
    assert [wire.decode(wire.encode(message)) for message in PLAIN] == PLAIN
    assert {name: [field.name for field in fields(kind)] for name, kind in wire.TYPES.items() if name != "chunk"} == {
        "hello": ["session", "robot", "task", "policy", "follows", "tried", "name", "has_task"],
        "referral": ["replica", "port", "host", "key"],
        "welcome": [
            *("name", "policy", "path", "max_message_bytes", "unchecked"),
            *("backend", "fingerprint", "features", "replaces", "planners", "example_task"),
        ],
        "ask": ["session", "request", "cameras", "jpeg"],
        "ping": ["session", "task", "report"],
        "pong": ["task", "refusal", "wants_view"],
        "view": ["session", "cameras"],
        "order": ["order_id", "action", "by", "expires_ns", "task", "goal"],
        "consult": ["session", "number", "question", "cameras"],
        "advice": ["number", "answer"],
        "receipt": ["session", "order_id", "report", "refusal"],
        "bye": ["session"],
        "refusal": ["code", "reason"],
        "inquiry": [],
        "catalogue": ["policies"],
    }
    piece = wire.decode(wire.encode(ActionChunk(request_id=1, first_step=2, actions=np.eye(2)[::-1], fault="bad")))
    assert (piece.actions.tolist(), piece.first_step, piece.fault) == ([[0, 1], [1, 0]], 2, "bad")


def test_a_chunk_carries_a_subtask_up_to_the_limit_and_an_older_engine_sends_none():
    longest = replace(MESSAGES[-1], subtask="🦾" * MAX_SUBTASK_CHARACTERS)
    assert wire.decode(wire.encode(longest)).subtask == longest.subtask
    raw = msgpack.unpackb(wire.encode(longest), max_str_len=16_384)  # The first release's limit.
    with pytest.raises(wire.WireError, match="1001 characters"):
        wire.encode(replace(longest, subtask="a" * 1001))
    with pytest.raises(wire.WireError, match="1001 characters"):
        wire.decode(msgpack.packb(raw | {"subtask": "a" * 1001}))
    with pytest.raises(wire.WireError, match="subtask has the wrong type"):
        wire.decode(msgpack.packb(raw | {"subtask": 7}))
    del raw["subtask"]
    assert wire.decode(msgpack.packb(raw)).subtask is None


@pytest.mark.parametrize(
    ("message", "path", "value", "complaint"),
    [
        (PLAIN[0], "robot.action_names", "abc", "hello.robot.action_names has the wrong type"),
        (PLAIN[0], "robot.cameras.top", b"ab", "hello.robot.cameras has the wrong type"),
        (PLAIN[0], "robot.cameras.top", [4, 5, 3], "hello.robot.cameras has the wrong type"),
        (PLAIN[0], "robot.rate_hz", True, "hello.robot.rate_hz has the wrong type"),
        (PLAIN[0], "policy", 0, "hello.policy has the wrong type"),
        (PLAIN[0], "robot", {}, "hello.robot.rate_hz is missing"),
        (ask(), "jpeg", "no", "ask.jpeg has the wrong type"),
        (ask(), "request.observation", ["state"], "ask.request.observation has the wrong type"),
        (ask(), "request.observation.task", b"go", "ask.request.observation.task has the wrong type"),
        (ask(), "request.prefix.shape", [1, 2], "ask.request.prefix has 0 bytes"),
    ],
)
def test_no_value_is_converted_and_the_refusal_says_where(message, path, value, complaint):
    node = raw = msgpack.unpackb(wire.encode(message))
    *above, last = path.split(".")
    for key in above:
        node = node[key]
    node[last] = value
    with pytest.raises(wire.WireError, match=complaint):
        wire.decode(msgpack.packb(raw))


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
    while (
        isinstance(node[key := data.draw(st.sampled_from(sorted(node)))], dict)
        and node[key]
        and data.draw(st.integers(0, 4))
    ):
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


def test_a_message_of_countless_empty_maps_is_refused_early():
    row = b"\xdc\x04\x00" + b"\x80" * 1024
    frame = b"\xdc\x00\x10" + (b"\xdc\x04\x00" + row * 1024) * 16  # a gigabyte, if it were built
    with pytest.raises(wire.WireError, match="over 256 lists and maps"):
        wire.decode(frame)


@settings(max_examples=300)
@given(st.sampled_from(MESSAGES), st.lists(st.tuples(st.integers(0, 999), st.binary(max_size=4)), max_size=4))
def test_damaged_bytes_are_refused_or_read_as_a_message_that_can_be_sent_again(message, damage):
    frame = bytearray(wire.encode(message))
    for place, data in damage:
        frame[place % len(frame) : place % len(frame) + 1] = data
    try:
        again = wire.encode(wire.decode(bytes(frame)))
    except wire.WireError:
        assert damage
    else:
        assert wire.encode(wire.decode(again)) == again
