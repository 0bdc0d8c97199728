"""An operator, a real engine and real robots: status, orders, and who may give them."""

import base64
import io
import json
import signal
import threading
import time

import PIL.Image
import pytest
from operating import MARKUP, POLICY, answer, call, events_in, lab, robot_named, sent
from peers import Relay, peer
from probes import SPEC, Probe, driven, own_loop
from processes import eventually

from vla_runtime import EngineError, FleetClient, InputError, PolicyClient, serve
from vla_runtime.cli.main import main
from vla_runtime.protocol import channel, wire
from vla_runtime.protocol.keys import make_keys

PATIENT = {"confirm_after_s": 600}


@pytest.fixture(scope="module")
def shared_engine(tmp_path_factory):
    with lab(tmp_path_factory.mktemp("fleet")) as process:
        yield process


@pytest.fixture
def engine(shared_engine):
    eventually(lambda: not shared_engine.fleet.status()["robots"])
    return shared_engine


def test_orders_reach_only_the_named_robot_and_both_logs_say_who_gave_them(engine, tmp_path):
    fleet, log = engine.fleet, tmp_path / "left.jsonl"
    with driven(engine.bind, name="left", event_log=log) as left, own_loop(engine.bind, name="right") as right:
        paused = fleet.pause("left")
        assert (paused["state"], paused["paused_at_robot"]) == ("paused", False)
        left.holds(at_most=1)
        right.runs()
        assert fleet.set_task("left", "stack")["state"] == "paused"
        assert fleet.resume("left")["state"] == "running"
        left.runs()
        assert (left.moves()[-1][3], right.moves()[-1][3]) == (len("stack"), len("go"))
        status = fleet.status()
        assert [(robot["name"], robot["task"], robot["policy"]) for robot in status["robots"]] == [
            ("left", "stack", POLICY),
            ("right", "go", POLICY),
        ]
        checkpoint = status["policies"][0]["checkpoint"]
        assert status["robots"][1]["checkpoint"] == right.client.status()["checkpoint"] == checkpoint
        assert status["robots"][1]["latency_ms"] > 0
    eventually(lambda: [e for e in events_in(engine.folder / "engine.jsonl", "disconnected") if e["robot"] == "left"])
    at_engine = [event for event in events_in(engine.folder / "engine.jsonl") if event.get("robot") == "left"]
    for events in at_engine, events_in(log):
        orders = [event for event in events if event["event"] == "order"]
        assert [(order["action"], order.get("task")) for order in orders] == [
            ("pause", None),
            ("task", "stack"),
            ("resume", None),
        ]
        assert all("@" in order["by"] and order["by"].endswith("(127.0.0.1)") for order in orders)
        assert (events[0]["format_version"], events[-1]["event"] in ("disconnected", "ended")) == (1, True)
        assert [event["checkpoint"] for event in events if event["event"] == "connected"] == [checkpoint]
        assert any(event["event"] == "hold" and "Paused by" in event["reason"] for event in events)


def test_what_cannot_be_done_is_refused_with_the_reason_and_changes_nothing(engine):
    fleet = engine.fleet
    with own_loop(engine.bind, name="arm") as probe:
        with pytest.raises(InputError, match=r"old one stands. This policy cannot fly"):
            fleet.set_task("arm", "fly")
        with pytest.raises(InputError, match=r"No robot is connected as 'leg'. Those with a name are: arm"):
            fleet.pause("leg")
        probe.client.pause()
        eventually(lambda: robot_named(fleet, "arm")["paused_at_robot"])
        fleet.pause("arm")  # Adding a pause of one's own is no way round it.
        with pytest.raises(InputError, match="can be resumed only there"):
            fleet.resume("arm")
        probe.holds(at_most=0)
        probe.client.resume()
        probe.runs()
        assert robot_named(fleet, "arm")["task"] == "go"


def test_pause_all_pauses_whom_it_can_and_names_the_rest(engine):
    fleet = engine.fleet
    with own_loop(engine.bind, name="a") as first, own_loop(engine.bind, name="b") as second:
        with own_loop(engine.bind) as unnamed:
            with pytest.raises(EngineError, match=r"Not every robot is paused. #\d+: It has no name.*Paused: a, b\."):
                fleet.pause_all()
            with pytest.raises(InputError, match="has no name"):
                fleet.pause(robot_named(fleet, None)["id"])
            first.holds(at_most=1)
            second.holds(at_most=0)
            unnamed.runs()
        eventually(lambda: not robot_named(fleet, None))
        assert [robot["state"] for robot in fleet.pause_all()] == ["paused", "paused"]


def test_an_order_that_is_held_up_anywhere_is_never_carried_out(engine, tmp_path):
    fleet, log = engine.fleet, tmp_path / "arm.jsonl"
    with Relay(engine.bind) as relay, own_loop(relay.endpoint, name="arm", event_log=log, **PATIENT) as probe:
        fleet.pause("arm")

        # The network keeps it from the robot.
        relay.down = lambda: [0.9]
        expires_s = call(engine.http, "/fleet/clock")[1]["clock_s"] + 0.8
        assert call(engine.http, "/fleet/robots/arm/resume", {"expires_s": expires_s})[0] == 504
        relay.mend()
        assert "too late" in eventually(lambda: events_in(log, "order")[1:])[0]["refusal"]

        # It lies unread in a frozen engine's socket.
        expires_s = call(engine.http, "/fleet/clock")[1]["clock_s"] + 0.4
        engine.send_signal(signal.SIGSTOP)
        try:
            waiting = sent(engine.http, "/fleet/robots/arm/resume", {"expires_s": expires_s})
            time.sleep(0.5)
        finally:
            engine.send_signal(signal.SIGCONT)
        assert answer(waiting)[0] == 504

        assert call(engine.http, "/fleet/robots/arm/resume", {"expires_s": -1e300})[0] == 504

        # The robot's own loop is stuck when it comes.
        stuck, released = threading.Event(), threading.Event()
        probe.on_observe = lambda: (stuck.set(), released.wait(60))
        stuck.wait(60)
        with pytest.raises(EngineError, match="not carry the order out later"):
            fleet.resume("arm")
        released.set()
        assert "too late" in eventually(lambda: events_in(log, "order")[2:])[0]["refusal"]
        probe.holds(at_most=0)


def test_a_pause_does_not_wait_for_a_policy_that_is_busy(engine):
    with own_loop(engine.bind, name="arm", **PATIENT) as probe:
        try:
            engine.fleet.set_task("arm", "dawdle")
            eventually((engine.folder / "dawdling").exists)
            assert engine.fleet.pause("arm")["state"] == "paused"
        finally:
            (engine.folder / "hurry").touch()
        probe.holds(at_most=0)


def test_a_name_is_one_robots_at_a_time(engine, monkeypatch):
    monkeypatch.setattr(channel, "NAME_PATIENCE_S", 0)
    with PolicyClient(engine.bind, SPEC, "go", name="arm") as first:
        with pytest.raises(InputError, match="Another robot is connected as 'arm'"):
            PolicyClient(engine.bind, SPEC, "go", name="arm")
        threading.Timer(0.2, first.close).start()
        with PolicyClient(engine.bind, SPEC, "go", name="arm", wait=True):
            assert len(engine.fleet.status()["robots"]) == 1
    with pytest.raises(InputError, match="cannot name a robot"):
        PolicyClient(engine.bind, SPEC, "go", name="../arm")
    with peer(engine.bind) as robot:
        assert "cannot name a robot" in robot.hello(name=MARKUP).reason


def test_a_robot_that_starts_paused_or_is_paused_while_starting_waits_for_a_resume(engine):
    for start_paused in True, False:
        probe = Probe()

        def run(ticks, probe=probe):
            for _ in range(ticks):
                seen = probe.observe()
                probe.send_action(probe.client.act(seen.state, seen.images))

        with PolicyClient(
            engine.bind, SPEC, "go", name=f"arm{start_paused}", start_paused=start_paused
        ) as probe.client:
            if not start_paused:
                assert engine.fleet.pause("armFalse")["state"] == "starting"
            run(12)
            assert not probe.moves()
            resuming = sent(engine.http, f"/fleet/robots/arm{start_paused}/resume", {})
            eventually(lambda probe=probe, run=run: run(1) or probe.moves())
            assert answer(resuming)[0] == 200


def test_a_paused_robot_shows_what_it_sees_now(engine):
    def brightness():
        (robot,) = call(engine.http, "/fleet?frames=1")[1]["robots"]
        return PIL.Image.open(io.BytesIO(base64.b64decode(robot["frames"]["top"]))).getpixel((0, 0))[0]

    with own_loop(engine.bind, name="arm") as probe:
        assert brightness() == pytest.approx(200, abs=2)
        engine.fleet.pause("arm")
        observe = probe.observe

        def darker():
            seen = observe()
            seen.images["top"][:] = 40
            return seen

        probe.observe = darker
        eventually(lambda: brightness() == pytest.approx(40, abs=2))


def test_a_robot_of_the_first_release_is_listed(engine):
    with peer(engine.bind) as robot:
        robot.hello()
        robot.exchange(robot.ask(1))
        (listed,) = call(engine.http, "/fleet?frames=1")[1]["robots"]
        robot.send(wire.Bye(robot.session))
    assert (listed["name"], listed["state"], listed["task"], listed["starved_ticks"]) == (None, "running", "go", None)
    assert (listed["address"], list(listed["frames"])) == ("127.0.0.1", ["top"])


def test_the_commands_print_text_and_json(engine, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def vla(*arguments):
        status = main(["fleet", *arguments, "--http", engine.http])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    with own_loop(engine.bind, name="arm"):
        assert vla("task", "arm", MARKUP)[0] == vla("pause", "--all")[0] == 0
        status, table = vla("status")
        assert (status, table.replace("\n", "").isprintable()) == (0, True)
        assert "<b> [2J  bold</b>\n  Paused by" in table
        (robot,) = json.loads(vla("status", "--json")[1])["robots"]
        assert [robot[key] for key in ("name", "state", "task", "policy")] == ["arm", "paused", MARKUP, POLICY]
        assert "running" in vla("resume", "arm")[1]
        assert vla("pause", "leg")[0] == 2
    assert (engine.folder / "engine.jsonl").read_text().replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/fleet/robots/arm/task", {}, 400, "task is missing"),
        ("/fleet/robots/arm/task", {"tsak": "go"}, 400, "Did you mean"),
        ("/fleet/robots/arm/task", {"task": " "}, 400, "1 to 2000 characters"),
        ("/fleet/robots/arm/task", {"task": "\ud800"}, 400, "UTF-8"),
        ("/fleet/robots/arm/dance", {}, 404, "pause, resume, task and goal"),
        ("/fleet/pause", b"[]", 400, "JSON object"),
        ("/fleet/pause", b"{", 400, "not JSON"),
        ("/fleet/pause", b'{"expires_s": NaN}', 400, "expires_s"),
        ("/fleet/pause", {"by": "x" * 70_000}, 413, "64 KiB"),
        ("/fleet/swap", {"policy": POLICY, "ref": "a\0b"}, 400, "printable"),
        ("/fleet/swap", {"policy": "other", "ref": "second"}, 404, f"It has: {POLICY}"),
    ],
)
def test_a_bad_request_names_its_mistake(engine, path, body, status, words):
    got, said = call(engine.http, path, body)
    assert (got, words in said["error"]["message"]) == (status, True)


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://site.test"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec_fetch_site": "same-site"},
        {"host": "site.test", "origin": "http://site.test"},
        {"host": "127.0.0.1.site.test"},
        {"x_forwarded_for": "192.0.2.1"},
    ],
)
def test_on_loopback_no_other_site_and_no_proxy_gets_in(engine, headers):
    for path, body in (
        ("/fleet?frames=1", None),
        ("/fleet/pause", {}),
        ("/fleet/swap", {"policy": POLICY, "ref": "second"}),
    ):
        assert call(engine.http, path, body, **headers)[0] == 403
    assert call(engine.http, "/fleet/pause", {}, content_type="text/plain")[0] == 415


def test_a_proxy_that_adds_no_header_is_known_by_its_protocol(engine, monkeypatch):
    monkeypatch.setattr("http.client.HTTPConnection._http_vsn_str", "HTTP/1.0")
    assert call(engine.http, "/fleet")[1]["error"]["code"] == "no_operator_key"


def test_with_keys_a_name_is_its_keys_and_orders_need_the_operators(tmp_path):
    keys = make_keys(tmp_path / "keys", ["left", "right"])
    with lab(tmp_path, "--keys", str(keys["engine"]), "--api-key", "text", operator_key="sesame") as engine:
        with pytest.raises(InputError, match="key is that of 'left', so it cannot be named 'right'"):
            PolicyClient(engine.bind, SPEC, "go", keys=keys["left"], name="right")
        with own_loop(engine.bind, keys=keys["right"], name="right"):
            for key in None, "text":
                stranger = FleetClient(engine.http, operator_key=key)
                for attempt in stranger.status, stranger.pause_all, lambda s=stranger: s.swap(POLICY, "second"):
                    with pytest.raises(InputError, match="needs the operator's key"):
                        attempt()
            assert engine.fleet.pause("right")["state"] == "paused"
        assert call(engine.http, "/v1/models", authorization="Bearer sesame")[0] == 401
    with pytest.raises(InputError, match="must differ from the API key"):
        serve(api_key="same", operator_key="same")
