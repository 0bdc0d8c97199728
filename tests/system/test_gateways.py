"""openpi's and GR00T's protocols, against real servers."""

import io
import pickle
import signal
import socket
import time
from contextlib import closing, suppress
from dataclasses import replace
from http.client import HTTPConnection

import msgpack
import numpy as np
import pytest
import zmq
from foreign import OPENPI_PYTHON, as_msgpack_numpy, as_npy, as_openpi, groot_client, lab, real_openpi
from hypothesis import given
from hypothesis.extra import numpy as arrays
from processes import ANY_PORTS, eventually, metric, serving
from vla_envs.conveyor.simulator import Conveyor
from websockets import ConnectionClosed, InvalidStatus

from vla_runtime import EngineError, InputError, PolicyClient, run_rollout, serve
from vla_runtime.common.addresses import Address
from vla_runtime.contracts import Axis, PolicySpec, RobotSpec
from vla_runtime.control.safety import Limits
from vla_runtime.protocol import wire
from vla_runtime.server.config import make_config
from vla_runtime.server.gateways import sessions
from vla_runtime.server.gateways.arrays import read_observation

ENCODINGS = [as_npy, as_msgpack_numpy]
NAMES = "pan", "lift", "grip"
SPLIT = {"arm": {"start": 0, "end": 2}, "hand": {"start": 2, "end": 3}}


class Echo:
    """Step i is the state plus i. It keeps the batches that it was called with."""

    def __init__(self, **changes):
        cameras = {"top": (4, 6), "wrist": (4, 6)}
        spec = PolicySpec(rate_hz=30, action_names=NAMES, state_names=NAMES, cameras=cameras, chunk_steps=16)
        self.spec, self.batches = replace(spec, **changes), []

    @property
    def last(self):
        return self.batches[-1][-1]

    def check_task(self, task):
        if task == "fly":
            raise InputError("This policy cannot fly.")

    def new_memory(self):
        return None

    def predict_batch(self, requests, memories):
        self.batches.append(requests)
        gains = {"fail": np.nan, "soar": 1e300}
        return [
            (one.observation.state + np.arange(16)[:, None]) * gains.get(one.observation.task, 1) for one in requests
        ]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def picture(seed, *leading):
    return np.random.default_rng(seed).integers(0, 256, (*leading, 4, 6, 3), np.uint8)


def chunk(*state):
    return np.array(state) + np.arange(16)[:, None]


def flat(**changes):
    seen = {"observation/wrist": picture(1), "observation/top": picture(0), "observation/state": np.array([1.0, 2, 3])}
    return {key: value for key, value in (seen | {"prompt": "go"} | changes).items() if value is not None}


def nested(batch=1, times=1, task="go", **state):
    return {
        "video": {"wrist": picture(1, batch, times), "top": picture(0, batch, times)},
        "state": state or {"state": np.tile(np.float32([1, 2, 3]), (batch, times, 1))},
        "language": {"annotation.human.task_description": [[task]] * batch},
    }


def status(url, path):
    with closing(HTTPConnection(url.partition("//")[2], timeout=60)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status


@pytest.fixture(scope="module")
def both():
    with lab(policy := Echo(), openpi={}, groot={}) as made:
        made.policy = policy
        yield made


IMAGES = {"observation/image": "top", "observation/wrist_image": "wrist"}
OPENPI_STYLES = {
    "by name": ({}, flat(depth=np.zeros((4, 6)), extra=picture(2), step=np.int64(3))),
    "libero": (
        {"rename_cameras": IMAGES},
        {"observation/wrist_image": picture(1), "observation/image": picture(0), "observation/state": [1, 2, 3]}
        | {"prompt": np.array("go")},
    ),
    "droid": (
        {"state": {"gripper_position": SPLIT["hand"], "joint_position": SPLIT["arm"]}},
        flat(**{"observation/state": None}, gripper_position=np.float32(3), joint_position=np.array([1, 2], ">f4")),
    ),
    "aloha": (
        {"task": "go"},
        {"state": np.array([1, 2, 3])}
        | {"images": {"wrist": picture(1).transpose(2, 0, 1), "top": picture(0).transpose(2, 0, 1)}},
    ),
    "a prompt as bytes": ({"task": "the default"}, flat(prompt=b"go", blob=bytes(100_000))),
    "a prompt as numpy's bytes": ({"task": "the default"}, flat(prompt=np.bytes_(b"go"))),
    "a key for each value": ({}, flat(**{"observation/state": None}, grip=3.0, pan=1.0, lift=2.0)),
}


@pytest.mark.parametrize("style", OPENPI_STYLES)
def test_openpis_ways_to_lay_out_an_observation_all_reach_the_policy_alike(style):
    table, observation = OPENPI_STYLES[style]
    with lab(policy := Echo(), openpi=table | {"metadata": {"reset_pose": [0, 1.5]}}) as made:
        client = made.openpi()
        assert np.array_equal(client.infer(observation), chunk(1, 2, 3))
    seen = policy.last.observation
    assert np.array_equal([seen.images["top"], seen.images["wrist"]], [picture(0), picture(1)])
    assert (seen.task, client.metadata["chunk_steps"], client.metadata["reset_pose"]) == ("go", 16, [0, 1.5])


def test_a_default_task_never_stands_in_for_one_that_cannot_be_read(caplog):
    with lab(policy := Echo(), openpi={"task": "go"}, groot={"task": "go"}) as made:
        for prompt in (7, b"\xff", bytes(100_000), {"text": "stop"}, msgpack.ExtType(1, b"stop")):
            assert isinstance(made.openpi().infer(flat(prompt=prompt)), str)
        for stray in ({"task": "stop"}, {"task": 3}, {"instruction": ["a", "b"]}, {"prompt": {"ids": [1, 2]}}):
            assert "openpi.task_key" in made.openpi().infer(flat(**{"prompt": None} | stray))
        assert "must be one text" in made.groot().act(nested(task=7))
        assert policy.batches == []
        made.openpi().infer(flat(prompt=None, promt="stop"))
    assert "The default task runs, though the client sent text as 'promt'" in caplog.text


def test_what_a_checkpoint_leaves_open_is_taken_from_the_client():
    policy = Echo(rate_hz=0, action_names=("",) * 3, state_names=("",) * 3, cameras={"front": (0, 0)})
    with lab(policy, openpi={"rate_hz": 16}) as made:
        client = made.openpi()
        for shape in (4, 6, 3), (8, 5, 3):
            seen = {"image": np.ones(shape, np.uint8), "joints": [1, 2, 3], "prompt": "go"}
            assert np.array_equal(client.infer(seen), chunk(1, 2, 3))
            assert policy.last.observation.images["front"].shape == shape
        assert made.fleet.policies["toy"].chunks_per_second == 2


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (
            flat(**{"observation/top": None, "observation/image": picture(0)}),
            "cameras are 'top', 'wrist', and the client's images are: 'observation/wrist', 'observation/image'",
        ),
        (flat(**{"images/top": picture(0)}), "openpi.rename_cameras"),
        (flat(**{"observation/top": None, "goal/top": picture(0)}), "openpi.rename_cameras"),
        (flat(pan=0, lift=0, grip=0), "[openpi.state]"),
        (flat(odd=[[0] * 1000] * 3), "2048 values"),
        (
            flat(**{"observation/state": None}, joints=[1, 2], hand=[3]),
            "3 values ('pan', 'lift', 'grip'), and the client sent: 'joints', 'hand'",
        ),
        (flat(**{"observation/state": [1.0]}), "must have 3 values"),
        (flat(**{"observation/state": [1, 2, np.nan]}), "3 finite numbers"),
        (flat(**{"observation/top": picture(0) / 255}), "must be RGB in uint8, and is float64"),
        (flat(**{"observation/top": np.zeros((6, 4, 3), np.uint8)}), "policy {'top': (4, 6), 'wrist': (4, 6)}, robot"),
        (flat(prompt=None, order="go"), "(its texts: 'order'). Set openpi.task"),
        (flat(prompt=["a", "b"]), "must be one text"),
        (flat(prompt="x" * 2001), "1 to 2000 characters"),
        (flat(prompt="fly"), "cannot fly"),
        (flat(prompt="fail"), "NaN"),
        (flat(observation={"state": [0, 0, 0]}), "given twice"),
        (flat(odd=as_openpi(np.zeros(3)) | {b"shape": [60_000] * 3}), "not of its shape's size"),
        (flat(odd=as_openpi(np.zeros(3)) | {b"dtype": "|O"}), "never objects"),
        (flat(odd=["x" * 16_000, *"y" * 1000]), "Send arrays"),
        ([1], "must be a map"),
        (b"\xc1", "not msgpack"),
        ("hello", "binary frame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_openpi_error_is_a_text_frame_and_then_1011(both, observation, message):
    client = both.openpi()
    assert message in (error := client.infer(observation))
    with pytest.raises(ConnectionClosed) as closed:
        client.receive()
    assert (closed.value.rcvd.code, "Traceback" in error) == (1011, False)
    assert np.array_equal(both.openpi().infer(flat()), chunk(1, 2, 3))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_groot_gets_a_batch_back_in_its_own_encoding_and_split_as_its_state_is(encoding):
    arm, hand = np.float32([[[1, 2]], [[4, 5]]]), np.float32([[[3]], [[6]]])
    with lab(policy := Echo(), groot={"state": SPLIT}) as made:
        client, seen = made.groot(encoding), nested(2, hand=hand, arm=arm)
        seen["video"]["top"] = np.asfortranarray(seen["video"]["top"])
        seen["language"] = {"task": [["left"], ["right"]]}
        actions, info = client.call("get_action", data={"observation": seen, "options": {"ignored": 1}})
        assert (list(actions), actions["arm"].dtype, info) == (["arm", "hand"], np.float32, {})
        assert np.array_equal(actions["arm"], [chunk(1, 2), chunk(4, 5)])
        assert np.array_equal(actions["hand"], [chunk(3), chunk(6)])
        right = next(one.observation for batch in policy.batches for one in batch if one.observation.task == "right")
        assert np.array_equal(right.images["top"], picture(0, 2, 1)[1, 0])
        simulated = {f"{kind}.{key}": value for kind in ("video", "state") for key, value in seen[kind].items()}
        again = client.act(simulated | {"annotation.human.coarse_action": ("left", "right")})
        assert np.array_equal(again["action.hand"], actions["hand"])


def test_a_groot_client_can_follow_the_modality_config():
    actions = {"rest": {"start": 1, "end": 3}, "base": {"start": 0, "end": 1}}
    table = {"state": SPLIT, "actions": actions, "rename_cameras": {"ego": "top"}, "task_key": "order"}
    with lab(policy := Echo(history_ticks=2), groot=table) as made:
        client = made.groot()
        told = client.call("get_modality_config")
        assert all(own["__ModalityConfig_class__"] and own["__ModalityConfig__"] for own in told.values())
        assert {name: tuple(own["as_json"].values()) for name, own in told.items()} == {
            "video": ([-2, -1, 0], ["ego", "wrist"]),
            "state": ([-2, -1, 0], ["arm", "hand"]),
            "action": (list(range(16)), ["base", "rest"]),
            "language": ([0], ["order"]),
        }
        states = np.arange(9.0).reshape(1, 3, 3)
        seen = {
            "video": {"ego": picture(0, 1, 3), "wrist": picture(1, 1, 3)},
            "state": {"arm": states[..., :2], "hand": states[..., 2:]},
            "language": {"order": [["go"]], "note": [["fly"]]},
        }
        assert np.array_equal(client.act(seen)["rest"], [chunk(7, 8)])
    times = *policy.last.history, policy.last.observation
    assert np.array_equal([one.state for one in times], states[0])
    assert np.array_equal([one.images["top"] for one in times], picture(0, 1, 3)[0])


def test_groots_actions_are_split_by_name_and_never_by_position():
    seen = nested(arm=np.float32([[[1, 2]]]), hand=np.float32([[[3]]]))
    with lab(Echo(action_names=("grip", "lift", "pan")), groot={"state": SPLIT}) as made:
        assert {key: own[0, 0].tolist() for key, own in made.groot().act(seen).items()} == {"arm": [3, 2], "hand": [1]}
    with lab(Echo(action_names=("",) * 3), groot={"state": SPLIT}) as made:
        assert "[groot.actions]" in made.groot().act(seen)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (nested(arm=np.zeros((1, 1, 2)), hand=np.zeros((1, 1, 1))), "sent: 'arm', 'hand'. Give each key's place"),
        (nested(state=np.zeros(3)), "shape (batch, time, values)"),
        (nested(state=np.zeros((2, 1, 3))), "one batch size"),
        (nested(batch=65), "from 1 to 64"),
        (nested(times=2), "reads 1 consecutive times"),
        (nested() | {"language": {"a": [["go"]], "b": [["stop"]]}}, "groot.task_key"),
        (nested(2) | {"language": {"task": [["go"], ["fail"]]}}, "NaN"),
        (nested(task="soar"), "float32"),
        (None, "must be a map"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_groot_error_is_a_map_and_the_client_can_go_on(both, observation, message):
    client = both.groot()
    assert message in client.act(observation)
    assert np.array_equal(client.act(nested())["action"], [chunk(1, 2, 3)])


def test_no_request_stops_the_server_and_nothing_is_unpickled(both, tmp_path):
    client, trap = both.groot(), np.array([Trap(tmp_path / "sprung")])
    assert "may not stop" in client.call("kill")["error"]
    assert "Unknown endpoint" in client.call(["kill"])["error"]
    assert "N1.6" in client.call("get_action", data={"video.top": picture(0, 1)})["error"]
    pickled = {b"nd": True, b"type": [["", "|O"]], b"kind": b"O", b"shape": [1], b"data": pickle.dumps(trap)}
    for array in as_npy(trap), pickled:
        assert "never objects" in client.act(nested(state=array))
    header = {"descr": "<f8", "fortran_order": False, "shape": (60_000,) * 3}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    assert "shape's size" in client.act(nested(state={"__ndarray_class__": True, "as_npy": file.getvalue()}))
    for frames in [b""], [b"\xc1"], [msgpack.packb(1)], [b"\x80", b"\x80"], [b"\x91" * 2000]:
        client.socket.send_multipart(frames)
        assert list(client.receive()) == ["error"]
    assert (client.call("ping")["status"], (tmp_path / "sprung").exists()) == ("ok", False)


def test_a_message_over_the_limit_is_refused(both):
    client, large = both.groot(), bytes(wire.MAX_MESSAGE_BYTES + 1)
    client.socket.send(large)
    assert "over the limit" in client.receive()["error"]
    assert "over the limit" in both.openpi().infer(large)


@given(arrays.arrays(arrays.integer_dtypes() | arrays.floating_dtypes(), arrays.array_shapes(min_dims=0, max_dims=5)))
def test_any_array_of_numbers_is_read_and_written_in_every_encoding(array):
    for encoding in as_openpi, *ENCODINGS:
        values, write = read_observation(wire.unpack(msgpack.packb({"a": {"b": array.T}}, default=encoding)), "/")
        np.testing.assert_array_equal(values["a/b"], array.T, strict=True)
        assert write(array) == encoding(array)


def test_clients_of_both_protocols_share_a_batch_and_each_gets_its_own_chunk():
    with lab(policy := Echo(), openpi={}, groot={}) as made:
        made.running.clear()
        clients, groot = [made.openpi() for _ in range(3)], made.groot()
        for number, client in enumerate(clients):
            client.send(flat(**{"observation/state": [number] * 3}))
        groot.send("get_action", data={"observation": nested(2)})
        eventually(lambda: [len(own._sessions._by_client) for own in made.gateways.values()] == [3, 1])
        assert made.groot().call("ping")["status"] == "ok"  # it waits for nobody's chunk
        made.running.set()
        assert [client.receive()[0, 0] for client in clients] == [0, 1, 2]
        assert groot.receive()[0]["action"].shape == (2, 16, 3)
    assert max(map(len, policy.batches)) > 1


def test_an_episode_runs_on_until_a_reset_or_another_task():
    with lab(policy := Echo(), groot={"replan_steps": 5}) as made:
        client = made.groot()
        for task in "go", "go", "go", None, "go", "stop":
            client.act(nested(task=task)) if task else client.call("reset", data={"options": None})
    asked = [request for (request,) in policy.batches]
    assert [(one.episode, one.tick) for one in asked] == [(1, 0), (1, 5), (1, 10), (2, 0), (3, 0)]
    assert {one.tick - one.slipped_ticks for one in asked} == {0}  # or ACT's ensembling would act on guessed ticks


def test_gateways_and_native_robots_are_admitted_to_the_same_places(monkeypatch):
    monkeypatch.setattr(sessions, "SILENCE_S", 0)
    policy = Echo(rate_hz=1)  # so that a chunk plays for 16 s
    robot = RobotSpec(
        rate_hz=1, axes=tuple(Axis(name, -9, 9) for name in NAMES), state_names=NAMES, cameras=policy.spec.cameras
    )
    with lab(policy, max_robots=2, openpi={}, groot={}) as made:
        assert "is full" in made.groot().act(nested(3))
        eventually(lambda: made.fleet.robots == 0)
        (leaving := made.openpi()).infer(flat())
        made.groot().act(nested())
        assert "is full" in made.openpi().infer(flat())
        with pytest.raises(EngineError, match="is full"):
            PolicyClient(made.server.endpoint, robot, "go")
        leaving.socket.close()
        eventually(lambda: made.fleet.robots == 1)


def test_a_place_is_kept_while_a_chunk_plays_and_then_given_up_until_the_client_is_back(monkeypatch):
    with lab(Echo(rate_hz=1, chunk_steps=16), groot={}) as slow:
        monkeypatch.setattr(sessions, "SILENCE_S", 0)
        with lab(Echo(), groot={}) as fast:
            slow.groot().act(nested())
            outlasted = time.monotonic() + 6  # the server's own patience
            (client := fast.groot()).act(nested())
            eventually(lambda: fast.fleet.robots == 0)
            assert np.array_equal(client.act(nested())["action"], [chunk(1, 2, 3)])
        time.sleep(max(outlasted - time.monotonic(), 0))
        assert slow.fleet.robots == 1


def test_clients_that_stall_or_flood_or_vanish_hold_up_no_other(both):
    with socket.create_connection(Address.parse(both.gateways["openpi"].endpoint, "ws")) as silent:
        silent.sendall(b"GET / HT")
        deaf, gone, flood = both.openpi(), both.openpi(), both.groot(kind=zmq.DEALER)
        request = msgpack.packb({"data": {"observation": nested()}}, default=as_npy)
        flood.socket.send(b"no envelope")
        for _ in range(20):
            deaf.send(flat())
        for _ in range(300):
            flood.socket.send_multipart([b"", request])
        gone.send(flat())
        gone.socket.socket.shutdown(socket.SHUT_RDWR)
        assert np.array_equal(both.openpi().infer(flat()), chunk(1, 2, 3))
        assert np.array_equal(both.groot().act(nested())["action"], [chunk(1, 2, 3)])
        assert np.array_equal([deaf.receive() for _ in range(20)], [chunk(1, 2, 3)] * 20)


def test_requests_do_not_pile_up_while_the_engine_is_busy_and_each_is_answered():
    with lab(policy := Echo(), groot={}) as made:
        made.running.clear()
        flood = made.groot(kind=zmq.DEALER).socket
        request = msgpack.packb({"data": {"observation": nested()}}, default=as_npy)
        flood.send_multipart([b"x" * 256, b"", request])  # an envelope is sent back, so a large one gets no answer
        for _ in range(50):
            flood.send_multipart([b"", request])
        for _ in range(49):
            empty, reply = flood.recv_multipart()
            assert (empty, "one at a time" in msgpack.unpackb(reply)["error"]) == (b"", True)
        made.running.set()
        assert "action" in msgpack.unpackb(flood.recv_multipart()[1])[0]
        assert len(policy.batches) == 1


def test_openpis_replies_can_be_cut_to_the_length_that_a_client_insists_on():
    with lab(Echo(), openpi={"reply_steps": 10}) as made:
        assert np.array_equal(made.openpi().infer(flat()), chunk(1, 2, 3)[:10])
    with pytest.raises(InputError, match="from 1 to the policy's 16"), lab(Echo(), openpi={"reply_steps": 17}):
        pass


def test_a_key_is_needed_once_there_is_one():
    with lab(Echo(), api_key="sesame", openpi={}, groot={}) as made:
        for headers in {}, {"Authorization": "Api-Key sesam"}, {"Authorization": "Bearer sesame"}:
            with pytest.raises(InvalidStatus, match="401"):
                made.openpi(additional_headers=headers)
        assert made.openpi(additional_headers={"Authorization": "Api-Key sesame"}).metadata["policy"] == "toy"
        client = made.groot()
        for token in {}, {"api_token": "sésame"}, {"api_token": ["sesame"]}:
            assert "Unauthorized" in client.call("ping", **token)["error"]
        assert client.call("ping", api_token="sesame")["status"] == "ok"


def test_a_web_page_cannot_reach_any_port(both):
    with pytest.raises(InvalidStatus, match="403"):
        both.openpi(origin="http://localhost")
    # To ZMTP 1.0, the P of POST announces a name of 80 bytes, and the rest of the request is messages.
    ping = msgpack.packb({"endpoint": "ping"})
    post = b"POST /".ljust(81, b"x") + b"\x01\x01" + bytes([len(ping) + 1, 0]) + ping
    for endpoint in both.gateways["groot"].endpoint, both.server.endpoint:
        with socket.create_connection(Address.parse(endpoint, "tcp"), 60) as page, suppress(ConnectionResetError):
            page.sendall(post)
            while answer := page.recv(4096):
                assert b"status" not in answer and b"refusal" not in answer


def test_a_client_waits_while_the_policy_loads_and_is_let_go_when_the_server_stops():
    with lab(Echo(), opened=False, openpi={}, groot={}) as made:
        (groot := made.groot()).send("ping")
        assert status(endpoint := made.gateways["openpi"].endpoint, "/healthz") == 503
        made.open()
        assert (status(endpoint, "/healthz"), groot.receive()["status"]) == (200, "ok")
        made.running.clear()
        (waiting := made.openpi()).send(flat())
        eventually(lambda: made.gateways["openpi"]._sessions._by_client)
        made.gateways["openpi"].__exit__()
        with pytest.raises(ConnectionClosed, match="1001"):
            waiting.receive()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"openpi": "0.0.0.0:0"}, "Set VLA_API_KEY, or pass --insecure"),
        ({"groot": "*:0"}, "Set VLA_API_KEY, or pass --insecure"),
        ({"groot": {"task": ""}}, "groot.task: "),
        ({"groot": True}, "groot.bind must be text"),
        ({"groot": {}, "model": "x"}, "there is no --policy"),
        ({"groot": {}, "replicas": 2}, "cannot go with --replicas"),
        ({"openpi": {"actions": {}}}, "Unknown key 'openpi.actions'"),
        ({"openpi": {"rename_cameras": {"a": "top", "b": "top"}}}, "the same camera"),
        ({"openpi": {}, "policies": {"a": {"ref": "x"}, "b": {"ref": "y"}}}, "must name one of: a, b"),
    ],
)
def test_a_mistake_in_the_options_shows_before_anything_loads(monkeypatch, options, message):
    monkeypatch.delenv("VLA_API_KEY", raising=False)
    with pytest.raises(InputError, match=message):
        serve(**options)


@pytest.mark.parametrize(
    ("policy", "tables", "message"),
    [
        (Echo(), {"groot": {"state": {"arm": SPLIT["arm"]}}}, "cover the policy's 3 values"),
        (Echo(), {"groot": {"actions": SPLIT | {"twice": SPLIT["hand"]}}}, "once each"),
        (Echo(), {"openpi": {"rename_cameras": {"image": "tip"}}}, "Did you mean 'top'"),
        (Echo(), {"openpi": {"rate_hz": 50}}, "runs at 30 Hz"),
        (Echo(history_ticks=1), {"openpi": {}}, "openpi's clients send none"),
    ],
)
def test_a_mapping_that_does_not_fit_the_policy_stops_the_start(policy, tables, message):
    with pytest.raises(InputError, match=message), lab(policy, **tables):
        pass


@pytest.mark.parametrize("name", ["openpi", "groot"])
def test_a_port_that_is_taken_is_named(both, name):
    with (
        pytest.raises(InputError, match=f"another --{name}"),
        lab(Echo(), **{name: {"bind": both.gateways[name].endpoint}}),
    ):
        pass


def test_an_address_on_the_command_line_keeps_the_files_mapping(tmp_path):
    (file := tmp_path / "serve.toml").write_text('openpi = "7001"\n[groot]\nbind = "7002"\ntask = "go"')
    config = make_config(file, {"openpi": {}, "groot": "7003"})
    assert (config.openpi.bind, config.groot.bind, config.groot.task) == ("7001", "7003", "go")


@pytest.fixture(scope="module")
def reference():
    gateways = "--openpi", "127.0.0.1:0", "--groot", "127.0.0.1:0"
    with serving(*gateways, "--api-key", "sesame", "--max-robots", "8", *ANY_PORTS) as process:
        yield process
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0


@pytest.fixture(scope="module")
def our_own(tmp_path_factory):
    out = tmp_path_factory.mktemp("ours")
    return run_rollout(episodes=2, execution="sync", clock="virtual", pictures=False, out=out)["by_episode"]


def drive(seed, act):
    """An episode within the same limits as our own loop's. Gives its outcome."""
    (conveyor := Conveyor()).reset(seed)
    limits = Limits(conveyor.spec)
    command = limits.at_rest(conveyor.state())
    while conveyor.outcome() is None:
        conveyor.send_action(command := limits.command(np.array(act(conveyor), float), command))
    return conveyor.outcome()


@pytest.mark.skipif(not OPENPI_PYTHON.exists(), reason="launch/test installs openpi's client")
def test_openpis_own_client_drives_the_conveyor_as_ours_does(reference, our_own):
    steps = []
    with real_openpi(reference.ready["openpi"], "sesame", horizon=8) as (metadata, step):

        def act(conveyor):
            steps.append(step(conveyor.observe(), conveyor.ticks == 0))
            return steps[-1]["action"]

        assert metadata["numpy"].startswith("1.")
        assert [drive(own["seed"], act) for own in our_own] == [own["outcome"] for own in our_own] == ["success"] * 2
        assert metric(reference, "robots") == 1
        assert "Error in inference server" in step(replace(Conveyor().observe(), task=""), True)["error"]
    assert sum(one["tokens"] for one in steps) > 1.5 * sum(one["passes"] for one in steps)


@pytest.mark.parametrize(("encoding", "episode"), [(as_npy, 0), (as_msgpack_numpy, 1)])
def test_a_groot_client_drives_the_conveyor_as_ours_does(reference, our_own, encoding, episode):
    plan = []

    def act(conveyor):
        if not plan:
            seen = conveyor.observe()
            video, state = {"front": seen.images["front"][None, None]}, {"state": seen.state[None, None]}
            data = {"observation": {"video": video, "state": state, "language": {"task": [[seen.task]]}}}
            plan.extend(client.call("get_action", data=data, api_token="sesame")[0]["action"][0, :8])
        return plan.pop(0)

    with groot_client(reference.ready["groot"], encoding) as client:
        assert drive(our_own[episode]["seed"], act) == our_own[episode]["outcome"] == "success"
