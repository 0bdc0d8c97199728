"""Handshakes, sessions, admission and keys, against real engines."""

import json
import shutil
import signal
import subprocess
import threading
from contextlib import ExitStack
from dataclasses import replace

import msgpack
import numpy as np
import openai
import pytest
import zmq
from peers import peer
from probes import SPEC, Probe, own_loop
from processes import ANY_PORTS, eventually, metric, running, serving, vla
from tiny_models import save_text_model
from vla_envs.conveyor.simulator import Conveyor

from vla_runtime import EngineError, InputError, PolicyClient
from vla_runtime.protocol import wire
from vla_runtime.protocol.frames import to_jpeg


@pytest.mark.parametrize(
    ("changes", "sides"),
    [
        ({"rate_hz": 50}, "rate in Hz: policy 30, robot 50"),
        (
            {"axes": SPEC.axes[:3]},
            "policy ['arm', 'meant_for', 'task', 'pixel'], robot ['arm', 'meant_for', 'task']",
        ),
        ({"state_names": ("arm",)}, "policy ['arm', 'clock', 'spoil'], robot ['arm']"),
        ({"cameras": {"top": (32, 24)}}, "policy {'top': (24, 32)}, robot {'top': (32, 24)}"),
        (
            {"cameras": {"side": (24, 32)}},
            "policy {'top': (24, 32)}, robot {'side': (24, 32)}). Cameras can be renamed",
        ),
    ],
)
def test_a_mismatch_shows_both_sides(endpoint, changes, sides):
    with pytest.raises(InputError) as raised:
        PolicyClient(endpoint, replace(SPEC, **changes), "go", policy="stamper")
    assert sides in str(raised.value)


@pytest.mark.parametrize(
    ("spec", "task", "options", "message"),
    [
        (SPEC, "fly", {}, "cannot fly"),
        (SPEC, "go", {"policy": "nope"}, "no policy 'nope'. It has: stamper, reference"),
        (Conveyor.spec, "red", {}, "Several policies fit this robot: reference, garbled"),
        (SPEC, "go", {"rename_cameras": {"tip": "top"}}, "no camera 'tip'"),
    ],
)
def test_a_handshake_names_what_is_wrong(endpoint, spec, task, options, message):
    with pytest.raises(InputError, match=message):
        PolicyClient(endpoint, spec, task, **options)


def test_another_protocol_version_is_named_by_either_side(endpoint):
    later = msgpack.packb({"version": 2, "type": "hello"})
    with peer(endpoint) as client:
        assert "version 2, and its reader of version 1" in client.exchange(later).reason
    with zmq.Context() as context, context.socket(zmq.ROUTER) as engine:
        engine.linger, port = 0, engine.bind_to_random_port("tcp://127.0.0.1")
        (thread := threading.Thread(target=lambda: engine.send_multipart([engine.recv_multipart()[0], later]))).start()
        with pytest.raises(InputError, match="version 2, and its reader of version 1"):
            PolicyClient(f"localhost:{port}", SPEC, "go")
        thread.join()


@pytest.mark.parametrize("frames", ["raw", "jpeg"])
def test_a_renamed_camera_reaches_the_policy_raw_or_as_jpeg(endpoint, frames):
    spec, seen = replace(SPEC, cameras={"side": (24, 32), "unused": (480, 640)}), Probe().observe()
    with PolicyClient(endpoint, spec, "go", rename_cameras={"side": "top"}, frames=frames) as client:
        assert eventually(lambda: client.act(seen.state, {"side": seen.images["top"]})[3]) == 200
        status = client.status()
    assert list(status["latency_ms"]) == ["observe", "encode", "network", "queue", "engine"]
    assert (status["sent_bytes"] > 4 * 24 * 32 * 3) == (frames == "raw")


def test_a_jpeg_of_another_size_is_not_decoded(endpoint):
    with peer(endpoint) as client:
        client.hello()
        huge = to_jpeg(np.zeros((3000, 3000, 3), np.uint8))
        assert (
            "must give (24, 32), and gave (3000, 3000)"
            in client.exchange(client.ask(0, cameras=("top",), jpeg=True), huge).fault
        )


def test_only_the_newest_observation_is_worked_on(engine_process, endpoint):
    with peer(endpoint) as client:
        client.hello()
        engine_process.send_signal(signal.SIGSTOP)
        for request_id in (1, 2, 3, 2):
            client.send(client.ask(request_id))
        threading.Timer(0.3, engine_process.send_signal, [signal.SIGCONT]).start()
        answered = [client.receive().request_id]
        while answered[-1] != 3:
            answered.append(client.receive().request_id)
        assert len(answered) < 3  # the first may have been taken before the others were in
        assert client.exchange(wire.Ping(client.session)) == wire.Pong()


def test_a_session_belongs_to_its_connection_and_a_connection_has_one(engine_process, endpoint):
    with peer(endpoint) as owner, peer(endpoint) as other:
        assert owner.hello() == owner.hello()
        for message in (other.ask(9, owner.session), wire.Bye(owner.session), wire.Ping("guess")):
            assert other.exchange(message).code == "session"
        assert other.hello(session="1").code == "malformed"
        assert owner.exchange(owner.ask(1)).request_id == 1
        owner.hello(session="2" * 32)
        assert owner.exchange(wire.Ping(owner.session)).code == "session"


def test_a_robot_that_the_engine_cannot_carry_is_told_so():
    with serving("--policy", "probes:Sluggish", *ANY_PORTS) as engine, ExitStack() as clients:
        with pytest.raises(EngineError, match=r"full: its [12] robots take \d+% of its time"):  # 100 ms in every 267
            for _ in range(3):
                last = clients.enter_context(PolicyClient(engine.ready["bind"], SPEC, "go"))
        last.close()
        eventually(lambda: metric(engine, "robots") < 2)


def test_keys_let_in_only_the_robots_on_the_list(tmp_path):
    made = json.loads(vla("keys", str(tmp_path / "lab"), "arm", "--json"))
    vla("keys", str(tmp_path / "lab"), "retired")
    vla("keys", str(tmp_path / "other"), "arm")
    (tmp_path / "lab/engine/trusted/retired.pub").unlink()
    assert (tmp_path / "lab/arm/secret.key").stat().st_mode & 0o077 == 0
    with (
        serving("--policy", "probes:Stamper", "--keys", made["engine"], *ANY_PORTS) as engine,
        own_loop(endpoint := engine.ready["bind"], keys=shutil.move(made["robots"]["arm"], tmp_path / "moved")),
    ):
        for keys, message in [
            ("lab/retired", "does not trust this robot's key"),
            ("other/arm", "hangs up on us, with keys"),
            (None, "hangs up on us, with no keys"),
            ("lab/engine", "not a robot's folder"),
            ("lab", "has no secret.key"),
        ]:
            with pytest.raises(InputError, match=message):
                PolicyClient(endpoint, SPEC, "go", keys=keys and tmp_path / keys)
        assert metric(engine, "robots") == 1


def test_robots_and_text_share_one_engine(tmp_path):
    model = save_text_model(tmp_path / "model", max_position_embeddings=30_000)
    with serving("--policy", "probes:Stamper", "--model", model, *ANY_PORTS) as engine:
        client = openai.OpenAI(base_url=f"{engine.ready['http']}/v1", api_key="none")
        asked = {"model": model, "prompt": "x" * 3000, "temperature": 0, "logit_bias": {"256": -100}}
        alone = client.completions.create(**asked, max_tokens=300).choices[0].text
        with (
            client.completions.create(**asked, max_tokens=25_000, stream=True) as stream,
            own_loop(engine.ready["bind"]),
        ):
            assert metric(engine, "requests_running") == 1
            text = ""
            while len(text) < len(alone):
                text += next(stream).choices[0].text
    assert text.startswith(alone.rstrip("\ufffd"))


def test_eight_rollouts_started_together(endpoint, tmp_path):
    arguments = "rollout", "--server", endpoint, "--policy", "reference", "--episodes", "1", "--no-pictures", "--json"
    with ExitStack() as stack:
        options = {"stdout": subprocess.PIPE, "cwd": tmp_path}
        rollouts = [
            stack.enter_context(running(*arguments, "--seed", str(n), "--execution", "sync", **options))
            for n in range(8)
        ]
        reports = [json.loads(rollout.communicate(timeout=300)[0]) for rollout in rollouts]
    assert [(report["complete"], report["faults"]) for report in reports] == [(True, 0)] * 8
    assert len({report["out"] for report in reports}) == 8
