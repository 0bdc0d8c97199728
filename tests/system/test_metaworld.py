"""Meta-World pins a MuJoCo of its own, so its tests run in a process that finds that one first."""

import os
import re
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import pytest
from processes import ENVIRONMENT

ROOT = Path(__file__).parents[2]
PACKAGES = ROOT / ".venv-metaworld"
WITHOUT_PICTURES = ["tests/system/test_simulators.py"]
WITH_PICTURES = ["tests/parity/test_lerobot_envs.py"]


@pytest.mark.skipif(not PACKAGES.exists(), reason="launch/test installs Meta-World")
def test_meta_worlds_own_tests_run_and_pass():
    can_draw = any(map(find_library, ("EGL", "OSMesa")))
    files = WITHOUT_PICTURES + WITH_PICTURES * can_draw
    environment = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([str(PACKAGES), ENVIRONMENT["PYTHONPATH"]])}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "metaworld", *files]
    # The limit is long because .ci/run gives this file only the time that other tests leave.
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d+ passed", done.stdout) and "skipped" not in done.stdout
