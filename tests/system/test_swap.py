"""Swapping a real engine's policy under running robots."""

import json
import shutil
from itertools import groupby
from pathlib import Path

import pytest
import vla_policies.reference
from operating import POLICY, events_in, lab, sent
from peers import Relay
from probes import own_loop
from processes import ANY_PORTS, eventually, serving
from safetensors.numpy import load_file, save_file

from vla_runtime import FleetClient, InputError, run_rollout

PATIENT = {"confirm_after_s": 600}


@pytest.fixture(scope="module")
def shared_engine(tmp_path_factory):
    with lab(tmp_path_factory.mktemp("swap")) as process:
        yield process


@pytest.fixture
def engine(shared_engine):
    eventually(lambda: not shared_engine.fleet.status()["robots"])
    shared_engine.fleet.swap(POLICY, "first")
    return shared_engine


def marks(probe):
    """Which policies have moved it, in order."""
    return [mark for mark, _ in groupby(row[4] for row in probe.moves())]


def test_robots_change_over_without_a_pause_and_the_logs_say_to_what(engine, tmp_path):
    log = tmp_path / "arm.jsonl"
    with own_loop(engine.bind, name="arm", event_log=log) as named, own_loop(engine.bind) as unnamed:
        before = named.client.status()["checkpoint"]
        swap = engine.fleet.swap(POLICY, "second")
        for probe in named, unnamed:
            eventually(lambda probe=probe: marks(probe) == [1, 2])
            assert probe.client.status()["checkpoint"] == swap["checkpoint"] != before == swap["replaced"]
            assert not any("Paused" in notice for notice in probe.notices)
        status = engine.fleet.status()
        assert {own["checkpoint"] for own in status["robots"] + status["policies"]} == {swap["checkpoint"]}
        assert (status["policies"][0]["ref"], status["policies"][0]["robots"]) == ("second", 2)
    for file in log, engine.folder / "engine.jsonl":
        last = eventually(lambda file=file: [e for e in events_in(file, "swap") if e["replaced"] == before])[-1]
        assert last["checkpoint"] == swap["checkpoint"]


def test_a_robot_that_was_out_of_reach_for_the_swap_has_still_been_agreed_for(engine):
    with Relay(engine.bind) as relay, own_loop(relay.endpoint, **PATIENT) as probe:
        relay.down = lambda: []
        engine.fleet.swap(POLICY, "second")
        probe.holds(at_most=64)
        relay.mend()
        eventually(lambda: marks(probe) == [1, 2])
        eventually(lambda: probe.client.status()["checkpoint"] == engine.fleet.status()["policies"][0]["checkpoint"])
        assert not probe.client.status()["paused"]


def test_whatever_goes_wrong_the_old_policy_keeps_serving(engine):
    (engine.folder / "planted.py").write_text("open('ran', 'w')\ndef load(): ...")
    (engine.folder / "empty").mkdir()
    failures = {
        "planted:load": "never runs code",
        "operating:Second": "never runs code",
        "empty": "has no vla_policy.json",
        "/no/such/folder": "There is no folder",
        "crashing": "RuntimeError: The weights are upside down",
        "longer": "does not fit the robot arm.*chunk_steps from 16 to 32",
        "picky": "does not fit the robot arm. This policy only stacks",
        "dazzled": "fails on what the robot arm last saw.*NaN",
        "reference": "does not fit the robot arm",
    }
    with own_loop(engine.bind, name="arm", **PATIENT) as probe:
        for ref, words in failures.items():
            with pytest.raises(InputError, match=f"old policy keeps serving.*{words}"):
                engine.fleet.swap(POLICY, ref)
        probe.runs()
        assert marks(probe) == [1]
    assert not (engine.folder / "ran").exists()
    failed = eventually(lambda: events_in(engine.folder / "engine.jsonl", "swap_failed")[len(failures) - 1 :])
    assert failed[-1]["ref"] == "reference"
    eventually(lambda: not engine.fleet.status()["robots"])
    engine.fleet.swap(POLICY, "longer")  # With no robot running, the spec may change.


def test_a_swap_that_its_operator_gives_up_never_happens(engine):
    with own_loop(engine.bind, **PATIENT) as probe:
        waiting = sent(engine.http, "/fleet/swap", {"policy": POLICY, "ref": "lingering"})
        eventually((engine.folder / "loading").exists)
        probe.runs()
        assert engine.fleet.status()["policies"][0]["swapping_to"] == "lingering"
        with pytest.raises(InputError, match="Another swap is still loading"):
            engine.fleet.swap(POLICY, "second")
        waiting.close()
        eventually(lambda: engine.fleet.status()["policies"][0]["swapping_to"] is None)
        (engine.folder / "loaded").touch()
        engine.fleet.swap(POLICY, "first")
        probe.runs()
        assert marks(probe) == [1]


def test_a_loader_that_changes_the_default_dtype_changes_no_chunk(engine):
    with own_loop(engine.bind, **PATIENT) as probe:
        engine.fleet.swap(POLICY, "in_half_precision")
        eventually(lambda: marks(probe)[-1] == 2)
        assert marks(probe) == [1, 2]


def test_a_rollouts_report_names_both_checkpoints_of_a_swap(tmp_path):
    tuned = shutil.copytree(Path(vla_policies.reference.__file__).with_name("checkpoint"), tmp_path / "tuned")
    weights = load_file(tuned / "model.safetensors")
    next(iter(weights.values())).flat[0] *= 0.5
    save_file(weights, tuned / "model.safetensors")
    cut = shutil.copytree(tuned, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((tuned / "model.safetensors").read_bytes()[:100_000])
    with serving(*ANY_PORTS) as engine:
        fleet = FleetClient(engine.ready["http"])
        with pytest.raises(InputError, match=r"old policy keeps serving.*model.safetensors"):
            fleet.swap("reference", cut)
        swaps = []

        def after_episode(_):
            if not swaps:
                swaps.append(fleet.swap("reference", tuned))

        where = {"server": engine.ready["bind"], "out": tmp_path / "run", "pictures": False}
        report = run_rollout(episodes=2, on_episode=after_episode, **where)
    old, new = swaps[0]["replaced"], swaps[0]["checkpoint"]
    assert [episode["fingerprints"] for episode in report["by_episode"]] == [[old], [new]]
    assert json.loads((tmp_path / "run/report.json").read_text())["fingerprints"] == [old, new]
