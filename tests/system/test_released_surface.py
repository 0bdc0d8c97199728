"""A program written against release 0.1.0 keeps working. Later versions may add to the surface, and take nothing away.

The files under support/released were taken from that release. When a test here fails, mend the product, not the file.
"""

import _thread
import dataclasses
import importlib
import inspect
import json
import shutil
import signal
import sys
import threading
import urllib.parse
from concurrent.futures import Future
from contextlib import closing, suppress
from http.client import HTTPConnection
from importlib.metadata import entry_points
from pathlib import Path

import gymnasium
import msgpack
import numpy as np
import pytest
import torch
import zmq
from prometheus_client.parser import text_string_to_metric_families
from tiny_models import save_text_model
from vla_envs.conveyor import env as conveyor_env
from vla_envs.conveyor.expert import expert_action
from vla_envs.conveyor.simulator import Conveyor
from vla_policies.codecs.bins import BinCodec

import vla_runtime
from vla_runtime.cli.main import main, make_parser

RELEASED = Path(__file__).parents[1] / "support" / "released"
PATIENCE_S = 120  # This only ends a test that would hang.
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")

pytestmark = pytest.mark.usefixtures("scratch_folder")


def stored(name):
    return json.loads((RELEASED / name).read_text(encoding="utf-8"))


COMMANDS = stored("surface/commands.json")
NAMES = stored("surface/names.json")
HTTP = stored("surface/http.json")


def keys_of(value, path=""):
    """Gives the path of every key, and the JSON type of every value but null, as in `.choices[].text: str`."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in {f"{path}.{key}", *keys_of(item, f"{path}.{key}")}}
    if isinstance(value, list | tuple):
        return {found for item in value for found in keys_of(item, f"{path}[]")}
    if value is None:
        return set()
    return {f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"}


def lost_keys(released, present):
    return sorted(keys_of(released) - keys_of(present))


@pytest.fixture
def vla(capsys, monkeypatch):
    """Runs a command in this process, whose signal handlers stay as they are, and gives what --json printed."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        status = main([*map(str, arguments), "--json"])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    return run


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("text"))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_every_flag_in_every_released_form(command):
    released = COMMANDS[command]
    parser = make_parser()

    def parsed(*words):
        try:
            return vars(parser.parse_args([*command.split(), *released["needs"], *words]))
        except SystemExit:
            pytest.fail(f"`vla {command}` no longer takes {[*released['needs'], *words]}.")

    for form in released["forms"]:
        assert parsed(*form.split()) != parsed(), f"{form} is ignored."
    for first, second in released["repeated"]:
        assert parsed(*first.split(), *second.split()) != parsed(*second.split()), f"{second} replaces {first}."


def test_rollout_prints_the_released_keys_and_writes_them_to_its_report(vla):
    released = stored("rollout/report.json")
    report = vla("rollout", "--clock", "virtual", "--latency-ms", 50, "--episodes", 1, "--no-pictures", "--out", "run")
    assert lost_keys(released, report) == []
    assert json.loads(Path("run/report.json").read_text()) == report


def test_generate_prints_the_released_keys(vla, text_model):
    printed = vla("generate", "abab abab abab", "--model", text_model, "--max-tokens", 40, "--speculation", 2)
    assert lost_keys(stored("surface/printed.json")["generate"], printed) == []


@pytest.mark.parametrize(
    "arguments",
    [("inspect", "reference"), ("compare", RELEASED / "rollout", RELEASED / "rollout"), ("keys", "lab")],
    ids=lambda arguments: arguments[0],
)
def test_the_other_commands_print_the_released_keys(vla, arguments):
    assert lost_keys(stored("surface/printed.json")[arguments[0]], vla(*arguments)) == []


def test_a_benchmark_writes_the_released_keys(vla):
    released = stored("benchmark/actions.json")
    shutil.copytree(RELEASED / "recording", "recording")
    printed = vla("bench", "actions", "--dataset", "recording", "--codecs", "bins", "--depths", 4, "--out", "bench")
    assert json.loads(Path("bench/actions.json").read_text()) == printed
    # What is known of the machine, such as the version of an optional package, may be null on another.
    assert released.pop("machine").keys() <= printed["machine"].keys()
    assert lost_keys(released, printed) == []
    for key in ("format_version", "benchmark", "episodes", "chunks", "chunk_steps", "axes"):
        assert printed[key] == released[key], key


def parameters_of(function):
    """Gives each parameter as `name KIND`, with ` = default` if it has one."""
    return [
        f"{one.name} {one.kind.name}" + ("" if one.default is one.empty else f" = {one.default!r}")
        for one in inspect.signature(function).parameters.values()
    ]


def check_calls_still_bind(released, function):
    present = {}
    for place, line in enumerate(parameters_of(function)):
        head, _, default = line.partition(" = ")
        name, kind = head.split()
        present[name] = place, kind, default
    for place, line in enumerate(released):
        head, _, default = line.partition(" = ")
        name, kind = head.split()
        if kind in VARIADIC:
            assert kind in [own for _, own, _ in present.values()], f"{function} has lost {line}."
            continue
        assert name in present, f"{function} has lost {line}."
        new_place, new_kind, new_default = present.pop(name)
        assert new_kind in (kind, "POSITIONAL_OR_KEYWORD"), f"{name} of {function} is of another kind."
        assert kind not in POSITIONAL or new_place == place, f"{name} of {function} has moved."
        assert default in ("", new_default), f"{name} of {function} has another default."
    required = [name for name, (_, kind, default) in present.items() if not default and kind not in VARIADIC]
    assert required == [], f"{function} has new parameters with no default."


def members_of(protocol):
    """Gives what a user's class must have to follow the protocol."""
    own = [base for base in protocol.__mro__ if base.__module__ not in ("typing", "builtins")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if not name.startswith("_"))


def test_the_package_exports_the_released_names():
    released = {name.removeprefix("vla_runtime:") for name in NAMES if name.startswith("vla_runtime:")}
    assert released <= set(vla_runtime.__all__)


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_is_used_as_released(name):
    released = NAMES[name]
    module, attribute = name.split(":")
    found = getattr(importlib.import_module(module), attribute)
    if "parameters" in released:
        check_calls_still_bind(released["parameters"], found)
    for method, parameters in released.get("methods", {}).items():
        check_calls_still_bind(parameters, getattr(found, method))
    for member in released.get("attributes", ()):
        assert hasattr(found, member), member
    if "fields" in released:
        assert set(released["fields"]) <= {field.name for field in dataclasses.fields(found)}
    if "bases" in released:
        assert set(released["bases"]) <= {base.__name__ for base in found.__mro__}
    if "members" in released:
        # A protocol cannot grow, since a user's class would then no longer follow it.
        assert members_of(found) == released["members"]
    if released.get("checkable"):
        assert isinstance(type("Own", (), dict.fromkeys(released["members"], print))(), found)


def test_the_bin_codec_spells_actions_as_released():
    actions = np.array([[-1.0, 12.0], [0.5, 10.5]])
    apart = BinCodec([-1, 10], [1, 12], 5, 2, first_id=100)
    shared = BinCodec([-1, 10], [1, 12], 5, 2, first_id=100, shared=True)
    assert apart.encode(actions) == [100, 109, 103, 106]
    assert shared.encode(actions) == [100, 104, 103, 101]
    assert apart.decode([100, 109, 103, 106]).tolist() == actions.tolist()
    assert list(apart.allowed([100])) == [105, 106, 107, 108, 109]
    assert list(apart.allowed([100, 109, 103, 106])) == []


def test_the_expert_solves_the_conveyor_through_gymnasium():
    conveyor_env.register()
    env = gymnasium.make("vla/Conveyor-v0")
    observation, _ = env.reset(seed=0, options={"task": "put the red block in the left bin"})
    assert observation["image"].shape == (72, 128, 3)
    assert observation["state"].shape == (10,)
    assert observation["task"] == "put the red block in the left bin"
    assert isinstance(env.unwrapped.world, Conveyor)
    terminated = truncated = False
    while not (terminated or truncated):
        _, reward, terminated, truncated, info = env.step(expert_action(env.unwrapped.world))
    assert (reward, terminated) == (1, True)
    assert info.items() >= {"outcome": "success", "is_success": True}.items()


@pytest.mark.parametrize(
    ("group", "names"),
    [
        ("console_scripts", {"vla"}),
        ("vla_runtime.policies", {"reference"}),
        ("vla_runtime.envs", {"conveyor", "gymnasium"}),
        ("vla_runtime.robots", {"lekiwi_client", "lerobot"}),
    ],
)
def test_the_released_entry_points_load(group, names):
    for name in names:
        assert callable(entry_points(group=group)[name].load())


def test_another_package_registers_a_policy_a_simulator_and_a_robot(vla, tmp_path, monkeypatch):
    shutil.copy(RELEASED / "surface/plugin.py", "released_plugin.py")
    metadata = tmp_path / "released_plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: released-plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[vla_runtime.policies]\nalone = released_plugin:Alone\nbatched = released_plugin:Batched\n"
        "spelt = released_plugin:Spelt\n"
        "[vla_runtime.envs]\ndial = released_plugin:Dial\n"
        "[vla_runtime.robots]\nturntable = released_plugin:Turntable\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for policy in ("alone", "batched", "spelt"):
        report = vla("rollout", "--policy", policy, "--env", "dial", "--clock", "virtual", "--no-pictures")
        assert (report["outcomes"], report["faults"]) == ({"success": 5}, 0), policy
    assert vla("robot", "--robot", "turntable", "--check")["conforms"] is True


def ask(address, method, route, body=None, key="sesame"):
    """Gives the status, and the answer's JSON, or its events, or else its text."""
    with closing(HTTPConnection(urllib.parse.urlsplit(address).netloc, timeout=PATIENCE_S)) as connection:
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        connection.request(method, route, body and json.dumps(body), headers)
        response = connection.getresponse()
        text = response.read().decode()
    if "json" in response.headers["content-type"]:
        return response.status, json.loads(text)
    if "event-stream" in response.headers["content-type"]:
        events = [event.removeprefix("data: ") for event in text.split("\n\n") if event]
        return response.status, [event if event == "[DONE]" else json.loads(event) for event in events]
    return response.status, text


def play_released_robot(endpoint):
    """Sends the released client's bytes under the released keys, and gives the answers to each message."""

    def key(name):
        return (RELEASED / "keys/arm" / name).read_bytes().split()[2]

    answers = {}
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.rcvtimeo = socket.sndtimeo = 1000 * PATIENCE_S
        socket.curve_secretkey = key("secret.key")
        socket.curve_publickey = zmq.curve_public(key("secret.key"))
        socket.curve_serverkey = key("trusted/engine.pub")
        socket.connect(endpoint)
        for name, frames in msgpack.unpackb((RELEASED / "wire/session.msgpack").read_bytes()).items():
            socket.send_multipart(frames)
            if name != "bye":
                answers[name] = [msgpack.unpackb(socket.recv())]
                while not answers[name][-1].get("final", True):
                    answers[name].append(msgpack.unpackb(socket.recv()))
    return answers


def visit(ready):
    return {
        "ready": ready,
        "robot": play_released_robot(ready["bind"]),
        "http": {name: ask(ready["http"], **one["request"]) for name, one in HTTP.items()},
        "metrics": ask(ready["http"], "GET", "/metrics")[1],
    }


@pytest.fixture(scope="module")
def served(text_model, tmp_path_factory):
    """Serves on this thread, as a user's program would, until another has made all requests and interrupts it."""
    visited = Future()
    ended = threading.Event()

    def visit_and_interrupt(ready):
        try:
            visited.set_result(visit(ready))
        except Exception as error:
            visited.set_exception(error)
        finally:
            if not ended.is_set():  # After a server that failed, the interrupt would end the whole test run.
                _thread.interrupt_main()

    keys = shutil.copytree(RELEASED / "keys/engine", tmp_path_factory.mktemp("keys") / "engine")
    (keys / "secret.key").chmod(0o600)  # The release wrote it so, and git does not keep that.
    threads = torch.get_num_threads()
    interval = sys.getswitchinterval()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            vla_runtime.serve(
                policy="reference",
                models={"tiny": {"ref": text_model, "speculation": 2, "kv_cache_mb": 8}},
                bind="127.0.0.1:0",
                http="127.0.0.1:0",
                keys=keys,
                api_key="sesame",
                on_ready=lambda ready: threading.Thread(target=visit_and_interrupt, args=[ready]).start(),
            )
    finally:
        ended.set()
        signal.signal(signal.SIGINT, handler)
        sys.setswitchinterval(interval)
        torch.set_num_threads(threads)
    return visited.result(PATIENCE_S)


def test_a_server_announces_the_released_keys(served):
    assert lost_keys(stored("surface/printed.json")["serve"], served["ready"]) == []


@pytest.mark.parametrize("name", HTTP)
def test_a_route_answers_as_released(served, name):
    released = HTTP[name]
    status, answer = served["http"][name]
    assert status == released["status"], answer
    assert sorted(set(released["keys"]) - keys_of(answer)) == []
    if "code" in released:
        assert answer["error"]["code"] == released["code"]


def metrics_of(text):
    """Gives the type, the labels and the outcomes of each of our metrics."""
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if sample.name.startswith("vla_") and not sample.name.endswith("_created"):
                facts = found.setdefault(sample.name, {f"type {family.type}"})
                facts |= {f"label {label}" for label in sample.labels}
                facts |= {f"{label} {own}" for label, own in sample.labels.items() if label in ("outcome", "bound")}
    return found


def test_the_released_metrics_have_their_types_and_labels(served):
    present = metrics_of(served["metrics"])
    released = stored("surface/metrics.json")
    assert [
        f"{name}: {fact}" for name in released for fact in released[name] if fact not in present.get(name, ())
    ] == []


def test_a_released_robot_is_served_with_its_keys(served):
    answers = served["robot"]
    kinds = {"inquiry": "catalogue", "hello": "welcome", "ping": "pong", "ask": "chunk", "ask in jpeg": "chunk"}
    for name, kind in (kinds | {"ping after bye": "refusal"}).items():
        assert {(answer["version"], answer["type"]) for answer in answers[name]} == {(1, kind)}, answers[name]
    assert answers["ping after bye"][0]["code"] == "session"
    assert answers["hello"][0]["policy"] == answers["inquiry"][0]["policies"]["reference"]
    for name in ("ask", "ask in jpeg"):
        assert {piece["fault"] for piece in answers[name]} == {None}
        # Two of the chunk's sixteen steps were in the prefix, and are not sent back.
        assert answers[name][0]["first_step"] == 2
        assert sum(piece["actions"]["shape"][0] for piece in answers[name]) == 14
