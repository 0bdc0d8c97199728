"""Real engines, sockets and robots, with something going wrong. Times are counted in commands, not seconds."""

import json
import signal
import subprocess
import threading
import time
from itertools import cycle

import numpy as np
import pytest
from peers import Relay, peer
from probes import NAN, STEPS, Probe, driven, own_loop
from processes import eventually, metric, running, serving
from vla_envs.conveyor.simulator import Conveyor

from vla_runtime import InputError, PolicyClient
from vla_runtime.protocol import wire

TWO_POLICIES = """
max_robots = 8
[policies]
stamper.ref = "probes:Stamper"
clockwork.ref = "toys:Clockwork"
"""


@pytest.fixture
def bystander(endpoint):
    with own_loop(endpoint) as probe:
        since = len(probe.sent)
        yield probe
        probe.runs()
    assert probe.notices == []
    assert "0" * STEPS not in "".join(str(int(row[2] != 0)) for row in probe.sent[since:])  # it never ran dry for long


def test_an_engine_that_is_killed_and_started_again(tmp_path):
    """Robots hold, and go on or wait to be told. A rollout waits for it, and finishes."""
    (config := tmp_path / "serve.toml").write_text(TWO_POLICIES)
    arguments = "--config", str(config), "--http", "127.0.0.1:0", "--bind"
    options = "--env", "toys:ShortRail", "--episodes", "8", "--no-pictures", "--json"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": tmp_path}
    with (
        serving(*arguments, "127.0.0.1:0") as first,
        own_loop(endpoint := first.ready["bind"], confirm_after_s=600) as patient,
        own_loop(endpoint, confirm_after_s=1) as cautious,
        running("rollout", "--server", endpoint.removeprefix("tcp://"), *options, **pipes) as rollout,
    ):
        assert "episode 1" in rollout.stderr.readline()
        first.kill()
        patient.holds()
        eventually(lambda: cautious.client.status()["paused"])
        with serving(*arguments, endpoint) as second:
            patient.runs()
            eventually(lambda: metric(second, "robots", policy="stamper") == 2)
            cautious.holds(at_most=0)
            cautious.client.resume()
            cautious.runs()
            report = json.loads(rollout.communicate(timeout=120)[0])
    assert "connection to the engine was lost" in patient.notices[0]
    assert "Running again." in patient.notices
    assert (rollout.returncode, report["episodes"], report["complete"]) == (0, 8, True)
    assert report["chunks"] >= 7


def test_an_engine_that_comes_back_with_other_options_moves_nothing_until_the_operator_agrees():
    arguments = "--policy", "probes:Stamper", "--http", "127.0.0.1:0", "--bind"
    with (
        serving(*arguments, "127.0.0.1:0") as first,
        own_loop(endpoint := first.ready["bind"], confirm_after_s=600) as probe,
    ):
        first.kill()
        probe.holds()
        since = len(probe.sent)
        with serving(*arguments, endpoint, "--policy-option", "goal=-0.9"):
            eventually(lambda: "other weights or options" in str(probe.notices))
            probe.holds()
            assert probe.moves(since) == []
            probe.client.resume()
            eventually(lambda: probe.arm == -0.9)


@pytest.mark.parametrize("execution", ["async", "sync"])
def test_an_engine_that_freezes(engine_process, endpoint, execution):
    with own_loop(endpoint, confirm_after_s=600, execution=execution) as probe:
        engine_process.send_signal(signal.SIGSTOP)
        try:
            probe.holds()
            eventually(lambda: "has not answered" in str(probe.notices))
        finally:
            engine_process.send_signal(signal.SIGCONT)
        probe.runs()


@pytest.mark.parametrize("way", ["up", "down"])
def test_a_link_that_drops_everything(endpoint, bystander, way):
    with Relay(endpoint) as relay, own_loop(relay.endpoint, confirm_after_s=600) as probe:
        setattr(relay, way, lambda: [])
        probe.holds()
        eventually(lambda: "has not answered" in str(probe.notices))
        relay.mend()
        probe.runs()


def test_a_link_that_drops_some_and_repeats_the_rest(endpoint, bystander):
    with Relay(endpoint) as relay, own_loop(relay.endpoint, confirm_after_s=600) as probe:
        relay.up, relay.down = (
            cycle([[0, 0.3], [0, 0], [0], []]).__next__,
            cycle([[0, 0.7], [0, 0], [0], [0], []]).__next__,
        )
        since = len(probe.sent)
        eventually(lambda: len(probe.moves(since)) > 4 * STEPS)


@pytest.mark.parametrize("execution", ["async", "sync"])
def test_replies_that_come_far_too_late_are_not_run(endpoint, bystander, execution):
    with Relay(endpoint) as relay, own_loop(relay.endpoint, confirm_after_s=600, execution=execution) as probe:
        relay.down = lambda: [1.5]
        probe.holds()
        eventually(lambda: len(probe.sent) > 80)
        relay.mend()
        probe.runs()


def test_a_delay_of_over_half_a_chunk_is_covered_by_several_requests(endpoint):
    with Relay(endpoint) as relay, own_loop(relay.endpoint) as probe:
        relay.down = lambda: [0.3]
        since = len(probe.sent) + 4 * STEPS
        # With one request in flight, no run of actions could be as long as a chunk.
        eventually(lambda: len(probe.sent) > since and len(probe.moves(-2 * STEPS)) == 2 * STEPS)


def test_a_delay_too_long_for_the_chunk_is_pointed_out_once(endpoint):
    with Relay(endpoint) as relay, own_loop(relay.endpoint, confirm_after_s=600) as probe:
        relay.down = lambda: [0.55]
        eventually(lambda: probe.notices)
        probe.holds()
        relay.mend()
        probe.runs()
    (notice,) = probe.notices
    assert "--execution sync" in notice
    assert probe.client.status()["execution"] == "async"


@pytest.mark.parametrize("change", ["task", "pause"])
def test_a_reply_from_before_a_new_task_or_a_pause_is_not_run(endpoint, bystander, change):
    with Relay(endpoint) as relay, own_loop(relay.endpoint) as probe:
        replied = threading.Event()
        relay.down = lambda: replied.set() or [0.15]
        assert replied.wait(60)
        if change == "pause":
            probe.client.pause()
            probe.holds(at_most=1)
        probe.client.set_task("go back")
        since = len(probe.sent) + 1  # one command may be under way
        probe.client.resume()
        eventually(lambda: len(probe.moves(since)) > STEPS)
    assert {row[3] for row in probe.moves(since)} == {len("go back")}


def test_a_task_that_the_policy_refuses_leaves_the_old_one_standing(endpoint, bystander, monkeypatch):
    monkeypatch.setattr("vla_runtime.protocol.client.VERDICT_S", 60)  # The machine may be busy.
    with own_loop(endpoint) as probe:
        with pytest.raises(InputError, match="cannot fly"):
            probe.client.set_task("fly")
        probe.runs()
        assert probe.client.status()["task"] == "go"
    assert ({row[3] for row in probe.moves()}, probe.notices) == ({len("go")}, [])


def test_a_refusal_that_comes_after_the_first_act_is_heeded_and_a_wild_first_reading_is_not(endpoint, monkeypatch):
    monkeypatch.setattr("vla_runtime.protocol.client.VERDICT_S", 0)
    seen, notices = Probe().observe(), []
    with Relay(endpoint) as relay, PolicyClient(relay.endpoint, Probe.spec, "go", on_notice=notices.append) as client:
        relay.down = lambda: [0.05]
        client.set_task("fly")
        with pytest.raises(InputError, match="arm"):
            client.act([2.5, 0, 0], seen.images)
        eventually(lambda: client.act(seen.state, seen.images)[2] == len("go"))
    assert "cannot fly" in notices[0]


def test_a_client_that_dies_loses_its_place(engine_process, endpoint, bystander):
    with running("robot", "--server", endpoint, "--robot", "probes:Probe", "--task", "go") as robot:
        eventually(lambda: metric(engine_process, "robots") == 2)
        robot.kill()
    eventually(lambda: metric(engine_process, "robots") == 1)


def test_a_client_that_floods_and_never_reads(endpoint, bystander):
    with peer(endpoint, rcvhwm=1, rcvbuf=1024) as flooder:
        flooder.hello()
        for number in range(20_000):
            flooder.send(flooder.ask(number) if number % 2 else wire.Ping(flooder.session) if number % 4 else b"\xc1")
        bystander.runs()


def test_a_camera_that_stalls(endpoint, bystander):
    with driven(endpoint) as probe:
        stalled, mended = threading.Event(), threading.Event()
        probe.on_observe = lambda: stalled.set() or mended.wait()
        assert stalled.wait(60)
        since = len(probe.sent)
        probe.holds(at_most=0)  # the watchdog's, since the control thread is stuck
        assert probe.sent[since][0] - probe.sent[since - 1][0] < 1  # loosely, since the machine may be busy
        time.sleep(STEPS / 30)
        mended.set()
        probe.runs()


def fail():
    raise OSError("unplugged")


def test_a_driver_that_cannot_be_read(endpoint, bystander):
    with driven(endpoint) as probe:
        probe.on_observe = fail
        probe.holds(at_most=9)
        probe.on_observe = lambda: None
        probe.runs()


def test_after_a_driver_has_failed_the_arm_starts_gently_from_where_it_fell(endpoint, bystander):
    with driven(endpoint) as probe:
        failures = []
        probe.on_send = probe.on_observe = lambda: failures.append(None) or fail()
        eventually(lambda: len(failures) > 30)
        probe.arm, since = -1.0, len(probe.sent)
        probe.on_send = probe.on_observe = lambda: None
        probe.runs()
    steps = np.diff([-1.0, *(row[1] for row in probe.sent[since:])])
    assert steps[0] == 0
    assert steps[steps > 0][0] == pytest.approx(2 / 30 / 8)
    assert steps.max() <= 2 / 30 + 1e-9


def test_a_policy_that_emits_nan(endpoint, bystander):
    with own_loop(endpoint) as probe:
        probe.spoil = NAN
        probe.holds()
        probe.spoil = 0
        probe.runs()
    assert "NaN" in probe.notices[0]


def test_tokens_that_do_not_decode(endpoint, bystander):
    seen, task = Conveyor().observe(), "put the red block in the left bin"
    with PolicyClient(endpoint, Conveyor.spec, f"please {task}", policy="garbled", confirm_after_s=600) as client:
        commands = [client.act(seen.state, seen.images).tolist() for _ in range(20)]
        assert "not one of its axis's bins" in eventually(
            lambda: client.act(seen.state, seen.images) is None or client.status()["trouble"]
        )
        assert commands == [seen.state[:5].tolist()] * 20
        client.set_task(task)
        eventually(lambda: client.act(seen.state, seen.images).tolist() != commands[0])


def test_bad_messages_get_an_error(endpoint, bystander):
    with peer(endpoint) as client:
        frame = wire.encode(client.ask(0))
        for bad in (b"", frame[:-1], b"\x91" * 100_000, b"x" * (wire.MAX_MESSAGE_BYTES + 1), wire.Pong()):
            assert client.exchange(bad).code == "malformed"
        assert "one frame" in client.exchange(frame, frame).reason
        assert isinstance(client.hello(), wire.Welcome)
        assert "no JPEG" in client.exchange(client.ask(1, cameras=("top",), jpeg=True), b"\xff\xd8\xff").fault
        assert "gave 3 bytes" in client.exchange(client.ask(2, cameras=("top",)), b"abc").fault
        assert client.exchange(client.ask(3)).fault is None
