"""The fleet's page, in a real browser."""

import shutil
import signal
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from operating import MARKUP, POLICY, SUBTASK, events_in, lab, robot_named
from probes import own_loop
from processes import eventually
from tiny_planner import RED, TIDY, taught_planner

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
PATIENT = {"confirm_after_s": 600}


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        # The browser resolves no name, so that it can reach nothing but this test's servers.
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield driver.chromium.launch(executable_path=CHROMIUM, args=[only_loopback])


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with lab(tmp_path_factory.mktemp("page"), "--model", taught_planner()) as process:
        yield process


@pytest.fixture
def page(browser):
    with browser.new_context(**PHONE) as context:
        page = context.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []


def card(page, name):
    return page.locator(".robot", has=page.get_by_role("heading", name=name, exact=True))


def test_an_operator_with_a_phone_sees_and_controls_the_robots(engine, page):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    with own_loop(engine.bind, name="left", **PATIENT) as left, own_loop(engine.bind, name="right", **PATIENT) as right:
        page.goto(engine.http)
        own = card(page, "left")
        expect(own.locator(".state")).to_have_text("running")
        expect(own.get_by_alt_text("top")).to_have_js_property("naturalWidth", 32)
        expect(own.locator(".starved")).to_contain_text(" of ")

        own.get_by_role("button", name="Pause").tap()
        expect(own.locator(".reason")).to_have_text("Paused by the page (127.0.0.1).")
        left.holds(at_most=0)
        own.get_by_label("New task").fill("fly")
        own.get_by_role("button", name="Set task").tap()
        expect(own.locator(".outcome.failed")).to_contain_text("This policy cannot fly.")
        own.get_by_label("New task").fill("stack")
        own.get_by_role("button", name="Set task").tap()
        expect(own.locator(".task")).to_have_text("stack")
        own.get_by_role("button", name="Resume").tap()
        left.runs()

        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_label("New checkpoint").fill("second")
        page.get_by_role("button", name="Swap").tap()
        eventually(lambda: page.wait_for_timeout(20) or left.moves()[-1][3:] == (len("stack"), 2))
        expect(own.locator(".checkpoint")).to_have_text(robot_named(engine.fleet, "left")["checkpoint"][:12])

        right.client.pause()
        expect(card(page, "right").locator(".reason")).to_contain_text("only at the robot")
        expect(card(page, "right").get_by_role("button", name="Resume")).to_be_disabled()
        page.get_by_role("button", name="Pause all").tap()
        expect(own.locator(".state")).to_have_text("paused")

        hostile = MARKUP + "W" * 1500
        engine.fleet.set_task("left", hostile)
        expect(own.locator(".task")).to_have_js_property("textContent", hostile)
        expect(page.locator("#events")).to_contain_text("onerror")
        assert (page.locator("img[src=x]").count(), page.title()) == (0, "Fleet")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.get_by_text("No robot is connected.")).to_be_visible()
    assert all(url.startswith((engine.http, "data:")) for url in fetched)


def test_an_operator_gives_a_goal_and_sees_its_task_and_subtask_as_text(engine, page):
    with own_loop(engine.bind, name="arm", task_s=600, **PATIENT) as probe:
        page.goto(engine.http)
        own = card(page, "arm")
        own.get_by_label("New goal").fill(" ")
        own.get_by_role("button", name="Set goal").tap()
        expect(own.locator(".outcome.failed")).to_contain_text("The goal must have")
        goal = f"{TIDY} <img src=x onerror=alert(1)>"
        own.get_by_label("New goal").fill(goal)
        own.get_by_role("button", name="Set goal").tap()
        expect(own.locator(".goal")).to_have_text(f"Goal (working): {goal}")
        expect(own.locator(".task")).to_have_text(RED)
        eventually(lambda: probe.moves()[-1][3] == len(RED))
        expect(page.locator("#events li", has_text="decision")).to_contain_text(f"task: {RED}")

        engine.fleet.swap(POLICY, "talker")
        expect(own.locator(".subtask")).to_have_text(f"Subtask: {SUBTASK}")
        assert page.locator("img[src=x]").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        engine.fleet.set_task("arm", "stack")
        expect(own.locator(".goal")).to_be_empty()


def test_another_sites_page_can_neither_see_nor_order(engine, page, tmp_path):
    (tmp_path / "index.html").write_text(f"<iframe src='{engine.http}'></iframe>")
    attempts = """async ([url, policy]) => {
        const body = JSON.stringify({policy, ref: "first"});
        const json = {"Content-Type": "application/json"};
        const tries = [
            fetch(`${url}/fleet?frames=1`).then((reply) => reply.text()),
            fetch(`${url}/fleet/robots/arm/pause`, {method: "POST", mode: "no-cors", body: "{}"}).then((r) => r.text()),
            fetch(`${url}/fleet/swap`, {method: "POST", headers: json, body}).then((reply) => reply.text()),
        ];
        return (await Promise.allSettled(tries)).map((result) => result.value ?? "");
    }"""
    site = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=site.serve_forever, args=(0.05,), daemon=True).start()
    with site, own_loop(engine.bind, name="arm", **PATIENT) as probe:
        page.goto(f"http://127.0.0.1:{site.server_port}")
        assert page.evaluate(attempts, [engine.http, POLICY]) == ["", "", ""]
        assert page.frames[1].locator("#pause-all").count() == 0
        probe.runs()
        site.shutdown()
    assert not [e for e in events_in(engine.folder / "engine.jsonl", "swap_ordered") if e["ref"] == "first"]


def test_the_page_asks_for_the_key_and_says_when_it_has_lost_the_engine(tmp_path, page):
    with lab(tmp_path, operator_key="sesame") as engine, own_loop(engine.bind, name="arm", **PATIENT):
        page.goto(engine.http)
        for key in "wrong", "sesame":
            expect(page.locator("main")).to_be_hidden()
            page.get_by_label("Operator's key").fill(key)
            page.get_by_role("button", name="Open").tap()
            expect(page.get_by_role("alert")).to_be_visible(visible=key == "wrong")
        pause = card(page, "arm").get_by_role("button", name="Pause")
        expect(pause).to_be_enabled()
        expect(page.get_by_label("New goal")).to_be_hidden()  # This engine has no model to plan one.

        engine.send_signal(signal.SIGSTOP)  # Unlike a dead engine, a frozen one refuses no connection.
        try:
            expect(page.get_by_role("alert")).to_contain_text("Lost the engine.")
            expect(pause).to_be_disabled()
        finally:
            engine.send_signal(signal.SIGCONT)
        expect(pause).to_be_enabled()
        expect(page.get_by_role("alert")).to_be_hidden()
