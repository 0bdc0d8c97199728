"""The choices that are made around a cluster, without one."""

import secrets
import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest
import zmq
from probes import SPEC, Stamper
from processes import eventually
from toys import Clockwork

from vla_runtime import EngineError, InputError, PolicyClient, run_rollout
from vla_runtime.cli.main import main
from vla_runtime.cluster import roster as roster_module
from vla_runtime.cluster.placement import Node, Share, replica_share, worker_share
from vla_runtime.cluster.remote import Files
from vla_runtime.cluster.replica import Status
from vla_runtime.cluster.roster import Member, Roster
from vla_runtime.common.compatibility import Layout
from vla_runtime.protocol import wire
from vla_runtime.protocol.client import RemoteLink
from vla_runtime.server.replicas.front_door import Door


def status(number, robots=0, capacity=10.0, spec=Stamper.spec):
    referral = wire.Referral(str(number), 1000 + number)
    return Status(http="", api_key="", referral=referral, policies={"p": spec}, robots=robots, capacity=capacity)


def roster_of(*statuses):
    roster = Roster()
    roster.members = [Member(n, None, own, heard_at=time.monotonic() + 600) for n, own in enumerate(statuses)]
    roster.open, roster.policies = True, statuses[0].policies
    return roster


def hello(**changes):
    return wire.Hello(secrets.token_hex(16), Layout.of(SPEC), "go", follows=True, **changes)


def test_a_burst_is_spread_by_spare_capacity():
    door = Door(None, roster_of(status(0, robots=6), status(1), status(2, capacity=20)))
    assert Counter(door.answer(hello()).replica for _ in range(26)) == {"0": 2, "1": 8, "2": 16}


def test_a_robot_that_asks_twice_counts_once():
    door, asked = Door(None, roster_of(status(0), status(1))), hello()
    assert {door.answer(asked).replica for _ in range(4)} == {"0"}


def test_a_silent_replica_is_the_last_choice_and_then_none():
    door = Door(None, roster := roster_of(status(0), status(1, robots=9)))
    roster.members[0].heard_at = time.monotonic() - roster_module.DOUBT_S
    assert [door.answer(hello(tried=tried)).replica for tried in ((), ("1",))] == ["1", "0"]
    roster.members[0].heard_at -= roster_module.DOWN_S
    assert door.answer(hello(tried=("1",))).code == "full"


def test_a_replica_that_comes_back_with_another_spec_gets_no_robot(monkeypatch, caplog):
    roster = roster_of(status(0), status(1, robots=9))
    monkeypatch.setattr(roster_module, "result_of", lambda call: call)
    roster.members[0].call = status(0, spec=replace(Stamper.spec, chunk_steps=8)), []
    roster._hear(roster.members[0])
    assert Door(None, roster).answer(hello()).replica == "1"
    assert "another spec" in caplog.text and roster.members[0].restart_at is not None


@contextmanager
def answering(answer):
    """Yields the port of a socket that answers each hello so, and a function that closes it."""
    done = threading.Event()
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.linger, port = 0, socket.bind_to_random_port("tcp://127.0.0.1")

        def run():
            while not done.is_set():
                if socket.poll(10):
                    peer, frame = socket.recv_multipart()
                    if isinstance(message := wire.decode(frame), wire.Hello):
                        socket.send_multipart([peer, wire.encode(answer(message))])
            socket.close()

        (thread := threading.Thread(target=run, daemon=True)).start()
        try:
            yield port, done.set
        finally:
            done.set()
            thread.join()


def welcoming(spec):
    return answering(lambda _: wire.Welcome("p", spec, "a stand-in"))


def test_a_robot_passes_over_dead_and_full_replicas_and_checks_the_spec_of_the_next():
    with welcoming(Stamper.spec) as (dead, _):
        pass
    with (
        answering(lambda _: wire.Refusal("full", "It is full.")) as (full, _),
        welcoming(Stamper.spec) as (good, end_good),
        welcoming(replace(Stamper.spec, chunk_steps=8)) as (other, _),
    ):
        ports, tried = [dead, full, good, other], []

        def refer(asked):
            tried.append(asked.tried)
            port = other if ports[0] is None else ports[len(asked.tried)]
            return wire.Referral(str(port), port)

        with answering(refer) as (door, _), RemoteLink(f"127.0.0.1:{door}", SPEC, "go") as link:
            assert tried[-1] == (str(dead), str(full))
            ports[0] = None
            end_good()
            with pytest.raises(EngineError, match="another policy"):
                eventually(link.poll)
            assert tried[-1] == (str(good),) and link.trouble is not None


def test_a_robot_that_has_waited_long_at_the_door_still_follows_it(monkeypatch):
    monkeypatch.setattr("vla_runtime.protocol.client.CONNECT_S", 2)
    with welcoming(Stamper.spec) as (good, _):
        slow_door = answering(lambda _: time.sleep(2.5) or wire.Referral("0", good))
        with slow_door as (door, _), RemoteLink(f"127.0.0.1:{door}", SPEC, "go") as link:
            assert link.path == "a stand-in"


def test_a_goal_is_refused_by_an_engine_of_a_release_that_plans_none():
    with welcoming(Stamper.spec) as (port, _), pytest.raises(InputError, match="release plans no goals"):
        PolicyClient(f"127.0.0.1:{port}", SPEC, goal="tidy up")


def test_a_referral_does_not_lead_a_robot_without_keys_off_loopback():
    # To us a name is never loopback. This one is all the same, should the robot wrongly follow.
    with answering(lambda _: wire.Referral("0", ports[0], "localhost")) as (door, _):
        ports = [door]
        with pytest.raises(InputError, match="needs --keys, or --insecure"):
            RemoteLink(f"127.0.0.1:{door}", SPEC, "go")


CPUS = [Node("a", 8, 0), Node("b", 8, 0)]
GPUS = [Node("a", 4, 0), Node("b", 32, 4), Node("c", 16, 1)]


@pytest.mark.parametrize(
    ("nodes", "device", "count", "threads", "share"),
    [
        (CPUS, "auto", 2, None, Share(8, 0)),
        (CPUS, "auto", 3, None, Share(4, 0)),
        (CPUS, "cpu", 2, 3, Share(3, 0)),
        (GPUS, "auto", 5, None, Share(8, 1)),
        (GPUS, "cpu", 2, None, Share(16, 0)),
        (GPUS, "auto", 6, None, "room for 5 of the 6 replicas, at a GPU"),
        (CPUS, "auto", 17, None, "room for 16 of the 17"),
        (CPUS, "cuda", 1, None, "has no GPU"),
        (GPUS, "cuda:1", 1, None, "a GPU of its own"),
    ],
)
def test_a_replica_takes_a_gpu_or_a_node(nodes, device, count, threads, share):
    if isinstance(share, str):
        with pytest.raises(InputError, match=share):
            replica_share(nodes, [device], count, threads)
    else:
        assert replica_share(nodes, [device], count, threads) == share


def test_workers_take_gpus_only_for_an_engine():
    assert [worker_share(GPUS, devices, 1).places(GPUS) for devices in (["auto"], ["cpu"], [])] == [5, 52, 52]


def test_a_node_that_lacks_a_folder_says_so(scratch_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    (tmp_path / "lab/policy").mkdir(parents=True)
    files = Files.named_in({"ref": "hub/name", "options": {"backbone": ["lab/policy"], "n": 3}})
    files.find()
    (tmp_path / "lab/policy").rmdir()
    with pytest.raises(InputError, match=f"has no {tmp_path}/lab/policy"):
        files.find()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"ray_address": "auto"}, "must be local, or the head's HOST:PORT"),
        ({"ray_address": "local", "rerun": "run.rrd"}, "cannot go with --ray-address"),
        ({"ray_address": "local", "workers": 0}, "workers must be"),
        ({"workers": 2}, "needs --ray-address"),
        ({"ray_address": "auto", "task": "dance"}, "must name one colour"),  # before any engine or cluster
    ],
)
def test_a_rollouts_mistakes_show_before_a_cluster_starts(scratch_folder, options, said):
    with pytest.raises(InputError, match=said):
        run_rollout(**options)


class Broken(Clockwork):
    def predict(self, observation, prefix):
        raise RuntimeError("out of order")


def test_a_rollout_in_which_every_chunk_fails_says_so(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    arguments = "--policy", f"{__name__}:Broken", "--env", "toys:ShortRail", "--clock", "virtual", "--no-pictures"
    assert main(["rollout", *arguments, "--out", str(tmp_path)]) == 1
    assert "error: Every chunk failed. The first: RuntimeError: out of order" in capfd.readouterr().err
    assert (tmp_path / "report.json").exists()
