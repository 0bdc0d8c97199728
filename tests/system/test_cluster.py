"""A real Ray cluster of two nodes on loopback. It is a private one, so it reports nothing and asks no cloud."""

import ipaddress
import json
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, chdir, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import openai
import psutil
import pytest
from cluster_toys import ROLE
from operating import install
from peers import peer
from probes import SPEC, own_loop
from processes import ANY_PORTS, ENVIRONMENT, eventually, metric, running, serving
from tiny_models import save_text_model

from vla_runtime import EngineError, FleetClient, InputError, PolicyClient, run_rollout
from vla_runtime.cluster.private import PrivateCluster
from vla_runtime.protocol import channel, wire
from vla_runtime.protocol.keys import Keys, make_keys

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
GUIDED = "rollout", "--policy", "expert", "--env", "cluster_toys:Guided", "--no-pictures"
# Ray takes a node for dead after five failed checks, which are three seconds apart by default. The check of a killed
# node fails at once, while a busy node still has ten seconds to answer each.
FREQUENT_HEALTH_CHECKS = {"RAY_health_check_initial_delay_ms": "1000", "RAY_health_check_period_ms": "300"}
AWAIT_TWO_NODES = """
import sys

import ray
from processes import eventually
from vla_runtime.cluster.driver import joined

with joined(sys.argv[1]):
    eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == 2, 300)
"""


def add_node(cluster, role):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
        patch.setenv(ROLE, role)
        return cluster.add_node(cores=1, gpus=0)


def replace_killed_node(cluster, role):
    """Until Ray notices the death, it places the next test's workers on the dead node, and then warns that test."""
    add_node(cluster, role)
    # Ray reads the cluster's settings when it is imported, so another process asks it.
    subprocess.run([sys.executable, "-c", AWAIT_TWO_NODES, cluster.address], env=ENVIRONMENT, check=True, timeout=400)


def family(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def send(ending, processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(ending)


def listening(processes):
    """Each address, with its process."""
    found = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found |= {own.laddr: process for own in process.net_connections() if own.status == psutil.CONN_LISTEN}
    return found


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.fixture(scope="module")
def cluster():
    """Its last node is the one to kill, and a test that does so calls `replace_killed_node`."""
    with PrivateCluster() as cluster, pytest.MonkeyPatch.context() as patch:
        cluster.environment |= FREQUENT_HEALTH_CHECKS
        add_node(cluster, "first")
        add_node(cluster, "second")
        for name, value in cluster.environment.items():
            patch.setitem(ENVIRONMENT, name, value)
        yield cluster


def failure(*arguments):
    with running(*arguments, **PIPES) as process:
        _, said = process.communicate(timeout=300)
        return process.returncode, said.splitlines()


def test_a_rollout_that_loses_a_node_equals_a_single_process(cluster, tmp_path):
    options = "--clock", "virtual", "--latency-ms", "100", "--episodes", "3", "--seed", "7", "--json"
    env = "--env", "cluster_toys:Ambushed", "--env-option", f"folder={tmp_path}"
    where = "--ray-address", cluster.address, "--out", str(tmp_path / "spread")
    with running("rollout", *options, *env, *where, **PIPES) as process:
        eventually(lambda: (tmp_path / "trapped").exists() or process.poll() is not None, 300)
        send(signal.SIGKILL, family(cluster.nodes[-1]))
        printed, said = process.communicate(timeout=300)
    replace_killed_node(cluster, "third")
    assert process.returncode == 0, said
    assert "A worker was lost on the episode of seed" in said
    assert said.count("\nepisode ") + said.startswith("episode ") == 3

    alone = run_rollout(
        env="cluster_toys:Ambushed",
        env_options={"folder": str(tmp_path)},
        **{"clock": "virtual", "latency_ms": 100.0, "episodes": 3, "seed": 7, "pictures": False},
        out=tmp_path / "alone",
    )
    assert json.loads(printed) | {"out": ""} == alone | {"out": ""}
    assert [episode["seed"] for episode in alone["by_episode"]] == [7, 8, 9]
    assert (tmp_path / "spread/rollout.gif").stat().st_size > 0


def test_a_mistake_on_a_worker_is_the_usual_line(cluster, tmp_path):
    mistake = "rollout", "--policy", "expert", "--env", "toys:Rail", "--out", str(tmp_path / "run")
    said = ["error: This simulator has no scripted expert. Choose another --policy."]
    assert failure(*mistake, "--ray-address", cluster.address) == (2, said)
    assert not (tmp_path / "run").exists()


def test_an_episode_that_kills_its_workers_is_not_tried_for_ever(cluster, tmp_path):
    status, said = failure(*GUIDED, "--workers", "1", "--ray-address", cluster.address, "--out", str(tmp_path))
    assert (status, said[-2].partition(". ")[0]) == (1, "error: 3 workers died on the episode of seed 2")
    report = json.loads((tmp_path / "report.json").read_text())
    assert ([episode["seed"] for episode in report["by_episode"]], report["complete"]) == ([0, 1], False)


def test_an_episode_is_not_blamed_for_idle_workers_that_died_with_its_own(cluster, tmp_path):
    env = "--env", "cluster_toys:Contagious", "--env-option", f"folder={tmp_path}", "--seed", "10", "--episodes", "2"
    where = "--ray-address", cluster.address, "--out", str(tmp_path / "run")
    status, said = failure("rollout", "--policy", "expert", "--no-pictures", *env, *where)
    assert (status, sum("lost on the episode of seed 11" in line for line in said)) == (0, 2)


def test_a_private_cluster_keeps_to_loopback_and_leaves_nothing_behind(tmp_path):
    arguments = "--seed", "100", "--episodes", "2", "--workers", "1", "--ray-address", "local", "--out", str(tmp_path)
    with running(*GUIDED, *arguments, **PIPES) as process:
        assert process.stderr.readline().startswith("episode 1:")
        started = family(process)
        commands = [" ".join(own.cmdline()) for own in started]
        folder = Path(started[1].environ()["RAY_TMPDIR"])
        assert folder.is_dir() and any("gcs_server" in command for command in commands)
        assert not any("dashboard.py" in command for command in commands)  # which asks the clouds
        assert {is_loopback(address.ip) for address in listening(started)} == {True}
        process.terminate()
        assert process.wait(120) == 130
    assert [own for own in started if own.is_running() and own.status() != psutil.STATUS_ZOMBIE] == []
    assert not folder.exists()
    assert json.loads((tmp_path / "report.json").read_text())["episodes"] == 1


@pytest.fixture(scope="module")
def door(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    keys, model = (
        make_keys(folder / "lab", ["arm", "leg"]),
        save_text_model(folder / "model", max_position_embeddings=8192),
    )
    served = "--policy", "probes:Stamper", "--model", model, "--max-robots", "4", "--kv-cache-mb", "50"
    guarded = "--keys", str(keys["engine"]), "--api-key", "sesame", "--operator-key", "open"
    replicas = "--replicas", "2", "--ray-address", cluster.address
    install(folder)
    with ExitStack() as stack:
        with chdir(folder):
            process = stack.enter_context(serving(*served, *guarded, *ANY_PORTS, *replicas, forked=False))
        process.fleet = FleetClient(process.ready["http"], operator_key="open")
        process.keys, process.model = keys["arm"], model
        process.text = openai.OpenAI(base_url=f"{process.ready['http']}/v1", api_key="sesame", max_retries=0)
        yield process


def by_replica(door, name, **labels):
    return [metric(door, name, replica=replica, **labels) for replica in "01"]


def curve(folder, server_key=None):
    keys = Keys.read(folder, engine=False)
    server_key = server_key or keys.trusted["engine"]
    return {"curve_secretkey": keys.secret, "curve_publickey": keys.public, "curve_serverkey": server_key}


def referrals(door):
    with peer(door.ready["bind"], **curve(door.keys)) as robot:
        first = robot.hello(follows=True)
        return first, robot.hello(follows=True, tried=(first.replica,))


def status_of(url, path):
    with (
        closing(HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection,
        suppress(HTTPException, ConnectionError),
    ):
        connection.request("GET", path)
        return connection.getresponse().status


def endless(door):
    asked = {"model": door.model, "prompt": "a", "max_tokens": 8000, "n": 4, "extra_body": {"logit_bias": {256: -100}}}
    stream = door.text.completions.create(**asked, stream=True)
    next(stream)
    return stream


@contextmanager
def robots(door, count, options=None):
    """Some on each replica. On a busy machine one may be slow to report, and is then rightly passed over."""
    for _ in range(5):
        eventually(lambda: by_replica(door, "robots") == [0, 0])
        with ExitStack() as stack:
            each = options or [{"keys": door.keys}] * count
            loops = (own_loop(door.ready["bind"], confirm_after_s=600, **own) for own in each)
            probes = list(map(stack.enter_context, loops))
            if all(by_replica(door, "robots")):
                yield probes
                return
        time.sleep(2)
    pytest.fail("All robots went to one replica, five times over.")


def test_robots_fill_the_replicas_and_then_are_refused(door):
    with ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(PolicyClient(door.ready["bind"], SPEC, "go", keys=door.keys))
        assert by_replica(door, "robots") == [4, 4]
        with pytest.raises(EngineError, match="No replica took this robot: 2 of 2 are up"):
            PolicyClient(door.ready["bind"], SPEC, "go", keys=door.keys)
    with pytest.raises(InputError, match="cannot fly"):
        eventually(lambda: by_replica(door, "robots") == [0, 0])
        PolicyClient(door.ready["bind"], SPEC, "fly", keys=door.keys)


def test_replicas_are_as_closed_as_the_front_door(cluster, door, tmp_path):
    with peer(door.ready["bind"], **curve(door.keys)) as old_robot:
        assert "Update its vla-runtime" in old_robot.hello().reason
    referral, stranger = referrals(door)[0], make_keys(tmp_path, ["arm"])["arm"]
    with peer(f"tcp://127.0.0.1:{referral.port}", **curve(door.keys, referral.key.encode())) as robot:
        assert isinstance(robot.hello(), wire.Welcome)
        robot.send(wire.Bye(robot.session))
    (stranger / "trusted/engine.pub").write_text(f"vla-key 1 {referral.key}")
    with pytest.raises(InputError, match="does not trust this robot"):
        PolicyClient(f"127.0.0.1:{referral.port}", SPEC, "go", keys=stranger)

    ports = listening(process for node in cluster.nodes if node.poll() is None for process in family(node))
    assert {is_loopback(address.ip) for address in ports} == {True}
    replica = ports["127.0.0.1", referral.port]
    others = (f"http://127.0.0.1:{own.port}" for own in listening([replica]) if own.port != referral.port)
    (http,) = (url for url in others if status_of(url, "/health"))  # the other is Ray's
    for url in door.ready["http"], http:
        assert [status_of(url, path) for path in ("/health", "/metrics", "/v1/models", "/fleet")] == [
            200,
            401,
            401,
            401,
        ]


def test_text_is_balanced_and_ends_when_its_client_leaves(door):
    assert [model.id for model in door.text.models.list()] == [door.model]
    asked = {"model": door.model, "prompt": "abc", "max_tokens": 8, "temperature": 0}
    before = by_replica(door, "requests_finished_total")
    whole = door.text.completions.create(**asked).choices[0].text
    assert "".join(chunk.choices[0].text for chunk in door.text.completions.create(**asked, stream=True)) == whole
    eventually(lambda: by_replica(door, "requests_finished_total") == [count + 1 for count in before])
    with pytest.raises(openai.NotFoundError, match="not served here"):
        door.text.completions.create(**asked | {"model": "other"})

    with endless(door), endless(door):
        eventually(lambda: by_replica(door, "requests_running") == [4, 4])
    eventually(lambda: by_replica(door, "requests_finished_total", reason="cancelled") == [4, 4])


def test_replicas_hold_an_answer_to_its_schema(door):
    asked = {"model": door.model, "messages": [{"role": "user", "content": "abc"}]}
    tools = [{"type": "function", "function": {"name": "halt"}}]
    done = door.text.chat.completions.create(**asked, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert [call.function.name for call in done.choices[0].message.tool_calls] == ["halt"]
    shape = {"type": "json_schema", "json_schema": {"name": "side", "schema": {"enum": ["left", "right"]}}}
    chunks = door.text.chat.completions.create(**asked, response_format=shape, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) in ('"left"', '"right"')


def test_an_operator_reaches_robots_on_every_replica_and_swaps_them_all(door, monkeypatch):
    monkeypatch.setattr(channel, "NAME_PATIENCE_S", 0)
    fleet, bind = door.fleet, door.ready["bind"]
    named = [{"name": name, "keys": door.keys.with_name(name)} for name in ("arm", "leg")]
    with robots(door, 2, named) as (arm, leg):
        assert sorted(robot["replica"] for robot in fleet.status()["robots"]) == [0, 1]
        with pytest.raises(InputError, match="Another robot is connected as 'arm'"):
            PolicyClient(bind, SPEC, "go", **named[0])
        with pytest.raises(InputError, match="cannot be named 'other'"):
            PolicyClient(bind, SPEC, "go", keys=door.keys, name="other")
        with pytest.raises(InputError, match="No robot is connected as 'other'"):
            fleet.pause("other")
        assert sorted(robot["name"] for robot in fleet.pause_all()) == ["arm", "leg"]
        for name, probe in ("arm", arm), ("leg", leg):
            probe.holds(at_most=1)
            fleet.set_task(name, name * 2)
            fleet.resume(name)
            probe.runs()
        with pytest.raises(InputError, match="old policy keeps serving"):
            fleet.swap("probes:Stamper", "dazzled")
        swap = fleet.swap("probes:Stamper", "second")
        eventually(lambda: arm.moves()[-1][3:] == leg.moves()[-1][3:] == (6, 2))
        status = fleet.status()
        assert [own["checkpoint"] for own in status["robots"] + status["policies"]] == [swap["checkpoint"]] * 4
        assert sorted(event["replica"] for event in status["events"] if event["event"] == "swap") == [0, 1]


def test_a_goal_reaches_a_robot_through_the_door_and_its_own_replica_plans_it(door):
    with own_loop(door.ready["bind"], name="arm", keys=door.keys, tasks=["wipe"], confirm_after_s=600) as probe:
        eventually(lambda: [robot for robot in door.fleet.status()["robots"] if robot["name"] == "arm"])
        assert door.fleet.set_goal("arm", "tidy up")["goal"] == "tidy up"
        eventually(lambda: probe.client.status()["goal_state"] != "planning")
        status = probe.client.status()
        # The model's weights are random, so it may give either answer that its grammar allows.
        assert (status["goal_state"], status["task"]) in [("working", "wipe"), ("impossible", "")]
        eventually(lambda: "decision" in [event["event"] for event in door.fleet.status()["events"]])


def test_robots_outlive_a_frozen_replica_a_frozen_door_and_a_killed_node(cluster, door):
    ports = listening(family(cluster.nodes[0]))
    ((kept, on_head),) = ((own, ports[at]) for own in referrals(door) if (at := ("127.0.0.1", own.port)) in ports)
    kept = kept.replica.partition(":")[0]
    with robots(door, 3) as probes:
        assert sorted(by_replica(door, "robots")) == [1, 2]
        door.suspend()  # no chunk passes through it
        try:
            for probe in probes:
                probe.holds_so_far = len(probe.sent)
                eventually(lambda probe=probe: len(probe.moves(probe.holds_so_far)) > 20)
        finally:
            door.resume()

        on_head.suspend()
        try:
            eventually(lambda: metric(door, "robots", replica=str(1 - int(kept))) == 3)
            for probe in probes:
                probe.runs()
        finally:
            on_head.resume()
        eventually(lambda: by_replica(door, "replica_up") == [1, 1] and metric(door, "robots") == 3)

        streams = [endless(door), endless(door)]
        send(signal.SIGKILL, family(cluster.nodes[-1]))
        eventually(lambda: metric(door, "robots", replica=kept) == 3 and metric(door, "replica_up") == 1)
        for probe in probes:
            probe.runs()
        assert door.text.completions.create(model=door.model, prompt="a", max_tokens=2).usage.prompt_tokens
    with pytest.raises(openai.APIError, match="was lost"):
        for _ in zip(*streams, strict=False):
            pass
    for stream in streams:
        stream.close()

    replace_killed_node(cluster, "fourth")
    eventually(lambda: by_replica(door, "replica_up") == [1, 1], 300)
    with robots(door, 2):
        assert by_replica(door, "robots") == [1, 1]
    # The new replica has loaded what the other was swapped for.
    assert len({(policy["ref"], policy["checkpoint"]) for policy in door.fleet.status()["policies"]}) == 1
