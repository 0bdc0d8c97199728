"""The commands in the systemd units and the Dockerfile are ones that `vla` takes, and `launch/vla` installs enough."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import threading
import tomllib
from configparser import ConfigParser
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from vla_runtime.cli.main import main, make_parser
from vla_runtime.robot import config as robot
from vla_runtime.server import config as serving

ROOT = Path(__file__).parents[2]
LAUNCH = ROOT / "launch"
DOCKERFILE = (LAUNCH / "Dockerfile").read_text().replace("\\\n", " ")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def service(file):
    unit = ConfigParser(interpolation=None)
    unit.read_string((LAUNCH / file).read_text().replace("\\\n", " ").replace("%i", "left-arm"))
    return unit["Service"]


def options_of(command):
    assert Path(command[0]).name == "vla"
    options = vars(make_parser().parse_args(command[1:]))
    return {name: value for name, value in options.items() if name not in ("run", "show", "json", "config")}


def instruction(name):
    """The JSON list that a Dockerfile's instruction ends with."""
    return json.loads(re.search(rf"^{name} .*?(\[.*)", DOCKERFILE, re.M)[1])


def test_a_robots_unit_starts_it_paused_whatever_its_config_says(tmp_path):
    (config := tmp_path / "arm.toml").write_text('robot = "conveyor"\nstart_paused = false\nwait = false')
    unit = service("vla-robot@.service")
    settings = robot.make_config(config, options_of(shlex.split(unit["ExecStart"])))
    assert (settings.name, settings.wait, settings.start_paused) == ("left-arm", True, True)
    assert not settings.release and not settings.home
    assert Path(settings.event_log).parent == Path("/var/log", unit["LogsDirectory"])


def test_the_engines_unit_logs_where_it_may_write():
    unit = service("vla-engine.service")
    settings = serving.make_config(LAUNCH / "serve.toml", options_of(shlex.split(unit["ExecStart"])))
    assert Path(settings.event_log).parent == Path("/var/log", unit["LogsDirectory"])


@pytest.mark.parametrize("file", ["vla-engine.service", "vla-robot@.service"])
def test_a_mistake_in_the_config_gives_the_status_that_is_never_restarted(file, tmp_path):
    (config := tmp_path / "config.toml").write_text("tsak = 1")
    unit = service(file)
    arguments = shlex.split(unit["ExecStart"])[1:]
    arguments[arguments.index("--config") + 1] = str(config)
    arguments[arguments.index("--event-log") + 1] = str(tmp_path / "events.jsonl")
    assert main(arguments) == int(unit["RestartPreventExitStatus"])


def test_the_images_command_uses_its_volumes_and_its_ports():
    settings = serving.make_config(None, options_of(instruction("ENTRYPOINT")))
    assert {settings.keys, str(Path(settings.event_log).parent)} <= set(instruction("VOLUME"))
    exposed = re.search(r"^EXPOSE (.*)", DOCKERFILE, re.M)[1].split()
    assert exposed == [address.rpartition(":")[2] for address in (settings.bind, settings.http)]
    assert not settings.insecure


def test_the_image_is_built_from_all_that_the_wheel_needs():
    let_in = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    project = PROJECT["project"]
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert let_in == {"pyproject.toml", project["readme"], *project["license-files"], *packages}
    assert set(re.findall(r"--extra (\S+)", DOCKERFILE)) <= project["optional-dependencies"].keys()


@pytest.mark.parametrize(("answer", "status"), [(200, 0), (503, 1)])
def test_the_images_health_check_follows_the_health_route(answer, status):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(answer if self.path == "/health" else 404)
            self.end_headers()

    port = options_of(instruction("ENTRYPOINT"))["http"].rpartition(":")[2]
    _, *arguments, code = instruction("HEALTHCHECK")
    assert port in code
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        done = subprocess.run([sys.executable, *arguments, code.replace(port, str(server.server_port))], timeout=60)
    assert done.returncode == status


@pytest.mark.parametrize(
    ("command", "extras"),
    [
        ("replay demos --policy reference", {"engine", "sim", "lerobot"}),
        ("fleet swap arm owner/checkpoint", set()),
        ("robot --robot lekiwi_client", set()),
        ("robot --robot lekiwi_client --teleop so101_leader", {"lerobot"}),
        ("robot --robot lekiwi_client --teleop=so101_leader", {"lerobot"}),
        ("robot --config arm.toml", {"lerobot"}),
    ],
)
def test_the_launcher_asks_for_the_extras_that_a_command_needs(command, extras, tmp_path):
    """A stand-in for environment.sh prints what would be installed."""
    launcher = shutil.copy(LAUNCH / "vla", tmp_path)
    (tmp_path / "environment.sh").write_text('prepare() { echo "$@"; exit; }')
    (tmp_path / "arm.toml").write_text('robot = "lekiwi_client"\nteleop = "so101_leader"')
    printed = subprocess.check_output([launcher, *command.split()], cwd=tmp_path, text=True, timeout=60)
    assert set(printed.split()) - {"--no-dev", "--extra"} == extras
