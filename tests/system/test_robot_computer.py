"""The base install on Python 3.10, with each dependency at its lower bound, beside openpi's client."""

import json
import subprocess
import tomllib
from pathlib import Path

import pytest
from foreign import OPENPI_PYTHON
from packaging.requirements import Requirement
from packaging.version import Version
from processes import ENVIRONMENT
from small_robot import GREY

from vla_runtime import inspect_policy

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.skipif(not OPENPI_PYTHON.exists(), reason="launch/test installs the robot's environment"),
    pytest.mark.usefixtures("scratch_folder"),
]
VERSIONS = """
import importlib.metadata, json, platform
versions = {found.name.lower().replace("_", "-"): found.version for found in importlib.metadata.distributions()}
print(json.dumps(versions | {"python": platform.python_version()}))
"""
IMPORT_ALL = """
import importlib, importlib.metadata, json, pkgutil
names = [entry.module for entry in importlib.metadata.entry_points(group="vla_runtime.families")]
for package in ("vla_runtime.robot", "vla_runtime.control", "vla_runtime.protocol", "vla_envs.hardware"):
    names += [found.name for found in pkgutil.iter_modules(importlib.import_module(package).__path__, package + ".")]
print(json.dumps([importlib.import_module(name).__name__ for name in names]))
"""
PADDED_ALIKE = """
import json, numpy
from openpi_client.image_tools import resize_with_pad
from vla_runtime.common.resizing import resize
sizes = (480, 640), (720, 1280), (333, 101), (96, 96)
frames = [numpy.random.default_rng(0).integers(256, size=(*size, 3), dtype="uint8") for size in sizes]
print(json.dumps([numpy.array_equal(resize(f, (224, 224), "pad"), resize_with_pad(f, 224, 224)) for f in frames]))
"""


def python(*arguments):
    pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run([OPENPI_PYTHON, *arguments], env=ENVIRONMENT, timeout=600, **pipes)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def vla(*arguments):
    return python("-m", "vla_runtime", *arguments, "--json")


def test_each_dependency_is_at_its_lower_bound():
    installed = python("-c", VERSIONS)
    assert installed["python"].startswith("3.10.")
    assert "openpi-client" in installed and "torch" not in installed
    for needed in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        (bound,) = (clause.version for clause in needed.specifier if clause.operator == ">=")
        assert Version(installed[needed.name]) == Version(bound), needed


def test_the_robots_side_and_every_family_can_be_imported():
    assert {"vla_policies.lerobot.family", "vla_envs.hardware.lekiwi"} < set(python("-c", IMPORT_ALL))


def test_vla_robot_is_driven_by_a_real_engine(endpoint):
    Path("robot.toml").write_text('robot = "small_robot:Wide"\ntask = "go"\nresize_cameras = "pad"\nduration_s = 2')
    status = vla("robot", "--config", "robot.toml", "--server", endpoint)
    assert status["moving_ticks"] > 0
    assert status["failure"] is None


def test_a_users_own_loop_is_driven_by_a_real_engine(endpoint):
    assert python("-m", "small_robot", endpoint) == pytest.approx(GREY, abs=2)


def test_inspect_says_the_same_and_keys_are_made():
    assert vla("inspect", "reference") == json.loads(json.dumps(inspect_policy("reference")))
    assert (Path(vla("keys", "keys")["robots"]["robot"]) / "secret.key").is_file()


@pytest.mark.parametrize(("command", "extra"), [("serve", "engine"), ("rollout", "sim")])
def test_a_command_that_needs_an_extra_says_so(command, extra):
    done = subprocess.run([OPENPI_PYTHON, "-m", "vla_runtime", command], capture_output=True, text=True, timeout=600)
    assert done.returncode == 2
    assert done.stderr.startswith("error:") and "extras" in done.stderr and extra in done.stderr


def test_padding_gives_the_pixels_of_openpis_client():
    assert python("-c", PADDED_ALIKE) == [True] * 4
