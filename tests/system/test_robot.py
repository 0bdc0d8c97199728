"""`vla robot` at a terminal and without one, its configuration, and the conformance checker."""

import contextlib
import fcntl
import json
import math
import os
import pty
import signal
import subprocess
import termios
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from probes import SPEC, Probe
from processes import COMMAND, ENVIRONMENT, eventually, heed_signals, running, vla

from vla_runtime import InputError, check_driver, run_robot
from vla_runtime.contracts import Axis, Observation

pytestmark = pytest.mark.usefixtures("scratch_folder")
LOGGED = "robot", "--robot", "probes:Probe", "--option", "log=log.jsonl", "--task", "go"


def events():
    text = Path("log.jsonl").read_text() if Path("log.jsonl").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def settles_on(task_length):
    """0 is a hold."""
    since = len(events())
    eventually(lambda: len(new := events()[since + 1 :]) > 10 and all(row[2] == task_length for row in new[-10:]))


@contextlib.contextmanager
def at_a_terminal(*arguments):
    ours, theirs = pty.openpty()

    def take_terminal():
        heed_signals()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def read():
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                process.screen += data.decode(errors="replace")

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    options = {"env": ENVIRONMENT | {"COLUMNS": "200"}, "start_new_session": True, "preexec_fn": take_terminal}
    with subprocess.Popen([*COMMAND, *arguments], **streams, **options) as process:
        process.screen, process.type = "", lambda keys: os.write(ours, keys.encode())
        threading.Thread(target=read, daemon=True).start()
        try:
            yield process
            assert process.wait(60) == 0
            assert termios.tcgetattr(ours)[3] & termios.ECHO
        finally:
            process.kill()
            os.close(theirs)
            os.close(ours)


@pytest.mark.parametrize(("ending", "answer", "last"), [("q", "y\n", "release"), ("\x03", "\n", "keep holding")])
def test_the_keys_and_the_question_before_letting_go(endpoint, ending, answer, last):
    with at_a_terminal(*LOGGED, "--server", endpoint) as robot:
        settles_on(len("go"))
        for keys, task_length in [(" ", 0), (" ", 2), ("tgo\x1b[D q \x7fé\n", len("go qé")), ("\x1a", 0), (" ", 5)]:
            robot.type(keys)
            settles_on(task_length)
        robot.type(ending)
        eventually(lambda: "Release its motors?" in robot.screen)
        settles_on(0)  # the holds go on
        robot.type(answer)
    assert events()[-1] == last
    assert all(word in robot.screen for word in ("PAUSED", " Hz | queue", "Mbit/s", "net ", "go qé"))


def test_with_no_terminal_signals_pause_and_the_motors_stay_on(endpoint):
    with running(*LOGGED, "--server", endpoint, "--json", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as robot:
        settles_on(2)
        for sent, task_length in [(signal.SIGUSR1, 0), (signal.SIGUSR2, 2)]:
            robot.send_signal(sent)
            settles_on(task_length)
        robot.terminate()
        assert json.loads(robot.communicate(timeout=60)[0])["ended"] == "interrupted"
    *_, hold, last = events()
    assert (hold[0] > 0, hold[1:], last) == (True, [0, 0, 0], "keep holding")


def failing(endpoint, way, *more):
    arguments = "robot", "--robot", "probes:Failing", "--option", "log=log.jsonl", "--option", f"way={way}"
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    return running(*arguments, "--task", "go", "--server", endpoint, *more, **pipes)


@pytest.mark.parametrize("way", ["sleeps", "deadlocks"])
def test_a_driver_that_hangs_is_reported_and_one_signal_ends_the_run(endpoint, way):
    with failing(endpoint, way) as robot:
        assert any("does not return from send_action" in line for line in robot.stderr)
        robot.terminate()
        assert "error: The robot's driver does not return" in robot.communicate(timeout=60)[1]
    assert (robot.returncode, events()[-1]) == (1, "keep holding")


@pytest.mark.parametrize(("way", "cause"), [("bad chunks", "NaN"), ("refuses", "unplugged")])
def test_a_run_in_which_nothing_worked_ends_with_an_error(endpoint, way, cause):
    with failing(endpoint, way, "--duration-s", "2") as robot:
        last_line = robot.communicate(timeout=60)[1].splitlines()[-1]
    assert robot.returncode == 1
    assert last_line.startswith("error: No action was played.")
    assert cause in last_line


def test_a_dry_run_does_everything_but_move(endpoint):
    status = json.loads(vla(*LOGGED, "--server", endpoint, "--dry-run", "--duration-s", "2", "--json"))
    assert status["moving_ticks"] > 0
    assert events() == ["connect", "keep holding"]


@pytest.mark.parametrize("home", [False, True])
def test_it_goes_home_only_when_asked(endpoint, home):
    options = {"duration_s": 1, "home": home, "release": True, "limits": {"pixel": {"max_step": 10}}}
    run_robot(server=endpoint, robot=(probe := Probe()), task="go", **options)
    assert not any(row[4] for row in probe.sent if not row[2])  # no velocity outlasts the policy's actions
    assert (max(row[1] for row in probe.sent) > -0.5, probe.arm == -0.5, probe.calls[-1]) == (True, home, "release")


def test_without_limits_hardware_does_not_move(endpoint, caplog):
    probe = Probe()
    probe.spec = replace(SPEC, axes=(Axis("arm", -math.inf, math.inf), *SPEC.axes[1:]))
    options = {"server": endpoint, "robot": probe, "task": "go", "duration_s": 1.5}
    with pytest.raises(InputError, match="No limits are known for arm"):
        run_robot(**options)
    assert probe.calls == []
    run_robot(**options, dry_run=True)
    assert (probe.sent, "No limits" in caplog.text) == ([], True)
    run_robot(**options, limits={"arm": {"low": -1, "high": -0.4, "max_step": 0.05}})
    assert probe.arm == -0.4


def test_a_mismatch_is_found_before_the_driver_connects(endpoint):
    (probe := Probe()).spec = replace(SPEC, rate_hz=10)
    with pytest.raises(InputError, match="policy 30, robot 10"):
        run_robot(server=endpoint, robot=probe, task="go")
    assert probe.calls == []


def test_the_checker_passes_a_good_driver_and_only_holds():
    assert check_driver(probe := Probe()) == []
    assert ({row[1:] for row in probe.sent}, probe.calls) == ({(-0.5, 0, 0, 0)}, ["connect", "keep holding"])
    assert vla("robot", "--robot", "conveyor", "--check") == "The driver conforms.\n"


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"spec": replace(SPEC, cameras={"top": (32, 24)})}, "must give uint8 (32, 24, 3)"),
        ({"spec": replace(SPEC, state_names=("a", "b", "c"))}, "no value named 'arm'"),
        ({"spec": replace(SPEC, axes=(Axis("arm", -1, 1, None),))}, "needs a kind"),
        ({"spec": replace(SPEC, axes=SPEC.axes[:1] * 2)}, "no name twice"),
        ({"spec": replace(SPEC, rate_hz=29.97)}, "whole number"),
        ({"arm": 45.0}, "Check its units"),
        ({"arm": np.nan}, "finite"),
        ({"observe": lambda: {"state": [0]}}, "must return an Observation"),
        ({"observe": lambda: Observation(state=[0, 0, 0])}, "numpy arrays"),
        ({"on_send": lambda: 1 / 0}, "could not send a hold (ZeroDivisionError"),
        ({"disconnect": lambda: None}, "could not disconnect"),
    ],
)
def test_the_checker_names_what_a_driver_gets_wrong(changes, problem):
    vars(probe := Probe()).update(changes)
    (found,) = check_driver(probe)
    assert problem in found


def test_the_checker_notices_commands_in_other_units():
    probe = Probe()
    probe.send_action = lambda action: setattr(probe, "arm", np.radians(action[0]))
    assert "arm moved while it should stay" in check_driver(probe)[0]
